"""The log mel features that w2v-BERT 2.0 was trained on, computed on the model's device."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.nn.spectral import build_triangular_filters, compute_power_spectrum, split_frames
from rubato_sdk.nn.state import mask_padding

_SAMPLE_RATE = 16_000
_WINDOW_LENGTH = 400
_HOP_LENGTH = 160
_FFT_SIZE = 512
_BAND_COUNT = 80
_PREEMPHASIS = 0.97
_SPEECH_LOG_MEL_MEAN = 14
_SPEECH_LOG_MEL_DEVIATION = 4
FEATURE_SIZE = 2 * _BAND_COUNT


class LogMelFrontEnd(nn.Module):
    """Replaces w2v-BERT in a small codec. It has no weights, and no per-utterance statistics."""

    hidden_size = FEATURE_SIZE

    def extract_features(
        self, audio: Tensor, frame_counts: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Map `audio` `[batch, T * 320]` to scaled log mel power, `[batch, T, 160]` of `dtype`."""
        log_mel = _compute_log_mel(audio).clamp_min(0)  # 0 is about the noise of 16-bit audio
        scaled = (log_mel - _SPEECH_LOG_MEL_MEAN) / _SPEECH_LOG_MEL_DEVIATION
        return scaled.to(dtype).view(len(audio), -1, FEATURE_SIZE)


def compute_filter_bank(audio: Tensor, frame_counts: Tensor | None = None) -> Tensor:
    """Map `[batch, T * 320]` to `[batch, T, 160]`, normalized over each entry's own frames."""
    log_mel = _compute_log_mel(audio)
    lengths = None if frame_counts is None else 2 * frame_counts
    counts = log_mel.shape[1] if lengths is None else lengths[:, None, None]
    mean = mask_padding(log_mel, lengths).sum(1, keepdim=True) / counts
    centered = mask_padding(log_mel - mean, lengths)
    variance = centered.square().sum(1, keepdim=True) / (counts - 1)
    return (centered / (variance + 1e-7).sqrt()).float().view(len(audio), -1, FEATURE_SIZE)


def _compute_log_mel(audio: Tensor) -> Tensor:
    """Map `[batch, T * 320]` to float64 `[batch, 2 * T, 80]`."""
    # In float32, the normalization would amplify the rounding noise of a constant band.
    signal = F.pad(32768 * audio.double(), (_HOP_LENGTH, _HOP_LENGTH))
    frames = split_frames(signal, _WINDOW_LENGTH, _HOP_LENGTH)
    frames = frames - frames.mean(-1, keepdim=True)
    frames = frames - _PREEMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], -1)
    window = torch.hann_window(_WINDOW_LENGTH, False, dtype=signal.dtype, device=signal.device)
    power = compute_power_spectrum(frames * window**0.85, _FFT_SIZE)
    return (power @ _build_filters(signal.device)).clamp_min(2**-23).log()


def _build_filters(device: torch.device) -> Tensor:
    """Return triangular filters that are linear in mel, from 20 Hz to 8 kHz."""
    nyquist = _SAMPLE_RATE / 2
    frequencies = torch.linspace(0, nyquist, _FFT_SIZE // 2 + 1, dtype=torch.float64, device=device)
    min_mel = math.log1p(20 / 700)
    max_mel = math.log1p(nyquist / 700)
    corners = torch.linspace(min_mel, max_mel, _BAND_COUNT + 2, dtype=torch.float64, device=device)
    return build_triangular_filters((frequencies / 700).log1p(), corners)
