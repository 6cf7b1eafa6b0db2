"""`StackedModel.generate`: transformers' generation interface, with flat ids in and out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rubato_sdk.arrays import IntArray, to_int64
from rubato_sdk.errors import InputError
from rubato_sdk.lm.context_length import get_context_length
from rubato_sdk.lm.examples import convert_to_layout
from rubato_sdk.lm.logits_processor import Grammar
from rubato_sdk.lm.sampling import SamplingSettings, draw_quantiles, sample_tokens
from rubato_sdk.lm.stacked_depth import DepthTransformer, EventPredictor, get_id_range, run_backbone
from rubato_sdk.lm.step_batch import create_step_batch
from rubato_sdk.runtime.device import copy_to_device
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_int, validate_seed

Callback = Callable[[Tensor, Any], Tensor]
_NEUTRAL_OPTIONS = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "use_cache": True,
}
_TRANSFORMERS_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0}


@torch.no_grad()
def generate_ids(
    backbone: Any,
    transformer: DepthTransformer,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    *,
    max_new_tokens: int | None = None,
    logits_processor: Sequence[Callback] | None = None,
    stopping_criteria: Sequence[Callback] | None = None,
    streamer: Any = None,
    num_return_sequences: int = 1,
    seed: int | Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Validate the arguments of `StackedModel.generate`, and run it."""
    vocabulary = transformer.vocabulary
    max_new_tokens = validate_int(max_new_tokens, "max_new_tokens", 1, 1 << 40)
    repeat_count = validate_int(num_return_sequences, "num_return_sequences", 1, 1 << 20)
    settings, eos_ids, pad_id = _resolve_options(options, backbone.generation_config, vocabulary)
    prompts = _split_prompts(input_ids, attention_mask, vocabulary)
    prompts = [prompt for prompt in prompts for _ in range(repeat_count)]
    context_length = get_context_length(backbone.config)
    _check_context(prompts, logits_processor or (), context_length, vocabulary)
    generation = _Generation(
        backbone,
        transformer,
        input_ids.to(backbone.device).repeat_interleave(repeat_count, 0),
        prompts,
        generators=_create_generators(seed, len(prompts)),
        settings=settings,
        processors=logits_processor or (),
        pad_id=pad_id,
    )
    if streamer is not None:
        streamer.put(generation.ids.cpu())
    step_counts = np.array([len(prompt) for prompt in prompts])
    while generation.is_active.any():
        for new_ids in generation.run_step():
            if streamer is not None:
                streamer.put(torch.from_numpy(new_ids))
            is_finished = np.isin(new_ids, eos_ids) | (generation.token_counts >= max_new_tokens)
            for criterion in stopping_criteria or ():
                is_finished |= torch.as_tensor(criterion(generation.ids, None)).cpu().numpy()
            generation.finish_sequences(is_finished & generation.has_appended)
        step_counts += 1
        generation.finish_sequences(step_counts >= context_length)
    if streamer is not None:
        streamer.end()
    return generation.align_prompts()


