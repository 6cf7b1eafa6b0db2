"""The WebSocket `/v1/encode`: live PCM in, events out."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import numpy as np
from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.encoder import SharedEncoder
from rubato_sdk.server.errors import convert_error
from rubato_sdk.server.websockets import receive_message, send_events, serve_socket
from rubato_sdk.streaming.encode_stream import DEFAULT_LATENCY, EncodeStream
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_int

MAX_BURST_SECONDS = 60
"""How far a client's audio may run ahead of real time."""
_CLOCK_TOLERANCE = 1.05
_SAMPLE_DTYPES = {"int16": "<i2", "float32": "<f4"}
# A stream's cost in speech streams. A short latency reads the weights more often.
_STREAM_WEIGHT = 2
_SHORT_LATENCY_STREAM_WEIGHT = 4
_SHORT_LATENCY = 0.5


class _EncodeParameters(BaseModel, extra="forbid"):
    sample_rate: int = Field(ge=8000, le=192_000)
    sample_format: Literal["int16", "float32"] = "int16"
    latency: float = DEFAULT_LATENCY
    rate: float
    depth: int
    correct_audio: bool = True


class _FinishMessage(BaseModel, extra="forbid"):
    type: Literal["finish"]


def create_encode_router(context: ServerContext, encoder: SharedEncoder) -> APIRouter:
    """Return the route that gives each connection one live stream of `encoder`."""
    router = APIRouter()
    voice_vocabulary = context.voice.detokenizer.vocabulary
    defaults = {"rate": voice_vocabulary.rate, "depth": voice_vocabulary.depth}
    # Each thread that runs torch starts OpenMP threads of its own, so all streams share one.
    executor = ThreadPoolExecutor(1, "rubato-encode")

    @router.websocket("/v1/encode")
    async def encode_audio(socket: WebSocket) -> None:
        async with serve_socket(socket):
            parameters = _EncodeParameters.model_validate(defaults | dict(socket.query_params))
            validate_int(parameters.depth, "depth", 1, encoder.vocabulary.depth)
            vocabulary = replace(voice_vocabulary, depth=parameters.depth, rate=parameters.rate)
            has_short_latency = (
                parameters.latency < _SHORT_LATENCY
                or vocabulary.rate == vocabulary.codec.max_event_rate
            )
            weight = _SHORT_LATENCY_STREAM_WEIGHT if has_short_latency else _STREAM_WEIGHT
            with context.admit_stream(weight):
                tokenizer = await run_in_threadpool(encoder.load_tokenizer, vocabulary.rate)
                stream = tokenizer.stream(
                    parameters.sample_rate,
                    latency=parameters.latency,
                    correct_audio=parameters.correct_audio,
                )
                await _EncodeSession(socket, stream, vocabulary, parameters, executor).run()

    return router


class _EncodeSession:
    """One connection. It reads a message only after it has encoded the previous one."""

    def __init__(
        self,
        socket: WebSocket,
        stream: EncodeStream,
        vocabulary: Vocabulary,
        parameters: _EncodeParameters,
        executor: Executor,
    ) -> None:
        self._socket = socket
        self._stream = stream
        self._vocabulary = vocabulary
        self._dtype = np.dtype(_SAMPLE_DTYPES[parameters.sample_format])
        self._executor = executor
        self._partial_sample = b""
        self._sample_count = 0
        self._event_count = 0
        self._audio_end_time = 0.0  # when the received audio would end, if played in real time

    async def run(self) -> None:
        """Encode until the client's `finish`. An invalid message gets an error, and is ignored."""
        vocabulary = self._vocabulary
        await self._socket.send_json(
            {
                "type": "ready",
                "latency": self._stream.latency,
                "codec": vocabulary.codec.name,
                "grid": vocabulary.codec.grid,
                "rate": vocabulary.rate,
                "depth": vocabulary.depth,
            }
        )
        while True:
            message = await receive_message(self._socket)
            self._check_audio_rate(message)
            try:
                if isinstance(message, bytes):
                    await self._encode_pcm(message)
                else:
                    _FinishMessage.model_validate_json(message)
                    return await self._finish_stream()
            except (InputError, ValidationError) as error:
                await self._socket.send_json(convert_error(error).to_event())

    def _check_audio_rate(self, message: str | bytes) -> None:
        now = time.monotonic()
        seconds = len(message) / self._dtype.itemsize / self._stream.sample_rate
        self._audio_end_time = max(self._audio_end_time, now) + seconds / _CLOCK_TOLERANCE
        if self._audio_end_time - now > MAX_BURST_SECONDS:
            raise InputError(
                f"the audio is more than {MAX_BURST_SECONDS} s ahead of real time: "
                "send it as it is recorded, and check sample_rate and sample_format"
            )

    async def _encode_pcm(self, data: bytes) -> None:
        data = self._partial_sample + data
        samples = np.frombuffer(data, self._dtype, len(data) // self._dtype.itemsize)
        loop = asyncio.get_running_loop()
        events = await loop.run_in_executor(self._executor, self._stream.push, samples)
        self._partial_sample = data[samples.nbytes :]
        self._sample_count += len(samples)
        await self._send_events(events)

    async def _finish_stream(self) -> None:
        if self._partial_sample:
            raise InputError(
                f"the audio ends after {len(self._partial_sample)} of the {self._dtype.itemsize} "
                "bytes of a sample: send the rest before finish"
            )
        loop = asyncio.get_running_loop()
        await self._send_events(await loop.run_in_executor(self._executor, self._stream.finish))
        seconds = self._sample_count / self._stream.sample_rate
        await self._socket.send_json(
            {"type": "done", "seconds": seconds, "events": self._event_count}
        )

    async def _send_events(self, events: Events) -> None:
        if events:
            events = events.with_depth(self._vocabulary.depth)
            self._event_count += len(events)
            await send_events(self._socket, events, ids=self._vocabulary.to_ids(events).tolist())
