"""The outermost middleware: send timeouts, error responses, request logs and request metrics."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rubato_sdk.server import limits
from rubato_sdk.server.errors import ApiError, ResponseAbortedError, convert_error, log_failure
from rubato_sdk.server.metrics import ServerMetrics

_STATUS_CLIENT_CLOSED = 499  # the convention of nginx
_POLLED_ROUTES = ("/health", "/metrics")

logger = logging.getLogger(__name__)


class RequestMiddleware:
    """Logs and counts every request, and converts its exception to a response.

    The log has the route's template, and never a path, query, header or body. If the response has
    started, an exception aborts the connection.
    """

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        start_time = time.monotonic()
        sender = _ResponseSender(send)
        is_aborted = False
        try:
            await self._app(scope, receive, sender)
        except asyncio.CancelledError:  # the drain has timed out
            is_aborted = True
            raise
        except Exception as error:
            log_failure(error)
            if sender.status is None:
                with suppress(OSError):  # the client has disconnected
                    await convert_error(error).to_response()(scope, receive, sender)
            else:
                is_aborted = True
        finally:
            route = getattr(scope.get("route"), "path", "") or "other"
            status = "aborted" if is_aborted else str(sender.status or _STATUS_CLIENT_CLOSED)
            self._metrics.requests.labels(route, status).inc()
            logger.log(
                logging.DEBUG if route in _POLLED_ROUTES else logging.INFO,
                "request_id=%s route=%s status=%s seconds=%.3f",
                sender.request_id,
                route,
                status,
                time.monotonic() - start_time,
            )
        if is_aborted:  # outside the handler, so that the ASGI server can't log the original
            raise ResponseAbortedError(f"request {sender.request_id} failed mid-response")


class _ResponseSender:
    """Records the status and adds the request id. A blocked send times out, to free its slot."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.request_id = uuid.uuid4().hex
        self.status: int | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"].endswith((".response.start", ".accept")):
            self.status = int(message.get("status", HTTPStatus.SWITCHING_PROTOCOLS))
            id_header = (b"x-request-id", self.request_id.encode())
            message = {**message, "headers": [*(message.get("headers") or []), id_header]}
        try:
            async with asyncio.timeout(limits.IDLE_TIMEOUT_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise SendTimeoutError from None


class SendTimeoutError(ApiError):
    """The client has stopped reading, so no error message can reach it."""

    def __init__(self) -> None:
        message = f"the client read nothing for {limits.IDLE_TIMEOUT_SECONDS} s"
        super().__init__(HTTPStatus.REQUEST_TIMEOUT, message)
