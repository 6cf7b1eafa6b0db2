"""The inference form of an `EventModel`'s layers.

A step of this small model is bound by the number of operator calls and by reading the weights, so
adjacent linear maps are fused, and their weights can be packed by `optimize_for_inference`. Layers
are called by `forward`, which omits the overhead of a module call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.lm.depth_head import DepthHead
from rubato_sdk.nn.linear import Linear

AttentionFunction = Callable[[int, Tensor], Tensor]
"""Maps a layer index and `[rows, 3, heads, head_size]` to the attention's output `[rows, ...]`."""


def _fuse_linear(weight: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor | None) -> Linear:
    """Return a linear layer that includes the `gain` and `shift` of the norm before it."""
    if shift is not None:
        bias = F.linear(shift, weight, bias)
    return Linear.from_weight(weight * gain, bias)


def _normalize_rows(x: Tensor) -> Tensor:
    return torch.layer_norm(x, x.shape[-1:])


def _compute_gain(norm: Any) -> Tensor:
    """Return the gain of an x-transformers `LayerNorm`, which stores it minus 1."""
    gain: Tensor = norm.gamma + float(norm.unit_offset)
    return gain


class _FeedForward(nn.Module):
    """A residual block with a norm, whose parameters are `gain` and `shift`."""

    def __init__(
        self, expansion: nn.Linear, projection: nn.Linear, gain: Tensor, shift: Tensor | None
    ) -> None:
        super().__init__()
        self.expansion = _fuse_linear(expansion.weight, expansion.bias, gain, shift)
        self.expansion.activation = "gelu"
        self.projection = Linear.from_weight(projection.weight, projection.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.projection.forward(self.expansion.forward(_normalize_rows(x)))


class _TransformerLayer(nn.Module):
    def __init__(self, attention_block: Any, feed_forward_block: Any) -> None:
        super().__init__()
        norms, attention, _ = attention_block
        weight = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
        self.query_key_value = _fuse_linear(weight, None, _compute_gain(norms[0]), None)
        self.output = Linear.from_weight(attention.to_out.weight)
        norms, feed_forward, _ = feed_forward_block
        self.feed_forward = _FeedForward(
            feed_forward.ff[0][0], feed_forward.ff[2], _compute_gain(norms[0]), None
        )


class FusedTransformer(nn.Module):
    """An x-transformers `Encoder` or `Decoder`, whose caller supplies the attention."""

    final_gain: Tensor
    frequencies: Tensor

    def __init__(self, transformer: Any, head_count: int) -> None:
        super().__init__()
        blocks = list(transformer.layers)
        self._layers = list(map(_TransformerLayer, blocks[::2], blocks[1::2]))
        self.layers = nn.ModuleList(self._layers)
        self._head_count = head_count
        self.register_buffer("final_gain", _compute_gain(transformer.final_norm))
        # Only the first channels of a head are rotated.
        frequencies = transformer.rotary_pos_emb.inv_freq
        pair_count = len(self.final_gain) // head_count // 2
        self.register_buffer("frequencies", F.pad(frequencies, (0, pair_count - len(frequencies))))

    def forward(self, x: Tensor, positions: Tensor, attend: AttentionFunction) -> Tensor:
        """Map `x` `[rows, hidden_size]`, at `positions` `[rows]`, to hidden states."""
        angles = positions[:, None, None, None] * self.frequencies
        rotations = torch.polar(torch.ones_like(angles), angles)
        for layer_index, layer in enumerate(self._layers):
            projected = layer.query_key_value.forward(_normalize_rows(x))
            projected = projected.view(len(x), 3, self._head_count, -1)
            projected[:, :2].view(torch.complex64).mul_(rotations)
            attended = attend(layer_index, projected).reshape(x.shape)
            x = layer.feed_forward.forward(x + layer.output.forward(attended))
        return _normalize_rows(x) * self.final_gain


class FusedHead(nn.Module):
    """A `DepthHead` without attention, whose logits are divided by `temperatures`.

    There is one temperature for each token position. Each codebook's queries and `code_keys` are
    multiplied into one matrix.
    """

    def __init__(self, head: DepthHead, code_keys: Tensor, temperatures: list[float]) -> None:
        super().__init__()
        blocks: list[Any] = list(head.blocks)
        self._blocks = [
            _FeedForward(expansion, projection, norm.weight, norm.bias)
            for norm, expansion, _, projection in blocks
        ]
        queries: list[Any] = list(head.queries)
        code_outputs = [
            (keys @ query.weight, keys @ query.bias + bias)
            for query, keys, bias in zip(queries, code_keys, head.code_bias, strict=True)
        ]
        outputs = [
            (head.duration.weight, head.duration.bias),
            *code_outputs,
            (head.advance.weight, head.advance.bias),
        ]
        self._outputs = [
            _fuse_linear(weight / temperature, bias / temperature, head.norm.weight, head.norm.bias)
            for (weight, bias), temperature in zip(outputs, temperatures, strict=True)
        ]
        self.layers = nn.ModuleList([*self._blocks, *self._outputs])
        self._position_embeddings = head.slots.detach().unbind()

    def forward(self, x: Tensor, token_position: int) -> Tensor:
        """Map `x` `[batch, hidden_size]` to the logits at `token_position`."""
        x = x + self._position_embeddings[token_position]
        for block in self._blocks:
            x = block.forward(x)
        return self._outputs[token_position].forward(_normalize_rows(x))
