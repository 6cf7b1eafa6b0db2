"""Validates a request, and converts its text to segments, each with its seed and its length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rubato_sdk.errors import InputError
from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.tts.backend import Segment, SpeechBackend, VoicePrompt
from rubato_sdk.tts.normalization import check_utf8
from rubato_sdk.tts.segmentation import TextSegmenter, TextSpan
from rubato_sdk.validation import validate_float, validate_positive, validate_seed

MAX_CHARACTERS = 1_000_000
MIN_SPEED = 0.25
MAX_SPEED = 4.0
_LANGUAGE_CONTEXT_LENGTH = 1000  # the characters of live text whose language is checked together
_MIN_LANGUAGE_CONTEXT_LENGTH = 100  # a foreign word or symbol may open a text that is valid


class PlannedSegment(NamedTuple):
    """A segment, and the offset of its text in the whole text."""

    offset: int
    segment: Segment


def divide_length(
    frame_count: int, event_count: int, weights: Sequence[float]
) -> list[tuple[int, int]]:
    """Return a frame count and an event count for each of `weights`, with the given sums.

    Each gets one event, plus its proportion of the others.
    """
    weight_boundaries = np.cumsum([0, *weights])
    extra_event_counts = (event_count - len(weights)) * weight_boundaries // weight_boundaries[-1]
    extra_event_counts[-1] = event_count - len(weights)  # float weights may round down
    event_boundaries = np.arange(len(weight_boundaries)) + extra_event_counts.astype(np.int64)
    frame_boundaries = frame_count * event_boundaries // event_count
    return list(
        zip(np.diff(frame_boundaries).tolist(), np.diff(event_boundaries).tolist(), strict=True)
    )


class SegmentPlanner:
    """The input side of one utterance. `Voice.stream` describes the options.

    With `is_live_text`, speech starts at the first clause. Raises `InputError` if an option is
    invalid.
    """

    def __init__(
        self,
        backend: SpeechBackend[Any],
        *,
        voice: VoicePrompt | None = None,
        seed: int = 0,
        seconds: float | None = None,
        speed: float = 1.0,
        needs_alignment: bool = False,
        is_live_text: bool = False,
    ) -> None:
        speed = validate_float(speed, "speed", MIN_SPEED, MAX_SPEED)
        if seconds is not None and speed != 1:
            raise InputError(f"pass seconds or speed, not both; got {seconds} and {speed:g}")
        self._backend = backend
        self._template = Segment(
            text="", seed=validate_seed(seed), voice=voice, needs_alignment=needs_alignment
        )
        self._seconds = None if seconds is None else validate_positive(seconds, "seconds")
        min_speed, max_speed = backend.speed_range
        self._model_speed = speed if min_speed <= speed <= max_speed else 1.0
        self.tempo = speed / self._model_speed
        """The speed of the time stretch, which is 1 if the model generates `speed` itself."""
        self._segmenter = TextSegmenter(
            backend.splits_first_clause or (is_live_text and seconds is None)
        )
        self._pieces: list[str] = []
        self._character_count = 0
        self._segment_count = 0
        self._withheld_spans: list[TextSpan] = []
        self._unvalidated_spans: list[TextSpan] = []
        self._recent_text = ""

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    def plan_text(self, text: str) -> list[PlannedSegment]:
        """Return the segments of a complete `text`, or raise `InputError` if it is unusable."""
        spans = self._append_piece(text) + self._segmenter.flush()
        self._backend.validate_text(text)
        if not spans:
            raise InputError(f"text contains no words: {text!r:.60}")
        segments = self._build_segments(spans)
        self._backend.prepare_segment(replace(segments[0].segment, needs_alignment=False))
        return segments

    def join_pieces(self, pieces: Iterable[str]) -> str:
        """Return the concatenation of `pieces`, or raise `InputError` as soon as it is too long."""
        for piece in pieces:
            self._append_piece(piece)
        return self.text

    def push_text(self, piece: str) -> list[PlannedSegment]:
        """Append `piece`, and return the segments that it completes."""
        return self._plan_live_spans(self._append_piece(piece), is_flush=False)

    def flush(self) -> list[PlannedSegment]:
        """End the current segment, and return it."""
        return self._plan_live_spans(self._segmenter.flush(), is_flush=True)

    def finish(self) -> list[PlannedSegment]:
        """Return the remaining segments, which are all of them if the length is exact."""
        segments = self.flush()
        if self._seconds is None:
            return segments
        if not self._withheld_spans:
            raise InputError(f"text contains no words: {self.text!r:.60}")
        return self._build_segments(self._withheld_spans)

    def validate_piece(self, piece: object) -> None:
        """Raise `InputError` if `piece` is not valid text, or would make the text too long."""
        if not isinstance(piece, str):
            raise InputError(f"text must be a string, not {type(piece).__name__}")
        character_count = self._character_count + len(piece)
        if character_count > MAX_CHARACTERS:
            raise InputError(
                f"text has {character_count:,} characters; the limit is {MAX_CHARACTERS:,}"
            )
        check_utf8(piece)

    def _append_piece(self, piece: str) -> list[TextSpan]:
        self.validate_piece(piece)
        if not piece:
            return []
        self._character_count += len(piece)
        self._pieces.append(piece)
        return self._segmenter.push(piece)

    def _plan_live_spans(self, spans: list[TextSpan], is_flush: bool) -> list[PlannedSegment]:
        if not (spans or (is_flush and self._unvalidated_spans)):
            return []
        spans = self._unvalidated_spans + spans
        recent_text = " ".join([self._recent_text, *(span.text for span in spans)])
        try:
            self._backend.validate_text(recent_text)
        except InputError:
            if is_flush or len(recent_text) >= _MIN_LANGUAGE_CONTEXT_LENGTH:
                raise
            self._unvalidated_spans = spans
            return []
        self._unvalidated_spans = []
        self._recent_text = recent_text[-_LANGUAGE_CONTEXT_LENGTH:]
        if self._seconds is None:
            return self._build_segments(spans)
        self._withheld_spans += spans
        return []

    def _build_segments(self, spans: Sequence[TextSpan]) -> list[PlannedSegment]:
        segments = []
        for span, (frame_count, event_count) in zip(
            spans, self._compute_lengths(spans), strict=True
        ):
            segment = replace(
                self._template,
                text=span.text,
                seed=_derive_seed(self._template.seed, self._segment_count),
                frame_count=frame_count,
                event_count=event_count,
                speed=self._model_speed,
            )
            segments.append(PlannedSegment(span.offset, segment))
            self._segment_count += 1
        return segments

    def _compute_lengths(
        self, spans: Sequence[TextSpan]
    ) -> Sequence[tuple[int, int] | tuple[None, None]]:
        """Divide `seconds` among `spans`, in proportion to their natural durations."""
        seconds = self._seconds
        if seconds is None:
            return [(None, None)] * len(spans)
        estimates = [self._backend.estimate_seconds(span.text) for span in spans]
        min_seconds, max_seconds = self._backend.compute_seconds_range(sum(estimates))
        if not min_seconds <= seconds <= max_seconds:
            raise InputError(
                f"seconds must be from {min_seconds:.2f} to {max_seconds:.2f} for this text, not "
                f"{seconds:g}"
            )
        limits = build_duration_limits(self._backend.vocabulary, seconds)
        if limits.event_count < len(spans):
            raise InputError(
                f"seconds={seconds:g} has {limits.event_count} events, but text has {len(spans)} "
                "segments, and each requires at least one event"
            )
        return divide_length(limits.frame_count, limits.event_count, estimates)


def _derive_seed(seed: int, segment_index: int) -> int:
    if segment_index == 0:
        return seed
    return int(np.random.SeedSequence([seed, segment_index]).generate_state(1, np.uint64)[0]) >> 1
