"""`EventBatch`: continuous batching of speech generation, for flat and stacked models."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.arrays import IntArray
from rubato_sdk.events import Events
from rubato_sdk.lm.duration_constraints import DurationLimits, compute_duration_bias, is_end_forced
from rubato_sdk.lm.sampling import SamplingSettings, draw_quantiles, sample_tokens
from rubato_sdk.lm.stacked_depth import EventPredictor, get_id_range, run_backbone
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.lm.step_batch import StepBatch, create_step_batch
from rubato_sdk.lm.step_optimization import SpeechOutputLayer
from rubato_sdk.runtime.device import Runtime, copy_to_device
from rubato_sdk.tokens.vocabulary import Vocabulary


class StepResult(NamedTuple):
    """One step of one sequence."""

    event: Events | None
    """None if the model chose the end marker, or if `is_finite` is false."""
    is_at_limit: bool
    """Whether `event` reached the exact or maximum length."""
    is_finite: bool
    """Whether the model's logits were finite."""


@dataclass
class _Sequence:
    next_input: Tensor
    limits: DurationLimits
    generator: np.random.Generator
    event_count: int = 0
    frame_count: int = 0


class _FlatPredictor:
    """`EventPredictor`'s methods for a flat model, which takes one step for each token."""

    def __init__(
        self, model: Any, vocabulary: Vocabulary, steps: StepBatch, inputs: dict[Hashable, Tensor]
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._steps = steps
        self._inputs = inputs
        self._token_position = 0

    def predict_first_token(self) -> Tensor:
        return self._steps.run_step(self._inputs, self._compute_logits)

    def predict_next_token(self, previous_ids: Tensor) -> Tensor:
        self._token_position += 1
        inputs = dict(zip(self._inputs, previous_ids[:, None], strict=True))
        return self._steps.run_step(inputs, self._compute_logits)

    def _compute_logits(self, ids: Tensor, **arguments: Any) -> Tensor:
        id_range = get_id_range(self._vocabulary, self._token_position)
        output_layer = self._model.get_output_embeddings()
        if isinstance(output_layer, SpeechOutputLayer):
            output_layer.select_token_position(self._token_position)
            id_range = slice(None)
        logits: Tensor = self._model(ids, logits_to_keep=1, use_cache=True, **arguments).logits
        return logits[:, -1, id_range]


class EventBatch:
    """Sequences that share the steps of `model`, and join and leave between events.

    Raises:
        InputError: If `model` does not use transformers' cache.
    """

    def __init__(self, model: Any, vocabulary: Vocabulary, settings: SamplingSettings) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._settings = settings
        self._is_stacked = isinstance(model, StackedModel)
        self._runtime = Runtime(model.device, torch.float32)
        self._steps = create_step_batch(model.backbone if self._is_stacked else model)
        self._sequences: dict[Hashable, _Sequence] = {}

    def add_sequence(
        self, key: Hashable, prompt_ids: IntArray, limits: DurationLimits, seed: int
    ) -> None:
        """Add a prompt in the model's layout. It must end with the start marker."""
        prompt = copy_to_device(prompt_ids, self._runtime.device)
        self._sequences[key] = _Sequence(prompt, limits, np.random.default_rng(seed))

    def remove_sequence(self, key: Hashable) -> None:
        """Free the state of `key`, if it has any."""
        self._sequences.pop(key, None)
        self._steps.remove_sequence(key)

    def run_step(self, keys: Sequence[Hashable]) -> list[StepResult]:
        """Generate one event for each of the distinct `keys`. The caller removes sequences."""
        sequences = [self._sequences[key] for key in keys]
        with self._runtime.inference():
            inputs = {key: self._sequences[key].next_input for key in keys}
            ids, is_finite = self._sample_ids(inputs, sequences)
            host_ids = torch.cat([ids, is_finite[:, None]], 1).cpu().numpy()  # the only host read
        events: list[Events | None] = []
        for sequence, device_ids, row in zip(sequences, ids, host_ids, strict=True):
            if row[0] == self._vocabulary.end_id or not row[-1]:
                events.append(None)
                continue
            event = self._vocabulary.to_events(row[:-1])
            events.append(event)
            sequence.next_input = device_ids[None] if self._is_stacked else device_ids[-1:]
            sequence.event_count += 1
            sequence.frame_count += event.frames
        is_at_limit = is_end_forced(*_collect_progress(sequences)).tolist()
        return list(map(StepResult, events, is_at_limit, host_ids[:, -1].astype(bool).tolist()))

    def _sample_ids(
        self, inputs: dict[Hashable, Tensor], sequences: list[_Sequence]
    ) -> tuple[Tensor, Tensor]:
        """Return the ids `[batch, tokens_per_event]`, and whether all logits were finite."""
        vocabulary = self._vocabulary
        device = self._runtime.device
        generators = [sequence.generator for sequence in sequences]
        quantiles = draw_quantiles(generators, vocabulary.tokens_per_event, device)
        predictor = self._create_predictor(inputs)
        logits = predictor.predict_first_token()
        logit_sums = logits.sum(1, dtype=torch.float32)
        bias = self._compute_first_bias(sequences)
        ids = [sample_tokens(logits, quantiles[:, 0], self._settings, bias) + vocabulary.end_id]
        # On a GPU, this check would be a second host read.
        if not (device.type == "cpu" and (ids[0] == vocabulary.end_id).all()):
            for token_position in range(1, vocabulary.tokens_per_event):
                logits = predictor.predict_next_token(ids[-1])
                logit_sums += logits.sum(1, dtype=torch.float32)
                classes = sample_tokens(logits, quantiles[:, token_position], self._settings)
                ids.append(classes + get_id_range(vocabulary, token_position).start)
        return torch.stack(ids, 1), logit_sums.isfinite()

    def _create_predictor(self, inputs: dict[Hashable, Tensor]) -> EventPredictor | _FlatPredictor:
        model = self._model
        if not self._is_stacked:
            return _FlatPredictor(model, self._vocabulary, self._steps, inputs)
        run_model = partial(run_backbone, model.backbone, model.depth_transformer)
        return EventPredictor(model.depth_transformer, self._steps.run_step(inputs, run_model))

    def _compute_first_bias(self, sequences: list[_Sequence]) -> Tensor:
        """Return the timing constraints' bias for the ids of token position 0."""
        codec = self._vocabulary.codec
        bias = compute_duration_bias(*_collect_progress(sequences), codec.max_duration)
        if codec.fixed_duration is not None:  # any code begins an event of the fixed duration
            code_bias = bias[:, codec.fixed_duration, None].expand(-1, codec.codebook_size)
            bias = torch.cat([bias[:, :1], code_bias], 1)
        return bias.to(self._runtime.device, non_blocking=True)


def _collect_progress(sequences: list[_Sequence]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the limits, the event counts and the frame counts, on the host."""
    return (
        torch.tensor([sequence.limits for sequence in sequences]),
        torch.tensor([sequence.event_count for sequence in sequences]),
        torch.tensor([sequence.frame_count for sequence in sequences]),
    )
