"""The examples of each kind that consist of one clip, and the interface of every kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rubato_sdk.arrays import FloatArray, IntArray
from rubato_sdk.budget import Budget
from rubato_sdk.lm.clip_index import ClipIndex
from rubato_sdk.lm.examples import Example
from rubato_sdk.lm.prompt_format import (
    CONTINUATION,
    TRANSCRIPTION,
    TTS,
    VOICE_TRANSCRIPT,
    PromptFormat,
)
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.voice_prompts import NO_SPEAKER, choose_voice_clips
from rubato_sdk.tokens.table import MARKER_COUNT
from rubato_sdk.tokens.text_tokenizer import get_eos_id


@dataclass(frozen=True, kw_only=True)
class ExampleInputs:
    """What every pool builds its examples from. `budget` has the layout."""

    clips: ClipIndex
    prompter: Prompter
    budget: Budget
    context: int

    def count_speech_positions(self) -> IntArray:
        """Return the length of each clip's speech with both markers, `[clips]`."""
        return self.clips.event_counts * self.budget.tokens_per_event + MARKER_COUNT

    def read_speech_ids(self, clip_index: int) -> IntArray:
        """Return the flat ids of a clip's speech with both markers."""
        return self.prompter.vocabulary.to_ids(self.clips.read_events(clip_index), markers=True)


class ExamplePool(ABC):
    """The distinct examples of one kind that fit the context.

    Attributes:
        lengths: Each example's length in the layout, `[examples]`.
        clip_indices: Each example's first clip, by which examples are stored, `[examples]`.
        event_counts: The approximate number of events that each example reads, `[examples]`.
        repeats: How often each example is used, before kinds are weighted, `[examples]`.
        too_long_indices: The clips of the examples that exceed the context.
        max_required_length: The length of the longest such example, or 0.
    """

    kind: str
    lengths: IntArray
    clip_indices: IntArray
    event_counts: IntArray
    repeats: FloatArray
    too_long_indices: IntArray
    max_required_length: int

    @abstractmethod
    def build_example(self, index: int) -> Example:
        """Return the example at `index`."""

    def describe_examples(self, indices: IntArray) -> PromptFormat:
        """Return the format of the examples at `indices`."""
        return PromptFormat(kinds=(self.kind,))


class _ClipPool(ExamplePool):
    def __init__(
        self, inputs: ExampleInputs, lengths: IntArray, is_eligible: NDArray[np.bool_]
    ) -> None:
        self._inputs = inputs
        self.clip_indices = np.flatnonzero(is_eligible & (lengths <= inputs.context))
        self.lengths = lengths[self.clip_indices]
        self.event_counts = inputs.clips.event_counts[self.clip_indices]
        self.repeats = inputs.clips.repeats[self.clip_indices]
        self.too_long_indices = np.flatnonzero(is_eligible & (lengths > inputs.context))
        self.max_required_length = int(lengths[self.too_long_indices].max(initial=0))


class ContinuationPool(_ClipPool):
    """`[BOS] start speech end`. The speech and the end marker are targets."""

    kind = CONTINUATION

    def __init__(self, inputs: ExampleInputs) -> None:
        lengths = len(inputs.prompter.bos_ids) + inputs.count_speech_positions()
        super().__init__(inputs, lengths, inputs.clips.is_selected)

    def build_example(self, index: int) -> Example:
        speech_ids = self._inputs.read_speech_ids(self.clip_indices[index])
        prompt_ids = self._inputs.prompter.build_prompt([], [], None)
        return Example.from_spans([(prompt_ids, False), (speech_ids[1:], True)])


class TranscriptionPool(_ClipPool):
    """`[BOS] start speech end text EOS`. The text and EOS are targets."""

    kind = TRANSCRIPTION

    def __init__(self, inputs: ExampleInputs) -> None:
        self._eos_id = get_eos_id(inputs.prompter.text_tokenizer)
        text_lengths = inputs.clips.text_lengths
        lengths = len(inputs.prompter.bos_ids) + inputs.count_speech_positions() + text_lengths + 1
        super().__init__(inputs, lengths, text_lengths > 0)

    def build_example(self, index: int) -> Example:
        clip_index = self.clip_indices[index]
        return Example.from_spans(
            [
                (self._inputs.prompter.bos_ids, False),
                (self._inputs.read_speech_ids(clip_index), False),
                (self._inputs.clips.get_text_ids(clip_index), True),
                ([self._eos_id], True),
            ]
        )


