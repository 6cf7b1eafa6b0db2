"""Each response format decodes to its input, with a decoder from another library if one exists."""

import io
from contextlib import closing

import av
import numpy as np
import pytest
import scipy.signal
import soundfile

from rubato_sdk.server.audio_formats import RESPONSE_FORMATS

CHUNK_SECONDS = 0.08
CHUNK_COUNT = 20


def encode_chirp(format_name, voice_sample_rate):
    audio_format = RESPONSE_FORMATS[format_name]
    sample_rate = audio_format.sample_rate or voice_sample_rate
    times = np.arange(round(CHUNK_COUNT * CHUNK_SECONDS * sample_rate)) / sample_rate
    samples = (10_000 * scipy.signal.chirp(times, 100, times[-1], 3000)).astype("<i2")
    with closing(audio_format.create_encoder(sample_rate)) as encoder:
        parts = [*map(encoder.encode_chunk, np.split(samples, CHUNK_COUNT)), encoder.finish()]
    return samples / 32768, sample_rate, parts


def decode_audio(format_name, data):
    if format_name == "pcm":
        return np.frombuffer(data, "<i2") / 32768, 24_000
    if format_name != "aac":
        return soundfile.read(io.BytesIO(data))
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


@pytest.mark.parametrize("voice_sample_rate", [24_000, 44_100])
@pytest.mark.parametrize("format_name", RESPONSE_FORMATS)
def test_format_decodes_to_every_input_sample(format_name, voice_sample_rate):
    expected, sample_rate, parts = encode_chirp(format_name, voice_sample_rate)
    actual, actual_sample_rate = decode_audio(format_name, b"".join(parts))
    assert actual_sample_rate == sample_rate
    if format_name in ("pcm", "wav", "flac"):
        assert np.array_equal(actual, expected)
        return
    assert 0 <= len(actual) - len(expected) < 0.1 * sample_rate
    delay = scipy.signal.correlate(actual, expected, "valid").argmax()
    assert (actual[delay : delay + len(expected)] - expected).std() < 0.15 * expected.std()


@pytest.mark.parametrize("format_name", sorted(RESPONSE_FORMATS.keys() - {"flac"}))
def test_format_streams_from_its_second_chunk(format_name):
    assert all(encode_chirp(format_name, 24_000)[2][1:CHUNK_COUNT])


@pytest.mark.parametrize("format_name", RESPONSE_FORMATS)
def test_encoder_accepts_no_audio(format_name):
    with closing(RESPONSE_FORMATS[format_name].create_encoder(24_000)) as encoder:
        assert len(encoder.finish()) < 200
