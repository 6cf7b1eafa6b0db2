"""The thread that owns a pool's engine. Other threads submit jobs to it."""

from __future__ import annotations

import atexit
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from queue import Empty, SimpleQueue

import numpy as np

from rubato_sdk.arithmetic import next_power_of_two
from rubato_sdk.arrays import Samples
from rubato_sdk.errors import PoolError, PoolFullError, get_first_line
from rubato_sdk.events import Events
from rubato_sdk.streaming.channel import AudioChannel
from rubato_sdk.streaming.decode_engine import DecodeEngine, DecodePipeline, StreamOptions

_WARM_UP_DURATIONS = (1, 2, 3, 4, 6, 8)


class PoolWorker:
    """Steps every stream that has queued events and space for their audio.

    `submit_job` takes no lock, so a finalizer may call it from any thread at any time.
    """

    _engine: DecodeEngine

    def __init__(self, pipeline: DecodePipeline, capacity: int, warm_up: bool) -> None:
        self._pipeline = pipeline
        self._capacity = capacity
        self._process_id = os.getpid()
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._free_slots = list(range(capacity))  # a heap: low slots keep batches small
        self._slots: dict[AudioChannel, int] = {}
        self._done_callbacks: dict[AudioChannel, Callable[[], object]] = {}
        self._admission_lock = threading.Lock()
        # A semaphore that a finalizer can release: `SimpleQueue.put` is reentrant.
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(capacity):
            self._permits.put(None)
        self._error: PoolError | None = None
        ready_event = threading.Event()
        if warm_up:
            self.submit_job(self._warm_up)
        self.submit_job(ready_event.set)
        self._thread = threading.Thread(
            target=self._run_loop, args=[ready_event], name="rubato-pool", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)  # a thread that is still inside torch would abort the exit
        try:
            ready_event.wait()
        except BaseException:
            self.request_stop()
            raise
        self.check_running()

    @property
    def stream_count(self) -> int:
        """The number of streams that occupy a slot."""
        return self._capacity - self._permits.qsize()

    def submit_job(self, job: Callable[..., object], *arguments: object) -> None:
        """Queue a call of `job` on the worker thread. Jobs run in order."""
        self._jobs.put(partial(job, *arguments))

    def check_running(self) -> None:
        """Raise `PoolError` if the pool has stopped."""
        self.check_process()
        if self._error:
            self._error.raise_copy()

    def check_process(self) -> None:
        """Raise `PoolError` in a forked child, which has no worker thread."""
        if os.getpid() != self._process_id:
            raise PoolError("a pool can't be used after a fork: create one in each process")

    def reserve_slot(self) -> None:
        """Reserve a slot until `remove_stream`, or raise `PoolFullError`."""
        self.check_running()
        try:
            self._permits.get_nowait()
        except Empty:
            raise PoolFullError(
                f"the pool is full, with {self._capacity} streams: wait for one to end, or create "
                "a pool of greater capacity"
            ) from None

    def add_stream(
        self, channel: AudioChannel, options: StreamOptions, on_done: Callable[[], object]
    ) -> None:
        """Start a stream. `on_done` is called just before its last audio is written."""
        with self._admission_lock:
            self.check_running()
            self._done_callbacks[channel] = on_done
        self.submit_job(self._open_stream, channel, options)

    def queue_events(self, channel: AudioChannel, events: Events | None, is_last: bool) -> None:
        """Queue a stream's events."""
        self.submit_job(self._push_events, channel, events, is_last)

    def remove_stream(self, channel: AudioChannel) -> None:
        """Free a stream's slot, if it still has one, and release its reservation."""
        # In this order, the worker frees the slot before it opens the next stream.
        self.submit_job(self._free_slot, channel)
        self._permits.put(None)

    def wake_thread(self) -> None:
        """Make the worker check again which streams are writable."""
        self.submit_job(lambda: None)

    def request_stop(self) -> None:
        """Ask the thread to exit. Streams that are still open get a `PoolError`."""
        self.submit_job(self._abort_streams, PoolError("the pool is closed"))

    def close(self) -> None:
        """Stop the thread, and wait for it to exit."""
        self.request_stop()
        self._thread.join()

    def _open_stream(self, channel: AudioChannel, options: StreamOptions) -> None:
        self._slots[channel] = heappop(self._free_slots)
        self._engine.open(self._slots[channel], options)

    def _push_events(self, channel: AudioChannel, events: Events | None, is_last: bool) -> None:
        if (slot := self._slots.get(channel)) is not None:
            if events:
                self._engine.push(slot, events)
            if is_last:
                self._engine.close(slot)

    def _free_slot(self, channel: AudioChannel) -> None:
        self._done_callbacks.pop(channel, None)
        if (slot := self._slots.pop(channel, None)) is not None:
            if self._engine.is_open(slot):
                self._engine.cancel(slot)
            heappush(self._free_slots, slot)

    def _abort_streams(self, error: PoolError) -> None:
        with self._admission_lock:
            self._error = self._error or error
        for channel in list(self._done_callbacks):
            channel.abort(self._error)

    def _run_loop(self, ready_event: threading.Event) -> None:
        try:
            limits = self._pipeline.decoder.pool_limits
            self._engine = DecodeEngine(self._pipeline, self._capacity, limits)
            is_idle = True
            while not self._error:
                if is_idle:
                    self._jobs.get()()
                for _ in range(self._jobs.qsize()):
                    self._jobs.get()()
                is_idle = bool(self._error) or not self._run_step()
        except Exception as cause:  # such as out of memory: every waiting caller must be released
            error = PoolError(f"the pool has failed: {get_first_line(cause)}")
            error.__cause__ = cause
            traceback.clear_frames(cause.__traceback__)  # they reference the engine's tensors
            self._abort_streams(error)
        finally:
            atexit.unregister(self.close)
            ready_event.set()
            self._release_state()

    def _release_state(self) -> None:
        vars(self).pop("_engine", None)

    def _run_step(self) -> bool:
        """Return whether any stream had work."""
        channels = [
            channel
            for channel, slot in self._slots.items()
            if channel.is_writable and self._engine.has_work(slot)
        ]
        if channels:
            self._decode_streams(channels)
        return bool(channels)

    def _decode_streams(self, channels: Sequence[AudioChannel]) -> None:
        slots = [self._slots[channel] for channel in channels]
        for channel, slot, samples in zip(channels, slots, self._engine.step(slots), strict=True):
            self._write_audio(channel, samples, is_last=not self._engine.is_open(slot))

    def _write_audio(self, channel: AudioChannel, samples: Samples, is_last: bool) -> None:
        if is_last:
            self._done_callbacks[channel]()
            self._free_slot(channel)
        channel.write(samples, is_last)

    def _warm_up(self) -> None:
        """Allocate the state, and on CUDA capture and verify a graph for each batch size."""
        engine = self._engine
        decoder = self._pipeline.decoder
        durations = self._apply_fixed_duration(_WARM_UP_DURATIONS)
        max_batch_size = 1
        if engine.graphs:  # streams must last until every slot of the KV cache is in use
            max_batch_size = next_power_of_two(self._capacity)
            durations *= 1 + decoder.history_frames // sum(durations)
        for exponent in range(max_batch_size.bit_length()):
            engine.drain(self._queue_random_events(min(1 << exponent, self._capacity), durations))

    def _apply_fixed_duration(self, durations: Sequence[int]) -> list[int]:
        """Replace each of `durations` with the codec's fixed duration, if it has one."""
        return [self._pipeline.decoder.spec.fixed_duration or duration for duration in durations]

    def _queue_random_events(self, slot_count: int, durations: Sequence[int]) -> range:
        """Open the first `slot_count` slots, each with a complete utterance, and return them."""
        codec = self._pipeline.decoder.spec
        generator = np.random.default_rng(0)
        for slot in range(slot_count):
            codes = generator.integers(codec.codebook_size, size=(len(durations), codec.max_depth))
            self._engine.open(slot, StreamOptions(self._pipeline.sample_rate, seed=slot))
            self._engine.push(slot, Events(durations, codes, codec))
            self._engine.close(slot)
        return range(slot_count)
