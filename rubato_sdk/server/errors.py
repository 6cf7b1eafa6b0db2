"""Converts exceptions to the error objects that OpenAI's clients parse."""

from __future__ import annotations

import logging
import traceback
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from rubato_sdk.errors import InputError, PoolFullError, RubatoError, TruncationError, UpstreamError

_ERROR_CODES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "invalid_api_key",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
    HTTPStatus.BAD_GATEWAY: "upstream_error",
}
_HEADERS: dict[int, dict[str, str]] = {
    # Chromium asks for no credentials if the header has a second challenge, such as Bearer.
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": 'Basic realm="rubato"'},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}
_LOGGED_FRAME_COUNT = 8

logger = logging.getLogger(__name__)


class ApiError(RubatoError):
    """An error for the client, with an HTTP `status`. `param` names the request's invalid field."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = int(status)
        self.param = param
        self.code = code or _ERROR_CODES.get(status)

    def to_json(self) -> dict[str, Any]:
        """Return OpenAI's error response body."""
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            error_type = "server_error"
        elif self.status == HTTPStatus.TOO_MANY_REQUESTS:
            error_type = "server_busy"
        else:
            error_type = "invalid_request_error"
        details = {"message": str(self), "type": error_type, "param": self.param, "code": self.code}
        return {"error": details}

    def to_event(self) -> dict[str, Any]:
        """Return the error as a server-sent event's data, or a WebSocket message."""
        return {"type": "error"} | self.to_json()

    def to_response(self) -> JSONResponse:
        """Return the HTTP response, which can also deny a WebSocket handshake."""
        return JSONResponse(self.to_json(), self.status, _HEADERS.get(self.status))


class ResponseAbortedError(Exception):
    """Makes the ASGI server drop the connection, so that a partial body does not end normally."""


def convert_error(error: Exception) -> ApiError:
    """Return the error that the client gets for `error`."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case ValidationError() | RequestValidationError() | WebSocketRequestValidationError():
            details = error.errors()[0]
            param = ".".join(map(str, details["loc"])) or None
            message = f"{param or 'the JSON document'}: {details['msg']}"
            return ApiError(HTTPStatus.BAD_REQUEST, message, param=param)
        case InputError():
            return ApiError(HTTPStatus.BAD_REQUEST, str(error))
        case PoolFullError():
            return ApiError(HTTPStatus.TOO_MANY_REQUESTS, "the server is full: retry later")
        case UpstreamError():  # its message has the upstream's address, so only the log gets it
            return ApiError(HTTPStatus.BAD_GATEWAY, "the upstream language model server failed")
        case TruncationError():
            return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error), code="speech_truncated")
        case RubatoError():
            return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"internal error: {type(error).__name__}")


def log_failure(error: Exception) -> None:
    """Log `error` if it is the server's fault, without any message that could quote a request."""
    if isinstance(error, UpstreamError):
        logger.error("%s", error)
    elif isinstance(error, TruncationError):
        logger.warning("a length limit truncated a request's speech")
    elif not isinstance(error, ApiError) and convert_error(error).status >= 500:
        origin = error.__cause__ or error
        frames = "".join(traceback.format_tb(origin.__traceback__, -_LOGGED_FRAME_COUNT)).rstrip()
        logger.error("a request failed with %s, raised at:\n%s", type(origin).__name__, frames)


def add_error_handlers(app: FastAPI) -> None:
    """Replace FastAPI's error responses. `RequestMiddleware` handles all other exceptions."""
    for error_class in (HTTPException, RequestValidationError, WebSocketRequestValidationError):
        app.add_exception_handler(error_class, _handle_error)


async def _handle_error(_: object, error: Exception) -> JSONResponse:
    return convert_error(error).to_response()
