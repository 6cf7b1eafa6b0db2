"""Many streams in one pool."""

import asyncio
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from helpers.seeded_rubato import assert_golden
from helpers.support import (
    assert_close,
    decode_in_pool_with_random_actions,
    make_random_events,
    wait_until,
)

from rubato_sdk import Detokenizer, Events, InputError, PoolError, PoolFullError
from rubato_sdk.runtime.cuda_graphs import CudaGraphRunner
from rubato_sdk.streaming.decode_engine import DecodeEngine, StreamOptions

TIMEOUT = 20  # seconds; only a deadlock takes this long


@pytest.fixture(scope="module", params=[False, True], ids=["eager", "fixed-shape"])
def any_detokenizer(request, codec_source):
    """Each codec, on CUDA if it is available, with steps of any shape and of fixed shapes."""
    return Detokenizer.from_pretrained(codec_source, graphs=request.param)


@pytest.fixture
def pool(detokenizer):
    with detokenizer.pool(3, buffer_seconds=1) as pool:
        yield pool


@pytest.fixture
def clip(detokenizer):
    return make_random_events(detokenizer.vocabulary.codec, 30, max_duration=7)


def push_events(stream, clip):
    for index in range(len(clip)):
        stream.push(clip[index], timeout=TIMEOUT)
    stream.finish()


@pytest.mark.filterwarnings("error:a CUDA graph")
def test_32_streams_on_a_random_schedule_match_decode(any_detokenizer):
    codec = any_detokenizer.vocabulary.codec
    clips = [
        make_random_events(
            codec, 20 + index, 1 + index % 12, index, [3, 9, 40][index % 3] if index < 9 else 5
        )
        for index in range(32)
    ]
    for clip, audio in zip(
        clips, decode_in_pool_with_random_actions(any_detokenizer, clips), strict=True
    ):
        assert_close(audio, any_detokenizer.decode(clip))


@pytest.mark.filterwarnings("error:a CUDA graph")
def test_consecutive_streams_match_decode(any_detokenizer):
    for seed, max_duration in enumerate((5, 60, 12)):
        clip = make_random_events(any_detokenizer.vocabulary.codec, 90, 8, seed, max_duration)
        stream = any_detokenizer.stream()
        chunks = [stream.push(clip[index]) for index in range(40)] + [
            stream.push(clip[40:]),
            stream.finish(),
        ]
        assert_golden(np.concatenate(chunks), any_detokenizer.decode(clip), 1e-4)


def test_warm_up_covers_every_step_shape(any_detokenizer, monkeypatch):
    shapes = set()
    run = CudaGraphRunner.run

    def record_shape(self, model, inputs, state, name):
        shapes.add((name, inputs[0].shape))
        return run(self, model, inputs, state, name)

    monkeypatch.setattr(CudaGraphRunner, "run", record_shape)
    any_detokenizer.pool(6).close()
    warm_up_shapes = set(shapes)
    decode_in_pool_with_random_actions(
        any_detokenizer,
        [
            make_random_events(any_detokenizer.vocabulary.codec, 70, seed=index)
            for index in range(5)
        ],
    )
    assert shapes == warm_up_shapes
    assert bool(shapes) == any_detokenizer.pipeline.use_graphs


def test_long_event_does_not_delay_other_streams(detokenizer, clip):
    engine = DecodeEngine(detokenizer.pipeline, 2, detokenizer.pipeline.decoder.pool_limits)
    for slot, duration in enumerate((64, 2)):
        engine.open(slot, StreamOptions(24_000))
        engine.push(slot, Events([duration], clip.codes[:1], clip.codec))
    long_audio, short_audio = engine.step([0, 1])
    assert len(short_audio) == 2 * 960
    assert 0 < len(long_audio) <= 8 * 960


@pytest.mark.parametrize("warm_up", [False, True])
@pytest.mark.parametrize("stream_count", [1, 8, 32])
def test_first_event_is_decoded_before_the_second_arrives(detokenizer, clip, stream_count, warm_up):
    with detokenizer.pool(stream_count, warm_up=warm_up) as pool:
        streams = [pool.open(chunk_samples=960) for _ in range(stream_count)]
        for stream in streams:
            stream.push(clip[0])
        expected = detokenizer.decode(clip[0])[:960]
        for stream in streams:
            assert_close(stream.read(timeout=TIMEOUT), expected)


@pytest.mark.parametrize(
    "invalid_id", [-1, 17, 1002, 1066], ids=["negative", "text", "duration", "codebook"]
)
def test_invalid_id_is_rejected_at_push_and_every_stream_continues(tiny_mimi, clip, invalid_id):
    detokenizer = Detokenizer.from_pretrained(tiny_mimi, offset=1000)
    ids = detokenizer.vocabulary.to_ids(clip[:4])
    with detokenizer.pool(2) as pool:
        invalid_stream, other_stream = streams = pool.open(), pool.open()
        invalid_stream.push(ids[:11])
        other_stream.push(ids[:20])
        invalid_stream.pause()  # without decoding, only validation can detect the id
        with pytest.raises(InputError, match=f"id {invalid_id} .* codebook 1, 1130 to 1193"):
            invalid_stream.push([*ids[11:20], invalid_id, *ids[21:]])
        invalid_stream.resume()
        for stream, remaining_ids in zip(streams[::-1], (ids[20:], ids[11:]), strict=True):
            stream.push(remaining_ids)
            stream.finish()
            assert_close(np.concatenate(list(stream)), detokenizer.decode(clip[:4]))


