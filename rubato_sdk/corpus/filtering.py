"""`filter_corpus`: copies the rows that meet some criteria to a new corpus."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.corpus.conditions import Condition
from rubato_sdk.corpus.reader import Corpus, Row, RowGroup
from rubato_sdk.corpus.writer import CorpusWriter
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.sources.clip import parse_language_code
from rubato_sdk.validation import validate_float

RowPredicate = Callable[[Row], object]
Names = str | Iterable[str]


def filter_corpus(
    directory: PathLike,
    output: PathLike,
    predicate: RowPredicate | None = None,
    *,
    min_seconds: float = 0.0,
    max_seconds: float = math.inf,
    require_text: bool = False,
    speakers: Names | None = None,
    languages: Names | None = None,
    ids: Names | None = None,
    exclude_ids: Names = (),
    where: Names = (),
) -> Corpus:
    """Copy the rows of the corpus in `directory` that meet every criterion to `output`.

    Args:
        directory: The input corpus's path or fsspec URL.
        output: A new or empty directory.
        predicate: Receives each `Row`, and returns whether to keep it.
        min_seconds, max_seconds: Inclusive limits of the audio's length.
        require_text: Keep only rows that have a transcript.
        speakers, languages, ids: The values to keep. `en` also matches `en-GB`.
        exclude_ids: The ids to exclude.
        where: Conditions on columns, such as `snr>=20` or `split=train`.

    Returns:
        The corpus in `output`.

    Raises:
        InputError: `output` is not empty, a criterion names a speaker, language, id or column
            that the corpus lacks, or no row meets the criteria.
    """
    corpus = Corpus(directory)
    row_filter = RowFilter(
        predicate,
        min_seconds=min_seconds,
        max_seconds=max_seconds,
        require_text=require_text,
        speakers=speakers,
        languages=languages,
        ids=ids,
        exclude_ids=exclude_ids,
        where=where,
    )
    with CorpusWriter(output, corpus.settings, [corpus]) as writer:
        for group, table, mask in row_filter.scan_corpus(corpus):
            writer.add_rows(table.filter(mask), group.header)
    return Corpus(output)


class RowFilter:
    """The criteria of `filter_corpus`, which has the same arguments."""

    def __init__(
        self,
        predicate: RowPredicate | None = None,
        *,
        min_seconds: float = 0.0,
        max_seconds: float = math.inf,
        require_text: bool = False,
        speakers: Names | None = None,
        languages: Names | None = None,
        ids: Names | None = None,
        exclude_ids: Names = (),
        where: Names = (),
    ) -> None:
        self._predicate = predicate
        self._min_seconds = validate_float(min_seconds, "min_seconds", 0, math.inf)
        self._max_seconds = validate_float(max_seconds, "max_seconds", self._min_seconds, math.inf)
        self._require_text = require_text
        self._selections = [
            (name, _to_set(values), keep)
            for name, values, keep in (
                ("speaker", speakers, True),
                ("language", languages, True),
                ("id", ids, True),
                ("id", exclude_ids, False),
            )
            if values is not None
        ]
        self._conditions = [Condition.parse(text) for text in _to_set(where)]

    def scan_corpus(self, corpus: Corpus) -> Iterator[tuple[RowGroup, Any, NDArray[np.bool_]]]:
        """Yield each row group, its Arrow table, and a mask of the rows that meet the criteria.

        Raises:
            InputError: After the last group, if a criterion names a speaker, language, id or
                column that the corpus lacks, or no row meets the criteria.
        """
        selectors = [_Selector(name, values, keep=keep) for name, values, keep in self._selections]
        unseen_columns = {condition.column for condition in self._conditions}

        def select_row(row: Row) -> bool:
            unseen_columns.difference_update(row.columns)
            # No short-circuiting: each selector must record the values of every row.
            is_selected = [selector.select_row(row) for selector in selectors]
            return all(is_selected) and self._meets_criteria(row)

        kept_count = 0
        for group in corpus.groups:
            table = corpus.read_table(group)
            mask = np.fromiter(map(select_row, corpus.to_rows(table)), bool)
            kept_count += int(mask.sum())
            yield group, table, mask
        if unseen_columns:
            raise InputError(f"{corpus.name} has no column {min(unseen_columns)!r}")
        for selector in selectors:
            selector.check_all_seen(corpus.name)
        if not kept_count:
            raise InputError(f"none of the {len(corpus)} rows of {corpus.name} meets the criteria")

    def _meets_criteria(self, row: Row) -> bool:
        return (
            self._min_seconds <= row.seconds <= self._max_seconds
            and (not self._require_text or bool(row.text and row.text.strip()))
            and all(
                condition.evaluate(row.columns.get(condition.column))
                for condition in self._conditions
            )
            and (self._predicate is None or bool(self._predicate(row)))
        )


class _Selector:
    """Keeps or excludes the rows whose `column` is among `values`."""

    def __init__(self, column: str, values: set[str], *, keep: bool) -> None:
        self._column = column
        self._values = set(map(_normalize_language, values)) if column == "language" else values
        self._unseen_values = set(self._values)
        self._keep = keep

    def select_row(self, row: Row) -> bool:
        value = row.id if self._column == "id" else row.columns[self._column]
        aliases = {value}
        if self._column == "language" and value is not None:
            aliases = {_normalize_language(value), parse_language_code(value)}
        self._unseen_values -= aliases
        return self._values.isdisjoint(aliases) != self._keep

    def check_all_seen(self, corpus_name: str) -> None:
        """Reject a value that matched no row, since it is probably mistyped."""
        if self._unseen_values:
            raise InputError(
                f"{corpus_name} has no row with the {self._column} {min(self._unseen_values)!r} "
                f"({len(self._unseen_values)} of the {len(self._values)} given match no row)"
            )


def _normalize_language(tag: object) -> str:
    return str(tag).strip().lower().replace("_", "-")


def _to_set(values: Names) -> set[str]:
    return {values} if isinstance(values, str) else set(map(str, values))
