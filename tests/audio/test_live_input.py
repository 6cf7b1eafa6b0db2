"""`LiveInput`: chunk layouts, resampling and live corrections."""

import numpy as np
import pytest
import soxr
from helpers.support import SAMPLE

from rubato_sdk import InputError
from rubato_sdk.audio.live_input import LiveInput
from rubato_sdk.audio.reading import read_audio

BLOCK_LENGTH = 1920
SPEECH, SAMPLE_RATE = read_audio(SAMPLE)


def convert_chunks(chunks, source_rate=SAMPLE_RATE, target_rate=SAMPLE_RATE, **options):
    live_input = LiveInput(source_rate, target_rate, BLOCK_LENGTH, **options)
    blocks = []
    for chunk in chunks:
        live_input.push(chunk)
        blocks += live_input.read_blocks()
    blocks += live_input.read_last_blocks()
    assert {len(block) for block in blocks[:-1]} <= {BLOCK_LENGTH}
    return np.concatenate(blocks), live_input.corrections


@pytest.mark.parametrize("sample_rate", [2000, 8000, 11_025, 16_000, 44_100, 44_101, 192_000])
@pytest.mark.parametrize("seconds", [0.0005, 0.16, 0.161, 1.317])
def test_resampling_equals_whole_signal_for_any_chunks(sample_rate, seconds):
    rng = np.random.default_rng(0)
    signal = rng.normal(0, 0.1, round(seconds * sample_rate)).astype(np.float32)
    actual, _ = convert_chunks([signal], sample_rate, 24_000)
    assert len(actual) == -(-len(signal) * 24_000 // sample_rate)
    expected = soxr.resample(np.pad(signal, (0, 100)), sample_rate, 24_000)
    assert np.abs(actual - expected[: len(actual)]).max() < 3e-6
    chunks = np.split(signal, np.sort(rng.integers(len(signal), size=30)))
    assert np.array_equal(convert_chunks(chunks, sample_rate, 24_000)[0], actual)


def test_chunks_are_copied():
    def reuse_buffer():
        buffer = np.empty(100, np.float32)
        for chunk in SPEECH[:5000].reshape(-1, 100):
            buffer[:] = chunk
            yield buffer

    assert np.array_equal(convert_chunks(reuse_buffer())[0], SPEECH[:5000])


@pytest.mark.parametrize("channel_axis", [0, 1])
def test_tiny_chunks_keep_the_channel_axis_of_the_first(channel_axis):
    stereo = np.stack([SPEECH[:3000], SPEECH[:3000]], channel_axis)
    chunks = np.split(stereo, [100, 101, 103], 1 - channel_axis)
    assert np.array_equal(convert_chunks(chunks)[0], SPEECH[:3000])
    with pytest.raises(InputError, match="ambiguous"):
        convert_chunks(chunks[1:])
    assert len(convert_chunks(chunks[1:], channel_axis=channel_axis)[0]) == 2900


def make_background(kind):
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.0003, 20 * SAMPLE_RATE)
    times = np.arange(len(noise)) / SAMPLE_RATE
    if kind == "muted":
        noise *= times % 2 > 1
    elif kind == "keyboard":
        noise *= 1 + 20 * (times % 0.3 < 0.03)
    elif kind == "hum":
        noise += 0.003 * np.sin(2 * np.pi * 120 * times) * (times > 1)
    return noise.astype(np.float32)


@pytest.mark.parametrize("kind", ["hiss", "muted", "keyboard", "hum"])
def test_speech_after_background_noise_is_unchanged(kind):
    audio = np.concatenate([make_background(kind), SPEECH])
    assert np.array_equal(convert_chunks([audio])[0], audio)


def test_quiet_speech_is_amplified_and_loud_speech_after_it_does_not_clip():
    quiet = np.tile(SPEECH, 2) / 128
    actual, corrections = convert_chunks([quiet])
    assert corrections == ("level",)
    assert 0.25 <= actual[len(SPEECH) :].std() / SPEECH.std() <= 2
    assert np.array_equal(convert_chunks([quiet], correct_audio=False)[0], quiet)
    actual, _ = convert_chunks([quiet, SPEECH / np.abs(SPEECH).max()])
    assert np.abs(actual).max() <= 1


@pytest.mark.parametrize(
    ("name", "audio"),
    [("dc_offset", SPEECH + 0.2), ("polarity", np.stack([SPEECH, -SPEECH], 1))],
)
def test_fault_is_corrected_after_the_first_frames(name, audio):
    actual, corrections = convert_chunks([audio])
    assert corrections == (name,)
    assert np.abs(actual - SPEECH)[SAMPLE_RATE // 2 :].max() < 0.005


def test_excessive_peak_is_attenuated():
    actual, corrections = convert_chunks([SPEECH * (8 / np.abs(SPEECH).max())])
    assert corrections == ("level",)
    assert np.abs(actual[SAMPLE_RATE // 2 :]).max() <= 1.5
