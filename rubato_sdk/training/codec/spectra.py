"""STFTs and mel filters for the losses, and detection of a recording's bandwidth."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arrays import Samples
from rubato_sdk.nn.spectral import build_triangular_filters, compute_stft

PASSBAND_FRACTION = 0.9
"""The fraction of a recording's Nyquist band that resampling leaves intact."""
_SLANEY_BREAK_MEL = 15  # 1 kHz
_SLANEY_MELS_PER_LOG = 27 / math.log(6.4)
_SPECTRUM_SIZE = 1024
_MIN_CUTOFF_HZ = 3000
_CUTOFF_WIDTH = 1.1
_CUTOFF_POWER_RATIO = 100


def compute_centered_stft(audio: Tensor, fft_size: int, hop: int) -> Tensor:
    """Transform `[batch, samples]` to `[batch, frames, bins]`, with reflection padding."""
    padded = F.pad(audio, (fft_size // 2, fft_size // 2), mode="reflect")
    return compute_stft(padded, torch.hann_window(fft_size, device=audio.device), hop)


@lru_cache(maxsize=64)
def build_slaney_filters(
    sample_rate: int, fft_size: int, band_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return area-normalized mel filters `[bins, bands]`, and each band's upper edge in Hz."""
    top_mel = _SLANEY_BREAK_MEL + _SLANEY_MELS_PER_LOG * math.log(sample_rate / 2000)
    mels = torch.linspace(0, top_mel, band_count + 2, dtype=torch.float64)
    corners = 1000 * torch.where(
        mels < _SLANEY_BREAK_MEL,
        mels / _SLANEY_BREAK_MEL,
        ((mels - _SLANEY_BREAK_MEL) / _SLANEY_MELS_PER_LOG).exp(),
    )
    frequencies = torch.fft.rfftfreq(fft_size, 1 / sample_rate, dtype=torch.float64)
    filters = build_triangular_filters(frequencies, corners) * 2 / (corners[2:] - corners[:-2])
    return filters.to(device, torch.float32), corners[2:].to(device, torch.float32)


def detect_cutoff(samples: Samples, sample_rate: int) -> float:
    """Return the frequency at which `samples` were low-pass filtered, or infinity.

    A cutoff is where the long-term spectrum falls by 20 dB within 10%, and does not rise again.
    That detects upsampled audio and lossy codecs, but not the gradual slope of speech.
    """
    frame_count = len(samples) // _SPECTRUM_SIZE
    if not frame_count:
        return math.inf
    frames = samples[: frame_count * _SPECTRUM_SIZE].reshape(frame_count, -1)
    spectra = np.fft.rfft(frames * np.hanning(_SPECTRUM_SIZE).astype(np.float32))
    power = np.square(np.abs(spectra)).mean(0)
    envelope = np.maximum.accumulate(power[::-1])[::-1]
    bin_hz = sample_rate / _SPECTRUM_SIZE
    last_bin = int(PASSBAND_FRACTION * _SPECTRUM_SIZE / 2 / _CUTOFF_WIDTH)
    bins = np.arange(math.ceil(_MIN_CUTOFF_HZ / bin_hz), last_bin)
    is_cutoff = envelope[bins] > _CUTOFF_POWER_RATIO * envelope[(bins * _CUTOFF_WIDTH).astype(int)]
    return float(bins[is_cutoff][0] * bin_hz) if is_cutoff.any() else math.inf
