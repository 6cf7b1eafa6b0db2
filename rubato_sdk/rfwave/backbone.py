"""The ConvNeXtV2 network that predicts the velocity. Attribute names are checkpoint keys."""

from __future__ import annotations

import math
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.nn.conv import CenteredConv1d, convolve, to_channels_last
from rubato_sdk.nn.linear import Linear
from rubato_sdk.rfwave.config import ENCODEC_DEPTHS, VocoderConfig
from rubato_sdk.runtime.compilation import CompilableBlock
from rubato_sdk.runtime.optimization import InferenceOptimizable

_KERNEL_SIZE = 7
_EPSILON = 1e-6
_CPU_TILE_ELEMENTS = 1 << 20


class _BandLayerNorm(nn.Module):
    """Layer normalization with a separate scale and shift for each band."""

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        shape = config.generated_band_count, config.width
        self.scale = nn.Embedding.from_pretrained(torch.ones(shape), freeze=False)  # type: ignore[no-untyped-call]
        self.shift = nn.Embedding.from_pretrained(torch.zeros(shape), freeze=False)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor) -> Tensor:
        normalized_bands = F.layer_norm(x, x.shape[-1:], eps=_EPSILON)
        return torch.addcmul(
            self.shift.weight[:, None], normalized_bands, self.scale.weight[:, None]
        )


