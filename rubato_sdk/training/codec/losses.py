"""The mel, semantic, adversarial and feature-matching losses, with masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rubato_sdk.nn.spectral import compute_squared_magnitude
from rubato_sdk.training.codec.discriminators import DiscriminatorOutput
from rubato_sdk.training.codec.spectra import build_slaney_filters, compute_centered_stft

_MEL_FLOOR = 1e-5
_MEL_BANDS_PER_FFT_SAMPLE = 5 / 32
_CEILING_FFT_SIZE = 512


class LossMask(NamedTuple):
    """The part of each crop that the losses cover. A field that is None masks nothing."""

    valid_fractions: Tensor | None = None
    """`[batch]`, the fraction of each crop that precedes its padding."""
    bandwidths_hz: Tensor | None = None
    """`[batch]`, the frequency at which each crop's masked band starts."""
    top_hz: float = math.inf
    """The frequency at which the masked bands end."""

    def mask_audio(self, audio: Tensor, sample_rate: int) -> Tensor:
        """Remove the padding and the masked bands of `audio` `[batch, samples]`."""
        audio = self.mask_padding(audio)
        if self.bandwidths_hz is not None:
            sample_count = audio.shape[1]
            frequencies = torch.fft.rfftfreq(sample_count, 1 / sample_rate, device=audio.device)
            spectra = torch.fft.rfft(audio) * self.build_band_mask(frequencies)
            audio = torch.fft.irfft(spectra, sample_count)
        return audio

    def mask_padding(self, audio: Tensor) -> Tensor:
        """Zero the padding of `audio` `[batch, samples]`."""
        if self.valid_fractions is None:
            return audio
        return audio * self._build_time_mask(audio.shape[1])

    def build_band_mask(self, frequencies: Tensor) -> Tensor:
        """Return `[batch, frequencies]`, true outside the masked bands, which must not be None."""
        assert self.bandwidths_hz is not None
        return (frequencies <= self.bandwidths_hz[:, None]) | (frequencies > self.top_hz)

    def compute_mean(self, values: Tensor) -> Tensor:
        """Return the float32 mean of `values` `[batch, time, ...]`, without the padding."""
        if self.valid_fractions is None:
            return values.mean(dtype=torch.float32)
        step_means = values.mean(tuple(range(2, values.ndim)), dtype=torch.float32)
        mask = self._build_time_mask(values.shape[1])
        return (step_means * mask).sum() / mask.sum()

    def _build_time_mask(self, length: int) -> Tensor:
        assert self.valid_fractions is not None
        lengths = (self.valid_fractions * length).round().clamp_min(1)
        return torch.arange(length, device=lengths.device) < lengths[:, None]


def compute_mel_losses(
    output: Tensor, target: Tensor, sample_rate: int, fft_sizes: Sequence[int], mask: LossMask
) -> Tensor:
    """Return the L1 distance of log10 mel magnitudes at each of `fft_sizes`, `[scales]`.

    `output` and `target` are float32 `[batch, samples]`.
    """
    losses = []
    with torch.autocast(output.device.type, enabled=False):
        for fft_size in fft_sizes:
            band_count = round(fft_size * _MEL_BANDS_PER_FFT_SAMPLE)
            filters, edges_hz = build_slaney_filters(
                sample_rate, fft_size, band_count, output.device
            )
            output_mel, target_mel = (
                _compute_log_mel(audio, fft_size, filters) for audio in (output, target)
            )
            distances = (output_mel - target_mel).abs()
            if mask.bandwidths_hz is not None:
                in_band = mask.build_band_mask(edges_hz)[:, None]
                distances = distances * (in_band * band_count / in_band.sum(2, True).clamp_min(1))
            losses.append(mask.compute_mean(distances))
    return torch.stack(losses)


