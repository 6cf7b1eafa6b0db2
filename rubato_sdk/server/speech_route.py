"""`POST /v1/audio/speech`, which is compatible with OpenAI's speech endpoint."""

from __future__ import annotations

import base64
import json
from contextlib import closing
from http import HTTPStatus
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from rubato_sdk.server.audio_formats import RESPONSE_FORMATS
from rubato_sdk.server.context import ServerContext, SpeechParameters
from rubato_sdk.server.errors import convert_error
from rubato_sdk.server.limits import MAX_MESSAGE_BYTES, read_body
from rubato_sdk.server.middleware import SendTimeoutError
from rubato_sdk.server.tasks import run_until_first_done

MAX_INPUT_CHARACTERS = 4096
_MAX_DELTA_BYTES = 1 << 15  # some event parsers limit a line to 64 KiB


class SpeechRequest(SpeechParameters):
    """OpenAI's fields. `model` and `instructions` are accepted and ignored."""

    input: str = Field(min_length=1, max_length=MAX_INPUT_CHARACTERS)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"

    @field_validator("voice", mode="before")
    @classmethod
    def _unwrap_voice_id(cls, voice: object) -> object:
        return voice.get("id", voice) if isinstance(voice, dict) else voice


def create_speech_router(context: ServerContext) -> APIRouter:
    """Return the route that streams speech over HTTP."""
    router = APIRouter()

    @router.post("/v1/audio/speech")
    async def create_speech(request: Request) -> Response:
        body = await read_body(request, MAX_MESSAGE_BYTES)
        return _SpeechResponse(context, SpeechRequest.model_validate_json(body))

    return router


class _SpeechResponse(Response):
    """Generates the speech while it is sent, and cancels it when the client disconnects."""

    def __init__(self, context: ServerContext, request: SpeechRequest) -> None:
        super().__init__()
        self._context = context
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        media_type = RESPONSE_FORMATS[self._request.response_format].media_type
        writer_class = _EventWriter if self._request.stream_format == "sse" else _BodyWriter
        # HTTP/1.0 has no chunked encoding, so a dropped connection would look like the body's end.
        writer = writer_class(send, media_type, is_buffered=scope["http_version"] == "1.0")
        try:
            await run_until_first_done(self._write_speech(writer), _wait_for_disconnect(receive))
        except SendTimeoutError:
            raise
        except Exception as error:
            await writer.write_error(error)
            raise

    async def _write_speech(self, writer: _BodyWriter) -> None:
        request = self._request
        audio_format = RESPONSE_FORMATS[request.response_format]
        sample_rate = audio_format.sample_rate or self._context.voice.sample_rate
        async with self._context.open_speech(request, request.input, sample_rate) as speech:
            with closing(audio_format.create_encoder(sample_rate)) as encoder:
                while (chunk := await speech.read_chunk()) is not None:
                    await writer.write_audio(encoder.encode_chunk(chunk))
                last_data = encoder.finish()
        # The slot is free before the client sees the end, so that its next request finds it.
        token_count = (
            len(speech.stream.get_events())
            * self._context.voice.detokenizer.vocabulary.tokens_per_event
        )
        await writer.write_end(last_data, len(request.input), token_count)


class _BodyWriter:
    """Sends the headers with the first audio, so that an earlier failure gets an error status."""

    def __init__(self, send: Send, media_type: str, is_buffered: bool) -> None:
        self._send = send
        self._media_type = media_type
        self._is_buffered = is_buffered
        self._is_started = False
        self._buffer = bytearray()

    async def write_audio(self, data: bytes) -> None:
        await self._write_bytes(data)

    async def write_end(self, data: bytes, input_token_count: int, output_token_count: int) -> None:
        await self._write_bytes(data, is_last=True)

    async def write_error(self, error: Exception) -> None:
        """An audio body can't describe an error, so the client sees only the dropped connection."""

    async def _write_bytes(self, data: bytes, is_last: bool = False) -> None:
        self._buffer += data
        if not is_last and (self._is_buffered or not data):
            return
        if not self._is_started:
            self._is_started = True
            headers = {
                "content-type": self._media_type,
                "cache-control": "no-store",
                "x-accel-buffering": "no",  # stops nginx from buffering the stream
            }
            if is_last:
                headers["content-length"] = str(len(self._buffer))
            start = {"status": HTTPStatus.OK.value, "headers": Headers(headers).raw}
            await self._send({"type": "http.response.start"} | start)
        body = bytes(self._buffer)
        self._buffer.clear()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


class _EventWriter(_BodyWriter):
    """Writes OpenAI's server-sent events."""

    def __init__(self, send: Send, media_type: str, is_buffered: bool) -> None:
        super().__init__(send, "text/event-stream", is_buffered)

    async def write_audio(self, data: bytes) -> None:
        for start in range(0, len(data), _MAX_DELTA_BYTES):
            audio = base64.b64encode(data[start : start + _MAX_DELTA_BYTES]).decode()
            await self._write_event({"type": "speech.audio.delta", "audio": audio})

    async def write_end(self, data: bytes, input_token_count: int, output_token_count: int) -> None:
        await self.write_audio(data)
        usage = {
            "input_tokens": input_token_count,
            "output_tokens": output_token_count,
            "total_tokens": input_token_count + output_token_count,
        }
        await self._write_event({"type": "speech.audio.done", "usage": usage}, is_last=True)

    async def write_error(self, error: Exception) -> None:
        if self._is_started:
            await self._write_event(convert_error(error).to_event())

    async def _write_event(self, event: dict[str, Any], is_last: bool = False) -> None:
        await self._write_bytes(f"data: {json.dumps(event)}\n\n".encode(), is_last)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
