"""The snake activation, `x + sin²(e^alpha x) / e^beta`, plain and anti-aliased."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rubato_sdk.nn.conv import conv2d
from rubato_sdk.nn.state import gather_steps, mask_padding
from rubato_sdk.runtime.compilation import CompilableBlock
from rubato_sdk.runtime.optimization import InferenceOptimizable

_FILTER_SIZE = 12


class Snake(InferenceOptimizable):
    """Maps `[..., channels]` to the same shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.zeros(channels))
        self._folded: list[Tensor] | None = None

    def compute_coefficients(self) -> list[Tensor]:
        """Return each channel's frequency and gain."""
        return self._folded or [self.alpha.exp(), 1 / (self.beta.exp() + 1e-9)]

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self._folded = [coefficient.to(dtype) for coefficient in self.compute_coefficients()]

    def forward(self, x: Tensor) -> Tensor:
        frequency, gain = self.compute_coefficients()
        return torch.addcmul(x, gain, (x * frequency).sin().square_())


class _LowPassFilter(nn.Module):
    filter: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filter", torch.full((1, 1, _FILTER_SIZE), 1 / _FILTER_SIZE))


class AntiAliasedSnake(InferenceOptimizable, CompilableBlock):
    """Snake at twice the sample rate, between two low-pass filters.

    The odd and even phases of the upsampled signal are the two rows of an image, so each filter is
    one depthwise convolution with no zero insertion.
    """

    receptive_radius = _FILTER_SIZE // 2 - 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.act = Snake(channels)
        self.upsample = _LowPassFilter()
        self.downsample = nn.ModuleDict({"lowpass": _LowPassFilter()})
        self._folded: list[Tensor] | None = None

    def _compute_kernels(self) -> list[Tensor]:
        """Return both filters `[channels, 1, 2, 6]`, with the frequency folded in, and the gain."""
        frequency, gain = self.act.compute_coefficients()
        scale = frequency.view(-1, 1, 1, 1)
        upsampling = 2 * self.upsample.filter.view(-1, 2).T.flip(0, 1) * scale
        downsampling = self.downsample.get_buffer("lowpass.filter").view(-1, 2).T / scale
        return [
            upsampling.contiguous(memory_format=torch.channels_last),
            downsampling.contiguous(memory_format=torch.channels_last),
            gain * frequency,
        ]

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self._folded = [kernel.to(dtype) for kernel in self._compute_kernels()]

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map `[batch, time, channels]` to the same shape, with zeros after each of `lengths`."""
        upsampling, downsampling, gain = self._folded or self._compute_kernels()
        batch_size, sequence_length, channels = x.shape
        radius = self.receptive_radius
        # Both the input and the upsampled signal use replicate padding.
        if lengths is None:
            x = torch.cat([x[:, :1].expand(-1, radius, -1), x, x[:, -1:].expand(-1, radius, -1)], 1)
        else:
            indices = torch.arange(-radius, sequence_length + radius, device=x.device).clamp_min(0)
            x = gather_steps(x, torch.minimum(indices, lengths[:, None] - 1))
        image = conv2d(x[:, None].permute(0, 3, 1, 2), upsampling, padding=(1, 0), groups=channels)
        phases = image.permute(0, 3, 2, 1)  # [batch, t + 2, (sample 2t - 1, sample 2t), channels]
        phases[:, :3] = phases[:, 2:3, 1:].clone()
        if lengths is None:
            phases[:, -3:] = phases[:, -3:-2, :1].clone()
        else:
            ends = lengths[:, None] + torch.arange(2, 5, device=x.device)
            batch_indices = torch.arange(batch_size, device=x.device)[:, None]
            phases[batch_indices, ends] = phases[batch_indices, ends[:, :1], :1]
        image = torch.addcmul(image, gain[:, None, None], image.sin().square_())
        output = conv2d(image, downsampling, groups=channels)
        return mask_padding(output[:, :, 0].transpose(1, 2), lengths)
