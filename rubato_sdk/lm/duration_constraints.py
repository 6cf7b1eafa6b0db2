"""Validates the timing controls, and computes the logit bias that enforces them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.budget import Budget
from rubato_sdk.errors import InputError
from rubato_sdk.events import get_min_duration
from rubato_sdk.spec import CodecSpec
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_int, validate_positive

NO_LIMIT = 1 << 40
_MAX_LIMITED_SECONDS = 10**8  # a larger `max_seconds` does not limit the event count
_ROUNDING_TOLERANCE = 1e-6  # 0.28 * 25 is slightly above 7 in floating point
_DURATION_STD_TO_MEAN = 0.7  # the coefficient of variation of durations in natural speech
_MAX_STANDARD_DEVIATIONS = 3.0


class DurationLimits(NamedTuple):
    """The timing constraints of one sequence. Durations are in frames."""

    frame_count: int
    """The total length: exact if `event_count` is not 0, and otherwise a maximum."""
    event_count: int
    """The exact event count, or 0 if the length is not exact."""
    max_duration: int
    """The longest duration of an event."""
    reserved_duration: int
    """The frames that are reserved for each remaining event, if the length is exact."""
    max_event_count: int = NO_LIMIT
    """The event count that ends the speech, if the length is not exact."""
    min_duration: int = 1
    """The shortest duration of an event."""


def compute_exact_frame_count(
    vocabulary: Vocabulary, seconds: object, name: str = "seconds"
) -> int:
    """Return the frame count of speech of `seconds`.

    Raises:
        InputError: If `seconds` is not a positive number. The message refers to it as `name`.
    """
    codec = vocabulary.codec
    seconds = validate_positive(seconds, name)
    min_frame_count = _count_events(vocabulary, seconds) * get_min_duration(codec)
    if codec.fixed_duration is not None:
        return min_frame_count
    return max(math.ceil(seconds * codec.grid - _ROUNDING_TOLERANCE), min_frame_count)


def build_duration_limits(
    vocabulary: Vocabulary,
    seconds: float | None = None,
    max_seconds: float | None = None,
    max_event_seconds: float | None = None,
) -> DurationLimits:
    """Convert one sequence's timing controls to frames and events.

    `max_seconds` also limits the event count to that of audio of its length, which bounds the
    token count. The controls are those of `Grammar`.

    Raises:
        InputError: If a control is invalid, or the combination is infeasible.
    """
    codec = vocabulary.codec
    max_frame_count = _floor_to_frames(codec, max_seconds, "max_seconds")
    max_duration = _floor_to_frames(codec, max_event_seconds, "max_event_seconds")
    max_duration = min(max_duration, codec.max_duration)
    min_duration = get_min_duration(codec)
    if seconds is None:
        max_event_count = NO_LIMIT
        if max_seconds is not None and max_seconds <= _MAX_LIMITED_SECONDS:
            max_event_count = _count_events(vocabulary, max_frame_count / codec.grid)
        return DurationLimits(
            frame_count=max_frame_count,
            event_count=0,
            max_duration=max_duration,
            reserved_duration=min_duration,
            max_event_count=max_event_count,
            min_duration=min_duration,
        )
    frame_count = compute_exact_frame_count(vocabulary, seconds)
    event_count = _count_events(vocabulary, seconds)
    if max_seconds is not None and seconds > max_seconds:
        raise InputError(f"seconds={seconds} exceeds max_seconds={max_seconds}")
    if event_count * max_duration < frame_count:
        raise InputError(
            f"seconds={seconds} has {event_count} events, so max_event_seconds must be at least "
            f"{ceil_div(frame_count, event_count) / codec.grid:g}; got {max_event_seconds}"
        )
    limits = build_exact_limits(vocabulary, frame_count, event_count)
    return limits._replace(max_duration=max_duration)


def build_exact_limits(
    vocabulary: Vocabulary, frame_count: object, event_count: object
) -> DurationLimits:
    """Return the limits of exactly `event_count` events that last `frame_count` frames.

    Raises:
        InputError: If no such events exist.
    """
    codec = vocabulary.codec
    min_duration = get_min_duration(codec)
    max_duration = codec.fixed_duration or codec.max_duration
    event_count = validate_int(event_count, "event_count", 1, NO_LIMIT)
    frame_count = validate_int(
        frame_count,
        f"the frame_count of {event_count} events",
        event_count * min_duration,
        event_count * max_duration,
    )
    mean_duration = frame_count // event_count
    return DurationLimits(
        frame_count=frame_count,
        event_count=event_count,
        max_duration=max_duration,
        reserved_duration=max(min_duration, min(codec.native_duration, mean_duration)),
        min_duration=min_duration,
    )


def is_end_forced(limits: Tensor, event_counts: Tensor, frame_counts: Tensor) -> Tensor:
    """Return a mask `[batch]` of the sequences that have reached their exact or maximum length.

    The arguments are those of `compute_duration_bias`.
    """
    total_frame_count, exact_event_count, _, _, max_event_count, min_duration = limits.unbind(1)
    is_at_maximum = (total_frame_count - frame_counts < min_duration) | (
        event_counts >= max_event_count
    )
    return torch.where(exact_event_count > 0, event_counts >= exact_event_count, is_at_maximum)


def compute_duration_bias(
    limits: Tensor, event_counts: Tensor, frame_counts: Tensor, max_duration: int
) -> Tensor:
    """Return the bias for the logits of the end marker and each duration.

    For an exact length, the later durations are modelled as a Gaussian random walk around the
    mean duration. A duration's bias is the log-likelihood that this walk covers the frames that
    remain after it, and minus infinity beyond three standard deviations. That interval narrows
    towards the end, so the last event never has a large remainder to absorb.

    Args:
        limits: Each sequence's `DurationLimits`, `[batch, 6]`.
        event_counts: The events generated so far, `[batch]`.
        frame_counts: Their total duration, `[batch]`.
        max_duration: The longest duration that has a logit.

    Returns:
        `[batch, 1 + max_duration]`: the end marker, and then the durations from 1.
    """
    total_frame_count, exact_event_count, duration_limit, reserved_duration, _, min_duration = (
        limits[..., None].unbind(1)
    )
    is_exact = exact_event_count > 0
    must_end = is_end_forced(limits, event_counts, frame_counts)[:, None]
    remaining_frame_count = total_frame_count - frame_counts[:, None]
    later_event_count = (exact_event_count - event_counts[:, None] - 1).clamp_min(0)
    durations = torch.arange(1, max_duration + 1, device=limits.device)

    mean_duration = total_frame_count.double() / exact_event_count.clamp_min(1)
    std = _DURATION_STD_TO_MEAN * mean_duration * later_event_count.double().sqrt()
    expected_duration = remaining_frame_count - later_event_count * mean_duration
    log_likelihood = -0.5 * ((durations - expected_duration) / std.clamp_min(1)).square().float()

    max_feasible = remaining_frame_count - reserved_duration * later_event_count
    max_feasible = max_feasible.minimum(duration_limit).maximum(min_duration)
    min_feasible = remaining_frame_count - duration_limit * later_event_count
    min_feasible = min_feasible.maximum(min_duration).minimum(max_feasible)
    margin = _MAX_STANDARD_DEVIATIONS * std
    min_allowed_duration = (
        (expected_duration - margin).floor().long().clamp(min_feasible, max_feasible)
    )
    max_allowed_duration = (
        (expected_duration + margin).ceil().long().clamp(min_feasible, max_feasible)
    )
    min_allowed_duration = torch.where(is_exact, min_allowed_duration, min_duration)
    max_allowed_duration = torch.where(
        is_exact, max_allowed_duration, remaining_frame_count.minimum(duration_limit)
    )

    is_forbidden = (
        must_end | (durations < min_allowed_duration) | (durations > max_allowed_duration)
    )
    duration_bias = torch.where(is_exact, log_likelihood, 0).masked_fill(is_forbidden, -torch.inf)
    is_end_forbidden = (is_exact & ~must_end) | (event_counts[:, None] == 0)
    end_bias = duration_bias.new_zeros(len(limits), 1).masked_fill(is_end_forbidden, -torch.inf)
    return torch.cat([end_bias, duration_bias], 1)


def _count_events(vocabulary: Vocabulary, seconds: float) -> int:
    return max(int(Budget(vocabulary).events(seconds=seconds)), 1)


def _floor_to_frames(codec: CodecSpec, seconds: float | None, name: str) -> int:
    """Return the longest total duration, in frames, that events can have within `seconds`."""
    if seconds is None:
        return NO_LIMIT
    frame_count = validate_positive(seconds, name) * codec.grid + _ROUNDING_TOLERANCE
    min_duration = get_min_duration(codec)
    if frame_count < min_duration:
        raise InputError(
            f"{name}={seconds} is less than the shortest event, {min_duration / codec.grid:g} s"
        )
    frame_multiple = codec.fixed_duration or 1
    return int(min(frame_count, NO_LIMIT)) // frame_multiple * frame_multiple
