"""Estimates the fraction of real time that a worker needs for a set of streams."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.tts.backend import Segment, SegmentBatch, SpeechBackend

_HALF_LIFE_SECONDS = 2.0  # of busy time
_MAX_STEP_SLOWDOWN = 4
_MIN_STALL_SECONDS = 0.05
_CALIBRATION_WEIGHT_SECONDS = 0.5
_CALIBRATION_BATCH_SIZE = 8
_CALIBRATION_TRIAL_COUNT = 3
_MAX_CALIBRATION_SECONDS = 0.5  # for each batch size, after which no further trial starts
_MIN_MARGINAL_FRACTION = 0.02
_CALIBRATION_TEXT = "Hello."
_CALIBRATION_SPEECH_SECONDS = 0.5


class CostModel:
    """The time that one batched stage takes to advance each of its streams by a second of audio.

    The time is `slowdown * (overhead + marginal * stream_count)`. Calibration sets `overhead` and
    `marginal`. `slowdown` follows the real steps, so it covers other processes, prefills and
    padding, and any one batch size is enough to update it.
    """

    def __init__(self, overhead: float = 0.05, marginal: float = 0.02) -> None:
        self.overhead = overhead
        self.marginal = marginal
        self._actual_seconds = _CALIBRATION_WEIGHT_SECONDS
        self._predicted_seconds = _CALIBRATION_WEIGHT_SECONDS

    @classmethod
    def calibrate(cls, measure_cost: Callable[[int], float | None], capacity: int) -> CostModel:
        """Fit to `measure_cost(stream_count)`, which returns None if a measurement fails."""
        batch_size = min(capacity, _CALIBRATION_BATCH_SIZE)
        solo_cost = _measure_min_cost(measure_cost, 1)
        batch_cost = _measure_min_cost(measure_cost, batch_size) if batch_size > 1 else solo_cost
        if solo_cost is None or batch_cost is None:
            return cls()
        solo_cost = min(solo_cost, batch_cost)
        marginal = (batch_cost - solo_cost) / max(batch_size - 1, 1)
        marginal = max(marginal, _MIN_MARGINAL_FRACTION * solo_cost)
        return cls(max(solo_cost - marginal, 0), marginal)

    @property
    def slowdown(self) -> float:
        """The ratio of the recent steps' time to their calibrated time."""
        return self._actual_seconds / self._predicted_seconds

    def record_step(self, stream_count: int, audio_seconds: float, elapsed_seconds: float) -> None:
        """Record a step that produced `audio_seconds` in total, for `stream_count` streams."""
        predicted_seconds = audio_seconds * (self.overhead / stream_count + self.marginal)
        # One stall, such as a major page fault, must not make the engine refuse streams.
        max_seconds = _MAX_STEP_SLOWDOWN * self.slowdown * predicted_seconds
        elapsed_seconds = min(
            elapsed_seconds, max(max_seconds, _MIN_STALL_SECONDS), _HALF_LIFE_SECONDS
        )
        decay = 0.5 ** (elapsed_seconds / _HALF_LIFE_SECONDS)
        self._actual_seconds = decay * self._actual_seconds + elapsed_seconds
        self._predicted_seconds = max(decay * self._predicted_seconds + predicted_seconds, 1e-6)

    def estimate_load(self, tempos: Sequence[float], max_batch_size: float = math.inf) -> float:
        """Return the load of streams that each consume `tempos` seconds of audio in a second."""
        step_rate = max([*tempos, sum(tempos) / max_batch_size])
        return self.slowdown * (self.overhead * step_rate + self.marginal * sum(tempos))


def measure_generation_cost(
    backend: SpeechBackend[Any], batch: SegmentBatch[Any], stream_count: int
) -> float | None:
    """Return the seconds that `batch` takes for a second of `stream_count` segments.

    The prefill is excluded. The result is None if a segment fails.
    """
    limits = build_duration_limits(backend.vocabulary, _CALIBRATION_SPEECH_SECONDS)
    segment = Segment(
        text=_CALIBRATION_TEXT, frame_count=limits.frame_count, event_count=limits.event_count
    )
    keys: list[Hashable] = [object() for _ in range(stream_count)]
    for key in keys:
        batch.add_segment(key, backend.prepare_segment(segment))
    start_time = None
    event_count = 0
    has_failed = False
    while keys:
        updates = batch.run_step(keys)
        new_event_count = sum(len(update.events or ()) for update in updates)
        if start_time is not None:
            event_count += new_event_count
        elif new_event_count:
            start_time = time.monotonic()
        has_failed |= any(update.error for update in updates)
        ended_keys = [update.key for update in updates if update.is_last or update.error]
        keys = [key for key in keys if key not in ended_keys]
    if has_failed or start_time is None or not event_count:
        return None
    return (time.monotonic() - start_time) * backend.vocabulary.rate * stream_count / event_count


def _measure_min_cost(
    measure_cost: Callable[[int], float | None], stream_count: int
) -> float | None:
    deadline = time.monotonic() + _MAX_CALIBRATION_SECONDS
    costs = []
    for _ in range(_CALIBRATION_TRIAL_COUNT):
        if cost := measure_cost(stream_count):
            costs.append(cost)
        if time.monotonic() > deadline:
            break
    return min(costs, default=None)
