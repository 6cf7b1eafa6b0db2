"""SEANet, Mimi's convolutional encoder and decoder, with the checkpoint's tensor names."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.codecs.mimi.config import MimiConfig
from rubato_sdk.nn.conv import CausalConv1d, CausalConvTranspose1d
from rubato_sdk.nn.state import Step
from rubato_sdk.runtime.compilation import CompilableBlock


def get_chunk_frame_count(device: torch.device, batch_size: int = 1) -> int:
    """Return the fastest step length, in frames. On a CPU its activations fit the cache."""
    return max(28 // batch_size, 2) if device.type == "cpu" else 250


def _apply_elu(x: Tensor) -> Tensor:
    if x.requires_grad or not x.is_cpu:
        return F.elu(x)
    # The expm1 in `F.elu` makes it 2 to 15 times slower than this. Subtracting 1 needs float32.
    negative_branch = x.clamp_max(0).float().mul_(math.log2(math.e)).exp2_().sub_(1).to(x.dtype)
    return torch.maximum(negative_branch, x, out=negative_branch)


class ConvLayer(nn.Module):
    """A convolution, preceded by an ELU if `has_activation`."""

    def __init__(self, conv: CausalConv1d, has_activation: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.has_activation = has_activation

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        output: Tensor = self.conv(_apply_elu(x) if self.has_activation else x, step)
        return output


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, config: MimiConfig) -> None:
        super().__init__()
        hidden_channels = channels // config.compress
        self.block = nn.ModuleDict(
            {
                "1": ConvLayer(
                    CausalConv1d(channels, hidden_channels, config.residual_kernel_size)
                ),
                "3": ConvLayer(CausalConv1d(hidden_channels, channels, 1)),
            }
        )

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        residual: Tensor = self.block["3"](self.block["1"](x, step), step)
        return residual.add_(x)


class Seanet(CompilableBlock):
    """A sequence of layers, indexed as in the checkpoint, where each ELU has an index too."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        index = -1
        for layer in layers:
            index += 2 if isinstance(layer, ConvLayer) and layer.has_activation else 1
            self.layers[str(index)] = layer

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        for layer in self.layers.values():
            x = layer(x, step)
        return x


def build_seanet_encoder(config: MimiConfig) -> Seanet:
    """Build the map from `[batch, samples, 1]` to `[batch, frames, hidden_size]`."""
    channels = config.num_filters
    input_conv = CausalConv1d(1, channels, config.kernel_size)
    layers: list[nn.Module] = [ConvLayer(input_conv, has_activation=False)]
    for ratio in reversed(config.upsampling_ratios):
        layers.append(_ResidualBlock(channels, config))
        layers.append(ConvLayer(CausalConv1d(channels, 2 * channels, 2 * ratio, stride=ratio)))
        channels *= 2
    layers.append(ConvLayer(CausalConv1d(channels, config.hidden_size, config.last_kernel_size)))
    return Seanet(layers)


def build_seanet_decoder(config: MimiConfig) -> Seanet:
    """Build the map from `[batch, frames, hidden_size]` to `[batch, samples, 1]`."""
    channels = config.num_filters << len(config.upsampling_ratios)
    input_conv = CausalConv1d(config.hidden_size, channels, config.kernel_size)
    layers: list[nn.Module] = [ConvLayer(input_conv, has_activation=False)]
    for ratio in config.upsampling_ratios:
        channels //= 2
        layers.append(ConvLayer(CausalConvTranspose1d(2 * channels, channels, 2 * ratio, ratio)))
        layers.append(_ResidualBlock(channels, config))
    layers.append(ConvLayer(CausalConv1d(channels, 1, config.last_kernel_size)))
    return Seanet(layers)
