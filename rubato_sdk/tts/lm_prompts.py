"""`SegmentPrompter`: a segment's prompt and length limits, for a local or remote language model."""

from __future__ import annotations

from typing import NamedTuple

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError, TruncationError
from rubato_sdk.lm.duration_constraints import (
    DurationLimits,
    build_duration_limits,
    build_exact_limits,
)
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.tts.backend import Segment, VoicePrompt
from rubato_sdk.validation import validate_seed

_DEFAULT_SECONDS_PER_CHARACTER = 0.065
# A model that has not ended by this multiple of the estimate, plus the margin, is in a loop.
_MAX_TO_ESTIMATED_SECONDS = 5
_MARGIN_SECONDS = 5


class PreparedSegment(NamedTuple):
    """A segment as a language model's input."""

    prompt_ids: IntArray
    """In the model's layout, and ending with the start marker."""
    limits: DurationLimits
    """They bound the event count, so that the speech and its end marker fit the context."""
    seed: int


class SegmentPrompter:
    """Prepares segments in the form that a model was trained on. It needs no weights.

    Args:
        prompter: The model's prompter.
        context_length: The model's maximum number of steps, as `get_context_length` returns.
        layout: `flat` or `stacked`.
    """

    def __init__(self, prompter: Prompter, context_length: int, layout: str = "flat") -> None:
        self.vocabulary = prompter.vocabulary
        self.accepts_voice_prompt = prompter.format.accepts_voice_prompt
        self._prompter = prompter
        self._context_length = context_length
        self._layout = layout
        self._steps_per_event = 1 if layout == "stacked" else self.vocabulary.tokens_per_event

    def estimate_seconds(self, text: str) -> float:
        """Estimate the duration of `text`, at the pace of the training data if that is known."""
        trained_pace = self._prompter.format.seconds_per_character
        return len(text) * (trained_pace or _DEFAULT_SECONDS_PER_CHARACTER)

    def prepare_segment(self, segment: Segment) -> PreparedSegment:
        """Return the prompt and the limits of `segment`.

        A voice prompt's transcript is omitted if the speech would not fit the context with it,
        and the model was also trained without transcripts.

        Raises:
            InputError: If the model can't use the voice prompt, the length is infeasible, or the
                prompt leaves no room for an exact length or for one event.
        """
        seed = validate_seed(segment.seed)
        if segment.frame_count is None and segment.event_count is None:
            seconds = self.estimate_seconds(segment.text)
            limits = build_duration_limits(
                self.vocabulary, max_seconds=_MAX_TO_ESTIMATED_SECONDS * seconds + _MARGIN_SECONDS
            )
            expected_event_count = seconds * self.vocabulary.rate
        else:
            limits = build_exact_limits(self.vocabulary, segment.frame_count, segment.event_count)
            expected_event_count = limits.event_count

        voice = segment.voice or (segment.previous if self.accepts_voice_prompt else None)
        prompt_ids = self._build_prompt(segment, voice)
        is_too_long = self._count_free_events(prompt_ids) < expected_event_count
        if is_too_long and voice and self._prompter.format.prompt_seconds:
            prompt_ids = self._build_prompt(segment, VoicePrompt(voice.events))

        free_event_count = self._count_free_events(prompt_ids)
        required_event_count = max(limits.event_count, 1)
        if free_event_count < required_event_count:
            raise InputError(
                f"prompt length ({len(prompt_ids)}) + speech length "
                f"({required_event_count * self._steps_per_event + 1}) exceeds the model's context "
                f"({self._context_length}): shorten the voice prompt, the text or `seconds`"
            )
        if not limits.event_count:
            limits = limits._replace(max_event_count=min(limits.max_event_count, free_event_count))
        return PreparedSegment(prompt_ids, limits, seed)

    def create_truncation_error(self, prepared: PreparedSegment) -> TruncationError:
        """Return the error for a segment that reached the maximum length of its `limits`."""
        limits = prepared.limits
        if limits.max_event_count == self._count_free_events(prepared.prompt_ids):
            return TruncationError(
                f"the speech is truncated, because it filled the model's context "
                f"({self._context_length}): shorten the voice prompt or the sentence"
            )
        return TruncationError(
            "the speech is truncated, because the model generated no end marker within the limit "
            f"for this text, {limits.frame_count / self.vocabulary.codec.grid:g} s: set `seconds`, "
            "use another seed, or train the model for longer"
        )

    def _build_prompt(self, segment: Segment, voice: VoicePrompt | None) -> IntArray:
        return self._prompter.build_speech_prompt(
            segment.text,
            voice=voice.events if voice else None,
            voice_text=voice.text if voice else None,
            frame_count=segment.frame_count,
            layout=self._layout,
        )

    def _count_free_events(self, prompt_ids: IntArray) -> int:
        """Return how many events fit the context between the prompt and the end marker."""
        return (self._context_length - len(prompt_ids) - 1) // self._steps_per_event