class _Generation:
    """The state of one `generate` call. Its NumPy arrays are `[batch]`.

    A step is one event, or one text id or marker. If a batch has both, the sequences with a text id
    shift right during the others' events, so that `ids` is always a left-padded batch.
    """

    def __init__(
        self,
        backbone: Any,
        transformer: DepthTransformer,
        ids: Tensor,
        prompts: list[IntArray],
        *,
        generators: list[np.random.Generator],
        settings: SamplingSettings,
        processors: Sequence[Callback],
        pad_id: int,
    ) -> None:
        self._backbone = backbone
        self._transformer = transformer
        self._vocabulary = vocabulary = transformer.vocabulary
        self._generators = generators
        self._settings = settings
        self._processors = processors
        self._pad_id = pad_id
        self._vocab_size = backbone.config.get_text_config(decoder=True).vocab_size
        self._steps = create_step_batch(backbone)
        self._next_inputs = [copy_to_device(prompt, ids.device) for prompt in prompts]
        self._is_in_speech = np.array([_is_in_speech(prompt, vocabulary) for prompt in prompts])
        self._shift_counts = np.zeros(len(ids), np.int64)
        self.ids = ids
        self.token_counts = np.zeros(len(ids), np.int64)
        self.is_active = np.ones(len(ids), bool)
        self.has_appended = np.zeros(len(ids), bool)

    def run_step(self) -> Iterator[IntArray]:
        """Advance the active sequences by one step, and yield the ids of each token position."""
        vocabulary = self._vocabulary
        device = self.ids.device
        active_indices = np.flatnonzero(self.is_active)
        rows = copy_to_device(active_indices, device)
        is_in_speech = self._is_in_speech[active_indices]
        inputs: dict[Hashable, Tensor] = {
            index: self._next_inputs[index] for index in active_indices.tolist()
        }
        has_text = not is_in_speech.all()
        features = self._steps.run_step(
            inputs, partial(run_backbone, self._backbone, self._transformer, has_logits=has_text)
        )
        hidden_states, text_logits = features.tensor_split([self._transformer.embedding_size], 1)
        predictor = EventPredictor(self._transformer, hidden_states)
        generators = [self._generators[index] for index in active_indices]
        quantiles = draw_quantiles(generators, vocabulary.tokens_per_event, device)

        id_range = get_id_range(vocabulary, 0)
        scores = self._expand_logits(predictor.predict_first_token(), id_range)
        if has_text:
            text_logits[:, vocabulary.end_id : vocabulary.offset + vocabulary.size] = -torch.inf
            scores = scores.where(copy_to_device(is_in_speech[:, None], device), text_logits)
            id_range = slice(0, self._vocab_size)
        step_ids = [self._sample_ids(scores, rows, id_range, quantiles[:, 0])]
        first_ids = self._append_ids(step_ids[0], rows, self.is_active.copy())
        is_event = vocabulary.is_event_id(first_ids)
        self._is_in_speech = is_event | (first_ids == vocabulary.start_id)
        yield first_ids

        for token_position in range(1, vocabulary.tokens_per_event):
            if not (self.is_active & is_event).any():
                break
            id_range = get_id_range(vocabulary, token_position)
            scores = self._expand_logits(predictor.predict_next_token(step_ids[-1]), id_range)
            step_ids.append(self._sample_ids(scores, rows, id_range, quantiles[:, token_position]))
            yield self._append_ids(step_ids[-1], rows, self.is_active & is_event)
        step_inputs = F.pad(
            torch.stack(step_ids, 1), (0, vocabulary.tokens_per_event - len(step_ids))
        )
        for index, step_input in zip(active_indices, step_inputs, strict=True):
            self._next_inputs[index] = step_input[None]

    def finish_sequences(self, mask: NDArray[np.bool_]) -> None:
        """Stop the sequences in `mask`, and free their state."""
        for index in np.flatnonzero(mask & self.is_active).tolist():
            self._steps.remove_sequence(index)
        self.is_active &= ~mask

    def align_prompts(self) -> Tensor:
        """Return `ids` with every prompt at its original columns, and padding on the right."""
        sequences = [ids[shift:] for ids, shift in zip(self.ids, self._shift_counts, strict=True)]
        return pad_sequence(sequences, batch_first=True, padding_value=self._pad_id)

    def _expand_logits(self, logits: Tensor, id_range: slice) -> Tensor:
        padding = (id_range.start, self._vocab_size - id_range.stop)
        return F.pad(logits.float(), padding, value=-torch.inf)

    def _sample_ids(
        self, scores: Tensor, rows: Tensor, id_range: slice, quantiles: Tensor
    ) -> Tensor:
        """Sample from the `scores` of `rows`. The processors always get the whole batch."""
        if len(rows) < len(self.ids):
            scores = scores.new_zeros(len(self.ids), self._vocab_size).index_copy_(0, rows, scores)
        for processor in self._processors:
            scores = processor(self.ids, scores)
        classes = sample_tokens(scores[rows, id_range], quantiles, self._settings)
        ids: Tensor = classes + id_range.start
        return ids

    def _append_ids(self, ids: Tensor, rows: Tensor, mask: NDArray[np.bool_]) -> IntArray:
        """Append the `ids` of `rows` to the sequences in `mask`, and return the new column."""
        device = self.ids.device
        column = self.ids.new_empty(len(self.ids)).index_copy_(0, rows, ids)
        column.masked_fill_(copy_to_device(~mask, device), self._pad_id)
        self.ids = torch.cat([self.ids, column[:, None]], 1)
        if (is_shifted := self.is_active & ~mask).any():
            shifted_rows = copy_to_device(np.flatnonzero(is_shifted), device)
            self.ids[shifted_rows] = self.ids[shifted_rows].roll(1, 1)
            self._shift_counts += is_shifted
        self.token_counts += mask
        self.has_appended = mask
        return column.cpu().numpy()


