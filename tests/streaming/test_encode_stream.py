"""`Tokenizer.stream`, on small seeded weights."""

import gc
import tracemalloc
from functools import cache
from itertools import cycle

import numpy as np
import pytest
import torch
from helpers.support import SAMPLE, make_speech

from rubato_sdk import Events, InputError, RubatoError, Tokenizer
from rubato_sdk.audio.reading import read_audio
from rubato_sdk.placement import PLACEMENTS

EVENT_CODECS = ["mimi-warp", "mimi"]
CAUSAL_CODECS = [*EVENT_CODECS, "mimi-fixed"]


@pytest.fixture(scope="module")
def load_tokenizer(tiny_mimi):
    @cache
    def load(codec="mimi-warp", **options):
        return Tokenizer.from_pretrained(f"{codec}:{tiny_mimi}", device="cpu", **options)

    return load


def make_paused_speech(seconds, sample_rate=24_000):
    audio = make_speech(seconds, sample_rate)
    audio[round(0.9 * sample_rate) : round(1.4 * sample_rate)] *= 0.001
    return audio


def encode_in_chunks(stream, audio, chunk_sizes):
    """Return the stream's events, and assert that its latency holds after each chunk."""
    parts = []
    offset = 0
    encoded_seconds = 0
    for size in cycle(chunk_sizes):
        parts.append(stream.push(audio[offset : offset + size]))
        offset = min(offset + size, len(audio))
        encoded_seconds += parts[-1].seconds
        assert offset / stream.sample_rate - encoded_seconds <= stream.latency + 1e-9
        if offset == len(audio):
            return Events.join([*parts, stream.finish()])


def assert_total_is_budget(tokenizer, events, sample_count, sample_rate):
    size = {"samples": sample_count, "sample_rate": sample_rate}
    assert len(events) == tokenizer.budget.events(**size)
    assert events.frames == tokenizer.budget.frames(**size)


