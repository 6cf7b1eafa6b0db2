"""One generation step of an `EventModel`, for any set of slots of a KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arithmetic import next_power_of_two
from rubato_sdk.lm.sampling import sample_categorical
from rubato_sdk.nn.linear import Linear
from rubato_sdk.runtime.device import Runtime, copy_to_device
from rubato_sdk.runtime.optimization import optimize_for_inference
from rubato_sdk.tts.fused_layers import FusedHead, FusedTransformer
from rubato_sdk.tts.model import EventModel, apply_convolutions

# With a small model, higher temperatures add audible noise instead of variation.
TIMING_TEMPERATURE = 0.3
CODE_TEMPERATURE = 0.25
_MIN_CACHE_LENGTH = 128


class KeyValueCache:
    """The backbone's keys and values, by slot. It grows with the slots and positions in use."""

    def __init__(self, model: EventModel) -> None:
        sizes = model.sizes
        self.keys_values = model.code_keys.new_zeros(
            sizes.layers, 0, 2, sizes.heads, 0, sizes.width // sizes.heads
        )
        """`[layers, slots, 2, heads, positions, head_size]`."""

    def reserve(self, slot_count: int, length: int) -> None:
        """Grow the cache to at least `slot_count` slots of `length` positions."""
        _, old_slot_count, _, _, old_length, _ = self.keys_values.shape
        if slot_count <= old_slot_count and length <= old_length:
            return
        slot_count = max(next_power_of_two(slot_count), old_slot_count)
        length = max(next_power_of_two(length), old_length, _MIN_CACHE_LENGTH)
        padding = (0, 0, 0, length - old_length, 0, 0, 0, 0, 0, slot_count - old_slot_count)
        self.keys_values = F.pad(self.keys_values, padding)


class EventStep:
    """The inference form of `model`. With `fixed_duration`, durations are not sampled."""

    def __init__(self, model: EventModel, fixed_duration: int | None) -> None:
        self.model = model
        self.runtime = Runtime(model.device, torch.float32)
        self._fixed_duration = fixed_duration
        self.quantile_count = model.depth + (2 if fixed_duration is None else 1)
        """The random numbers that one event consumes."""
        head_count = model.sizes.heads
        temperatures = [TIMING_TEMPERATURE, *[CODE_TEMPERATURE] * model.depth, TIMING_TEMPERATURE]
        with self.runtime.inference():
            self._convolutions = [
                optimize_for_inference(Linear.from_weight(layer.weight, layer.bias))
                for layer in model.text.neighbours.modules()
                if isinstance(layer, torch.nn.Linear)
            ]
            self._encoder = optimize_for_inference(FusedTransformer(model.text.layers, head_count))
            self._backbone = optimize_for_inference(FusedTransformer(model.backbone, head_count))
            self.head = optimize_for_inference(FusedHead(model.head, model.code_keys, temperatures))
            codes = torch.arange(model.code_keys.shape[1], device=model.device)
            self._embedding_tables = [
                model.durations.weight.detach(),
                *(model.embed_tokens(codebook + 1, codes) for codebook in range(model.depth)),
            ]

    def encode_text(self, text_ids: Sequence[int]) -> Tensor:
        """Return the backbone's text input for each pointer, `[tokens, hidden_size]`."""
        model = self.model

        def attend(_: int, projected: Tensor) -> Tensor:
            queries, keys, values = projected[None].permute(2, 0, 3, 1, 4).unbind()
            return F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)

        x = model.text.embedding(copy_to_device([text_ids], model.device))
        x = apply_convolutions(self._convolutions, x, None)
        pointers = torch.arange(len(text_ids), device=model.device)
        return model.read_text(self._encoder(x[0], pointers, attend)[None], pointers[None])[0]

    def run_backbone(
        self, x: Tensor, cache: KeyValueCache, slots: Sequence[int], positions: Sequence[int]
    ) -> Tensor:
        """Map `x` `[batch, hidden_size]` to hidden states. `slots` must be in ascending order."""
        length = max(positions) + 1
        cache.reserve(slots[-1] + 1, length)
        slot_indices, position_indices = copy_to_device([slots, positions], x.device).unbind()
        is_contiguous = slots[-1] - slots[0] + 1 == len(slots)
        mask = None
        if min(positions) + 1 < length:
            is_masked = torch.arange(length, device=x.device) > position_indices[:, None]
            mask = torch.where(is_masked, -torch.inf, 0.0)[:, None, None].to(x.dtype)

        def attend(layer_index: int, projected: Tensor) -> Tensor:
            layer_cache = cache.keys_values[layer_index, :, :, :, :length]
            layer_cache[slot_indices, :, :, position_indices] = projected[:, 1:]
            if is_contiguous:
                keys, values = layer_cache[slots[0] : slots[-1] + 1].unbind(1)
            else:
                keys, values = layer_cache.index_select(0, slot_indices).unbind(1)
            return F.scaled_dot_product_attention(projected[:, 0, :, None], keys, values, mask)

        hidden_states: Tensor = self._backbone(x, position_indices, attend)
        return hidden_states

    def sample_event(
        self,
        hidden_states: Tensor,
        quantiles: Tensor,
        duration_bias: Tensor,
        advance_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens `[batch, depth + 2]`, and their embedding `[batch, hidden_size]`.

        The tokens are the duration minus 1, the codes and the advance. `quantiles` is
        `[batch, quantile_count]`, and the biases are added to the logits after the temperature.
        """
        depth = self.model.depth
        columns = iter(quantiles.unbind(1))
        if self._fixed_duration is None:
            tokens = [
                sample_categorical(self.head(hidden_states, 0) + duration_bias, next(columns))
            ]
        else:
            tokens = [torch.full_like(quantiles[:, 0], self._fixed_duration - 1, dtype=torch.long)]
        embedding = self._embedding_tables[0].index_select(0, tokens[0])
        for token_position in range(1, depth + 1):
            logits = self.head(hidden_states + embedding, token_position)
            tokens.append(sample_categorical(logits, next(columns)))
            embedding += self._embedding_tables[token_position].index_select(0, tokens[-1])
        logits = self.head(hidden_states + embedding, depth + 1)
        if advance_bias is not None:
            logits += advance_bias
        tokens.append(sample_categorical(logits, next(columns)))
        return torch.stack(tokens, 1), embedding
