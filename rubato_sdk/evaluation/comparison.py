"""Paired differences between two settings' scores, with bootstrap confidence intervals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rubato_sdk.errors import InputError
from rubato_sdk.evaluation.scores import ClipScore

MIN_CLIPS_FOR_INTERVAL = 5
_RESAMPLE_COUNT = 4000
_INTERVAL_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Difference:
    """A metric minus the baseline's, with the bounds of its 95% confidence interval.

    The bounds are None if fewer than `MIN_CLIPS_FOR_INTERVAL` clips were scored.
    """

    mean: float
    low: float | None
    high: float | None

    def __format__(self, format_spec: str) -> str:
        text = f"{self.mean:+{format_spec}}"
        if self.low is None or self.high is None:
            return text
        return f"{text} [{self.low:+{format_spec}}, {self.high:+{format_spec}}]"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The difference in each metric. A field is None if no clip has it in both settings."""

    clips: int
    pesq: Difference | None
    stoi: Difference | None
    mos: Difference | None
    error_percent: Difference | None
    """The difference in dWER or dCER, in percentage points; lower is better."""


def compare_scores(scores: Iterable[ClipScore], baseline_scores: Iterable[ClipScore]) -> Comparison:
    """Return `scores` minus `baseline_scores`, pooled over all their clips.

    The intervals come from a seeded percentile bootstrap that resamples clips, each with both of
    its scores. Raises `InputError` unless both list the same clips in the same order.
    """
    scores = list(scores)
    baseline_scores = list(baseline_scores)
    if [score.id for score in scores] != [score.id for score in baseline_scores]:
        raise InputError(
            "scores and baseline_scores must list the same clips in the same order; got "
            f"{len(scores)} and {len(baseline_scores)} clips whose ids differ"
        )
    pairs = list(zip(scores, baseline_scores, strict=True))

    def compare_means(metric: str) -> Difference | None:
        value_pairs = [
            (getattr(score, metric), getattr(baseline, metric)) for score, baseline in pairs
        ]
        return bootstrap_ratio([(pair[0] - pair[1], 1) for pair in value_pairs if None not in pair])

    error_terms = [
        (100 * (score.errors - baseline.errors), score.units or 0)
        for score, baseline in pairs
        if score.errors is not None and baseline.errors is not None
    ]
    return Comparison(
        clips=len(pairs),
        pesq=compare_means("pesq"),
        stoi=compare_means("stoi"),
        mos=compare_means("mos"),
        error_percent=bootstrap_ratio(error_terms),
    )


def bootstrap_ratio(terms: Sequence[tuple[float, float]]) -> Difference | None:
    """Estimate `sum(numerators) / sum(denominators)` from each clip's (numerator, denominator)."""
    numerators, denominators = np.array(terms, np.float64).reshape(-1, 2).T
    if not denominators.any():
        return None
    mean = float(numerators.sum() / denominators.sum())
    if np.count_nonzero(denominators) < MIN_CLIPS_FOR_INTERVAL:
        return Difference(mean=mean, low=None, high=None)
    generator = np.random.default_rng(0)
    ratios = []
    for _ in range(_RESAMPLE_COUNT):  # one at a time, so that memory is linear in the clip count
        indices = generator.integers(len(terms), size=len(terms))
        if denominator := denominators[indices].sum():
            ratios.append(numerators[indices].sum() / denominator)
    low, high = np.percentile(ratios, _INTERVAL_PERCENTILES)
    return Difference(mean=mean, low=float(low), high=float(high))
