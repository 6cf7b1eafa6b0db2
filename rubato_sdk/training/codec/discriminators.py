"""The period and spectrogram discriminators."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from rubato_sdk.nn.spectral import compute_squared_magnitude
from rubato_sdk.training.codec.recipe import DiscriminatorRecipe
from rubato_sdk.training.codec.spectra import compute_centered_stft

_POWER_RANGE = (1e-7, 1e3)


class DiscriminatorOutput(NamedTuple):
    """The logits and the feature maps of one discriminator, each `[batch, time, ...]`."""

    logits: Tensor
    features: list[Tensor]


class _Discriminator(nn.Module):
    def __init__(self, convs: Sequence[nn.Conv2d], slope: float, time_axis: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(map(weight_norm, convs))
        self._slope = slope
        self._time_axis = time_axis

    def _score_image(self, image: Tensor) -> DiscriminatorOutput:
        """Run the convolutions on `[batch, height, width]`, in the channels-last layout."""
        x = image.contiguous()[..., None].permute(0, 3, 1, 2)
        *hidden_convs, output_conv = self.convs
        features = []
        for conv in hidden_convs:
            x = F.leaky_relu(conv(x), self._slope, inplace=True)
            features.append(x.movedim(self._time_axis, 1))
        return DiscriminatorOutput(output_conv(x).movedim(self._time_axis, 1), features)


class PeriodDiscriminator(_Discriminator):
    """Scores the `period` interleaved subsequences of audio `[batch, samples]`."""

    def __init__(self, period: int, channels: Sequence[int]) -> None:
        convs = [
            nn.Conv2d(*sizes, (5, 1), (stride, 1), (2, 0))
            for sizes, stride in zip(pairwise((1, *channels)), (3, 3, 3, 3, 1), strict=True)
        ]
        convs.append(nn.Conv2d(channels[-1], 1, (2, 1), padding=(1, 0)))
        super().__init__(convs, slope=0.1, time_axis=2)
        self._period = period

    def forward(self, audio: Tensor) -> DiscriminatorOutput:
        audio = F.pad(audio, (0, -audio.shape[1] % self._period), mode="reflect")
        return self._score_image(audio.view(len(audio), -1, self._period))


class SpectrogramDiscriminator(_Discriminator):
    """Scores the magnitude spectrogram of audio `[batch, samples]`."""

    def __init__(self, fft_size: int, channels: Sequence[int]) -> None:
        convs = [nn.Conv2d(*sizes, 5, 2, 2) for sizes in pairwise((1, *channels[:-1]))]
        convs += [nn.Conv2d(*sizes, 3, 1, 1) for sizes in pairwise((*channels[-2:], 1))]
        super().__init__(convs, slope=0.2, time_axis=3)
        self._fft_size = fft_size

    def forward(self, audio: Tensor) -> DiscriminatorOutput:
        spectra = compute_centered_stft(audio, self._fft_size, self._fft_size // 2)
        magnitudes = torch.clamp(compute_squared_magnitude(spectra), *_POWER_RANGE).sqrt()
        return self._score_image(magnitudes.transpose(1, 2))


def build_discriminators(recipe: DiscriminatorRecipe) -> nn.ModuleList:
    """Return the period discriminators, followed by the spectrogram discriminators."""
    return nn.ModuleList(
        [PeriodDiscriminator(period, recipe.period_channels) for period in recipe.periods]
        + [SpectrogramDiscriminator(size, recipe.spectrogram_channels) for size in recipe.fft_sizes]
    )
