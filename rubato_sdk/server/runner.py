"""Runs the app with uvicorn, and drains its streams before it stops."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.limits import MAX_MESSAGE_BYTES

_POLL_SECONDS = 0.05
_EXTRA_CONNECTIONS = 1000
# A blocked send resumes only after a third of the buffer has drained. With the default of several
# megabytes, a real-time listener of compressed audio would exceed the send timeout.
_SEND_BUFFER_BYTES = 1 << 17

logger = logging.getLogger(__name__)


class DrainingServer(uvicorn.Server):
    """Serves an app from `create_app`. It installs no signal handler: call `request_stop`."""

    def __init__(self, app: FastAPI) -> None:
        self._context: ServerContext = app.state.context
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # it has paths and queries
            limit_concurrency=self._context.admission.capacity + _EXTRA_CONNECTIONS,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # PCM barely compresses
            ws_ping_timeout=None,  # a real-time reader may find the ping behind minutes of audio
        )
        super().__init__(config)

    def request_stop(self) -> None:
        """Start the drain. A second call aborts it. Any thread or signal handler may call this."""
        self.force_exit = self.should_exit
        self.should_exit = True
        self._context.admission.is_draining = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the open streams first, since uvicorn closes every WebSocket immediately."""
        admission = self._context.admission
        logger.info("draining %d streams", admission.stream_count)
        deadline = time.monotonic() + self._context.settings.drain_seconds
        while admission.stream_count and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
        if admission.stream_count:
            logger.warning("aborting %d streams", admission.stream_count)
        self.config.timeout_graceful_shutdown = max(0, math.ceil(deadline - time.monotonic()))
        await super().shutdown(sockets)


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a TCP socket that is bound but not yet listening, or raise `OSError`."""
    try:
        # With the protocol set, asyncio turns Nagle's algorithm off for each connection.
        family, socket_type, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, socket_type, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise OSError(f"can't bind to {host} on port {port}: {error.strerror}") from error
    return listener
