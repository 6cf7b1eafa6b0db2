"""Continuous batching for an `EventModel`. Counters are on the host: a step has one download."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.errors import TruncationError
from rubato_sdk.events import Events
from rubato_sdk.lm.duration_constraints import NO_LIMIT, DurationLimits, compute_duration_bias
from rubato_sdk.lm.sampling import draw_quantiles
from rubato_sdk.spec import CodecSpec
from rubato_sdk.tts.backend import SegmentBatch, SegmentUpdate
from rubato_sdk.tts.event_step import EventStep, KeyValueCache
from rubato_sdk.tts.model import MAX_ADVANCE, compute_speaking_rate_features


class Phrase(NamedTuple):
    """The text token ids of one sequence of the model, and its timing constraints."""

    text_ids: list[int]
    limits: DurationLimits


class PreparedSegment(NamedTuple):
    """A segment's phrases, which are generated one after another."""

    phrases: list[Phrase]
    seed: int
    text_offsets: list[int] | None
    """For each count of spoken tokens from 0, the spoken characters of the segment's text."""


@dataclass(kw_only=True)
class _Sequence:
    """The autoregressive state of one segment. The counters refer to its first phrase."""

    key: Hashable
    slot: int
    phrases: deque[Phrase]
    generator: np.random.Generator
    text_offsets: list[int] | None
    earlier_token_count: int = 0
    pointer: int = 0
    event_count: int = 0
    frame_count: int = 0

    @property
    def token_count(self) -> int:
        return len(self.phrases[0].text_ids)

    @property
    def limits(self) -> DurationLimits:
        return self.phrases[0].limits


