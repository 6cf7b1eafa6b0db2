"""Generates one utterance in the calling thread."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.tts.backend import SpeechBackend
from rubato_sdk.tts.planning import PlannedSegment, SegmentPlanner
from rubato_sdk.tts.utterance import Utterance

Text = str | Iterable[str]
"""A whole text, or its pieces."""


def plan_segments(planner: SegmentPlanner, text: Text) -> Iterator[list[PlannedSegment]]:
    """Return an iterator that reads `text` only as far as the next complete segments.

    A string is validated immediately. Raises `InputError` if `text` is invalid.
    """
    if isinstance(text, str | bytes) or not isinstance(text, Iterable):
        return iter([planner.plan_text(text)])

    def plan_pieces() -> Iterator[list[PlannedSegment]]:
        yield from map(planner.push_text, text)
        yield planner.finish()

    return filter(None, plan_pieces())


def generate_events(
    backend: SpeechBackend[Any], plans: Iterator[list[PlannedSegment]], batch_size: int
) -> Generator[Events]:
    """Yield the events of `plans` in order, with up to `batch_size` segments in each step.

    `plans` may block, so it is read only when every earlier segment is complete. A segment's error
    is raised after the events that precede it, and `InputError` if there is no segment.
    """
    utterance = Utterance(backend)
    is_empty = True
    with closing(backend.create_batch(batch_size)) as batch:
        for segments in plans:
            is_empty = False
            utterance.queue_segments(segments)
            max_count = 1  # the first event waits for one prefill only
            while utterance.segment_count:
                if keys := utterance.start_segments(batch, max_count):
                    for update in batch.run_step(keys):
                        utterance.add_update(update)
                yield from utterance.pop_events(batch)
                max_count = batch_size
            if utterance.error:
                raise utterance.error
    if is_empty:
        raise InputError("text contains no words")
