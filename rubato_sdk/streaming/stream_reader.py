"""The output side of a stream that a worker thread decodes."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from numpy.typing import NDArray

from rubato_sdk.audio.writing import to_pcm16
from rubato_sdk.errors import InputError, PoolError
from rubato_sdk.streaming.channel import AudioChannel
from rubato_sdk.streaming.decode_engine import StreamOptions
from rubato_sdk.streaming.pool_worker import PoolWorker
from rubato_sdk.validation import validate_int

_MAX_CHUNK_SECONDS = 60
_SAMPLE_RATE_MULTIPLE = 25


class StreamReader(ABC):
    """Occupies a slot of `worker`, and reads its audio from any thread or asyncio task.

    The slot is freed after the last audio, on cancellation, or on garbage collection. Raises
    `InputError` for an invalid sample rate or `chunk_samples`, and `PoolError` if there is no slot.
    """

    def __init__(
        self,
        worker: PoolWorker,
        options: StreamOptions,
        *,
        buffer_seconds: float,
        chunk_samples: int | None,
        pcm16: bool,
    ) -> None:
        if options.sample_rate % _SAMPLE_RATE_MULTIPLE:  # its resampler would stall other streams
            raise InputError(
                f"sample_rate must be a multiple of {_SAMPLE_RATE_MULTIPLE} Hz in a pool, "
                f"not {options.sample_rate}"
            )
        if chunk_samples is not None:
            max_chunk_samples = _MAX_CHUNK_SECONDS * options.sample_rate
            chunk_samples = validate_int(chunk_samples, "chunk_samples", 1, max_chunk_samples)
        self.sample_rate = options.sample_rate
        self._worker = worker
        self._pcm16 = pcm16
        self._channel = AudioChannel(
            math.ceil(buffer_seconds * options.sample_rate), chunk_samples, worker.wake_thread
        )
        worker.reserve_slot()
        self._finalizer = weakref.finalize(self, worker.remove_stream, self._channel)
        # Closing the pool at exit must still find the stream, to release its readers.
        self._finalizer.atexit = False
        worker.add_stream(self._channel, options, self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abort_stream()

    @abstractmethod
    def finish(self) -> None:
        """End the input."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """End the input. The reader gets the audio of the input so far, and then `error`."""

    def read(self, *, timeout: float | None = None) -> NDArray[Any] | None:
        """Block until the next chunk `[samples]` is decoded and return it, or None after the last.

        Chunks are float32, or int16 if the stream was opened with `pcm16`.

        Raises:
            PoolError: If the pool was closed or failed before the stream ended.
            Exception: The error that ended the stream, after all the audio that preceded it.
            TimeoutError: If no chunk is available after `timeout` seconds.
        """
        self._worker.check_process()
        while self._channel.wait_until(lambda: self._channel.is_readable, timeout):
            was_closed = self._channel.is_closed
            if (chunk := self._pop_chunk()) is not None or was_closed:
                return chunk
        raise TimeoutError(f"the stream produced no audio within timeout={timeout} s")

    async def aread(self) -> NDArray[Any] | None:
        """Return the next chunk as `read` does, but suspend the task until one is available."""
        self._worker.check_process()
        while True:
            await self._channel.wait_until_async(lambda: self._channel.is_readable)
            was_closed = self._channel.is_closed
            if (chunk := self._pop_chunk()) is not None or was_closed:
                return chunk

    def __iter__(self) -> Iterator[NDArray[Any]]:
        while (chunk := self.read()) is not None:
            yield chunk

    async def __aiter__(self) -> AsyncIterator[NDArray[Any]]:
        while (chunk := await self.aread()) is not None:
            yield chunk

    def _abort_stream(self) -> None:
        self._finalizer()
        self._channel.abort()

    def _pop_chunk(self) -> NDArray[Any] | None:
        chunk = self._channel.pop_chunk()
        return to_pcm16(chunk) if self._pcm16 and chunk is not None else chunk

    def _feed_pieces[Piece](self, pieces: Iterable[Piece], push: Callable[[Piece], None]) -> None:
        with self._forward_errors():
            for piece in pieces:
                push(piece)
                if self._channel.is_closed:
                    break
            self.finish()

    async def _feed_pieces_async[Piece](
        self, pieces: AsyncIterable[Piece], push: Callable[[Piece], Awaitable[None]]
    ) -> None:
        with self._forward_errors():
            async for piece in pieces:
                await push(piece)
                if self._channel.is_closed:
                    break
            self.finish()

    @contextmanager
    def _forward_errors(self) -> Iterator[None]:
        """Pass a producer's exception to the reader. An interruption is also re-raised."""
        try:
            yield
        except Exception as error:
            self.fail(error)
        except BaseException as error:
            self.fail(PoolError(f"the stream's producer was stopped by {type(error).__name__}"))
            raise
