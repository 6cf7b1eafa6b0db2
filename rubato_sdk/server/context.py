"""The state that all routes share, and the lifetime of one served utterance."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, Field

from rubato_sdk.errors import InputError
from rubato_sdk.server.admission import AdmissionController
from rubato_sdk.server.metrics import ServerMetrics
from rubato_sdk.server.settings import ServerSettings
from rubato_sdk.server.voices import DEFAULT_VOICE, VoiceCatalog
from rubato_sdk.streaming.pool import Pool
from rubato_sdk.tts import SpeechStream, Voice
from rubato_sdk.tts.planning import MAX_SPEED, MIN_SPEED

MAX_LOAD = 0.7  # the rest is for prefills, text processing and the event loop
_BUFFER_SECONDS = 5
_TEST_SENTENCE = "Ready."

logger = logging.getLogger(__name__)


class SpeechParameters(BaseModel):
    """The options that every speech route takes."""

    voice: str = DEFAULT_VOICE
    speed: float = Field(1, ge=MIN_SPEED, le=MAX_SPEED)
    seed: int = Field(0, ge=0, lt=1 << 63)


class ServedSpeech:
    """Reads `stream` as int16 chunks, and records its metrics."""

    def __init__(self, stream: SpeechStream, metrics: ServerMetrics, start_time: float) -> None:
        self.stream = stream
        self.outcome = "cancelled"
        self._metrics = metrics
        self._start_time = start_time
        self._has_audio = False

    async def read_chunk(self) -> NDArray[Any] | None:
        """Return the next `[samples]`, or None after the last, or raise the stream's error."""
        try:
            chunk = await self.stream.aread()
        except Exception:
            self.outcome = "failed"
            raise
        if chunk is None:
            self.outcome = "completed"
            return None
        if not self._has_audio:
            self._has_audio = True
            self._metrics.first_audio_seconds.observe(time.monotonic() - self._start_time)
        self._metrics.audio_seconds.inc(len(chunk) / self.stream.sample_rate)
        return chunk


class ServerContext:
    """One voice with its engine, limits and metrics. `create_app` describes the arguments."""

    def __init__(self, voice: Voice, pool: Pool | None, settings: ServerSettings) -> None:
        self.voice = voice
        self.settings = settings
        self.metrics = ServerMetrics()
        self._voices = VoiceCatalog(voice, settings.voices_directory)
        self._pool = pool
        with ExitStack() as stack:
            engine = voice.create_engine(
                capacity=settings.capacity if pool is None else pool.capacity,
                buffer_seconds=_BUFFER_SECONDS,
                max_load=MAX_LOAD if settings.admission == "load" else None,
            )
            self.engine = stack.enter_context(engine)
            self._check_voices()
            self._resources = stack.pop_all()
        self.admission = AdmissionController(engine, self.metrics)
        self._export_state()

    @property
    def voice_names(self) -> list[str]:
        """The names that `SpeechParameters.voice` may have."""
        return self._voices.names

    @property
    def pool(self) -> Pool:
        """The pool for clients' ids. It starts on first use: its threads slow the engine's down."""
        if self._pool is None:
            pool = self.voice.detokenizer.pool(
                self.engine.capacity, buffer_seconds=_BUFFER_SECONDS, warm_up=False
            )
            self._pool = self._resources.enter_context(pool)
        return self._pool

    def admit_stream(self, weight: int = 1) -> AbstractContextManager[None]:
        """Admit work outside the engine that costs as much as `weight` speech streams.

        Entering raises `ApiError` with 429 if the server is full, and with 503 during a drain.
        """
        return self.admission.admit_stream(weight)

    def check_parameters(self, parameters: SpeechParameters) -> None:
        """Raise `ApiError` if `parameters.voice` does not exist."""
        self._voices.get_prompt(parameters.voice)

    @asynccontextmanager
    async def open_speech(
        self, parameters: SpeechParameters, text: str | None, sample_rate: int | None = None
    ) -> AsyncIterator[ServedSpeech]:
        """Admit and start the speech of `text`, or of live text if it is None.

        Leaving the block cancels it. Raises like `admit_stream` and `SpeechEngine.open`.
        """
        start_time = time.monotonic()
        prompt = self._voices.get_prompt(parameters.voice)
        with (
            self.admission.admit_stream(0),
            self.engine.open(
                text,
                voice=prompt,
                seed=parameters.seed,
                speed=parameters.speed,
                sample_rate=sample_rate,
                pcm16=True,
            ) as stream,
        ):
            speech = ServedSpeech(stream, self.metrics, start_time)
            try:
                yield speech
            finally:
                self.metrics.utterances.labels(speech.outcome).inc()

    def close(self) -> None:
        """Stop the engine, and the pool unless it is the caller's."""
        self._resources.close()

    def _check_voices(self) -> None:
        """Fail now if the model can't generate, or a prompt does not fit its context."""
        for name, prompt in self._voices.prompts.items():
            try:
                self.engine.open(_TEST_SENTENCE, voice=prompt).cancel()
            except InputError as error:
                raise InputError(f"the voice {name!r}: {error}") from error
        with self.engine.open(_TEST_SENTENCE) as stream:
            load = self.engine.load
            stream.read()
        if load > 1:
            logger.warning(
                "this voice ran at %.2fx real time at start-up, so streams may underrun", 1 / load
            )

    def _export_state(self) -> None:
        engine = self.engine
        add_gauge = self.metrics.add_gauge
        add_gauge("streams", "Open streams.", lambda: self.admission.stream_count)
        add_gauge("capacity", "The maximum number of streams.", lambda: engine.capacity)
        add_gauge("load", "The fraction of real time that the streams need.", lambda: engine.load)
        add_gauge(
            "slots",
            "Occupied slots of the engine and the pool.",
            lambda: engine.stream_count + (0 if self._pool is None else self._pool.streams),
        )
        self.metrics.add_total(
            "underruns", "Chunks that were too late for playback.", lambda: engine.underrun_count
        )
