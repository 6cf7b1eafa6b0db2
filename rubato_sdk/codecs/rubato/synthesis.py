"""The decoder's causal networks: a transformer over frames, an upsampler and an iSTFT head."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.codecs.rubato.config import DecoderConfig, RubatoConfig
from rubato_sdk.codecs.rubato.quantizer import RubatoQuantizer
from rubato_sdk.nn.activations import Snake
from rubato_sdk.nn.attention import AttentionConfig, AttentionContext
from rubato_sdk.nn.conv import CausalConv1d, CausalConvTranspose1d
from rubato_sdk.nn.linear import Linear, add_projection
from rubato_sdk.nn.spectral import InverseStft
from rubato_sdk.nn.state import Step
from rubato_sdk.runtime.checkpoint import use_parametrization_names
from rubato_sdk.runtime.optimization import InferenceOptimizable
from rubato_sdk.spec import RUBATO

_NORM_EPSILON = 1e-6
_UPSAMPLER_KERNEL_SIZE = 3
_MAX_MAGNITUDE = 100


class _RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # the dtypes differ under autocast


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.norm1 = _RmsNorm(channels, _NORM_EPSILON)
        self.act1 = Snake(channels)
        self.conv1 = CausalConv1d(channels, channels, kernel_size)
        self.norm2 = _RmsNorm(channels, _NORM_EPSILON)
        self.act2 = Snake(channels)
        self.conv2 = CausalConv1d(channels, channels, kernel_size)
        self.dropout = 0.0

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        hidden_states = self.conv1(self.act1(self.norm1(x)), step)
        hidden_states = self.act2(self.norm2(hidden_states))
        if self.dropout:
            hidden_states = F.dropout(hidden_states, self.dropout, self.training)
        return torch.add(x, self.conv2(hidden_states, step))


class _TransformerLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_dim
        inner_size = hidden_size * config.mlp_expansion
        self.att_norm = _RmsNorm(hidden_size, _NORM_EPSILON)
        self.att = nn.ModuleDict(
            {
                "c_attn": Linear(hidden_size, 3 * hidden_size, bias=False),
                "c_proj": Linear(hidden_size, hidden_size, bias=False),
            }
        )
        self.ffn_norm = _RmsNorm(hidden_size, _NORM_EPSILON)
        self.mlp = nn.ModuleDict(
            {
                "fc1": Linear(hidden_size, inner_size, bias=False, activation="swish"),
                "fc2": Linear(inner_size, hidden_size, bias=False),
            }
        )

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        attended = context.attend(self.att["c_attn"](self.att_norm(x)), self)
        x = add_projection(x, self.att["c_proj"], attended)
        return add_projection(x, self.mlp["fc2"], self.mlp["fc1"](self.ffn_norm(x)))


class Backbone(InferenceOptimizable):
    """Maps `[batch, frames, hidden_dim]` to the same shape."""

    def __init__(self, config: DecoderConfig, attention_window: int) -> None:
        super().__init__()
        hidden_size = config.hidden_dim
        kernel_size = config.resnet_kernel_size
        self.embed = CausalConv1d(hidden_size, hidden_size, config.embed_kernel_size)
        self.prior_net = nn.ModuleList(_ResidualBlock(hidden_size, kernel_size) for _ in range(2))
        self.transformers = nn.ModuleList(_TransformerLayer(config) for _ in range(config.depth))
        self.post_net = nn.ModuleList(_ResidualBlock(hidden_size, kernel_size) for _ in range(2))
        self.final_layer_norm = nn.LayerNorm(hidden_size, _NORM_EPSILON)
        self._attention_config = AttentionConfig(
            head_count=config.heads,
            head_size=hidden_size // config.heads,
            window=attention_window,
            interleaved=True,
        )

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        """Permute the queries' and keys' channels into the faster rotary layout."""
        config = self._attention_config
        for layer in self.transformers:
            weight = layer.get_parameter("att.c_attn.weight")
            queries_keys, values = weight.tensor_split([2 * len(weight) // 3])
            pairs = torch.unflatten(queries_keys, 0, (-1, config.head_size // 2, 2))
            permuted_weight = torch.cat([pairs.transpose(1, 2).flatten(0, 2), values])
            layer.get_submodule("att.c_attn").weight = nn.Parameter(permuted_weight)
        self._attention_config = replace(config, interleaved=False)

    def set_dropout(self, probability: float) -> None:
        """Set the dropout of the residual blocks in training mode. It is 0 until then."""
        for module in self.modules():
            if isinstance(module, _ResidualBlock):
                module.dropout = probability

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        x = self.embed(x, step)
        for block in self.prior_net:
            x = block(x, step)
        context = AttentionContext(self._attention_config, x, step)
        x = context.packer.pack(x)
        for layer in self.transformers:
            x = layer(x, context)
        x = context.packer.unpack(x)
        for block in self.post_net:
            x = block(x, step)
        output: Tensor = self.final_layer_norm(x)
        return output


class Upsampler(nn.Module):
    """Maps `[batch, frames, hidden_dim]` to `[batch, frames * factor, hidden_dim]`."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_dim
        conv = CausalConvTranspose1d(
            hidden_size,
            hidden_size // 2,
            config.upsampler_kernel_sizes[0],
            config.upsampler_factors[0],
            weight_norm=True,
        )
        use_parametrization_names(conv)
        self.upsample_layers = nn.ModuleList([conv])
        self.inter_activations = nn.ModuleList([Snake(hidden_size // 2)])
        self.resnet_blocks = nn.ModuleList(
            [_ResidualBlock(hidden_size // 2, _UPSAMPLER_KERNEL_SIZE)]
        )
        self.out_proj = Linear(hidden_size // 2, hidden_size)
        self.out_act = Snake(hidden_size)

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        x = self.inter_activations[0](self.upsample_layers[0](x, step))
        output: Tensor = self.out_act(self.out_proj(self.resnet_blocks[0](x, step)))
        return output


class IstftHead(nn.Module):
    """Maps float32 `[batch, time, hidden_dim]` to audio `[batch, time * hop]`."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.out = Linear(config.hidden_dim, config.output_n_fft + 2)
        self.istft = InverseStft(config.output_n_fft, config.output_hop_length)

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        log_magnitude, phase = self.out(x).float().chunk(2, -1)
        magnitude = log_magnitude.exp().clamp_max(_MAX_MAGNITUDE)
        spectra = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
        audio: Tensor = self.istft(spectra, step)
        return audio


class Generator(nn.Module):
    """The modules under the checkpoint's `generator.` prefix."""

    def __init__(self, config: RubatoConfig) -> None:
        super().__init__()
        decoder = config.codec_decoder
        attention_window = round(RUBATO.grid * config.inference.attention_window_seconds) + 1
        self.quantizer = RubatoQuantizer(decoder)
        self.backbone = Backbone(decoder, attention_window)
        self.upsampler = Upsampler(decoder)
        self.head = IstftHead(decoder)

    def synthesize_audio(self, hidden_states: Tensor, step: Step | None = None) -> Tensor:
        """Map the backbone's output `[batch, frames, hidden_dim]` to `[batch, frames * hop]`."""
        audio: Tensor = self.head(self.upsampler(hidden_states, step).float(), step)
        return audio


def count_receptive_frames(config: DecoderConfig) -> int:
    """Return how many earlier frames `synthesize_audio` reads to produce a frame's audio."""
    factor = config.upsampler_factors[0]
    overlap_count = config.output_n_fft // config.output_hop_length
    upsampled_step_count = 2 * (_UPSAMPLER_KERNEL_SIZE - 1) + overlap_count - 1
    return (
        config.upsampler_kernel_sizes[0] // factor - 1 + int(ceil_div(upsampled_step_count, factor))
    )
