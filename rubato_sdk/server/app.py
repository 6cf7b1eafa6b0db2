"""Assembles the server. All speech routes share one engine, with its model and its decoder."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, WebSocket
from fastapi.staticfiles import StaticFiles

from rubato_sdk.server.access import AccessMiddleware
from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.decode_route import create_decode_router
from rubato_sdk.server.encode_route import create_encode_router
from rubato_sdk.server.encoder import SharedEncoder
from rubato_sdk.server.errors import ApiError, add_error_handlers
from rubato_sdk.server.middleware import RequestMiddleware
from rubato_sdk.server.page_routes import create_page_router
from rubato_sdk.server.settings import ServerSettings
from rubato_sdk.server.speak_route import create_speak_router
from rubato_sdk.server.speech_route import create_speech_router
from rubato_sdk.server.status_routes import create_status_router
from rubato_sdk.streaming.pool import Pool
from rubato_sdk.tts import Voice

_PAGE_DIRECTORY = Path(__file__).with_name("page")


def create_app(
    voice: Voice, pool: Pool | None = None, settings: ServerSettings | None = None
) -> FastAPI:
    """Return the ASGI app of `rubato serve`, after it has generated a test sentence.

    Args:
        voice: The voice to serve.
        pool: A pool of `voice.detokenizer` for `/v1/decode`, which the caller closes. Its capacity
            replaces `settings.capacity`. By default the app creates one.
        settings: By default, those of a loopback server with no API key.

    Raises:
        InputError: If `settings.voices_directory` is invalid, or `voice` takes no voice prompt.
        RubatoError: If `voice` can't speak, as when espeak-ng or its upstream is unavailable.
    """
    context = ServerContext(voice, pool, settings or ServerSettings())

    @asynccontextmanager
    async def close_at_shutdown(_: FastAPI) -> AsyncIterator[None]:
        with closing(context):
            yield

    app = FastAPI(openapi_url=None, lifespan=close_at_shutdown)
    app.state.context = context
    app.add_middleware(AccessMiddleware, api_key=context.settings.api_key)
    app.add_middleware(RequestMiddleware, metrics=context.metrics)
    add_error_handlers(app)
    app.include_router(create_speech_router(context))
    app.include_router(create_speak_router(context))
    app.include_router(create_decode_router(context))
    app.include_router(create_status_router(context))
    encoder = SharedEncoder(voice.detokenizer.vocabulary, context.settings.device)
    app.include_router(create_encode_router(context, encoder))
    app.include_router(create_page_router(context, encoder))
    app.router.add_websocket_route("/{path:path}", _deny_socket)  # StaticFiles takes only HTTP
    app.mount("/", StaticFiles(directory=_PAGE_DIRECTORY, html=True))
    return app


async def _deny_socket(_: WebSocket) -> None:
    raise ApiError(HTTPStatus.NOT_FOUND, "this path has no WebSocket")
