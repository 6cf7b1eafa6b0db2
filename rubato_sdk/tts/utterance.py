"""The generation state of one utterance: it runs segments in a batch, and orders their output."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from rubato_sdk.events import Events
from rubato_sdk.tts.backend import SegmentBatch, SegmentUpdate, SpeechBackend, VoicePrompt
from rubato_sdk.tts.planning import PlannedSegment
from rubato_sdk.tts.timeline import Timeline

_MIN_REFERENCE_SECONDS = 3.0


@dataclass(eq=False)
class _SegmentState:
    """A started segment. It is its own key in the batch."""

    plan: PlannedSegment
    updates: list[SegmentUpdate] = field(default_factory=list)
    is_generating: bool = True


class Utterance:
    """Generates segments in order, for one thread. `timeline`, if given, records the output.

    A model with many voices chooses one for each segment. Unless the caller gave a voice prompt,
    the utterance's first seconds become the reference that every later segment imitates. A fixed
    reference does not drift, and lets the later segments run in one batch.
    """

    def __init__(self, backend: SpeechBackend[Any], timeline: Timeline | None = None) -> None:
        self._backend = backend
        self._timeline = timeline
        self._queued: deque[PlannedSegment] = deque()
        self._started: deque[_SegmentState] = deque()
        self._is_collecting_reference = backend.accepts_voice_prompt
        self._reference: VoicePrompt | None = None
        self._reference_events: list[Events] = []
        self.error: Exception | None = None
        """Why generation ended early. All the events before the failure have been returned."""

    @property
    def segment_count(self) -> int:
        """The number of segments that are queued, or whose output is incomplete."""
        return len(self._queued) + len(self._started)

    def queue_segments(self, segments: Iterable[PlannedSegment]) -> None:
        """Append `segments`. They are dropped after an error."""
        if self.error is None:
            self._queued.extend(segments)

    def start_segments(self, batch: SegmentBatch[Any], max_count: int) -> list[Hashable]:
        """Add segments to `batch` until `max_count` are started, and return the keys to step."""
        while self._queued and len(self._started) < max_count:
            plan = self._queued[0]
            if plan.segment.voice is not None:
                self._is_collecting_reference = False
            if self._is_collecting_reference and self._started:
                break
            state = _SegmentState(self._queued.popleft())
            self._started.append(state)
            try:
                segment = replace(plan.segment, previous=self._reference)
                prepared = self._backend.prepare_segment(segment)
            except Exception as error:  # one utterance's text must not fail the others in `batch`
                self.add_update(SegmentUpdate(key=state, is_last=True, error=error))
            else:
                batch.add_segment(state, prepared)
        return [state for state in self._started if state.is_generating]

    def add_update(self, update: SegmentUpdate) -> None:
        """Store the `update` of a key from `start_segments`."""
        state = update.key
        assert isinstance(state, _SegmentState)
        state.updates.append(update)
        if update.is_last or update.error:
            state.is_generating = False
        if update.error:
            self._queued.clear()

    def pop_events(self, batch: SegmentBatch[Any]) -> list[Events]:
        """Return the new events that no incomplete segment precedes. An error stops `batch`."""
        output = []
        while self._started:
            state = self._started[0]
            for update in state.updates:
                if update.events:
                    output.append(update.events)
                self._record_update(state.plan, update)
                if update.error:
                    self.stop(batch, update.error)
                    return output
            state.updates.clear()
            if state.is_generating:
                break
            self._started.popleft()
        return output

    def stop(self, batch: SegmentBatch[Any] | None, error: Exception | None = None) -> None:
        """Drop every segment, and remove the started ones from `batch`, if it is given."""
        for state in self._started:
            if batch is not None:
                batch.remove_segment(state)
        self._started.clear()
        self._queued.clear()
        self.error = self.error or error

    def _record_update(self, plan: PlannedSegment, update: SegmentUpdate) -> None:
        if self._timeline is not None:
            self._timeline.add_update(plan, update)
        if not self._is_collecting_reference:
            return
        if update.events:
            self._reference_events.append(update.events)
        if update.is_last and self._reference_events:
            self._extend_reference(Events.join(self._reference_events), plan.segment.text)
            self._reference_events.clear()

    def _extend_reference(self, events: Events, text: str) -> None:
        if events.seconds >= _MIN_REFERENCE_SECONDS or self._reference is None:
            reference = VoicePrompt(events, text)
        else:
            reference = VoicePrompt(
                self._reference.events + events, f"{self._reference.text} {text}"
            )
        self._reference = reference
        self._is_collecting_reference = reference.events.seconds < _MIN_REFERENCE_SECONDS