def test_streams_of_up_to_two_events_return_every_sample(any_detokenizer):
    codec = any_detokenizer.vocabulary.codec
    with any_detokenizer.pool(1, warm_up=False) as pool:
        for event_count in (0, 1, 2):
            clip = make_random_events(codec, event_count)
            stream = pool.open()
            stream.push(any_detokenizer.vocabulary.to_ids(clip, markers=True))
            assert sum(map(len, stream)) == clip.frames * codec.output_hop
            wait_until(lambda: pool.streams == 0)


def test_partial_event_is_reported(detokenizer, pool, clip):
    stream = pool.open()
    stream.push(detokenizer.vocabulary.to_ids(clip)[:13])
    with pytest.raises(InputError, match="4 of its 9 ids"):
        stream.finish()
    stream.finish(drop_partial=True)
    assert not stream.ended
    assert_close(np.concatenate(list(stream)), detokenizer.decode(clip[0]))


def test_full_pool_rejects_streams_until_one_ends(pool, clip):
    streams = [pool.open() for _ in range(3)]
    for end in ("cancel", "drop", "finish"):
        with pytest.raises(PoolFullError, match="3 streams"):
            pool.open()
        stream = streams.pop(0)
        stream.push(clip[:2])
        if end == "cancel":
            stream.cancel()
        elif end == "finish":
            stream.finish()
            assert sum(map(len, stream)) == 960 * clip[:2].frames
        del stream
        assert pool.streams == 2
        streams.append(pool.open())


def test_backpressure_loses_no_audio(detokenizer, pool, clip):
    stream = pool.open()
    pushed_count = 0
    with pytest.raises(TimeoutError, match="buffer is full"):
        for pushed_count in range(len(clip)):
            stream.push(clip[pushed_count], timeout=0.3)
    assert 1 < stream.seconds < 3
    with ThreadPoolExecutor() as threads:
        threads.submit(push_events, stream, clip[pushed_count:])
        assert_close(np.concatenate(list(stream)), detokenizer.decode(clip))


def test_paused_stream_does_not_block_others(detokenizer, pool, clip):
    paused_stream, other_stream = pool.open(), pool.open()
    paused_stream.pause()
    for stream in (paused_stream, other_stream):
        stream.push(clip)
        stream.finish()
    assert sum(map(len, other_stream)) == 960 * clip.frames
    with pytest.raises(TimeoutError):
        paused_stream.read(timeout=0)
    paused_stream.resume()
    assert_close(np.concatenate(list(paused_stream)), detokenizer.decode(clip))


@pytest.mark.parametrize("size", [160, 40_000])
def test_fixed_length_pcm16_chunks_after_a_prompt(detokenizer, pool, clip, size):
    options = {"prompt": clip[:4], "sample_rate": 16_000}
    stream = pool.open(chunk_samples=size, pcm16=True, **options)
    stream.push([0, *detokenizer.vocabulary.to_ids(clip), 1])
    chunks = list(stream)
    assert {(len(chunk), chunk.dtype.name) for chunk in chunks[:-1]} == {(size, "int16")}
    assert_close(np.concatenate(chunks) / 32768, detokenizer.decode(clip, **options).clip(-1, 1))


def test_threads_and_tasks_share_a_pool(detokenizer, pool, clip):
    async def decode_clip():
        async def push_ids():
            for token in detokenizer.vocabulary.to_ids(clip):
                await stream.apush(token)
            stream.finish()

        with pool.open() as stream:
            producer = asyncio.create_task(push_ids())
            chunks = [chunk async for chunk in stream]
            await producer
            return np.concatenate(chunks)

    async def run_two_tasks():
        return await asyncio.wait_for(asyncio.gather(decode_clip(), decode_clip()), TIMEOUT)

    with ThreadPoolExecutor() as threads:
        tasks = threads.submit(asyncio.run, run_two_tasks())
        stream = pool.open()
        threads.submit(push_events, stream, clip)
        for audio in (np.concatenate(list(stream)), *tasks.result()):
            assert_close(audio, detokenizer.decode(clip))


def test_cancel_releases_blocked_callers(pool, clip):
    stream = pool.open()
    stream.pause()
    with ThreadPoolExecutor() as threads:
        futures = threads.submit(push_events, stream, clip), threads.submit(stream.read)
        wait_until(lambda: stream.seconds > 1)
        stream.cancel()
        assert [future.result(TIMEOUT) for future in futures] == [None, None]


