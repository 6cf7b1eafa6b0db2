"""The first layers of w2v-BERT 2.0, with the tensor names of its checkpoint."""

from __future__ import annotations

from collections import OrderedDict
from typing import Annotated, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.arithmetic import compute_chunk_length
from rubato_sdk.codecs.rubato.config import Size
from rubato_sdk.codecs.rubato.filter_bank import FEATURE_SIZE, compute_filter_bank
from rubato_sdk.nn.conv import CausalConv1d
from rubato_sdk.nn.linear import Linear

_MAX_QUERY_CHUNK = 256  # bounds the position bias, which is quadratic in the length


class W2vBertConfig(msgspec.Struct, frozen=True):
    """w2v-BERT's `config.json`. A `Literal` is the only supported value."""

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    left_max_position_embeddings: Size = 64
    right_max_position_embeddings: Size = 8
    conv_depthwise_kernel_size: Size = 31
    model_type: Literal["wav2vec2-bert"] | None = None
    feature_projection_input_dim: Literal[160] | None = None
    hidden_act: Literal["swish"] | None = None
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=1e-5, le=1e-5)] | None = None
    position_embeddings_type: Literal["relative_key"] | None = None


def _build_feed_forward(config: W2vBertConfig) -> nn.Module:
    layers = OrderedDict[str, nn.Module](
        intermediate_dense=Linear(config.hidden_size, config.intermediate_size, activation="swish"),
        output_dense=Linear(config.intermediate_size, config.hidden_size),
    )
    return nn.Sequential(layers)


class _SelfAttention(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self._head_count = config.num_attention_heads
        self._max_left = config.left_max_position_embeddings
        self._max_right = config.right_max_position_embeddings
        hidden_size = config.hidden_size
        self.linear_q = Linear(hidden_size, hidden_size)
        self.linear_k = Linear(hidden_size, hidden_size)
        self.linear_v = Linear(hidden_size, hidden_size)
        self.linear_out = Linear(hidden_size, hidden_size)
        distance_count = self._max_left + 1 + self._max_right
        self.distance_embedding = Linear(
            hidden_size // self._head_count, distance_count, bias=False
        )

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        batch_size, sequence_length, _ = x.shape
        queries, keys, values = (
            layer(x).view(batch_size, sequence_length, self._head_count, -1)
            for layer in (self.linear_q, self.linear_k, self.linear_v)
        )
        distance_scores = self.distance_embedding(queries) / queries.shape[-1] ** 0.5
        queries, keys, values, distance_scores = (
            tensor.transpose(1, 2) for tensor in (queries, keys, values, distance_scores)
        )
        outputs = []
        chunk_length = compute_chunk_length(sequence_length, _MAX_QUERY_CHUNK)
        for start in range(0, sequence_length, chunk_length):
            chunk = slice(start, start + chunk_length)
            bias = self._build_position_bias(distance_scores[:, :, chunk], start, sequence_length)
            bias = bias.contiguous() if key_mask is None else bias + key_mask
            output = F.scaled_dot_product_attention(queries[:, :, chunk], keys, values, bias)
            outputs.append(output.transpose(1, 2))
        projected: Tensor = self.linear_out(torch.cat(outputs, 1).flatten(2))
        return projected

    def _build_position_bias(
        self, scores: Tensor, first_query_index: int, key_count: int
    ) -> Tensor:
        """Index `scores` `[batch, heads, queries, distances]` by key instead of by distance."""
        left_padding = max(first_query_index + scores.shape[2] - 1 - self._max_left, 0)
        right_padding = max(key_count - 1 - first_query_index - self._max_right, 0)
        far_left = scores[..., :1].expand(-1, -1, -1, left_padding)
        far_right = scores[..., -1:].expand(-1, -1, -1, right_padding)
        padded = torch.cat([far_left, scores, far_right], -1).contiguous()
        # Each query's row starts one column to the left of the previous query's.
        strides = (*padded.stride()[:2], padded.shape[3] - 1, 1)
        offset = left_padding + self._max_left - first_query_index
        return padded.as_strided((*padded.shape[:3], key_count), strides, offset)


class _ConvolutionModule(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.layer_norm = nn.LayerNorm(hidden_size)
        self.pointwise_conv1 = CausalConv1d(hidden_size, 2 * hidden_size, 1, bias=False)
        self.depthwise_conv = CausalConv1d(
            hidden_size,
            hidden_size,
            config.conv_depthwise_kernel_size,
            groups=hidden_size,
            bias=False,
        )
        self.depthwise_layer_norm = nn.LayerNorm(hidden_size)
        self.pointwise_conv2 = CausalConv1d(hidden_size, hidden_size, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.depthwise_conv(F.glu(self.pointwise_conv1(self.layer_norm(x))))
        output: Tensor = self.pointwise_conv2(F.silu(self.depthwise_layer_norm(x)))
        return output


class _ConformerLayer(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.ffn1_layer_norm = nn.LayerNorm(config.hidden_size)
        self.ffn1 = _build_feed_forward(config)
        self.self_attn_layer_norm = nn.LayerNorm(config.hidden_size)
        self.self_attn = _SelfAttention(config)
        self.conv_module = _ConvolutionModule(config)
        self.ffn2_layer_norm = nn.LayerNorm(config.hidden_size)
        self.ffn2 = _build_feed_forward(config)
        self.final_layer_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        x = x.add(self.ffn1(self.ffn1_layer_norm(x)), alpha=0.5)
        x = x + self.self_attn(self.self_attn_layer_norm(x), key_mask)
        x = x + self.conv_module(x)
        output: Tensor = self.final_layer_norm(x.add(self.ffn2(self.ffn2_layer_norm(x)), alpha=0.5))
        return output


class W2vBert(nn.Module):
    """Maps filter banks `[batch, T, 160]` to `[batch, T, hidden_size]`."""

    def __init__(self, config: W2vBertConfig, layer_count: int) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.feature_projection = nn.Sequential(
            OrderedDict[str, nn.Module](
                layer_norm=nn.LayerNorm(FEATURE_SIZE),
                projection=Linear(FEATURE_SIZE, config.hidden_size),
            )
        )
        self.layers = nn.ModuleList(_ConformerLayer(config) for _ in range(layer_count))

    def extract_features(
        self, audio: Tensor, frame_counts: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Map `audio` `[batch, T * 320]` to `[batch, T, hidden_size]`, computed in `dtype`."""
        features: Tensor = self(compute_filter_bank(audio, frame_counts).to(dtype), frame_counts)
        return features

    def forward(self, x: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        key_mask = None
        if frame_counts is not None:  # the convolutions are causal, so only attention sees padding
            positions = torch.arange(x.shape[1], device=x.device)
            is_padding = positions >= frame_counts[:, None, None, None]
            key_mask = x.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)
        hidden_states: Tensor = self.feature_projection(x)
        for layer in self.layers:
            hidden_states = layer(hidden_states, key_mask)
        return hidden_states
