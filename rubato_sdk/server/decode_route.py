"""The WebSocket `/v1/decode`: JSON lists of ids in, 16-bit PCM out."""

from __future__ import annotations

import json

from fastapi import APIRouter, WebSocket

from rubato_sdk.errors import InputError
from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.tasks import run_until_first_done
from rubato_sdk.server.websockets import limit_idle_time, receive_message, serve_socket
from rubato_sdk.streaming.pool import PooledStream


def create_decode_router(context: ServerContext) -> APIRouter:
    """Return the route that gives each connection one stream of the decoder pool."""
    router = APIRouter()

    @router.websocket("/v1/decode")
    async def decode_ids(
        socket: WebSocket,
        depth: int | None = None,
        sample_rate: int | None = None,
        chunk_samples: int | None = None,
    ) -> None:
        async with serve_socket(socket, is_error_text=True):
            with (
                context.admit_stream(),
                context.pool.open(
                    depth=depth, sample_rate=sample_rate, chunk_samples=chunk_samples, pcm16=True
                ) as stream,
            ):
                await socket.send_json({"sample_rate": stream.sample_rate})
                await run_until_first_done(_receive_ids(socket, stream), _send_pcm(socket, stream))

    return router


async def _receive_ids(socket: WebSocket, stream: PooledStream) -> None:
    """Push each message's ids. An invalid message gets an error reply and changes no state."""
    while True:
        message = await receive_message(socket, has_timeout=not stream.ended)
        try:
            ids = json.loads(message if isinstance(message, str) else "")
            async with limit_idle_time():
                await stream.apush(ids)
        except InputError as error:
            await socket.send_json({"error": str(error)})
        except (RecursionError, ValueError):
            await socket.send_json({"error": "a message must be a JSON list of ids"})


async def _send_pcm(socket: WebSocket, stream: PooledStream) -> None:
    async for chunk in stream:
        await socket.send_bytes(chunk.tobytes())
