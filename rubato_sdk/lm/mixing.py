"""Mixes the kinds of example by weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rubato_sdk.arrays import FloatArray, IntArray
from rubato_sdk.errors import InputError
from rubato_sdk.lm.example_pools import ExamplePool
from rubato_sdk.lm.prompt_format import KINDS
from rubato_sdk.validation import validate_float

MAX_EXAMPLE_COUNT = 100_000_000
_MAX_WEIGHT = 1e9
_ROUNDING_TOLERANCE = 1e-6

type Kinds = str | Iterable[str] | Mapping[str, float]
"""Kinds with their weights, or only their names to use every example once."""


class Mixture(NamedTuple):
    """The examples of an epoch, in storage order. Each array is `[examples]`."""

    pool_indices: IntArray
    example_indices: IntArray
    """The index of each example in its pool."""
    lengths: IntArray
    event_counts: IntArray


def parse_kinds(kinds: Kinds) -> dict[str, float | None]:
    """Return the weight of each kind that is used, or None if `kinds` has no weights.

    Raises:
        InputError: If a kind is unknown, a weight is invalid, or no kind is used.
    """
    names = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown_names := [name for name in names if name not in KINDS]:
        raise InputError(f"a kind must be one of {', '.join(KINDS)}, not {unknown_names[0]!r}")
    weights: dict[str, float | None] = {kind: None for kind in KINDS if kind in names}
    if isinstance(kinds, Mapping):
        weights = {
            kind: weight
            for kind in weights
            if (weight := validate_float(kinds[kind], f"the weight of {kind}", 0, _MAX_WEIGHT))
        }
    if not weights:
        raise InputError(f"`kinds` must have a kind with a weight above 0; got {kinds!r}")
    return weights


def mix_examples(
    pools: Sequence[ExamplePool], weights: Mapping[str, float | None], rng: np.random.Generator
) -> Mixture:
    """Select and repeat examples, so that the kinds' counts are proportional to `weights`.

    The kind with the most examples is used as it is, and the others are sampled or repeated.

    Raises:
        InputError: If the result would exceed `MAX_EXAMPLE_COUNT`.
    """
    sizes = {
        kind: sum(float(pool.repeats.sum()) for pool in pools if pool.kind == kind)
        for kind in weights
    }
    largest_kind = max(weights, key=lambda kind: (sizes[kind], weights[kind] or 0))
    size_per_weight = sizes[largest_kind] / (weights[largest_kind] or 1)
    target_sizes = {
        kind: weight * size_per_weight if weight else sizes[kind]
        for kind, weight in weights.items()
    }
    if (example_count := sum(target_sizes.values())) > MAX_EXAMPLE_COUNT:
        raise InputError(
            f"the weights in `kinds` and `repeat` give {example_count:,.0f} examples; the "
            f"limit is {MAX_EXAMPLE_COUNT:,}"
        )
    columns = []
    for pool_index, pool in enumerate(pools):
        counts = round_counts(pool.repeats * (target_sizes[pool.kind] / sizes[pool.kind]), rng)
        indices = np.arange(len(counts)).repeat(counts)
        copy_numbers = np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
        columns.append(
            np.stack(
                [
                    np.full(len(indices), pool_index),
                    indices,
                    pool.lengths[indices],
                    pool.event_counts[indices],
                    pool.clip_indices[indices],
                    copy_numbers,
                ]
            )
        )
    table = np.concatenate(columns, axis=1)
    # Ordering by copy and then by clip keeps reads local, and an example's copies far apart.
    return Mixture(*table[:4, np.lexsort(table[4:])])


def round_counts(expected_counts: FloatArray, rng: np.random.Generator) -> IntArray:
    """Round each count up or down at random. Their sum is the expected sum, rounded up."""
    counts = np.floor(expected_counts + _ROUNDING_TOLERANCE).astype(np.int64)
    order = rng.permutation(len(counts))
    fractions = (expected_counts - counts)[order]
    fractions[np.abs(fractions) <= _ROUNDING_TOLERANCE] = 0
    counts[order] += np.diff(np.ceil(fractions.cumsum() - _ROUNDING_TOLERANCE), prepend=0).astype(
        np.int64
    )
    if len(counts) and not counts.any():
        counts[order[0]] = 1
    return counts
