"""`Pool`: many live streams, decoded in shared batches by one background thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncIterable, Iterable
from dataclasses import replace

from rubato_sdk.errors import InputError
from rubato_sdk.streaming.decode_engine import DecodePipeline, StreamOptions
from rubato_sdk.streaming.input_validator import InputValidator, Speech
from rubato_sdk.streaming.pool_worker import PoolWorker
from rubato_sdk.streaming.stream_reader import StreamReader
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_int, validate_positive

MAX_CAPACITY = 4096
MAX_BUFFER_SECONDS = 3600
_MAX_DECODER_DELAY = 0.1  # seconds: more than a codec's crossfade and the resamplers buffer


def validate_pool_size(capacity: object, buffer_seconds: object) -> tuple[int, float]:
    """Return `capacity` and `buffer_seconds`, or raise `InputError` if one is out of range."""
    seconds = validate_positive(buffer_seconds, "buffer_seconds")
    if seconds > MAX_BUFFER_SECONDS:
        raise InputError(
            f"buffer_seconds must be at most {MAX_BUFFER_SECONDS}, not {buffer_seconds}"
        )
    return validate_int(capacity, "capacity", 1, MAX_CAPACITY), seconds


class Pool:
    """Up to `capacity` streams, from any threads and tasks. Create one with `detokenizer.pool()`.

    >>> with detokenizer.pool(32) as pool, pool.open() as stream:
    ...     stream.push(ids)
    ...     stream.finish()
    ...     chunks = list(stream)
    """

    def __init__(
        self, pipeline: DecodePipeline, capacity: int, buffer_seconds: float, warm_up: bool
    ) -> None:
        self.capacity, self.buffer_seconds = validate_pool_size(capacity, buffer_seconds)
        self._pipeline = pipeline
        self._worker = PoolWorker(pipeline, self.capacity, warm_up)
        # The garbage collector may hold a lock that the worker needs, so this must not join it.
        weakref.finalize(self, self._worker.request_stop)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pool with {self.streams} of {self.capacity} streams>"

    @property
    def streams(self) -> int:
        """The number of streams that occupy a slot: those that are unfinished or still decoding."""
        return self._worker.stream_count

    def open(
        self,
        *,
        depth: int | None = None,
        prompt: Speech | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
        chunk_samples: int | None = None,
        pcm16: bool = False,
    ) -> PooledStream:
        """Open a stream. `prompt`, `sample_rate` and `seed` are as in `Detokenizer.stream`.

        Args:
            depth: The depth of its ids, by default the detokenizer's.
            chunk_samples: The sample count of every chunk but the last.
            pcm16: Return clipped int16 samples instead of float32.

        Raises:
            InputError: If an option is invalid.
            PoolFullError: If every slot is in use.
            PoolError: If the pool is closed or has failed.
        """
        pipeline = self._pipeline
        if depth is not None:
            pipeline = replace(pipeline, vocabulary=replace(pipeline.vocabulary, depth=depth))
        options = pipeline.validate_options(prompt, sample_rate, seed)
        return PooledStream(self, pipeline.vocabulary, options, chunk_samples, pcm16)

    def close(self) -> None:
        """Stop, and free the device's memory. Unfinished streams raise `PoolError`."""
        self._worker.close()


class PooledStream(InputValidator, StreamReader):
    """One stream of a pool. Push from one thread or task, and read from another.

    Its slot is freed after its last audio, when it is cancelled, or when it is garbage collected.
    """

    def __init__(
        self,
        pool: Pool,
        vocabulary: Vocabulary,
        options: StreamOptions,
        chunk_samples: int | None,
        pcm16: bool,
    ) -> None:
        InputValidator.__init__(self, vocabulary)
        StreamReader.__init__(
            self,
            pool._worker,
            options,
            buffer_seconds=pool.buffer_seconds,
            chunk_samples=chunk_samples,
            pcm16=pcm16,
        )
        self._pool = pool  # keeps the pool's worker alive
        self._max_queued_seconds = pool.buffer_seconds + pool._pipeline.delay + _MAX_DECODER_DELAY
        self._push_lock = threading.Lock()

    def push(self, speech: Speech, *, timeout: float | None = None) -> None:
        """Queue ids, their tokens as text, or `Events`. After `cancel` they are dropped.

        The call blocks while `buffer_seconds` of events await decoding, and decoding pauses while
        as much audio is unread, so read a long utterance while pushing it.

        Raises:
            InputError: If an id is invalid at its position, or the stream is finished.
            PoolError: If the pool is closed or has failed.
            TimeoutError: If the buffer is still full after `timeout` seconds.
        """
        if not self._channel.wait_until(self._can_push, timeout):
            raise TimeoutError(
                f"the stream's buffer is full after timeout={timeout} s: "
                "read its audio, or resume it"
            )
        self._queue_input(speech)

    async def apush(self, speech: Speech) -> None:
        """Queue `speech` as `push` does, but suspend the task while the buffer is full."""
        await self._channel.wait_until_async(self._can_push)
        self._queue_input(speech)

    def finish(self, *, drop_partial: bool = False) -> None:
        """End the input, without blocking. After `cancel` the call has no effect.

        A partial event raises `InputError`, unless `drop_partial`.
        """
        with self._push_lock:
            self._close_input(drop_partial or not self._finalizer.alive)
            self._worker.queue_events(self._channel, None, is_last=True)
        self._channel.notify_all()

    def fail(self, error: Exception) -> None:
        """End the input. The reader gets the audio of the complete events, and then `error`.

        After `finish`, the end marker or `cancel`, the call has no effect.
        """
        with self._push_lock:
            if not self._is_closed:
                self._channel.producer_error = error
        self.finish(drop_partial=True)

    def feed(self, pieces: Iterable[Speech]) -> None:
        """`push` each of `pieces`, and `finish`. Any exception goes to the reader, by `fail`.

        Iteration stops when the stream is cancelled.
        """
        self._feed_pieces(pieces, self.push)

    async def afeed(self, pieces: AsyncIterable[Speech]) -> None:
        """Do as `feed` does, for an asynchronous iterable."""
        await self._feed_pieces_async(pieces, self.apush)

    def pause(self) -> None:
        """Stop decoding, but keep the slot."""
        self._channel.is_paused = True

    def resume(self) -> None:
        """Continue decoding."""
        self._channel.is_paused = False
        self._worker.wake_thread()

    def cancel(self) -> None:
        """Discard queued events and unread audio, and free the slot. Blocked calls return."""
        self._abort_stream()

    def _can_push(self) -> bool:
        queued_seconds = self.seconds - self._channel.written_count / self.sample_rate
        is_closed = self._channel.is_closed or self._is_closed
        return is_closed or queued_seconds < self._max_queued_seconds

    def _queue_input(self, speech: Speech) -> None:
        with self._push_lock:
            self._channel.check_error()
            if (events := self._parse_input(speech)) or self._is_closed:
                self._worker.queue_events(self._channel, events, self._is_closed)
