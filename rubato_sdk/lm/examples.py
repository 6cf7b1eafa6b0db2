"""`Example`: a sequence of flat ids and its loss mask, convertible to either layout."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rubato_sdk.arrays import IntArray
from rubato_sdk.lm.collation import IGNORE_INDEX
from rubato_sdk.tokens.vocabulary import Vocabulary, validate_layout


class Example(NamedTuple):
    """`ids` in the flat layout, and whether each is a training target. Both are `[length]`."""

    ids: IntArray
    is_target: NDArray[np.bool_]

    @staticmethod
    def from_spans(spans: Iterable[tuple[ArrayLike, bool]]) -> Example:
        """Concatenate spans, each of which is its ids and whether they are targets."""
        id_spans, target_flags = zip(*spans, strict=True)
        arrays = [np.asarray(ids, np.int64) for ids in id_spans]
        return Example(np.concatenate(arrays), np.repeat(target_flags, list(map(len, arrays))))

    def to_arrays(self, vocabulary: Vocabulary, layout: str) -> tuple[IntArray, IntArray]:
        """Return the ids and the labels: `[length]`, or `[step_count, tokens_per_event]`.

        In the stacked layout, a text id or a marker has a label only at token position 0.
        """
        labels = np.where(self.is_target, self.ids, IGNORE_INDEX)
        if layout == "flat":
            return self.ids, labels
        indices = _compute_stacked_indices(self.ids, vocabulary)
        stacked_labels = labels[indices]
        stacked_labels[~vocabulary.is_event_id(self.ids[indices[:, 0]]), 1:] = IGNORE_INDEX
        return self.ids[indices], stacked_labels


def convert_to_layout(ids: IntArray, vocabulary: Vocabulary, layout: str) -> IntArray:
    """Return the flat `ids` in `layout`. A stacked text id or marker fills a step."""
    if validate_layout(layout) == "flat":
        return ids
    return ids[_compute_stacked_indices(ids, vocabulary)]


def _compute_stacked_indices(ids: IntArray, vocabulary: Vocabulary) -> IntArray:
    repeat_counts = np.where(vocabulary.is_event_id(ids), 1, vocabulary.tokens_per_event)
    return np.arange(len(ids)).repeat(repeat_counts).reshape(-1, vocabulary.tokens_per_event)
