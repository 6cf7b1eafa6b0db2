"""Access control: the API key, the same-origin check and the protection from DNS rebinding."""

from __future__ import annotations

import base64
import hmac
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from rubato_sdk.server.errors import ApiError
from rubato_sdk.server.settings import is_loopback_host

HEALTH_PATH = "/health"


class AccessMiddleware:
    """Raises `ApiError` for a request that is cross-origin, or that lacks `api_key`.

    If `api_key` is None, a request's local address and its `Host` header must both be loopback.
    Otherwise any page that is open in a browser could call the server. `/health` is exempt.
    """

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != HEALTH_PATH:
            headers = Headers(scope=scope)
            if not self._is_same_origin(headers):
                raise ApiError(
                    HTTPStatus.FORBIDDEN,
                    f"the headers Origin ({headers.get('origin')!r}) and Host "
                    f"({headers.get('host')!r}) must both identify this server",
                )
            if self._api_key is None:
                _check_local_address(scope)
            elif not hmac.compare_digest(_parse_api_key(headers), self._api_key.encode()):
                raise ApiError(
                    HTTPStatus.UNAUTHORIZED,
                    "the API key is missing or incorrect: send `Authorization: Bearer KEY`",
                )
        await self._app(scope, receive, send)

    def _is_same_origin(self, headers: Headers) -> bool:
        host = headers.get("host", "").lower()
        try:
            if self._api_key is None and not is_loopback_host(urlsplit(f"//{host}").hostname or ""):
                return False
            return urlsplit(headers.get("origin", f"//{host}")).netloc.lower() == host
        except ValueError:
            return False


def _check_local_address(scope: Scope) -> None:
    """Enforce the API key rule even if the app is bound to another address than its `host`."""
    address, port = scope.get("server") or ("", None)
    if port is not None and not is_loopback_host(address):  # a Unix socket has no port
        raise ApiError(
            HTTPStatus.FORBIDDEN, "a server with no API key accepts only loopback connections"
        )


def _parse_api_key(headers: Headers) -> bytes:
    """Return the bearer token, or the password of basic authentication, which browsers use."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return b""
