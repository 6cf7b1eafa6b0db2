"""The streaming time stretch."""

import numpy as np
import pytest

from rubato_sdk.tts.time_stretch import TimeStretcher

SAMPLE_RATE = 24_000


def stretch_audio(samples, tempo, chunk_count):
    stretcher = TimeStretcher(tempo, SAMPLE_RATE)
    chunks = [stretcher.push(chunk) for chunk in np.array_split(samples, chunk_count)]
    return np.concatenate([*chunks, stretcher.push(samples[:0], is_last=True)])


@pytest.mark.parametrize("tempo", [0.25, 0.3125, 0.5, 1, 1.1, 2, 3, 4])
def test_length_is_exact_and_pitch_is_preserved_for_any_chunks(tempo):
    frequencies = np.repeat([220, 330], SAMPLE_RATE)
    samples = np.sin(2 * np.pi * frequencies.cumsum() / SAMPLE_RATE).astype(np.float32)
    output = stretch_audio(samples, tempo, 1)
    assert len(output) == round(len(samples) / tempo)
    for half, expected in zip(np.array_split(output, 2), (220, 330), strict=True):
        peak_frequency = np.abs(np.fft.rfft(half, SAMPLE_RATE * 4)).argmax() / 4
        assert peak_frequency == pytest.approx(expected, rel=0.01)
    tail_length = round(0.08 * SAMPLE_RATE / tempo)
    assert output[-tail_length:].std() > 0.4
    assert np.array_equal(stretch_audio(samples, tempo, 37), output)


@pytest.mark.parametrize("sample_count", [0, 1, 960])
def test_short_input_has_the_exact_length(sample_count):
    assert len(stretch_audio(np.ones(sample_count, np.float32), 0.25, 1)) == 4 * sample_count
