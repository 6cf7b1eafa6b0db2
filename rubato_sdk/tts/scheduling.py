"""Chooses a worker's next step, by the earliest playback deadline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MIN_DECODE_SECONDS = 0.16
"""The audio that should be queued for a decoder step, so that it outlasts the next step."""
_LOOKAHEAD_SECONDS = 1.0  # a stream with less queued audio joins the others' generation steps
_MAX_GENERATION_SECONDS = 0.03  # of consecutive generation steps, while a decoder step is due
_BATCHING_SLACK_SECONDS = 0.5
_FIRST_AUDIO_SLACK_SECONDS = 0.15
_MAX_PRIORITY_SECONDS = 0.3  # a slower first event must not keep the others close to an underrun


class StreamStatus(NamedTuple):
    """What the scheduler knows about one stream whose reader has space for more audio."""

    slack_seconds: float
    """The time until the listener runs out of audio. It is negative while the listener waits."""
    queued_seconds: float
    """The audio that is generated and not yet decoded."""
    has_started: bool
    """Whether any audio has been written."""
    can_generate: bool
    can_decode: bool


class ScheduledStep(NamedTuple):
    """A step of the model or of the decoder, and the indices of its streams."""

    is_generation: bool
    indices: list[int]


def choose_step(
    streams: Sequence[StreamStatus], generation_seconds: float, max_decode_batch_size: int
) -> ScheduledStep:
    """Return the next step for `streams`, each of which can generate or decode.

    The streams whose slack is close to the smallest share a step. Under load, slack shrinks until
    all streams share the steps, which is when batching is most efficient. A new stream shares its
    first steps only with streams that are about to underrun.

    Args:
        streams: At least one stream.
        generation_seconds: The time spent on generation since the last decoder step.
        max_decode_batch_size: The most streams in a decoder step.
    """
    order = sorted(range(len(streams)), key=lambda index: streams[index].slack_seconds)
    is_any_new = any(
        not stream.has_started and -stream.slack_seconds < _MAX_PRIORITY_SECONDS
        for stream in streams
    )
    max_slack = max(streams[order[0]].slack_seconds, 0)
    max_slack += _FIRST_AUDIO_SLACK_SECONDS if is_any_new else _BATCHING_SLACK_SECONDS
    urgent = [index for index in order if streams[index].slack_seconds <= max_slack]
    starved = {
        index
        for index in urgent
        if streams[index].can_generate and streams[index].queued_seconds < MIN_DECODE_SECONDS
    }
    decodable = [
        index
        for index in urgent
        if streams[index].can_decode and (streams[index].has_started or index not in starved)
    ]
    if decodable and (not starved or generation_seconds >= _MAX_GENERATION_SECONDS):
        return ScheduledStep(is_generation=False, indices=decodable[:max_decode_batch_size])
    indices = [
        index
        for index in order
        if streams[index].can_generate and streams[index].queued_seconds < _LOOKAHEAD_SECONDS
    ]
    return ScheduledStep(is_generation=True, indices=indices)
