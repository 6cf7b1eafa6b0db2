"""A scripted `SpeechBackend`, whose output is known without a model."""

import time

from rubato_sdk import Events
from rubato_sdk.errors import InputError, TruncationError
from rubato_sdk.tts.backend import SegmentBatch, SegmentUpdate, SpeechBackend

EVENT_DURATION = 2


class FakeBackend(SpeechBackend):
    """Speaks one event for each character, whose codes depend on the character and the seed.

    The words REFUSE, TRUNCATE and CRASH cause an `InputError`, a `TruncationError` after three
    events, and an exception from `run_step`. A step sleeps for `step_seconds`, plus
    `segment_seconds` for each segment.
    """

    splits_first_clause = True

    def __init__(
        self,
        vocabulary,
        *,
        accepts_voice_prompt=True,
        has_alignment=True,
        step_seconds=0.0,
        segment_seconds=0.0,
    ):
        self.vocabulary = vocabulary
        self.accepts_voice_prompt = accepts_voice_prompt
        self.has_alignment = has_alignment
        self.step_seconds = step_seconds
        self.segment_seconds = segment_seconds
        self.added_segments = []
        self.batch_sizes = []
        self.batches = []

    def estimate_seconds(self, text):
        return len(text) * EVENT_DURATION / self.vocabulary.codec.grid

    def prepare_segment(self, segment):
        if "REFUSE" in segment.text:
            raise InputError("the fake model refuses this text")
        return segment

    def create_batch(self, capacity):
        self.batches.append(FakeBatch(self, capacity))
        return self.batches[-1]


class FakeBatch(SegmentBatch):
    def __init__(self, backend, capacity):
        self.backend = backend
        self.capacity = capacity
        self.segments = {}
        self.event_counts = {}
        self.is_closed = False

    def add_segment(self, key, prepared):
        assert len(self.segments) < self.capacity
        self.backend.added_segments.append(prepared)
        self.segments[key] = prepared
        self.event_counts[key] = 0

    def remove_segment(self, key):
        self.segments.pop(key, None)
        self.event_counts.pop(key, None)

    def run_step(self, keys):
        self.backend.batch_sizes.append(len(keys))
        time.sleep(self.backend.step_seconds + len(keys) * self.backend.segment_seconds)
        return [self._generate_event(key) for key in keys]

    def close(self):
        self.is_closed = True

    def _generate_event(self, key):
        segment = self.segments[key]
        vocabulary = self.backend.vocabulary
        index = self.event_counts[key]
        self.event_counts[key] += 1
        if "CRASH" in segment.text:
            raise MemoryError("the fake model crashed")
        event_count = segment.event_count or len(segment.text)
        frame_count = segment.frame_count or EVENT_DURATION * event_count
        duration = frame_count * (index + 1) // event_count - frame_count * index // event_count
        code = ord(segment.text[index % len(segment.text)]) + segment.seed
        codes = [code % vocabulary.codec.codebook_size] * vocabulary.depth
        error = None
        if "TRUNCATE" in segment.text and index == 2:
            error = TruncationError("the fake model reached its limit")
        if is_last := index + 1 == event_count or error is not None:
            self.remove_segment(key)
        text_offset = len(segment.text) * (index + 1) // event_count
        return SegmentUpdate(
            key=key,
            events=Events([duration], [codes], vocabulary.codec),
            text_offset=text_offset if self.backend.has_alignment else None,
            is_last=is_last,
            error=error,
        )
