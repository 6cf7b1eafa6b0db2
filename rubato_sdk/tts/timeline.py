"""Relates the time in an utterance's audio to the characters of its text."""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_right
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rubato_sdk.events import Events
from rubato_sdk.tts.backend import SegmentUpdate, SpeechBackend
from rubato_sdk.tts.planning import PlannedSegment
from rubato_sdk.tts.words import find_words, skip_word_suffix


class WordTimestamp(NamedTuple):
    """A word, its time in the audio in seconds, and its slice of the caller's text."""

    text: str
    start: float
    end: float
    start_offset: int
    end_offset: int


class SpeechProgress(NamedTuple):
    """An amount of a stream's audio, and the text that it covers."""

    sample_count: int
    seconds: float
    character_count: int
    """The length of `text`."""
    text: str
    """The caller's text, through the last word that the audio contains entirely."""
    is_aligned: bool
    """If false, the model has no alignment, and `text` is interpolated within a sentence."""


class Timeline:
    """Records one utterance's events and words. One thread writes, and any thread may read.

    Times are those of the output, which is `tempo` times as fast as the events.
    """

    def __init__(self, backend: SpeechBackend[Any], tempo: float) -> None:
        self._backend = backend
        self._frames_per_second = backend.vocabulary.codec.grid * tempo
        self._lock = threading.Lock()
        self._event_rows = array("i")  # a duration, and then the codes
        self._frame_count = 0
        self._words: list[WordTimestamp] = []
        # The state of the segment that is being generated.
        self._plan: PlannedSegment | None = None
        self._pending_words: deque[tuple[int, int]] = deque()
        self._text_offsets: list[int] = []
        self._times: list[float] = []

    def add_update(self, plan: PlannedSegment, update: SegmentUpdate) -> None:
        """Record the next `update` of the segment `plan`."""
        with self._lock:
            if plan is not self._plan:
                self._plan = plan
                self._pending_words = deque(find_words(plan.segment.text))
                self._text_offsets = [0]
                self._times = [self._frame_count / self._frames_per_second]
            if events := update.events:
                rows = np.column_stack([events.durations, events.codes])
                self._event_rows.extend(rows.ravel().tolist())
                self._frame_count += events.frames
            text_offset = update.text_offset
            if update.is_last and update.error is None:
                text_offset = len(plan.segment.text)
            if text_offset is not None:
                self._text_offsets.append(text_offset)
                self._times.append(self._frame_count / self._frames_per_second)
                self._complete_words(plan)

    def get_events(self, start_index: int) -> Events:
        """Return the events from `start_index` on."""
        vocabulary = self._backend.vocabulary
        row_length = 1 + vocabulary.depth
        with self._lock:
            values = self._event_rows[start_index * row_length :]
        rows = np.array(values, np.int64).reshape(-1, row_length)
        return Events(rows[:, 0], rows[:, 1:], vocabulary.codec)

    def get_words(self, start_index: int) -> list[WordTimestamp]:
        """Return the complete words from `start_index` on, or none without an alignment."""
        with self._lock:
            return self._words[start_index:] if self._backend.has_alignment else []

    def count_spoken_characters(self, seconds: float, text: str) -> int:
        """Return the length of the prefix of `text` whose words end within `seconds`."""
        with self._lock:
            word_count = bisect_right(self._words, seconds, key=lambda word: word.end)
            end_offset = self._words[word_count - 1].end_offset if word_count else 0
            if word_count == len(self._words):
                end_offset = max(end_offset, self._estimate_end_offset(seconds))
        return skip_word_suffix(text, end_offset) if end_offset else 0

    def _estimate_end_offset(self, seconds: float) -> int:
        """Estimate the progress in an incomplete segment that has no alignment."""
        if self._backend.has_alignment or self._plan is None or not self._pending_words:
            return 0
        offset, segment = self._plan
        if segment.frame_count is None:
            grid = self._backend.vocabulary.codec.grid
            frame_count = self._backend.estimate_seconds(segment.text) * grid
        else:
            frame_count = segment.frame_count
        generated_seconds = self._frame_count / self._frames_per_second - self._times[0]
        total_seconds = max(frame_count / self._frames_per_second, generated_seconds)
        text_offset = len(segment.text) * (seconds - self._times[0]) / total_seconds
        ends = [end for _, end in list(self._pending_words)[:-1] if end <= text_offset]
        return offset + ends[-1] if ends else 0

    def _complete_words(self, plan: PlannedSegment) -> None:
        offsets = self._text_offsets
        while self._pending_words and self._pending_words[0][1] <= offsets[-1]:
            start, end = self._pending_words.popleft()
            # The offset is constant during a pause, which belongs to neither adjacent word.
            start_index = bisect_right(offsets, start)
            end_index = bisect_right(offsets, end - 1)
            word = WordTimestamp(
                text=plan.segment.text[start:end],
                start=self._interpolate_time(start, start_index),
                end=self._interpolate_time(end, end_index),
                start_offset=plan.offset + start,
                end_offset=plan.offset + end,
            )
            self._words.append(word)

    def _interpolate_time(self, text_offset: int, index: int) -> float:
        interval = slice(index - 1, index + 1)
        return float(np.interp(text_offset, self._text_offsets[interval], self._times[interval]))
