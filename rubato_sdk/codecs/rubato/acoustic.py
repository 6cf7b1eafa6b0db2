"""The acoustic encoder: convolutions from the waveform down to frames."""

from __future__ import annotations

import math
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rubato_sdk.arithmetic import ceil_div, compute_chunk_length
from rubato_sdk.codecs.rubato.config import EncoderConfig
from rubato_sdk.nn.activations import AntiAliasedSnake
from rubato_sdk.nn.conv import CenteredConv1d

# Elements in a tile. A CPU is fastest when a tile fits its cache; a GPU only needs a memory bound.
CPU_TILE_SIZE = 1 << 19
GPU_TILE_SIZE = 1 << 27
MIN_TILE_LENGTH = 2400  # below this, the overlap between tiles would dominate

_build_conv = partial(CenteredConv1d, weight_norm=True)


class _MaskedSequential(nn.ModuleList):
    """A sequence of layers that passes `lengths` to all except the convolutions."""

    uses_checkpointing = False

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        for layer in self:
            if isinstance(layer, CenteredConv1d):
                x = layer(x)
            elif self.uses_checkpointing and x.requires_grad:
                x = checkpoint(layer, x, lengths, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x, lengths)
        return x


class _ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.block = _MaskedSequential(
            [
                AntiAliasedSnake(channels),
                _build_conv(channels, channels, 7, dilation=dilation),
                AntiAliasedSnake(channels),
                _build_conv(channels, channels, 1),
            ]
        )

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        residual: Tensor = self.block(x, lengths)
        return residual.add_(x)


class _DownsamplingBlock(nn.Module):
    """Residual units, then a strided convolution that doubles the channels."""

    def __init__(self, channels: int, stride: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.block = _MaskedSequential(
            [
                *(_ResidualUnit(channels, dilation) for dilation in dilations),
                AntiAliasedSnake(channels),
                _build_conv(channels, 2 * channels, 2 * stride, stride=stride),
            ]
        )
        snake_radius = AntiAliasedSnake.receptive_radius
        radius = snake_radius + sum(2 * snake_radius + 3 * dilation for dilation in dilations)
        self._stride = stride
        self._overlap = ceil_div(radius, stride) + 1

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """Run in tiles that overlap by the receptive field, which leaves the result exact."""
        batch_size, sequence_length, channels = x.shape
        stride = self._stride
        tile_size = CPU_TILE_SIZE if x.is_cpu else GPU_TILE_SIZE
        max_tile_length = max(tile_size // (batch_size * channels), MIN_TILE_LENGTH)
        output = x.new_empty(batch_size, sequence_length // stride, 2 * channels)
        tile_length = compute_chunk_length(output.shape[1], max_tile_length // stride)
        for start in range(0, output.shape[1], tile_length):
            context_start = max(start - self._overlap, 0)
            tile = x[:, context_start * stride : (start + tile_length + self._overlap) * stride]
            tile_lengths = None
            if lengths is not None:
                tile_lengths = (lengths - context_start * stride).clamp(1, tile.shape[1])
            tile_output = self.block(tile, tile_lengths)[:, start - context_start :]
            output[:, start : start + tile_length] = tile_output[:, :tile_length]
        return output


class AcousticEncoder(nn.Module):
    """Maps audio `[batch, T * hop]`, zero after `frame_counts`, to `[batch, T, hidden_dim]`."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self._strides = config.up_ratios
        channels = config.ngf
        self.conv_blocks = nn.ModuleList([_build_conv(1, channels, 7)])
        for stride in config.up_ratios:
            self.conv_blocks.append(_DownsamplingBlock(channels, stride, config.dilations))
            channels *= 2
        self.conv_final_block = _MaskedSequential(
            [AntiAliasedSnake(channels), _build_conv(channels, config.hidden_dim, 3)]
        )

    def enable_gradient_checkpointing(self) -> None:
        """Recompute each residual unit's activations in the backward pass, to save memory."""
        for module in self.modules():
            if isinstance(module, _DownsamplingBlock):
                module.block.uses_checkpointing = True

    def forward(self, audio: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        input_conv, *blocks = self.conv_blocks
        x = input_conv(audio[..., None])
        for index, block in enumerate(blocks):
            steps_per_frame = math.prod(self._strides[index:])
            x = block(x, None if frame_counts is None else frame_counts * steps_per_frame)
        output: Tensor = self.conv_final_block(x, frame_counts)
        return output
