"""`SpeechEngine` and `SpeechStream`."""

import asyncio
import threading
import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.fake_backend import FakeBatch
from helpers.support import assert_close, wait_until
from helpers.training import needs_espeak

from rubato_sdk import Events, InputError, PoolError, PoolFullError
from rubato_sdk.errors import TruncationError
from rubato_sdk.streaming.decode_engine import DecodeEngine
from rubato_sdk.tts import engine_worker, speech_stream
from rubato_sdk.tts.load import measure_generation_cost

TIMEOUT = 20  # seconds; only a deadlock takes this long
SAMPLES_PER_CHARACTER = 1920
TEXT = "  One two three,\nfour (five).  Six!"
LONG_TEXT = "A sentence of some length. " * 50


@pytest.fixture
def engine(fake_voice):
    with fake_voice.create_engine(3, buffer_seconds=1, warm_up=False) as engine:
        yield engine


def read_audio(stream):
    chunks = [np.empty(0, np.float32)]
    while (chunk := stream.read(timeout=TIMEOUT)) is not None:
        chunks.append(chunk)
    return np.concatenate(chunks)


@needs_espeak
def test_concurrent_requests_match_their_solo_results(voice):
    requests = [
        ("Text 3 and text 4, and text 5. Text 6.", {"seed": 1}),
        ("Text 12!", {"seed": 2, "seconds": 1.2}),
        ("Text 7. Text 8.", {"seed": 3, "speed": 0.8, "sample_rate": 16_000}),
    ]
    with voice.create_engine(3) as engine:
        streams = [engine.open(text, **options) for text, options in requests]
        for stream, (text, options) in zip(streams, requests, strict=True):
            audio = read_audio(stream)
            assert_close(audio, voice.speak(text, **options))
            words = stream.get_words()
            assert [word.text for word in words] == [word.strip(",.!") for word in text.split()]
            times = [0, *(time for word in words for time in (word.start, word.end))]
            assert all(left <= right for left, right in pairwise(times))
            assert times[-1] <= len(audio) / stream.sample_rate
            assert stream.cancel().text == text


def test_requests_share_steps(engine, backend):
    backend.step_seconds = 0.005
    streams = [engine.open(LONG_TEXT) for _ in range(3)]
    wait_until(lambda: 3 in backend.batch_sizes)
    with pytest.raises(PoolFullError):
        engine.open("Hello")
    assert all(len(stream.read(timeout=TIMEOUT)) for stream in streams)


def test_live_text_starts_at_the_first_clause_and_matches_the_whole_text(engine, fake_voice):
    stream = engine.open(seed=5)
    for character in TEXT[:17]:
        stream.push_text(character)
    first_chunk = stream.read(timeout=TIMEOUT)
    with pytest.raises(InputError, match="not bytes"):
        stream.push_text(b"ignored")
    stream.feed_text(TEXT[17:])
    assert_close(np.append(first_chunk, read_audio(stream)), fake_voice.speak(TEXT, seed=5))
    assert stream.get_events(2) == Events.join(fake_voice.events(TEXT, seed=5))[2:]
    stream.finish()
    with pytest.raises(InputError, match="finished"):
        stream.push_text("more")


def test_flush_speaks_an_incomplete_clause(engine):
    stream = engine.open(chunk_samples=4 * SAMPLES_PER_CHARACTER, pcm16=True)
    stream.push_text("Wait")
    stream.flush()
    assert stream.read(timeout=TIMEOUT).dtype == np.int16
    stream.finish()
    assert stream.read(timeout=TIMEOUT) is None


def test_stream_with_no_text_ends_with_no_audio(engine):
    stream = engine.open(speed=2)
    stream.finish()
    assert len(read_audio(stream)) == 0
    assert stream.cancel() == (0, 0, 0, "", True)


@pytest.mark.parametrize("speed", [1, 2])
def test_words_and_progress_refer_to_the_original_text(engine, speed):
    stream = engine.open(TEXT, speed=speed)
    read_audio(stream)
    seconds_per_character = 0.08 / speed
    five = stream.get_words(4)[0]
    assert five.text == TEXT[five.start_offset : five.end_offset] == "five"
    assert (five.start, five.end) == pytest.approx(np.array([20, 24]) * seconds_per_character)
    for character_count, expected in [(2, ""), (12, "  One two"), (13, "  One two three,")]:
        assert stream.cancel(character_count * seconds_per_character).text == expected
    assert stream.cancel(1000) == stream.get_progress()
    assert stream.get_progress().character_count == len(TEXT)


