"""The audio buffer between a pool's worker and one stream's readers."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rubato_sdk.arrays import EMPTY_SAMPLES, Samples
from rubato_sdk.errors import PoolError


class AudioChannel:
    """A bounded queue of audio, on which both threads and asyncio tasks can wait.

    The worker pauses at `capacity` unread samples, and `on_space` notifies it of space. If
    `chunk_samples` is given, every chunk but the last has that length.
    """

    def __init__(
        self, capacity: int, chunk_samples: int | None, on_space: Callable[[], object]
    ) -> None:
        self._capacity = capacity + (chunk_samples or 0)
        self._chunk_samples = chunk_samples
        self._on_space = on_space
        self._condition = threading.Condition()
        self._async_waiters: set[asyncio.Future[None]] = set()
        self._chunks: deque[Samples] = deque()
        self._partial_chunk = EMPTY_SAMPLES
        self.written_count = 0
        self.is_paused = False
        self.is_closed = False
        self.error: Exception | None = None
        self.producer_error: Exception | None = None
        """Becomes `error` when the last audio is written."""
        self.read_count = 0

    @property
    def unread_count(self) -> int:
        """The number of samples that are written and not yet read."""
        return self.written_count - self.read_count

    @property
    def is_writable(self) -> bool:
        """Whether the worker should decode this stream."""
        return not self.is_paused and self.unread_count < self._capacity

    @property
    def is_readable(self) -> bool:
        """Whether there is a chunk, or the channel is closed."""
        return bool(self._chunks) or self.is_closed

    def write(self, samples: Samples, is_last: bool) -> None:
        """Append `samples`, and close the channel if `is_last`. A closed channel drops them."""
        with self._condition:
            if self.is_closed:
                return
            self.written_count += len(samples)
            if chunk_length := self._chunk_samples:
                pending_samples = np.concatenate([self._partial_chunk, samples])
                end = (
                    len(pending_samples)
                    if is_last
                    else len(pending_samples) - len(pending_samples) % chunk_length
                )
                self._chunks.extend(
                    pending_samples[start : start + chunk_length]
                    for start in range(0, end, chunk_length)
                )
                self._partial_chunk = pending_samples[end:]
            elif len(samples):
                self._chunks.append(samples)
            if is_last:
                self.error = self.producer_error
            self.is_closed = is_last
            self.notify_all()

    def abort(self, error: PoolError | None = None) -> None:
        """Close early. Readers get the unread audio and then `error`; None discards that audio."""
        with self._condition:
            if error is None:
                self._chunks.clear()
            elif not self.is_closed:
                self.error = error
            self.is_closed = True
            self.notify_all()

    def pop_chunk(self) -> Samples | None:
        """Return the next chunk, or None if there is none, or raise the stream's error."""
        with self._condition:
            if not self._chunks:
                self.check_error()
                return None
            was_full = self.unread_count >= self._capacity
            self.read_count += len(self._chunks[0])
            if was_full:
                self._on_space()
            return self._chunks.popleft()

    def check_error(self) -> None:
        """Raise the error of the pool or of the stream's producer, if either has failed."""
        if isinstance(self.error, PoolError):
            self.error.raise_copy()
        if self.error:
            raise self.error

    def wait_until(self, predicate: Callable[[], bool], timeout: float | None) -> bool:
        """Block until `predicate` is true. Return False if `timeout` seconds pass first."""
        with self._condition:
            return self._condition.wait_for(predicate, timeout)

    async def wait_until_async(self, predicate: Callable[[], bool]) -> None:
        """Suspend the current task until `predicate` is true."""
        while True:
            with self._condition:
                if predicate():
                    return
                waiter = asyncio.get_running_loop().create_future()
                self._async_waiters.add(waiter)
            try:
                await waiter
            finally:
                with self._condition:
                    self._async_waiters.discard(waiter)

    def notify_all(self) -> None:
        """Notify all waiting threads and asyncio tasks."""
        with self._condition:
            self._condition.notify_all()
            while self._async_waiters:
                waiter = self._async_waiters.pop()
                with suppress(RuntimeError):  # its event loop is closed
                    waiter.get_loop().call_soon_threadsafe(_resolve_waiter, waiter)


def _resolve_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