class EventBatch(SegmentBatch[PreparedSegment]):
    """`speaking_rate`, in text tokens per event, applies to phrases with no exact length."""

    def __init__(self, step: EventStep, codec: CodecSpec, speaking_rate: float) -> None:
        self._step = step
        self._codec = codec
        self._speaking_rate = speaking_rate
        self._cache = KeyValueCache(step.model)
        self._sequences: dict[Hashable, _Sequence] = {}
        self._text_inputs: dict[int, Tensor] = {}  # by slot
        self._previous_events: dict[int, Tensor] = {}

    def add_segment(self, key: Hashable, prepared: PreparedSegment) -> None:
        used_slots = {sequence.slot for sequence in self._sequences.values()}
        self._sequences[key] = _Sequence(
            key=key,
            slot=next(slot for slot in count() if slot not in used_slots),
            phrases=deque(prepared.phrases),
            generator=np.random.default_rng(prepared.seed),
            text_offsets=prepared.text_offsets,
        )

    def remove_segment(self, key: Hashable) -> None:
        if (sequence := self._sequences.pop(key, None)) is not None:
            self._text_inputs.pop(sequence.slot, None)
            self._previous_events.pop(sequence.slot, None)

    def run_step(self, keys: list[Hashable]) -> list[SegmentUpdate]:
        sequences = sorted(map(self._sequences.__getitem__, keys), key=lambda item: item.slot)
        step = self._step
        slots = [sequence.slot for sequence in sequences]
        with step.runtime.inference():
            positions = [sequence.event_count for sequence in sequences]
            inputs = self._build_inputs(sequences)
            hidden_states = step.run_backbone(inputs, self._cache, slots, positions)
            generators = [sequence.generator for sequence in sequences]
            tokens, embeddings = step.sample_event(
                hidden_states,
                draw_quantiles(generators, step.quantile_count, inputs.device),
                self._compute_duration_bias(sequences).to(inputs.device),
                _compute_advance_bias(sequences, inputs.device),
            )
            self._previous_events.update(zip(slots, embeddings.unbind(), strict=True))
            return list(map(self._advance_sequence, sequences, tokens.tolist()))

    def _build_inputs(self, sequences: Sequence[_Sequence]) -> Tensor:
        model = self._step.model
        text_inputs = []
        counters = []
        for sequence in sequences:
            if sequence.event_count == 0:
                encoded_text = self._step.encode_text(sequence.phrases[0].text_ids)
                self._text_inputs[sequence.slot] = encoded_text
                self._previous_events[sequence.slot] = torch.zeros_like(encoded_text[0])
            pointer = min(sequence.pointer, sequence.token_count - 1)
            text_inputs.append(self._text_inputs[sequence.slot][pointer])
            target_count = sequence.limits.event_count
            rate = sequence.token_count / target_count if target_count else self._speaking_rate
            remaining_counts = (sequence.token_count - pointer, target_count - sequence.event_count)
            counters.append((rate, *remaining_counts, target_count))
        rates, token_counts, event_counts, target_counts = torch.tensor(counters).unbind(1)
        features = compute_speaking_rate_features(
            rates, token_counts, event_counts, target_counts > 0
        )
        previous_events = [self._previous_events[sequence.slot] for sequence in sequences]
        return model.build_backbone_input(
            torch.stack(text_inputs), torch.stack(previous_events), features.to(model.device)
        )

    def _compute_duration_bias(self, sequences: Sequence[_Sequence]) -> Tensor:
        limits = [sequence.limits for sequence in sequences]
        frame_counts = [sequence.frame_count for sequence in sequences]
        class_count = self._step.model.sizes.max_duration
        if not any(
            limit.event_count or frame_count + limit.max_duration > limit.frame_count
            for limit, frame_count in zip(limits, frame_counts, strict=True)
        ):
            return _compute_constant_bias(limits[0]._replace(frame_count=NO_LIMIT), class_count)
        event_counts = [sequence.event_count for sequence in sequences]
        return _compute_bias(limits, event_counts, frame_counts, class_count)

    def _advance_sequence(self, sequence: _Sequence, tokens: list[int]) -> SegmentUpdate:
        duration_index, *codes, advance = tokens
        sequence.pointer += advance
        sequence.event_count += 1
        sequence.frame_count += duration_index + 1
        limits = sequence.limits
        spoken_count = min(sequence.pointer, sequence.token_count)
        error = None
        if limits.event_count:
            is_phrase_complete = sequence.event_count == limits.event_count
        else:
            is_phrase_complete = spoken_count == sequence.token_count
            remaining_frame_count = limits.frame_count - sequence.frame_count
            if not is_phrase_complete and remaining_frame_count < limits.min_duration:
                error = TruncationError(
                    f"the model did not finish a phrase within its limit of "
                    f"{limits.frame_count / self._codec.grid:g} s: pass another seed, or seconds"
                )
        text_offsets = sequence.text_offsets
        text_offset = None
        if text_offsets is not None:
            text_offset = text_offsets[sequence.earlier_token_count + spoken_count]
        if is_phrase_complete:
            sequence.earlier_token_count += len(sequence.phrases.popleft().text_ids)
            sequence.pointer = sequence.event_count = sequence.frame_count = 0
        if is_last := error is not None or not sequence.phrases:
            self.remove_segment(sequence.key)
        return SegmentUpdate(
            key=sequence.key,
            events=Events([duration_index + 1], [codes], self._codec),
            text_offset=text_offset,
            is_last=is_last,
            error=error,
        )


def _compute_bias(
    limits: Sequence[DurationLimits],
    event_counts: Sequence[int],
    frame_counts: Sequence[int],
    class_count: int,
) -> Tensor:
    bias = compute_duration_bias(
        torch.tensor(limits), torch.tensor(event_counts), torch.tensor(frame_counts), class_count
    )
    return bias[:, 1:]  # column 0 is for the end marker, which this model does not have


@lru_cache(maxsize=8)
def _compute_constant_bias(limits: DurationLimits, class_count: int) -> Tensor:
    return _compute_bias([limits], [0], [0], class_count)


def _compute_advance_bias(sequences: Sequence[_Sequence], device: torch.device) -> Tensor | None:
    """Constrain the advances to sum to the token count, as durations sum to the frame count.

    Each advance is incremented, since a duration must be positive.
    """
    is_exact = [sequence.limits.event_count > 0 for sequence in sequences]
    if not any(is_exact):
        return None
    limits = [
        DurationLimits(
            frame_count=sequence.token_count + sequence.limits.event_count,
            event_count=sequence.limits.event_count,
            max_duration=MAX_ADVANCE + 1,
            reserved_duration=1,
        )
        for sequence in sequences
    ]
    event_counts = [sequence.event_count for sequence in sequences]
    shifted_pointers = [sequence.pointer + sequence.event_count for sequence in sequences]
    bias = _compute_bias(limits, event_counts, shifted_pointers, MAX_ADVANCE + 1)
    return bias.where(torch.tensor(is_exact)[:, None], 0).to(device)
