"""Corrections for a live stream, in which only the audio so far is known."""

from __future__ import annotations

from collections import deque

import numpy as np

from rubato_sdk.arrays import FloatArray
from rubato_sdk.audio.corrections import FaultDetector

_MIN_SYLLABLE_FRAME_COUNT = 5  # more than the onset of a hum can give
_SYLLABLE_RISE_DB = 10.0
_BACKGROUND_FRAME_COUNT = 3
_MIN_PITCH_HZ = 60
_MAX_PITCH_HZ = 400
_MIN_VOICING = 0.4


class LiveFaultDetector(FaultDetector):
    """Decides on the audio so far, but amplifies only after it has detected quiet speech.

    A stream usually begins with room noise, which must not be amplified to the level of speech.
    Once amplification has begun, the gain falls gradually as the level rises, and does not jump
    to 1 at the threshold.
    """

    def __init__(self, sample_rate: int, channel_count: int, silence_offset_db: float = 0) -> None:
        super().__init__(sample_rate, channel_count, silence_offset_db)
        self._sample_rate = sample_rate
        self._recent_powers: deque[float] = deque(maxlen=_BACKGROUND_FRAME_COUNT)
        self._syllable_frame_count = 0

    def _add_frames(self, frames: FloatArray) -> None:
        super()._add_frames(frames)
        needs_evidence = super()._is_too_quiet() and not self._is_too_quiet()
        for channels in frames.swapaxes(0, 1):
            powers = channels.var(axis=1)
            background_power = min(self._recent_powers, default=np.inf)
            is_rising = powers.max() > background_power * 10 ** (_SYLLABLE_RISE_DB / 10)
            if needs_evidence and is_rising and self._is_voiced(channels[powers.argmax()]):
                self._syllable_frame_count += 1
            self._recent_powers.append(float(powers.max()))

    def _is_too_quiet(self) -> bool:
        return self._syllable_frame_count >= _MIN_SYLLABLE_FRAME_COUNT

    def _is_voiced(self, frame: FloatArray) -> bool:
        """Return whether `frame` is periodic at the pitch of a voice."""
        spectrum = np.abs(np.fft.rfft(frame - frame.mean(), 2 * len(frame))) ** 2
        # Rumble is correlated at every short lag, and would count as voiced.
        spectrum[: 2 * len(frame) * _MIN_PITCH_HZ // self._sample_rate] = 0
        correlations = np.fft.irfft(spectrum)
        lags = slice(self._sample_rate // _MAX_PITCH_HZ, self._sample_rate // _MIN_PITCH_HZ)
        return bool(correlations[lags].max() > _MIN_VOICING * correlations[0])