@pytest.mark.parametrize("codec", CAUSAL_CODECS)
@pytest.mark.parametrize("sample_rate", [24_000, 44_100])
def test_events_do_not_depend_on_chunk_sizes(load_tokenizer, codec, sample_rate):
    tokenizer = load_tokenizer(codec)
    audio = make_paused_speech(2.3, sample_rate) + np.float32(0.1)  # with a correction
    expected, *others = (
        encode_in_chunks(tokenizer.stream(sample_rate=sample_rate), audio, sizes)
        for sizes in ([len(audio)], [sample_rate // 50], [1, 0, 3001, 7, 20_000])
    )
    assert others == [expected, expected]
    assert_total_is_budget(tokenizer, expected, len(audio), sample_rate)


@pytest.mark.parametrize("codec", EVENT_CODECS)
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("rate", "latency"), [(3, 1), (10, 0.4), (12.4, 1)])
def test_total_is_budget_for_every_placement(load_tokenizer, codec, placement, rate, latency):
    tokenizer = load_tokenizer(codec, placement=placement).with_rate(rate)
    audio = make_paused_speech(1.93, 16_000)
    audio[:4000] = 0
    stream = tokenizer.stream(16_000, latency=latency)
    assert latency - 0.04 < stream.latency <= latency
    assert_total_is_budget(tokenizer, encode_in_chunks(stream, audio, [320]), len(audio), 16_000)


@pytest.mark.parametrize("codec", EVENT_CODECS)
def test_total_is_budget_in_digital_silence_at_the_longest_latency(load_tokenizer, codec):
    tokenizer = load_tokenizer(codec).with_rate(3)
    audio = np.concatenate([make_speech(0.5, 8000), np.zeros(64_000, np.float32)])
    events = encode_in_chunks(tokenizer.stream(8000, latency=5), audio, [8000])
    assert_total_is_budget(tokenizer, events, len(audio), 8000)


@pytest.mark.parametrize("codec", CAUSAL_CODECS)
@pytest.mark.parametrize("sample_count", [1, 1919, 1920, 1921, 23_039, 23_040, 23_041, 28_800])
def test_total_is_budget_around_frame_boundaries(load_tokenizer, codec, sample_count):
    tokenizer = load_tokenizer(codec)
    events = encode_in_chunks(tokenizer.stream(24_000), make_speech(2)[:sample_count], [960])
    assert_total_is_budget(tokenizer, events, sample_count, 24_000)


@pytest.mark.parametrize("codec", CAUSAL_CODECS)
@pytest.mark.parametrize(
    ("sample_rate", "seconds"), [(24_000, 1.6), (24_000, 1.62), (16_000, 1.66)]
)
def test_native_rate_gives_whole_file_codes(load_tokenizer, codec, sample_rate, seconds):
    tokenizer = load_tokenizer(codec).with_rate(12.5)
    audio = make_speech(seconds, sample_rate)
    stream = tokenizer.stream(sample_rate)
    assert stream.latency == (0.08 if sample_rate == 24_000 else 0.087)
    assert encode_in_chunks(stream, audio, [320]) == tokenizer.encode(audio, sample_rate)


@pytest.mark.parametrize("codec", EVENT_CODECS)
def test_codes_equal_offline_codes_for_equal_durations(load_tokenizer, codec, monkeypatch):
    tokenizer = load_tokenizer(codec)
    audio = make_paused_speech(3.3)
    events = encode_in_chunks(tokenizer.stream(24_000), audio, [480])
    durations = torch.tensor(events.durations)[None]
    monkeypatch.setattr("rubato_sdk.streaming.encode_engine.place_events", lambda *_: durations)
    assert events == tokenizer.encode(audio, 24_000)


@pytest.mark.parametrize("codec", EVENT_CODECS)
def test_longest_event_is_in_the_pause(load_tokenizer, codec):
    events = encode_in_chunks(load_tokenizer(codec).stream(24_000), make_paused_speech(3), [4800])
    assert 0.9 < events.timestamps[events.durations.argmax()].mean() < 1.4


@pytest.mark.parametrize("codec", EVENT_CODECS)
def test_uniform_placement_stays_uniform(load_tokenizer, codec):
    tokenizer = load_tokenizer(codec, placement="uniform")
    events = encode_in_chunks(tokenizer.stream(24_000), make_paused_speech(3), [4800])
    assert np.ptp(events.durations) <= 2


def test_interleaved_streams_equal_solo_streams(load_tokenizer):
    tokenizer = load_tokenizer("mimi")
    clips = [make_speech(1.5, seed=seed) for seed in range(2)]
    streams = [tokenizer.stream(24_000) for _ in clips]
    heads = [stream.push(clip[:30_000]) for stream, clip in zip(streams, clips, strict=True)]
    for stream, clip, head in zip(streams, clips, heads, strict=True):
        events = head + stream.push(clip[30_000:]) + stream.finish()
        assert events == encode_in_chunks(tokenizer.stream(24_000), clip, [len(clip)])


def test_invalid_chunk_changes_no_state(load_tokenizer):
    tokenizer = load_tokenizer()
    audio = make_speech(1.3)
    stream = tokenizer.stream(24_000)
    head = stream.push(audio[:26_000])
    for chunk, message in [
        (np.append(np.zeros(200_000), np.nan), "NaN"),
        (np.full(9, 3000.0), "peak of 3000"),
        (b"\0\0", "np.frombuffer"),
        ("speech.flac", "must be numbers"),
        (None, "must be numbers"),
        (np.zeros(9, np.int64), "no known full scale"),
        (np.zeros((9, 2)), "had 1"),
        (np.zeros((9, 9)), "channel_axis"),
    ]:
        with pytest.raises(InputError, match=message):
            stream.push(chunk)
    events = head + stream.push(torch.from_numpy(audio[26_000:])) + stream.finish()
    assert events == encode_in_chunks(tokenizer.stream(24_000), audio, [len(audio)])


def test_finish_is_idempotent_and_ends_the_input(load_tokenizer):
    stream = load_tokenizer().stream(16_000)
    assert [len(stream.push([])), len(stream.finish()), len(stream.finish())] == [0, 0, 0]
    with pytest.raises(InputError, match="finished"):
        stream.push(np.zeros(1))


def test_interrupted_stream_refuses_to_continue(load_tokenizer, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    stream = load_tokenizer().stream(24_000)
    monkeypatch.setattr("rubato_sdk.placement.live.LivePlanner.commit", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.push(make_speech(1))
    monkeypatch.undo()
    with pytest.raises(RubatoError, match="interrupted"):
        stream.finish()


@pytest.mark.parametrize("latency", [0.1, -1, 6, float("nan"), "1", None])
def test_invalid_latency_is_refused(load_tokenizer, latency):
    with pytest.raises(InputError, match="latency must be"):
        load_tokenizer().stream(16_000, latency=latency)


@pytest.mark.parametrize("codec", CAUSAL_CODECS)
def test_minimum_latency_in_the_error_is_accepted(load_tokenizer, codec):
    tokenizer = load_tokenizer(codec)
    with pytest.raises(InputError, match="at least") as error:
        tokenizer.stream(44_100, latency=0)
    latency = float(str(error.value).split()[5])
    assert latency - 0.001 < tokenizer.stream(44_100, latency=latency).latency <= latency


def test_rubato_is_refused_by_name(tiny_rubato):
    with pytest.raises(InputError, match="encoder of rubato is not causal"):
        Tokenizer.from_pretrained(f"rubato:{tiny_rubato}").stream(16_000)


def test_with_rate_equals_a_loaded_tokenizer(load_tokenizer):
    audio = make_speech(1)
    expected = load_tokenizer(rate=5).encode(audio, 24_000)
    assert load_tokenizer().with_rate(5).encode(audio, 24_000) == expected
    assert load_tokenizer().vocabulary.rate == 10
    with pytest.raises(InputError, match="event rate"):
        load_tokenizer().with_rate(13)


def measure_retained_bytes():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
    return tracemalloc.get_traced_memory()[0] + sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("codec", EVENT_CODECS)
@pytest.mark.parametrize(
    "seconds",
    [pytest.param(9, marks=pytest.mark.slow), pytest.param(3600, marks=pytest.mark.acceptance)],
)
def test_memory_is_flat(load_tokenizer, codec, seconds):
    stream = load_tokenizer(codec).stream(44_100)
    audio = make_paused_speech(3, 44_100)
    tracemalloc.start()
    try:
        stream.push(audio)
        initial_bytes = measure_retained_bytes()
        for _ in range(seconds // 3):
            stream.push(audio)
        assert measure_retained_bytes() - initial_bytes < 500_000  # 3 s of audio
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_real_mimi_gives_whole_file_codes_in_80_ms_chunks(real_tokenizer):
    tokenizer = real_tokenizer.with_rate(12.5)
    audio, sample_rate = read_audio(SAMPLE, 0, 3)
    events = encode_in_chunks(tokenizer.stream(sample_rate), audio, [sample_rate * 8 // 100])
    assert events == tokenizer.encode(audio, sample_rate)