def test_progress_is_estimated_without_an_alignment(engine, backend):
    backend.has_alignment = False
    text = "word " * 39 + "end"
    stream = engine.open(text, chunk_samples=12 * SAMPLES_PER_CHARACTER)
    stream.read(timeout=TIMEOUT)
    assert stream.cancel() == (12 * SAMPLES_PER_CHARACTER, 0.96, 9, "word word", False)
    assert stream.get_words() == []


def test_slow_reader_pauses_generation_and_cancel_frees_the_slot(engine, backend):
    stream = engine.open()
    stream.push_text(LONG_TEXT)
    sample_count = len(stream.read(timeout=TIMEOUT))
    assert len(read_audio(engine.open("Others continue."))) == 16 * SAMPLES_PER_CHARACTER
    time.sleep(0.1)
    assert stream.get_events().seconds < 3
    assert stream.cancel().sample_count == sample_count
    assert (engine.stream_count, engine.load) == (0, 0)
    wait_until(lambda: not backend.batches[0].segments)
    stream.push_text("dropped")
    stream.finish()
    stream.fail(ConnectionError())
    assert stream.read(timeout=TIMEOUT) is None


def test_abandoned_stream_frees_its_slot(engine, backend):
    for _ in range(10):
        engine.open(LONG_TEXT).read(timeout=TIMEOUT)
    wait_until(lambda: not backend.batches[0].segments)
    assert engine.stream_count == 0


@pytest.mark.parametrize(
    ("word", "error_type", "event_count"),
    [("TRUNCATE", TruncationError, 3), ("REFUSE", InputError, 0), ("CRASH", PoolError, 0)],
)
def test_model_error_reaches_the_reader_and_the_engine_continues(
    engine, word, error_type, event_count
):
    stream = engine.open(f"One. {word} this. Never spoken.")
    with pytest.raises(error_type):
        read_audio(stream)
    assert stream.get_progress()[:3] == pytest.approx(
        ((4 + event_count) * SAMPLES_PER_CHARACTER, (4 + event_count) * 0.08, 4)
    )
    assert engine.stream_count == 0
    assert len(read_audio(engine.open("Next."))) == 5 * SAMPLES_PER_CHARACTER


def test_tokenization_failure_does_not_fail_other_streams(engine, backend, monkeypatch):
    def prepare_segment(segment):
        if segment.text == "Bad.":
            raise ValueError("the tokenizer crashed")
        return segment

    monkeypatch.setattr(backend, "prepare_segment", prepare_segment)
    text = "A sentence that is longer than the buffer."
    other_stream = engine.open(text)
    with pytest.raises(ValueError, match="tokenizer"):
        read_audio(engine.open("Good. Bad."))
    assert len(read_audio(other_stream)) == len(text) * SAMPLES_PER_CHARACTER


def test_link_url_and_emoji_are_not_words(engine):
    text = "I \u2764\ufe0f [the docs](http://a.b/c_(d))."
    stream = engine.open(text)
    read_audio(stream)
    assert [word.text for word in stream.get_words()] == ["I", "the", "docs"]
    assert stream.get_progress().text == text


def test_producer_error_reaches_an_async_reader(engine):
    async def generate_text():
        yield "Spoken. Not spo"
        raise ConnectionError("the LLM is unreachable")

    async def run_request():
        producer = asyncio.create_task(stream.afeed_text(generate_text()))
        with pytest.raises(ConnectionError, match="unreachable"):
            async for _ in stream:
                pass
        await producer

    stream = engine.open()
    asyncio.run(asyncio.wait_for(run_request(), TIMEOUT))
    assert stream.get_progress().text == "Spoken."


def test_infeasible_seconds_reaches_the_producer_and_the_reader(engine):
    stream = engine.open(seconds=0.1)
    stream.push_text(TEXT)
    for call in (stream.finish, lambda: read_audio(stream)):
        with pytest.raises(InputError, match="at least one event"):
            call()


@pytest.mark.parametrize(("overhead", "expected_count"), [(0.1, 3), (0.9, 1), (2, 8)])
def test_admission_follows_the_calibrated_load(fake_voice, monkeypatch, overhead, expected_count):
    monkeypatch.setattr(
        engine_worker, "measure_generation_cost", lambda _, __, count: overhead + 0.05 * count
    )
    monkeypatch.setattr(engine_worker.EngineWorker, "_measure_decoding_cost", lambda *_: 0.01)
    with fake_voice.create_engine(8, max_load=0.3) as engine:
        streams = [engine.open() for _ in range(expected_count)]
        with pytest.raises(PoolFullError):
            engine.open()
        streams.pop().cancel()
        engine.open()