def _resolve_options(
    options: dict[str, Any], generation_config: Any, vocabulary: Vocabulary
) -> tuple[SamplingSettings, IntArray, int]:
    """Return the sampling settings, the ids that end a sequence, and the padding id."""
    values: dict[str, Any] = _TRANSFORMERS_DEFAULTS | {
        "eos_token_id": vocabulary.end_id,
        "pad_token_id": vocabulary.end_id,
    }
    for name, value in options.items():
        if name not in values and value not in (None, _NEUTRAL_OPTIONS.get(name)):
            raise InputError(
                f"StackedModel.generate does not support {name}={value!r}: use "
                f"{', '.join(values)} or logits_processor"
            )
    for name in values:
        candidates = (options.get(name), getattr(generation_config, name, None), values[name])
        values[name] = next(value for value in candidates if value is not None)
    settings = SamplingSettings(temperature=1, top_k=1)
    if values["do_sample"]:
        settings = SamplingSettings(
            temperature=values["temperature"], top_k=values["top_k"], top_p=values["top_p"]
        )
    return settings, to_int64(values["eos_token_id"], "eos_token_id"), int(values["pad_token_id"])


def _create_generators(seed: int | Sequence[int] | None, count: int) -> list[np.random.Generator]:
    seeds = torch.randint(1 << 62, (count,)) if seed is None else np.array(seed, object).ravel()
    if len(seeds) != count:
        raise InputError(f"seed must have one value for each of {count} sequences; got {seed!r}")
    return [np.random.default_rng(validate_seed(value)) for value in seeds.tolist()]


def _split_prompts(
    input_ids: Tensor, attention_mask: Tensor | None, vocabulary: Vocabulary
) -> list[IntArray]:
    """Return each of the flat prompts without its padding, as `[length, tokens_per_event]`."""
    ids = to_int64(input_ids, "input_ids")
    mask = (
        np.ones_like(ids)
        if attention_mask is None
        else to_int64(attention_mask.long(), "attention_mask")
    )
    if ids.ndim != 2 or not ids.size or mask.shape != ids.shape or not mask[:, -1].all():
        raise InputError(
            "input_ids and attention_mask must be [batch, prompt_length], padded on the left; got "
            f"{list(ids.shape)} and {list(mask.shape)}"
        )
    prompts = [row[row_mask != 0] for row, row_mask in zip(ids, mask, strict=True)]
    for index, prompt in enumerate(prompts):
        if vocabulary.is_event_id(prompt).sum() % vocabulary.tokens_per_event:
            raise InputError(f"prompt {index} has an incomplete event: pass whole events")
    return [convert_to_layout(prompt, vocabulary, "stacked") for prompt in prompts]


def _is_in_speech(prompt: IntArray, vocabulary: Vocabulary) -> bool:
    first_ids = prompt[:, 0]
    markers = first_ids[np.isin(first_ids, (vocabulary.start_id, vocabulary.end_id))]
    return len(markers) > 0 and bool(markers[-1] == vocabulary.start_id)


def _check_context(
    prompts: list[IntArray],
    processors: Sequence[Callback],
    context_length: int,
    vocabulary: Vocabulary,
) -> None:
    """Raise `InputError` unless each prompt leaves room for one step, or for its exact length."""
    grammars = [processor for processor in processors if isinstance(processor, Grammar)]
    for index, prompt in enumerate(prompts):
        new_step_count = 1
        for grammar in grammars:
            event_count = grammar.limits[index * len(grammar.limits) // len(prompts)].event_count
            # Events after the prompt's start marker are part of the exact length.
            prompt_event_count = int(vocabulary.is_event_id(prompt[::-1, 0]).argmin())
            new_step_count = max(new_step_count, event_count - prompt_event_count + 1)
        if len(prompt) + new_step_count > context_length:
            raise InputError(
                f"prompt length ({len(prompt)}) + new steps ({new_step_count}) exceeds the model's "
                f"context ({context_length})"
            )
