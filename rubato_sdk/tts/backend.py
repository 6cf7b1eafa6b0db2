"""The interface between a voice and whatever generates its events.

A voice splits text into segments, which are clauses or sentences. A backend generates many
segments in one batch, which they join and leave between steps.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.tokens.vocabulary import Vocabulary


class VoicePrompt(NamedTuple):
    """Speech whose voice a segment imitates, and its transcript if known."""

    events: Events
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A request to generate the speech of one clause or sentence."""

    text: str
    seed: int = 0
    """Determines the sampling, independently of the other segments in the batch."""
    frame_count: int | None = None
    """The exact length, with `event_count`. By default the model decides when to end."""
    event_count: int | None = None
    speed: float = 1.0
    """Within the backend's `speed_range`, and 1 if the length is exact."""
    voice: VoicePrompt | None = None
    """The caller's voice prompt."""
    previous: VoicePrompt | None = None
    """An earlier segment of the same utterance, whose voice this one continues."""
    needs_alignment: bool = False
    """Whether the caller reads `SegmentUpdate.text_offset`."""


@dataclass(frozen=True, kw_only=True)
class SegmentUpdate:
    """The output of one step for one segment. A segment leaves the batch with its last update."""

    key: Hashable
    events: Events | None = None
    """The events that this step completed."""
    text_offset: int | None = None
    """The characters of `Segment.text` that are spoken so far, if the model has an alignment."""
    is_last: bool = False
    error: Exception | None = None
    """Why the segment failed, or a `TruncationError` if a limit ended it. Implies `is_last`."""


class SpeechBackend[Prepared](ABC):
    """A model that generates events from text. It is immutable, and any thread may call it."""

    vocabulary: Vocabulary
    accepts_voice_prompt: bool
    """If false, the model has one voice, and ignores `Segment.previous`."""
    has_alignment = False
    """Whether updates have a `text_offset`."""
    splits_first_clause = False
    """Whether a whole text's first clause is its own segment, as that of live text is."""
    speed_range = (1.0, 1.0)
    """The speeds that the model reaches by its durations. The others are time-stretched."""

    def validate_text(self, text: str) -> None:  # noqa: B027
        """Raise `InputError` if `text`, of any length, is in a language that the model lacks."""

    def compute_seconds_range(self, natural_seconds: float) -> tuple[float, float]:
        """Return the shortest and longest exact duration of a text of `natural_seconds`."""
        return 0.0, math.inf

    def save(self, directory: PathLike) -> None:
        """Write the model to `directory`, or raise `InputError` if this backend can't."""
        raise InputError("only a voice from `rubato train tts` can be saved: copy the directory")

    @abstractmethod
    def estimate_seconds(self, text: str) -> float:
        """Estimate the natural duration of `text`."""

    @abstractmethod
    def prepare_segment(self, segment: Segment) -> Prepared:
        """Validate and tokenize `segment`. Raises `InputError` if the model can't speak it."""

    @abstractmethod
    def create_batch(self, capacity: int) -> SegmentBatch[Prepared]:
        """Return an empty batch for up to `capacity` segments."""


class SegmentBatch[Prepared](ABC):
    """The generation state of concurrent segments. One thread at a time may call it."""

    @abstractmethod
    def add_segment(self, key: Hashable, prepared: Prepared) -> None:
        """Start a segment, whose updates carry `key`."""

    @abstractmethod
    def remove_segment(self, key: Hashable) -> None:
        """Stop a segment and free its state. Does nothing if it has already left the batch."""

    @abstractmethod
    def run_step(self, keys: list[Hashable]) -> list[SegmentUpdate]:
        """Advance the segments in `keys`, by about one event each. The others keep their state.

        A backend that waits for a server returns within about 10 ms, possibly with no updates.
        """

    def close(self) -> None:  # noqa: B027
        """Release threads and connections."""
