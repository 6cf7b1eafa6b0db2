"""`CorpusView`: a selection of a corpus's rows for training, without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.corpus.filtering import RowFilter, RowPredicate
from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_positive


class CorpusView:
    """The rows of a corpus that meet every criterion.

    Args:
        directory: The corpus's path or fsspec URL, or a `Corpus`.
        predicate: Receives each `Row`, and returns whether to keep it.
        repeat: How often each row is used. Below 1, it selects a random fraction of the rows.
        criteria: The keyword arguments of `filter_corpus`, such as `speakers` and `where`.

    Raises:
        InputError: If `repeat` or a criterion is invalid.

    >>> CorpusView("tokens/", languages="en", where="snr>=20", repeat=2)
    """

    def __init__(
        self,
        directory: PathLike | Corpus,
        predicate: RowPredicate | None = None,
        *,
        repeat: float = 1.0,
        **criteria: Any,
    ) -> None:
        self.directory = directory.store.directory if isinstance(directory, Corpus) else directory
        self.repeat = validate_positive(repeat, "repeat")
        self._filter = RowFilter(predicate, **criteria) if predicate or criteria else None

    def open_corpus(self, vocabulary: Vocabulary) -> Corpus:
        """Open the corpus at `vocabulary`'s depth.

        Raises:
            InputError: If it is empty, or its codec or event rate differs from `vocabulary`'s.
        """
        corpus = Corpus(self.directory, vocabulary.depth)
        vocabulary.codec.check_same(corpus.vocabulary.codec, "the corpus's events")
        if vocabulary.rate != corpus.vocabulary.rate:
            raise InputError(
                f"the corpus {corpus.name} has the event rate {corpus.vocabulary.rate:g}, but "
                f"prompter.vocabulary.rate is {vocabulary.rate:g}"
            )
        if not corpus.groups:
            raise InputError(f"the corpus {corpus.name} has no rows yet")
        return corpus

    def select_rows(self, corpus: Corpus) -> list[NDArray[np.bool_]]:
        """Return a mask of the selected rows for each row group of `corpus`.

        Raises:
            InputError: As `filter_corpus` does.
        """
        if self._filter is None:
            return [np.ones(group.row_count, bool) for group in corpus.groups]
        return [mask for _, _, mask in self._filter.scan_corpus(corpus)]
