"""The WebSocket `/v1/speak`: text in pieces in, 16-bit PCM and word timestamps out."""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rubato_sdk.server.context import ServedSpeech, ServerContext, SpeechParameters
from rubato_sdk.server.errors import ApiError, convert_error
from rubato_sdk.server.tasks import run_until_first_done
from rubato_sdk.server.websockets import limit_idle_time, receive_message, send_events, serve_socket
from rubato_sdk.tts import SpeechStream

MAX_UTTERANCE_CHARACTERS = 100_000
_MAX_SAMPLE_RATE = 96_000


class _SocketParameters(SpeechParameters):
    model_config = ConfigDict(extra="forbid")

    sample_rate: int | None = Field(None, ge=8000, le=_MAX_SAMPLE_RATE, multiple_of=25)
    events: bool = False


class _TextMessage(BaseModel, extra="forbid"):
    type: Literal["text"]
    text: str


class _ControlMessage(BaseModel, extra="forbid"):
    type: Literal["flush", "finish"]


class _CancelMessage(BaseModel, extra="forbid"):
    type: Literal["cancel"]
    played_seconds: float | None = Field(None, ge=0, allow_inf_nan=False)


_Message = _TextMessage | _ControlMessage | _CancelMessage
_MESSAGE_ADAPTER: TypeAdapter[_Message] = TypeAdapter(
    Annotated[_Message, Field(discriminator="type")]
)


def create_speak_router(context: ServerContext) -> APIRouter:
    """Return the route for live text. A connection speaks any number of utterances in turn."""
    router = APIRouter()

    @router.websocket("/v1/speak")
    async def speak_text(socket: WebSocket) -> None:
        async with serve_socket(socket):
            parameters = _SocketParameters.model_validate(dict(socket.query_params))
            context.check_parameters(parameters)
            context.admission.check_accepting()
            await _SpeakSession(context, socket, parameters).serve_utterances()

    return router


class _SpeakSession:
    """One connection. It has a slot from an utterance's first text to its last audio."""

    def __init__(
        self, context: ServerContext, socket: WebSocket, parameters: _SocketParameters
    ) -> None:
        self._context = context
        self._socket = socket
        self._parameters = parameters
        self._sample_rate = parameters.sample_rate or context.voice.sample_rate
        self._utterance: _Utterance | None = None

    async def serve_utterances(self) -> None:
        await self._socket.send_json({"type": "ready", "sample_rate": self._sample_rate})
        is_cancelled = False
        while True:
            message = await _receive_valid_message(self._socket)
            if isinstance(message, _TextMessage):
                is_cancelled = await self._speak_utterance(message)
            elif isinstance(message, _CancelMessage):  # playback usually outlasts `done`
                is_cancelled = True
                await self._send_progress("cancelled", message.played_seconds)
            elif message.type == "finish" and not is_cancelled:  # an utterance with no text
                self._utterance = None
                await self._send_progress("done")

    async def _speak_utterance(self, message: _TextMessage) -> bool:
        """Return whether the client cancelled it."""
        async with self._context.open_speech(self._parameters, None, self._sample_rate) as speech:
            self._utterance = _Utterance(self._socket, speech, self._parameters.events)
            cancellation = await self._utterance.run(message)
        if cancellation is None:
            await self._send_progress("done")
        else:
            await self._send_progress("cancelled", cancellation.played_seconds)
        return cancellation is not None

    async def _send_progress(self, message_type: str, played_seconds: float | None = None) -> None:
        message: dict[str, Any] = {"type": message_type, "seconds": 0, "text": ""}
        if self._utterance is not None:
            message |= self._utterance.get_progress(played_seconds)
        await self._socket.send_json(message)


class _Utterance:
    """Receives the text of `speech` while it sends the audio."""

    def __init__(self, socket: WebSocket, speech: ServedSpeech, sends_events: bool) -> None:
        self._socket = socket
        self._speech = speech
        self._stream: SpeechStream = speech.stream
        self._sends_events = sends_events
        self._character_count = 0
        self._sent_sample_count = 0
        self._sent_word_count = 0
        self._sent_event_count = 0
        self._is_finished = False
        self._cancellation: _CancelMessage | None = None

    async def run(self, first_message: _TextMessage) -> _CancelMessage | None:
        """Return None after the last audio, or the message that cancelled the utterance."""
        self._push_text(first_message.text)
        async with limit_idle_time() as reset_timeout:
            await run_until_first_done(
                self._receive_text(reset_timeout), self._send_speech(reset_timeout)
            )
        return self._cancellation

    def get_progress(self, played_seconds: float | None) -> dict[str, Any]:
        """Return the audio that was sent, up to `played_seconds`, and the text that it covers."""
        seconds = self._sent_sample_count / self._stream.sample_rate
        if played_seconds is not None:
            seconds = min(seconds, played_seconds)
        progress = self._stream.get_progress(seconds)
        return {"seconds": progress.seconds, "text": progress.text}

    def _push_text(self, piece: str) -> None:
        self._character_count += len(piece)
        if self._character_count > MAX_UTTERANCE_CHARACTERS:
            message = f"an utterance's text exceeds {MAX_UTTERANCE_CHARACTERS:,} characters"
            raise ApiError(HTTPStatus.BAD_REQUEST, message, param="text")
        self._stream.push_text(piece)

    async def _receive_text(self, reset_timeout: Callable[[], None]) -> None:
        while True:
            message = await _receive_valid_message(self._socket)
            reset_timeout()
            if isinstance(message, _CancelMessage):
                self._cancellation = message
                return
            if isinstance(message, _TextMessage):
                if self._is_finished:  # dropping it would lose part of the next utterance
                    reason = "text followed finish: wait for done, or send cancel"
                    raise ApiError(HTTPStatus.BAD_REQUEST, reason, param="text")
                self._push_text(message.text)
            elif message.type == "finish":
                self._is_finished = True
                self._stream.finish()
            elif not self._is_finished:
                self._stream.flush()

    async def _send_speech(self, reset_timeout: Callable[[], None]) -> None:
        while True:
            chunk = await self._speech.read_chunk()
            await self._send_annotations()
            if chunk is None:
                return
            await self._socket.send_bytes(chunk.tobytes())
            self._sent_sample_count += len(chunk)
            reset_timeout()

    async def _send_annotations(self) -> None:
        if words := self._stream.get_words(self._sent_word_count):
            self._sent_word_count += len(words)
            await self._socket.send_json(
                {"type": "words", "words": [word._asdict() for word in words]}
            )
        if self._sends_events and (events := self._stream.get_events(self._sent_event_count)):
            self._sent_event_count += len(events)
            await send_events(self._socket, events)


async def _receive_valid_message(socket: WebSocket) -> _Message:
    """Return the next valid message. An invalid one gets an error reply, and changes no state."""
    while True:
        data = await receive_message(socket, has_timeout=False)
        try:
            return _MESSAGE_ADAPTER.validate_json(data)
        except ValidationError as error:
            await socket.send_json(convert_error(error).to_event())
