"""What the WebSocket routes share: the idle timeout, error messages and close codes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from http import HTTPStatus

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from rubato_sdk.events import Events
from rubato_sdk.server import limits
from rubato_sdk.server.errors import ApiError, convert_error, log_failure
from rubato_sdk.server.middleware import SendTimeoutError


@asynccontextmanager
async def serve_socket(socket: WebSocket, *, is_error_text: bool = False) -> AsyncIterator[None]:
    """Accept `socket`, and close it after the block.

    An exception is sent as `{"type": "error", "error": {...}}`, or with `is_error_text` as
    `{"error": "..."}`, and selects the close code. A disconnection ends the block silently.
    """
    await socket.accept()
    close_code = status.WS_1000_NORMAL_CLOSURE
    last_message = None
    try:
        yield
    except Exception as error:
        cause = _get_first_error(error)
        if isinstance(cause, WebSocketDisconnect | WebSocketDisconnected | SendTimeoutError):
            return
        log_failure(cause)
        api_error = convert_error(cause)
        close_code = _select_close_code(api_error)
        last_message = {"error": str(api_error)} if is_error_text else api_error.to_event()
    # uvicorn raises RuntimeError if it has closed the connection itself, as after a protocol error.
    with suppress(WebSocketDisconnect, SendTimeoutError, RuntimeError):
        if last_message:
            await socket.send_json(last_message)
        await socket.close(close_code)


async def receive_message(socket: WebSocket, *, has_timeout: bool = True) -> str | bytes:
    """Return the next message, or raise `WebSocketDisconnect`, or `ApiError` after a timeout."""
    async with limit_idle_time() if has_timeout else nullcontext():
        message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    data: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
    return data


async def send_events(socket: WebSocket, events: Events, **fields: object) -> None:
    """Send `{"type": "events", "durations": [...], "codes": [[...]]}`, with any other `fields`."""
    await socket.send_json(
        {"type": "events", "durations": events.durations.tolist(), "codes": events.codes.tolist()}
        | fields
    )


@asynccontextmanager
async def limit_idle_time() -> AsyncIterator[Callable[[], None]]:
    """Raise `ApiError` if the block outlasts the idle timeout. Yield a function that resets it."""

    def reset_timeout() -> None:
        if not timeout.expired():
            timeout.reschedule(asyncio.get_running_loop().time() + limits.IDLE_TIMEOUT_SECONDS)

    try:
        async with asyncio.timeout(limits.IDLE_TIMEOUT_SECONDS) as timeout:
            yield reset_timeout
    except TimeoutError:
        message = f"the connection was idle for {limits.IDLE_TIMEOUT_SECONDS} s"
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, message) from None


def _get_first_error(error: Exception) -> Exception:
    return _get_first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _select_close_code(error: ApiError) -> int:
    if error.status == HTTPStatus.TOO_MANY_REQUESTS:
        return status.WS_1013_TRY_AGAIN_LATER
    if error.code == "draining":
        return status.WS_1012_SERVICE_RESTART
    if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return status.WS_1011_INTERNAL_ERROR
    return status.WS_1008_POLICY_VIOLATION