class _GlobalResponseNorm(nn.Module):
    """Scales each channel by its L2 norm over all frames, so the receptive field is unbounded."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, channel_count))
        self.beta = nn.Parameter(torch.zeros(1, 1, channel_count))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not x.requires_grad:  # vector_norm is slow on a non-contiguous dimension
            norms = x.square().sum(-2, keepdim=True).float().sqrt()
        else:
            norms = torch.linalg.vector_norm(x, dim=-2, keepdim=True, dtype=torch.float32)
        scale = 1 + self.gamma * norms / (norms.mean(-1, keepdim=True) + _EPSILON)
        return torch.addcmul(self.beta.to(x.dtype), x, scale.to(x.dtype))


class _ConvNeXtBlock(CompilableBlock):
    def __init__(self, config: VocoderConfig, dilation: int) -> None:
        super().__init__()
        hidden_size = config.width
        self.dwconv = CenteredConv1d(
            hidden_size, hidden_size, _KERNEL_SIZE, dilation=dilation, groups=hidden_size
        )
        self.norm = _BandLayerNorm(config)
        self.grn = _GlobalResponseNorm(config.inner_width)
        self.pwconv1 = Linear(hidden_size, config.inner_width, activation="gelu")
        self.pwconv2 = Linear(config.inner_width, hidden_size)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        x = x + time_embedding
        convolved_bands = self.dwconv(x.flatten(0, 1)).reshape(x.shape)
        bands = self.norm(convolved_bands).flatten(0, 1)
        bands_per_tile = len(bands)
        if x.is_cpu and not x.requires_grad and not torch.compiler.is_compiling():
            # Bands are independent here, so process them in tiles that fit the CPU cache.
            elements_per_band = bands.shape[1] * self.pwconv1.out_features
            bands_per_tile = max(_CPU_TILE_ELEMENTS // elements_per_band, 1)
        outputs = [
            self.pwconv2(self.grn(self.pwconv1(tile))) for tile in bands.split(bands_per_tile)
        ]
        return x + _concatenate_batches(outputs).view(x.shape)


class _Stem(InferenceOptimizable):
    """One convolution whose input channels are the bands, the condition and the Fourier features.

    The condition's term is the same for every band and step, so `embed_condition` computes it once.
    """

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self._has_fourier_features = config.fourier_features
        fourier_channel_count = 4 * config.channels_per_band if config.fourier_features else 0
        self._input_sizes = [config.channels_per_band, config.features, fourier_channel_count]
        self.weight = nn.Parameter(torch.zeros(config.width, sum(self._input_sizes), _KERNEL_SIZE))
        self.bias = nn.Parameter(torch.zeros(config.width))
        self._optimized_kernels: list[Tensor] | None = None

    def _get_kernels(self) -> list[Tensor]:
        """Return the kernel of the bands and their Fourier features, and that of the condition."""
        if self._optimized_kernels is not None:
            return self._optimized_kernels
        band_kernel, condition_kernel, fourier_kernel = self.weight.split_with_sizes(
            self._input_sizes, 1
        )
        # The checkpoint interleaves the four Fourier features; `forward` concatenates them.
        fourier_kernels = [fourier_kernel[:, offset::4] for offset in (0, 2, 1, 3)]
        return [torch.cat([band_kernel, *fourier_kernels], 1), condition_kernel]

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self._optimized_kernels = [
            to_channels_last(kernel, dtype) for kernel in self._get_kernels()
        ]
        del self.weight

    def embed_condition(self, condition: Tensor) -> Tensor:
        _, kernel = self._get_kernels()
        return convolve(condition.to(kernel.dtype), kernel, self.bias, _KERNEL_SIZE // 2)[:, None]

    def forward(self, bands: Tensor) -> Tensor:
        kernel, _ = self._get_kernels()
        features = [bands]
        if self._has_fourier_features:  # computed in float32, since their derivatives reach 804
            angles = bands * (128 * math.pi), bands * (256 * math.pi)
            features += [*map(torch.sin, angles), *map(torch.cos, angles)]
        inputs = torch.cat([feature.to(kernel.dtype) for feature in features], -1).flatten(0, 1)
        return convolve(inputs, kernel, None, _KERNEL_SIZE // 2).reshape(*bands.shape[:3], -1)


class Backbone(nn.Module):
    """The velocity network. All bands share its weights and are processed as one batch."""

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        hidden_size = config.width
        self._time_scale = config.time_scale
        self.embed = _Stem(config)
        self.norm = _BandLayerNorm(config)
        dilations = islice(cycle(config.dilations), config.layers)
        self.convnext = nn.ModuleList(_ConvNeXtBlock(config, dilation) for dilation in dilations)
        self.final_layer_norm = nn.LayerNorm(hidden_size, _EPSILON)
        self.time_mlp = nn.Sequential(
            Linear(hidden_size, 4 * hidden_size), nn.GELU(), Linear(4 * hidden_size, hidden_size)
        )
        if config.tokens:
            self.encodec_bandwidth_emb = nn.Embedding(len(ENCODEC_DEPTHS), hidden_size)
        self.out = Linear(hidden_size, config.channels_per_band)

    def embed_times(self, times: Tensor, bandwidth_index: int | None = None) -> Tensor:
        """Embed float32 `times` `[times]` as `[times, 1, 1, hidden_size]`.

        An EnCodec model also takes `bandwidth_index`, an index into `ENCODEC_DEPTHS`.
        """
        norm_weight = self.final_layer_norm.weight
        frequency_count = len(norm_weight) // 2
        indices = torch.arange(frequency_count, device=norm_weight.device)
        frequencies = (indices * (-math.log(10_000) / (frequency_count - 1))).exp()
        angles = self._time_scale * times[:, None] * frequencies
        sinusoids = torch.cat([angles.sin(), angles.cos()], -1)
        embeddings: Tensor = self.time_mlp(sinusoids.to(norm_weight.dtype))
        if bandwidth_index is not None:
            embeddings = embeddings + self.encodec_bandwidth_emb.weight[bandwidth_index]
        return embeddings[:, None, None]

    def embed_condition(self, condition: Tensor) -> Tensor:
        """Embed `condition` `[batch, frames, features]` as `[batch, 1, frames, hidden_size]`."""
        return self.embed.embed_condition(condition)

    def forward(self, bands: Tensor, time_embedding: Tensor, *conditions: Tensor) -> Tensor:
        """Predict the velocity of float32 `bands` `[batch, bands, frames, channels]`.

        The outputs for each of the embedded `conditions` are concatenated on the batch dimension.
        """
        stem_output = self.embed(bands)
        x = self.norm(_concatenate_batches([stem_output + condition for condition in conditions]))
        for block in self.convnext:
            x = block(x, time_embedding)
        velocity: Tensor = self.out(self.final_layer_norm(x))
        return velocity.float()

    def initialize_weights(self) -> None:
        """Apply the authors' initialization."""
        for module in self.modules():
            if isinstance(module, _Stem | CenteredConv1d | Linear):
                nn.init.normal_(module.get_parameter("weight"), std=0.02)
                nn.init.zeros_(module.get_parameter("bias"))


def _concatenate_batches(tensors: list[Tensor]) -> Tensor:
    """Concatenate `tensors` on the batch dimension. A lone tensor is returned without a copy."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
