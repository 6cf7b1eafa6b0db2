"""`LanguageModelBackend`: speech from a flat, stacked or LoRA language model in this process."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from rubato_sdk.errors import InputError, ModelError, PoolFullError
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.context_length import get_context_length
from rubato_sdk.lm.event_batch import EventBatch, StepResult
from rubato_sdk.lm.loading import load_language_model
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.lm.step_optimization import optimize_speech_steps
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tts.backend import Segment, SegmentBatch, SegmentUpdate, SpeechBackend
from rubato_sdk.tts.lm_prompts import PreparedSegment, SegmentPrompter
from rubato_sdk.validation import validate_batch_size


class LanguageModelBackend(SpeechBackend[PreparedSegment]):
    """Generates segments with continuous batching.

    Args:
        model: An extended causal language model or a `StackedModel`, in evaluation mode. It is
            not modified.
        prompter: The model's prompter.
        sampling: The default is `SamplingSettings()`.
    """

    def __init__(
        self, model: Any, prompter: Prompter, sampling: SamplingSettings | None = None
    ) -> None:
        layout = "stacked" if isinstance(model, StackedModel) else "flat"
        self._model = model
        self._sampling = sampling or SamplingSettings()
        self._prompter = SegmentPrompter(prompter, get_context_length(model.config), layout)
        self.vocabulary = prompter.vocabulary
        self.accepts_voice_prompt = self._prompter.accepts_voice_prompt

    @classmethod
    def from_pretrained(
        cls,
        directory: PathLike,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        sampling: SamplingSettings | None = None,
    ) -> LanguageModelBackend:
        """Load a flat, stacked or LoRA model, and optimize it for generating speech.

        Args:
            directory: The output of `rubato train lm`, or a hub id.
            device: The default is CUDA if it is available.
            dtype: That of the weights. The default is float32, also for "auto". With "int8", the
                backbone's large projections are 8-bit, and the rest is float32.
            sampling: The default is `SamplingSettings()`.

        Raises:
            InputError: If an argument is invalid, or the model does not use transformers' cache.
            ModelError: If the model can't be loaded.
        """
        prompter = Prompter.from_pretrained(directory)
        runtime = Runtime.choose_for_decoding(device, dtype, tolerates_int8=False)
        dtype = None if runtime.is_quantized else runtime.dtype
        model = load_language_model(directory, device=device, dtype=dtype)
        optimize_speech_steps(model, prompter.vocabulary, runtime.is_quantized)
        return cls(model, prompter, sampling)

    def estimate_seconds(self, text: str) -> float:
        return self._prompter.estimate_seconds(text)

    def prepare_segment(self, segment: Segment) -> PreparedSegment:
        return self._prompter.prepare_segment(segment)

    def create_batch(self, capacity: int) -> SegmentBatch[PreparedSegment]:
        events = EventBatch(self._model, self.vocabulary, self._sampling)
        return _LanguageModelBatch(events, self._prompter, validate_batch_size(capacity))


class _LanguageModelBatch(SegmentBatch[PreparedSegment]):
    def __init__(self, events: EventBatch, prompter: SegmentPrompter, capacity: int) -> None:
        self._events = events
        self._prompter = prompter
        self._capacity = capacity
        self._segments: dict[Hashable, PreparedSegment] = {}

    def add_segment(self, key: Hashable, prepared: PreparedSegment) -> None:
        if key in self._segments:
            raise InputError(f"the batch already has a segment with the key {key!r}")
        if len(self._segments) == self._capacity:
            raise PoolFullError(f"the batch is at its capacity of {self._capacity} segments")
        self._events.add_sequence(key, *prepared)
        self._segments[key] = prepared

    def remove_segment(self, key: Hashable) -> None:
        self._segments.pop(key, None)
        self._events.remove_sequence(key)

    def run_step(self, keys: list[Hashable]) -> list[SegmentUpdate]:
        keys = [key for key in dict.fromkeys(keys) if key in self._segments]
        if not keys:
            return []
        updates = list(map(self._build_update, keys, self._events.run_step(keys)))
        for update in updates:
            if update.is_last:
                self.remove_segment(update.key)
        return updates

    def close(self) -> None:
        for key in list(self._segments):
            self.remove_segment(key)

    def _build_update(self, key: Hashable, result: StepResult) -> SegmentUpdate:
        prepared = self._segments[key]
        error: Exception | None = None
        if not result.is_finite:
            error = ModelError(
                "the language model's logits are not finite: its weights are corrupt, or its "
                "activations overflow float16"
            )
        elif result.is_at_limit and not prepared.limits.event_count:
            error = self._prompter.create_truncation_error(prepared)
        is_last = result.event is None or result.is_at_limit
        return SegmentUpdate(key=key, events=result.event, is_last=is_last, error=error)