def test_close_fails_open_streams_and_keeps_finished_ones(pool, clip):
    finished_stream, open_stream = pool.open(), pool.open()
    push_events(finished_stream, clip[:2])
    wait_until(lambda: pool.streams == 1)
    pool.close()
    assert sum(map(len, finished_stream)) == 960 * clip[:2].frames
    for call in (open_stream.read, pool.open, lambda: open_stream.push(clip)):
        with pytest.raises(PoolError, match="closed"):
            call()


def test_device_error_reaches_every_reader(detokenizer, pool, clip, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(detokenizer.pipeline.decoder, "decode_events", raise_out_of_memory)
    streams = [pool.open(), pool.open()]
    streams[0].push(clip)
    for stream in streams:
        with pytest.raises(PoolError, match="failed: out of memory"):
            stream.read(timeout=TIMEOUT)


def test_finish_releases_a_blocked_push(pool, clip):
    stream = pool.open()
    stream.pause()
    stream.push(clip)
    with ThreadPoolExecutor() as threads:
        future = threads.submit(stream.push, clip)
        time.sleep(0.05)
        stream.finish()
        assert "finished" in str(future.exception(TIMEOUT))


def test_finish_after_cancel_ignores_a_partial_event(detokenizer, pool, clip):
    stream = pool.open()
    stream.push(detokenizer.vocabulary.to_ids(clip)[:13])
    stream.cancel()
    stream.finish()
    assert stream.read(timeout=TIMEOUT) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_producer_error_reaches_the_reader_after_its_audio(detokenizer, pool, clip, is_async):
    def generate_ids():
        yield detokenizer.vocabulary.to_ids(clip)[:22]
        raise ConnectionError("the LM is unreachable")

    async def generate_ids_async():
        for ids in generate_ids():
            yield ids

    stream = pool.open()
    if is_async:
        asyncio.run(stream.afeed(generate_ids_async()))
    else:
        stream.feed(generate_ids())
    chunks = []
    with pytest.raises(ConnectionError, match="unreachable"):
        chunks.extend(stream)
    assert_close(np.concatenate(chunks), detokenizer.decode(clip[:2]))
    assert pool.streams == 0


def test_fail_after_finish_has_no_effect(pool, clip):
    stream = pool.open()
    stream.pause()
    stream.feed([clip[:2]])
    stream.fail(ConnectionError())
    stream.resume()
    assert sum(map(len, stream)) == 960 * clip[:2].frames


def test_forked_child_is_rejected(pool, monkeypatch):
    stream = pool.open()
    monkeypatch.setattr(os, "getpid", lambda: 0)
    for call in (pool.open, stream.read):
        with pytest.raises(PoolError, match="fork"):
            call()


def test_garbage_collected_pool_stops_its_thread(detokenizer):
    initial_thread_count = threading.active_count()
    detokenizer.pool(1).open()
    wait_until(lambda: threading.active_count() == initial_thread_count)


@pytest.mark.parametrize("options", [{"capacity": 0}, {"capacity": 5000}, {"buffer_seconds": 0}])
def test_invalid_pool_options_are_rejected(detokenizer, options):
    with pytest.raises(InputError, match=next(iter(options))):
        detokenizer.pool(**options)


def test_invalid_stream_options_do_not_allocate_a_slot(pool):
    for options in (
        {"chunk_samples": 0},
        {"depth": 99},
        {"sample_rate": 383_999},
        {"sample_rate": 1},
        {"seed": -1},
        {"prompt": [5]},
    ):
        with pytest.raises(InputError):
            pool.open(**options)
    assert pool.streams == 0


def measure_memory():
    gc.collect()
    return psutil.Process().memory_info().rss + torch.cuda.memory_allocated(), len(gc.get_objects())


@pytest.mark.parametrize(
    ("abandoned_count", "stream_seconds"),
    [
        pytest.param(250, 120, marks=pytest.mark.slow),
        pytest.param(1000, 1800, marks=pytest.mark.acceptance),
    ],
)
def test_memory_is_flat_after_abandoned_streams_and_a_long_stream(
    any_detokenizer, abandoned_count, stream_seconds
):
    codec = any_detokenizer.vocabulary.codec
    clip = make_random_events(codec, 100)

    def run_streams(stream_count, seconds):
        for _ in range(stream_count):
            stream = pool.open()
            stream.push(clip[:3])
            stream.read()
        with pool.open() as stream:
            while stream.seconds < seconds:
                stream.push(clip)
                while stream._channel.written_count < (stream.seconds - 1) * stream.sample_rate:
                    stream.read()

    with any_detokenizer.pool(2) as pool:
        run_streams(50, 60)
        bytes_before, objects_before = measure_memory()
        run_streams(abandoned_count, stream_seconds)
        bytes_after, objects_after = measure_memory()
    assert bytes_after - bytes_before < 20e6
    assert objects_after - objects_before < 200
