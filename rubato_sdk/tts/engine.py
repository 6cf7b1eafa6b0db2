"""`SpeechEngine`: many live requests to one voice, which share its model and its decoder."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from rubato_sdk.errors import PoolFullError
from rubato_sdk.streaming.decode_engine import DecodePipeline
from rubato_sdk.streaming.pool import validate_pool_size
from rubato_sdk.tts.backend import SpeechBackend, VoicePrompt
from rubato_sdk.tts.engine_worker import EngineWorker
from rubato_sdk.tts.planning import SegmentPlanner
from rubato_sdk.tts.speech_stream import SpeechStream
from rubato_sdk.tts.voice_prompt import PromptSource
from rubato_sdk.validation import validate_positive


class SpeechEngine:
    """Up to `capacity` streams, from any threads and tasks. Create one with `create_engine`.

    >>> with voice.create_engine() as engine, engine.open("Hello there.") as stream:
    ...     chunks = list(stream)
    """

    def __init__(
        self,
        backend: SpeechBackend[Any],
        pipeline: DecodePipeline,
        encode_prompt: Callable[[PromptSource], VoicePrompt],
        *,
        capacity: int,
        buffer_seconds: float,
        max_load: float | None,
        warm_up: bool,
    ) -> None:
        self.capacity, self.buffer_seconds = validate_pool_size(capacity, buffer_seconds)
        self.max_load = None if max_load is None else validate_positive(max_load, "max_load")
        self._backend = backend
        self._pipeline = pipeline
        self._encode_prompt = encode_prompt
        self._streams: weakref.WeakSet[SpeechStream] = weakref.WeakSet()
        self._reservations: weakref.WeakSet[SpeechStream] = weakref.WeakSet()
        self._admission_lock = threading.RLock()
        self._worker = EngineWorker(backend, pipeline, self.capacity, warm_up)
        # The garbage collector may hold a lock that the worker needs, so this must not join it.
        weakref.finalize(self, self._worker.request_stop)

    def __enter__(self) -> SpeechEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SpeechEngine with {self.stream_count} of {self.capacity} streams>"

    @property
    def stream_count(self) -> int:
        """The number of streams that occupy a slot: those that are not yet entirely decoded."""
        return self._worker.stream_count

    @property
    def load(self) -> float:
        """The fraction of the worker's time that the open streams need to run in real time."""
        with self._admission_lock:
            return self._worker.estimate_load(self._collect_tempos())

    @property
    def underrun_count(self) -> int:
        """The number of chunks that came too late for playback that began with the first one."""
        return self._worker.underrun_count

    def open(
        self,
        text: str | None = None,
        *,
        voice: PromptSource | None = None,
        seed: int = 0,
        seconds: float | None = None,
        speed: float = 1.0,
        sample_rate: int | None = None,
        chunk_samples: int | None = None,
        pcm16: bool = False,
    ) -> SpeechStream:
        """Open a stream for the whole `text`, or for `push_text` and `finish` if it is None.

        `voice`, `seed`, `seconds`, `speed` and `sample_rate` are as in `Voice.stream`, and
        `chunk_samples` and `pcm16` as in `Pool.open`.

        Raises:
            InputError: If `text` or an option is invalid.
            PoolFullError: If every slot is in use, or the stream would exceed `max_load`.
            PoolError: If the engine is closed or has failed.
        """
        options = self._pipeline.validate_options(None, sample_rate, seed)
        planner = SegmentPlanner(
            self._backend,
            voice=None if voice is None else self._encode_prompt(voice),
            seed=seed,
            seconds=seconds,
            speed=speed,
            needs_alignment=True,
            is_live_text=text is None,
        )
        segments = None if text is None else planner.plan_text(text)
        with self._admission_lock:
            self.check_running()
            if any(stream.tempo for stream in self._streams - self._reservations):
                self._check_load(planner.tempo)
            stream = SpeechStream(
                self,
                self._worker,
                self._backend,
                planner,
                options,
                buffer_seconds=self.buffer_seconds,
                chunk_samples=chunk_samples,
                pcm16=pcm16,
            )
            self._streams.add(stream)
        if segments is not None:
            stream._queue_segments(segments, is_last=True)
        return stream

    def reserve_stream(self) -> SpeechStream:
        """Open an idle stream that adds work outside the engine to its load, until it is cancelled.

        It raises as `open` does. Reservations alone never make `open` refuse for the load: they
        run no step, so nothing would correct an estimate that is too high.
        """
        with self._admission_lock:
            if self._collect_tempos():
                self._check_load(1.0)
            stream = self.open()
            self._reservations.add(stream)
        return stream

    def check_running(self) -> None:
        """Raise `PoolError` if the engine is closed or has failed."""
        self._worker.check_running()

    def close(self) -> None:
        """Stop, and free the device's memory. Unfinished streams raise `PoolError`."""
        self._worker.close()

    def _collect_tempos(self) -> list[float]:
        return [tempo for stream in self._streams if (tempo := stream.tempo)]

    def _check_load(self, tempo: float) -> None:
        if self.max_load is None or not self._worker.is_real_time:
            return
        tempos = self._collect_tempos()
        load = self._worker.estimate_load([*tempos, tempo])
        if load > self.max_load:
            raise PoolFullError(
                f"the engine is full, with {len(tempos)} streams: one more would raise its load to "
                f"{load:.2f}, above max_load={self.max_load:g}"
            )