class _SpeechPool(_ClipPool):
    """`[BOS] [voice prompt] text [length prefix] start speech end`, with the speech as target."""

    _prefix_frame_counts: IntArray
    _voice_clip_indices: IntArray

    def build_example(self, index: int) -> Example:
        clip_index = self.clip_indices[index]
        prompt_ids = self._inputs.prompter.build_prompt(
            self._read_voice_ids(clip_index),
            self._inputs.clips.get_text_ids(clip_index),
            int(self._prefix_frame_counts[clip_index]) or None,
        )
        speech_ids = self._inputs.read_speech_ids(clip_index)
        return Example.from_spans([(prompt_ids, False), (speech_ids[1:], True)])

    def describe_examples(self, indices: IntArray) -> PromptFormat:
        frame_counts = self._prefix_frame_counts[self.clip_indices[indices]]
        return PromptFormat(
            kinds=(self.kind,),
            has_length_prefix=bool(frame_counts.any()),
            requires_length_prefix=bool(frame_counts.all()),
        )

    @abstractmethod
    def _read_voice_ids(self, clip_index: int) -> ArrayLike: ...

    def _plan_prompts(
        self,
        inputs: ExampleInputs,
        speaker_keys: IntArray,
        length_share: float,
        rng: np.random.Generator,
    ) -> tuple[IntArray, NDArray[np.bool_]]:
        """Choose the length prefixes and the voice clips.

        Returns:
            Each clip's example length without a voice prompt, and whether it has a voice clip.
        """
        clips = inputs.clips
        has_length_prefix = rng.random(len(clips)) < length_share
        self._prefix_frame_counts = np.where(has_length_prefix, clips.frame_counts, 0)
        self._voice_clip_indices = choose_voice_clips(speaker_keys, clips.group_indices, rng)
        frame_counts, inverse_indices = np.unique(self._prefix_frame_counts, return_inverse=True)
        template_lengths = np.array(
            [inputs.prompter.count_template_tokens(n or None) for n in frame_counts.tolist()]
        )
        speech_lengths = inputs.count_speech_positions() - 1  # the template has the start marker
        lengths = template_lengths[inverse_indices] + clips.text_lengths + speech_lengths
        return lengths, self._voice_clip_indices != np.arange(len(clips))


class TextToSpeechPool(_SpeechPool):
    """The voice prompt is the first `prompt_seconds` of another clip, as far as it fits."""

    kind = TTS

    def __init__(
        self,
        inputs: ExampleInputs,
        rng: np.random.Generator,
        *,
        length_share: float,
        prompt_seconds: float,
        prompt_share: float,
        requires_text: bool,
    ) -> None:
        clips = inputs.clips
        tokens_per_event = inputs.budget.tokens_per_event
        lengths, has_voice_clip = self._plan_prompts(inputs, clips.speaker_keys, length_share, rng)
        if prompt_seconds and prompt_share < 1:
            paired_indices = rng.permutation(np.flatnonzero(has_voice_clip))
            has_voice_clip[paired_indices[int(prompt_share * len(paired_indices)) :]] = False
        event_counts = np.minimum(
            clips.event_counts[self._voice_clip_indices],
            inputs.budget.events(seconds=prompt_seconds),
        )
        max_event_counts = np.maximum(inputs.context - lengths, 0) // tokens_per_event
        self._voice_event_counts = np.minimum(event_counts, max_event_counts) * has_voice_clip
        self._prompt_seconds = float(prompt_seconds)
        is_eligible = clips.text_lengths > 0 if requires_text else clips.is_selected
        super().__init__(inputs, lengths + self._voice_event_counts * tokens_per_event, is_eligible)

    def describe_examples(self, indices: IntArray) -> PromptFormat:
        has_voice_prompt = self._voice_event_counts[self.clip_indices[indices]].any()
        voice_format = PromptFormat(prompt_seconds=self._prompt_seconds if has_voice_prompt else 0)
        return super().describe_examples(indices).merge_with(voice_format)

    def _read_voice_ids(self, clip_index: int) -> ArrayLike:
        if not (event_count := self._voice_event_counts[clip_index]):
            return []
        voice = self._inputs.clips.read_events(self._voice_clip_indices[clip_index])
        return self._inputs.prompter.vocabulary.to_ids(voice[:event_count])


class VoiceTranscriptPool(_SpeechPool):
    """The voice prompt is another whole clip after its transcript: `text start speech end`."""

    kind = VOICE_TRANSCRIPT

    def __init__(
        self, inputs: ExampleInputs, rng: np.random.Generator, *, length_share: float
    ) -> None:
        text_lengths = inputs.clips.text_lengths
        speaker_keys = np.where(text_lengths > 0, inputs.clips.speaker_keys, NO_SPEAKER)
        lengths, has_voice_clip = self._plan_prompts(inputs, speaker_keys, length_share, rng)
        voice_lengths = (text_lengths + inputs.count_speech_positions())[self._voice_clip_indices]
        super().__init__(inputs, lengths + voice_lengths, has_voice_clip)

    def _read_voice_ids(self, clip_index: int) -> ArrayLike:
        voice_clip_index = self._voice_clip_indices[clip_index]
        text_ids = self._inputs.clips.get_text_ids(voice_clip_index)
        return np.concatenate([text_ids, self._inputs.read_speech_ids(voice_clip_index)])