def _compute_log_mel(audio: Tensor, fft_size: int, filters: Tensor) -> Tensor:
    spectra = compute_centered_stft(audio, fft_size, fft_size // 4)
    magnitudes = _Magnitude.apply(spectra)
    log_mel: Tensor = (magnitudes @ filters).clamp_min(_MEL_FLOOR).log10()
    return log_mel


class _Magnitude(torch.autograd.Function):
    """Complex `abs` in real arithmetic, which is several times faster on a CPU."""

    @staticmethod
    def forward(context: Any, spectra: Tensor) -> Tensor:
        magnitudes = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag).sqrt_()
        context.save_for_backward(spectra, magnitudes)
        return magnitudes

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        spectra, magnitudes = context.saved_tensors
        return torch.mul(spectra, gradient / magnitudes.clamp_min(1e-20))


def compute_band_ceiling_loss(
    output: Tensor, target: Tensor, sample_rate: int, mask: LossMask
) -> Tensor:
    """Return how far `output` exceeds, in the masked bands, the peak of `target`'s top octave.

    Both are unmasked `[batch, samples]`, and the unit is log10 magnitude of the long-term
    spectrum. That of speech falls with frequency, so a plausible upper band has no loss.
    """
    assert mask.bandwidths_hz is not None
    frequencies = torch.fft.rfftfreq(_CEILING_FFT_SIZE, 1 / sample_rate, device=output.device)
    output_power, target_power = (
        _compute_long_term_spectrum(mask.mask_padding(audio)) for audio in (output, target)
    )
    octave_starts = (mask.bandwidths_hz[:, None] / 2).clamp_max(frequencies[-1])
    ceilings = (target_power * (frequencies >= octave_starts)).amax(1, keepdim=True)
    is_masked = ~mask.build_band_mask(frequencies)
    excess = (output_power.log10() - ceilings.log10()).relu() / 2
    return torch.mean((excess * is_masked).sum(1) / is_masked.sum(1).clamp_min(1))


def _compute_long_term_spectrum(audio: Tensor) -> Tensor:
    spectra = compute_centered_stft(audio, _CEILING_FFT_SIZE, _CEILING_FFT_SIZE // 2)
    return compute_squared_magnitude(spectra).mean(1) + _MEL_FLOOR**2


def compute_semantic_loss(prediction: Tensor, target: Tensor, durations: Tensor) -> Tensor:
    """Return the mean squared error of `[batch, T, channels]` at the events' first frames."""
    starts = (durations.cumsum(1) - durations).clamp_max(target.shape[1] - 1)
    errors = (prediction.float() - target.float()).square().mean(2).gather(1, starts)
    event_mask = durations > 0
    return (errors * event_mask).sum() / event_mask.sum()


def compute_discriminator_losses(
    discriminators: nn.ModuleList, output: Tensor, target: Tensor, mask: LossMask
) -> tuple[Tensor, Tensor]:
    """Return the least-squares losses `[discriminators]` on `target`, and on `output`.

    Both are `[batch, samples]`. No gradient reaches `output`.
    """
    real_losses = []
    fake_losses = []
    for discriminator in discriminators:
        real_losses.append(_compute_least_squares_loss(discriminator(target), 1, mask))
        fake_losses.append(_compute_least_squares_loss(discriminator(output.detach()), 0, mask))
    return torch.stack(real_losses), torch.stack(fake_losses)


def compute_adversarial_losses(
    discriminators: nn.ModuleList, output: Tensor, target: Tensor, mask: LossMask
) -> tuple[Tensor, Tensor]:
    """Return the generator's adversarial and feature-matching losses, each `[discriminators]`."""
    adversarial_losses = []
    matching_losses = []
    for discriminator in discriminators:
        fake = discriminator(output)
        with torch.no_grad():
            real = discriminator(target)
        adversarial_losses.append(_compute_least_squares_loss(fake, 1, mask))
        distances = [
            mask.compute_mean((fake_features - real_features).abs())
            for fake_features, real_features in zip(fake.features, real.features, strict=True)
        ]
        matching_losses.append(torch.stack(distances).sum())
    return torch.stack(adversarial_losses), torch.stack(matching_losses)


def _compute_least_squares_loss(output: DiscriminatorOutput, label: int, mask: LossMask) -> Tensor:
    return mask.compute_mean((output.logits.float() - label).square())
