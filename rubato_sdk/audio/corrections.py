"""Detects and corrects recording faults that degrade a codec's tokens.

Each decision uses statistics of the whole clip, and the thresholds lie outside the range of
ordinary speech, which passes through bit for bit. `docs/limits.md` gives the measurements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rubato_sdk.arrays import FloatArray, Samples

CORRECTION_NAMES = ("polarity", "dc_offset", "level")
_FRAME_SECONDS = 0.1
_MIN_FRAME_COUNT = 3
# Channels are inverted if that multiplies the power of their mix by this factor.
_MIN_POLARITY_POWER_RATIO = 4.0
_MAX_DC_OFFSET = 0.02
# Levels are the RMS of the loudest frame, in dB relative to full scale.
_TARGET_LEVEL_DB = -18.0
_MIN_LEVEL_DB = -40.0
_SILENCE_LEVEL_DB = -85.0
# Stationary noise has less range between its loudest and quietest frames, and is not amplified.
_MIN_DYNAMIC_RANGE_DB = 10.0
_MAX_PEAK = 1.5
_MIN_POWER = 1e-30


@dataclass(frozen=True, kw_only=True)
class Correction:
    """The corrections to apply while mixing a clip to mono. The defaults are the identity."""

    inverted_channels: tuple[int, ...] = ()
    dc_offset: float = 0.0
    gain: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        """The members of `CORRECTION_NAMES` that apply."""
        is_applied = (bool(self.inverted_channels), self.dc_offset != 0, self.gain != 1)
        return tuple(
            name
            for name, is_enabled in zip(CORRECTION_NAMES, is_applied, strict=True)
            if is_enabled
        )

    def mix_to_mono(self, block: Samples) -> Samples:
        """Return the corrected mean of the channels: `[samples, channels]` to `[samples]`."""
        channels = [
            -channel if index in self.inverted_channels else channel
            for index, channel in enumerate(block.T)
        ]
        # Adding whole channels is many times faster than `mean` over so short an axis.
        mono: Samples = sum(channels[1:], channels[0]) / np.float32(len(channels))
        if self.dc_offset:
            mono -= np.float32(self.dc_offset)
        if self.gain != 1:
            mono *= np.float32(self.gain)
        return mono


class FaultDetector:
    """Accumulates a clip's statistics in constant memory, independently of its block sizes.

    `silence_offset_db` moves the level below which audio counts as silence.
    """

    def __init__(self, sample_rate: int, channel_count: int, silence_offset_db: float = 0) -> None:
        self._frame_length = round(_FRAME_SECONDS * sample_rate)
        self._silence_level_db = _SILENCE_LEVEL_DB + silence_offset_db
        self._remainder = np.empty((channel_count, 0), np.float32)
        self._frame_count = 0
        self._mean_sum = np.zeros(channel_count)
        self._covariance = np.zeros((channel_count, channel_count))
        self._minimum = np.full(channel_count, np.inf)
        self._maximum = np.full(channel_count, -np.inf)
        self._min_power = math.inf
        self._max_power = 0.0

    def add_block(self, block: Samples) -> None:
        """Add the next `[samples, channels]` block."""
        channels = np.ascontiguousarray(np.concatenate([self._remainder, block.T], axis=1))
        self._minimum = np.minimum(self._minimum, channels.min(axis=1))
        self._maximum = np.maximum(self._maximum, channels.max(axis=1))
        frame_count = channels.shape[1] // self._frame_length
        framed_sample_count = frame_count * self._frame_length
        self._remainder = channels[:, framed_sample_count:]
        if frame_count:
            frames = channels[:, :framed_sample_count].reshape(len(channels), frame_count, -1)
            self._add_frames(frames.astype(np.float64))

    def _add_frames(self, frames: FloatArray) -> None:
        """Add `[channels, frames, samples]`, and subtract each frame's mean from it in place."""
        means = frames.mean(axis=2, keepdims=True)
        frames -= means
        # Unlike `matmul`, `einsum` starts no BLAS threads to compete with the model's.
        covariances = np.einsum("afn,bfn->fab", frames, frames) / self._frame_length
        powers = covariances.diagonal(axis1=1, axis2=2).max(axis=1)
        self._frame_count += frames.shape[1]
        self._mean_sum += means.sum(axis=(1, 2))
        self._covariance += covariances.sum(axis=0)
        self._min_power = min(self._min_power, powers.min())
        self._max_power = max(self._max_power, powers.max())

    def compute_correction(self) -> Correction:
        """Return the correction for the audio that was added."""
        if self._frame_count < _MIN_FRAME_COUNT:
            return Correction()
        signs = self._compute_signs()
        dc_offset = float((signs * self._mean_sum).mean() / self._frame_count)
        # An upper bound of the mix's range.
        bounds = np.sort([signs * self._minimum, signs * self._maximum], axis=0).mean(axis=1)
        gain = self._compute_gain(float(np.abs(bounds - dc_offset).max()))
        if abs(dc_offset) * max(gain, 1.0) <= _MAX_DC_OFFSET:
            dc_offset = 0.0
        return Correction(
            inverted_channels=tuple(np.flatnonzero(signs < 0).tolist()),
            dc_offset=float(np.float32(dc_offset)),
            gain=gain,
        )

    def _compute_signs(self) -> FloatArray:
        """Return -1 for each channel that cancels the others, and 1 for the rest."""
        covariance = self._covariance
        signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1.0, 1.0)
        if signs @ covariance @ signs <= _MIN_POLARITY_POWER_RATIO * covariance.sum():
            return np.ones_like(signs)
        return np.asarray(signs * signs[0])

    def _is_too_quiet(self) -> bool:
        level_db = _convert_to_db(self._max_power)
        return (
            self._silence_level_db < level_db < _MIN_LEVEL_DB
            and level_db - _convert_to_db(self._min_power) > _MIN_DYNAMIC_RANGE_DB
        )

    def _compute_gain(self, peak: float) -> float:
        """Return a power of two, so that scaling rounds no sample."""
        level_db = _convert_to_db(self._max_power)
        is_too_quiet = self._is_too_quiet()
        if not (is_too_quiet or peak > _MAX_PEAK):
            return 1.0
        max_exponent = math.floor(-math.log2(peak))
        exponent = max(round((_TARGET_LEVEL_DB - level_db) / _convert_to_db(4.0)), 0)
        return float(2.0 ** (min(exponent, max_exponent) if is_too_quiet else max_exponent))


def _convert_to_db(power: float) -> float:
    return 10 * math.log10(max(power, _MIN_POWER))
