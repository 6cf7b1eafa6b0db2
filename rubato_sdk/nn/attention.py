"""Causal sliding-window self-attention, with rotary positions and a ring-buffer KV cache."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arithmetic import round_up
from rubato_sdk.nn.state import SequencePacker, Step

_MASK_ALIGNMENT = 16  # CUDA would otherwise pad a copy of the mask in every layer


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """`window` is the number of keys that a query attends to, including its own.

    Rotary pairs are adjacent channels if `interleaved`, or else one from each half of a head.
    """

    head_count: int
    head_size: int
    window: int
    interleaved: bool
    theta: float = 10000.0


class AttentionContext:
    """One step's positions and mask, computed once and shared by all layers of a transformer."""

    def __init__(self, config: AttentionConfig, x: Tensor, step: Step | None) -> None:
        self._config = config
        self._step = step
        self._active_ranges = step.find_active_ranges(x) if step else None
        self.packer = SequencePacker(x, step)
        if step is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
            distances = positions[:, :, None] - positions[:, None]
            mask = _build_mask((distances >= 0) & (distances < config.window), x.dtype)
        else:
            positions, mask = self._advance_cache(step, x)
        self._mask = mask[:, None]
        frequencies, phases = _build_rotary_tables(config, x.device)
        angles = torch.addcmul(phases, positions[..., None, None, None, None], frequencies)
        self._rotary_factors = angles.cos_().to(x.dtype)

    def _advance_cache(self, step: Step, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries' stream positions, and their mask `[batch, time, cache entries]`."""
        config = self._config
        sequence_length = x.shape[1]
        max_step_length = step.state.max_step_length
        if step.length > max_step_length:
            raise ValueError(
                f"step.length ({step.length}) exceeds max_step_length ({max_step_length})"
            )
        # With this capacity, padding only overwrites keys that have left the window.
        capacity = config.window + max_step_length * sequence_length // step.length - 1
        self._cache_size = cache_size = round_up(capacity, _MASK_ALIGNMENT)
        indices, mask_table = _build_cache_tables(config.window, cache_size, x.dtype, x.device)
        past_lengths = step.get_state_buffer(config, indices, 1)
        positions = past_lengths + indices[:sequence_length]
        valid_lengths, factor = step.factorize_valid_lengths(sequence_length)
        if valid_lengths is None:
            past_lengths += sequence_length
        else:
            past_lengths.add_(valid_lengths[:, None], alpha=factor)
        cache_indices = positions % cache_size
        self._cache_index = cache_indices[:, None, None, :, None].expand(
            -1, 2, config.head_count, -1, config.head_size
        )
        if step.allows_dynamic_shapes(x):
            mask_table = mask_table[:, : int(positions.max()) + 1]
        return positions, mask_table[positions.minimum(cache_indices + cache_size)]

    def attend(self, qkv: Tensor, cache_key: Hashable) -> Tensor:
        """Map packed `[batch, time, 3 * hidden]` to packed `[batch, time, hidden]`.

        `cache_key` identifies the calling layer's KV cache in the stream state.
        """
        config = self._config
        qkv = self._apply_rotary_embedding(self.packer.unpack(qkv)).permute(0, 2, 3, 1, 4)
        keys_values = qkv[:, 1:]
        if self._step is not None:
            cache_shape = (2, config.head_count, self._cache_size, config.head_size)
            kv_cache = self._step.get_state_buffer(cache_key, qkv, *cache_shape)
            kv_cache.scatter_(3, self._cache_index, keys_values)
            keys_values = kv_cache[:, :, :, : self._mask.shape[-1]]
        operands = (qkv[:, 0], *keys_values.unbind(1), self._mask)
        if self._active_ranges is None:
            output = F.scaled_dot_product_attention(*operands)  # type: ignore[arg-type]
        else:  # reading the caches of idle slots would dominate the time
            output = torch.zeros_like(operands[0])
            for active_range in self._active_ranges:
                queries, keys, values, mask = (operand[active_range] for operand in operands)
                output[active_range] = F.scaled_dot_product_attention(queries, keys, values, mask)
        return self.packer.pack(output.transpose(1, 2).flatten(2))

    def _apply_rotary_embedding(self, qkv: Tensor) -> Tensor:
        """Multiply each channel pair by a 2x2 matrix, giving `[batch, time, 3, heads, size]`."""
        config = self._config
        pairs = qkv.view(*qkv.shape[:2], 3, config.head_count, 2, 1, -1)
        if config.interleaved:
            pairs = qkv.view(*qkv.shape[:2], 3, config.head_count, -1, 1, 2).transpose(4, 6)
        first, second = pairs.unbind(4)
        first_factors, second_factors = self._rotary_factors[:, :, :, None].unbind(4)
        rotated = (first * first_factors).addcmul_(second, second_factors)
        return (rotated.transpose(4, 5) if config.interleaved else rotated).flatten(4)


def _build_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_visible, 0, -torch.inf).to(dtype)


@cache
def _build_cache_tables(
    window: int, cache_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the positions of the first two turns of a ring buffer, and each one's mask.

    Later turns have the masks of the second.
    """
    with torch.inference_mode(False):  # the cached tensors may be used in training too
        positions = torch.arange(2 * cache_size, device=device)
        distances = (positions[:, None] - positions[:cache_size]) % cache_size
        is_visible = (distances < window) & (distances <= positions[:, None])
        return positions, _build_mask(is_visible, dtype)


@cache
def _build_rotary_tables(config: AttentionConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return frequencies and phases, `[3, 2, 2, pairs]`, whose cosines are rotation matrices.

    The axes are query, key or value; the pair's input; and its output. Values have frequency 0.
    """
    # Float32 angles would lose precision in a stream that lasts hours.
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    frequencies = np.reshape([1, 1, 0], (3, 1, 1, 1)) * config.theta**-exponents
    phases = np.array([[0, -1], [1, 0]])[..., None] * np.pi / 2
    with torch.inference_mode(False):
        return torch.tensor(frequencies, device=device), torch.tensor(phases, device=device)
