"""The transformer that Mimi has on each side of its quantizer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rubato_sdk.codecs.mimi.config import MimiConfig
from rubato_sdk.nn.attention import AttentionConfig, AttentionContext
from rubato_sdk.nn.linear import Linear, add_projection
from rubato_sdk.nn.state import Step
from rubato_sdk.runtime.optimization import InferenceOptimizable


class _SelfAttention(InferenceOptimizable):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        inner_size = config.num_attention_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, inner_size, bias=False)
        self.k_proj = Linear(config.hidden_size, inner_size, bias=False)
        self.v_proj = Linear(config.hidden_size, inner_size, bias=False)
        self.o_proj = Linear(inner_size, config.hidden_size, bias=False)
        self.fused_qkv: Linear | None = None

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        weights = [self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]
        self.fused_qkv = Linear.from_weight(torch.cat(weights))
        del self.q_proj, self.k_proj, self.v_proj

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Return the input of `o_proj`."""
        if self.fused_qkv is None:
            qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        else:
            qkv = self.fused_qkv(x)
        return context.attend(qkv, self)


class _Mlp(nn.Module):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.fc1 = Linear(
            config.hidden_size, config.intermediate_size, bias=False, activation="gelu"
        )
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, bias=False)


class _LayerScale(nn.Module):
    """Adds the last projection of a residual branch, scaled by channel."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((hidden_size,), 0.01))
        self._is_folded = False

    def fold_into(self, projection: Linear) -> None:
        projection.weight = nn.Parameter(projection.weight * self.scale[:, None])
        self._is_folded = True

    def forward(self, x: Tensor, projection: nn.Module, branch: Tensor) -> Tensor:
        if self._is_folded:
            return add_projection(x, projection, branch)
        return torch.addcmul(x, self.scale, projection(branch))


class _TransformerLayer(InferenceOptimizable):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.self_attn = _SelfAttention(config)
        self.self_attn_layer_scale = _LayerScale(config.hidden_size)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.mlp = _Mlp(config)
        self.mlp_layer_scale = _LayerScale(config.hidden_size)

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self.self_attn_layer_scale.fold_into(self.self_attn.o_proj)
        self.mlp_layer_scale.fold_into(self.mlp.fc2)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), context)
        x = self.self_attn_layer_scale(x, self.self_attn.o_proj, attended)
        hidden_states = self.mlp.fc1(self.post_attention_layernorm(x))
        output: Tensor = self.mlp_layer_scale(x, self.mlp.fc2, hidden_states)
        return output


class Transformer(nn.Module):
    """Maps `[batch, time, hidden_size]` to the same shape. Inference may overwrite the input."""

    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _TransformerLayer(config) for _ in range(config.num_hidden_layers)
        )
        self._attention_config = AttentionConfig(
            head_count=config.num_attention_heads,
            head_size=config.head_dim,
            window=config.sliding_window,
            interleaved=False,
            theta=config.rope_theta,
        )

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        context = AttentionContext(self._attention_config, x, step)
        x = context.packer.pack(x)
        for layer in self.layers:
            x = layer(x, context)
        return context.packer.unpack(x)