def test_reservation_adds_load_but_does_not_exclude_the_only_speech(fake_voice, monkeypatch):
    monkeypatch.setattr(engine_worker, "measure_generation_cost", lambda _, __, count: 0.2 * count)
    monkeypatch.setattr(engine_worker.EngineWorker, "_measure_decoding_cost", lambda *_: 0.01)
    with fake_voice.create_engine(8, max_load=0.3) as engine, engine.reserve_stream():
        assert engine.load == pytest.approx(0.21)
        with pytest.raises(PoolFullError, match="max_load"):
            engine.reserve_stream()
        with engine.open(), pytest.raises(PoolFullError, match="max_load"):
            engine.open()


def test_admission_recovers_from_a_calibration_on_a_busy_machine(fake_voice, monkeypatch):
    monkeypatch.setattr(engine_worker, "measure_generation_cost", lambda *_: 5.0)
    monkeypatch.setattr(engine_worker.EngineWorker, "_measure_decoding_cost", lambda *_: 0.01)
    monkeypatch.setattr(engine_worker, "time", SimpleNamespace(monotonic=time.thread_time))
    with fake_voice.create_engine(8, max_load=0.001) as engine:
        read_audio(engine.open(LONG_TEXT[:100]))
        with engine.open(), pytest.raises(PoolFullError, match="max_load"):
            engine.open()


def test_calibration_measures_the_step_time(backend):
    backend.step_seconds = 0.02
    batch = backend.create_batch(2)
    assert measure_generation_cost(backend, batch, 2) >= 0.02 * backend.vocabulary.rate
    assert not batch.segments


def test_arrivals_under_load_start_quickly_and_never_underrun(fake_voice, monkeypatch):
    """A virtual clock advances by each step's cost, so the result is the same on any machine."""
    clock = SimpleNamespace(now=0.0)
    streams = []
    latencies = {}
    arrival_times = [0.0] * 6 + [0.3 + 0.1 * index for index in range(6)]
    run_generation = FakeBatch.run_step
    run_decoding = DecodeEngine.step

    def advance_clock(seconds):
        end_time = clock.now + seconds
        while len(streams) < len(arrival_times) and arrival_times[len(streams)] <= end_time:
            clock.now = arrival_times[len(streams)]
            streams.append(engine.open("A sentence that lasts for three seconds."))
        clock.now = end_time

    def time_generation(batch, keys):
        advance_clock(0.002 + 0.0002 * len(keys))
        return run_generation(batch, keys)

    def time_decoding(decoder, slots):
        chunks = run_decoding(decoder, slots)
        advance_clock(0.008 + 0.04 * sum(map(len, chunks)) / 24_000)
        for slot in slots:  # no stream ends before the last arrives, so slot numbers are indices
            latencies.setdefault(slot, clock.now - arrival_times[slot])
        return chunks

    for module in (engine_worker, speech_stream):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(FakeBatch, "run_step", time_generation)
    monkeypatch.setattr(DecodeEngine, "step", time_decoding)
    with fake_voice.create_engine(12, warm_up=False) as engine:
        engine._worker.submit_job(advance_clock, 0)
        wait_until(lambda: len(latencies) == 12 and engine.stream_count == 0, timeout=120)
    assert engine.underrun_count == 0
    assert max(latencies.values()) < 0.1
    assert clock.now < 0.8 * 3.2


def test_late_chunks_count_as_underruns(engine, backend):
    stream = engine.open(chunk_samples=SAMPLES_PER_CHARACTER)
    backend.step_seconds = 0.25
    stream.feed_text(["Slowly"])
    read_audio(stream)
    assert engine.underrun_count >= 1


def test_close_fails_open_streams_and_releases_the_batch(engine, backend):
    stream = engine.open(LONG_TEXT)
    stream.read(timeout=TIMEOUT)
    engine.close()
    for call in (lambda: read_audio(stream), engine.open, engine.check_running):
        with pytest.raises(PoolError, match="closed"):
            call()
    assert backend.batches[0].is_closed


def test_garbage_collected_engine_stops_its_thread(fake_voice):
    initial_thread_count = threading.active_count()
    fake_voice.create_engine(1, warm_up=False).open()
    wait_until(lambda: threading.active_count() == initial_thread_count)


def test_invalid_request_does_not_occupy_a_slot(engine):
    for options in ({"text": "?"}, {"text": "REFUSE"}, {"speed": 5}, {"chunk_samples": 0}):
        with pytest.raises(InputError):
            engine.open(**options)
    assert engine.stream_count == 0
