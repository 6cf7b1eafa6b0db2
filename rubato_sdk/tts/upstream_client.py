"""`UpstreamClient`: HTTP requests to an upstream server, whose failures are `UpstreamError`s.

A server's error body can quote the prompt or the API key, so no message includes one.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
import msgspec

from rubato_sdk.errors import UpstreamError, get_first_line
from rubato_sdk.tts.upstream_config import API_KEY_VARIABLE, Upstream


class UpstreamClient:
    """An async context manager that sends requests to `upstream`, and to no other address."""

    def __init__(self, upstream: Upstream) -> None:
        self._timeout = upstream.timeout
        self._client = httpx2.AsyncClient(
            base_url=upstream.url,
            headers={"Authorization": f"Bearer {upstream.api_key}"} if upstream.api_key else {},
            timeout=None,  # `_open_response` has a deadline that keep-alive comments don't extend
            # llama.cpp closes a connection after a stream with no notice, so none is reused.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            follow_redirects=False,
            trust_env=False,  # ignores proxy variables and .netrc
            verify=httpx2.create_ssl_context(),  # reads SSL_CERT_FILE despite `trust_env`
        )

    async def __aenter__(self) -> UpstreamClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def fetch_json[Reply](
        self, path: str, reply_type: type[Reply], body: dict[str, Any] | None = None
    ) -> Reply:
        """GET `path`, or POST `body` to it, and return the reply as a `reply_type`."""
        async with self._open_response(path, body) as (response, _):
            return msgspec.json.decode(await response.aread(), type=reply_type)

    async def read_stream(
        self, path: str, body: dict[str, Any], handle_data: Callable[[str], bool]
    ) -> None:
        """POST `body`, and pass each server-sent event to `handle_data` until it returns true.

        Returning, raising and cancellation all close the connection, which stops the generation.
        """
        async with self._open_response(path, body) as (response, cancel_scope):
            async for event in httpx2.EventSource(response):
                if handle_data(event.data):
                    return
                cancel_scope.deadline = anyio.current_time() + self._timeout
        raise UpstreamError(f"the upstream's stream from {path} ended before the speech did")

    @asynccontextmanager
    async def _open_response(
        self, path: str, body: dict[str, Any] | None
    ) -> AsyncIterator[tuple[httpx2.Response, anyio.CancelScope]]:
        method = "GET" if body is None else "POST"
        try:
            with anyio.fail_after(self._timeout) as cancel_scope:
                async with self._client.stream(method, path, json=body) as response:
                    _check_status(response.status_code, path)
                    yield response, cancel_scope
            return
        except TimeoutError:
            message = f"the upstream sent no data from {path} within timeout={self._timeout:g} s"
        except httpx2.ConnectError as error:
            message = f"can't connect to the upstream: {get_first_line(error)}"
        except (httpx2.SSEError, msgspec.DecodeError, UnicodeError):
            message = f"the upstream's reply from {path} is not that of vLLM or llama.cpp"
        except httpx2.HTTPError as error:
            message = f"the connection to the upstream failed: {type(error).__name__}"
        # Raised outside the handlers, so that a logged traceback does not quote the reply.
        raise UpstreamError(message) from None


def _check_status(status_code: int, path: str) -> None:
    if status_code == httpx2.codes.OK:
        return
    if status_code in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
        hint = f"set {API_KEY_VARIABLE} to its API key"
    elif httpx2.codes.is_redirect(status_code):
        hint = "redirects are not followed, so pass the final URL"
    else:
        hint = "see its log"
    raise UpstreamError(f"the upstream answered {path} with status {status_code}: {hint}")
