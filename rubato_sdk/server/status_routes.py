"""The routes that describe the server: its health, metrics, model and voices."""

from __future__ import annotations

import time
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from rubato_sdk.server.access import HEALTH_PATH
from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.errors import ApiError


def create_status_router(context: ServerContext) -> APIRouter:
    """Return `/health`, `/metrics`, `/v1/models` and `/v1/audio/voices`."""
    router = APIRouter()
    model_name = context.settings.model_name
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "rubato"}

    @router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
    async def get_health() -> Any:
        context.admission.check_accepting()
        return {"status": "ok"}

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(context.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [model]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Any:
        if name != model_name:
            message = f"the model {name!r:.80} does not exist; this server has {model_name!r}"
            raise ApiError(HTTPStatus.NOT_FOUND, message, param="model", code="model_not_found")
        return model

    @router.get("/v1/audio/voices")
    async def list_voices() -> Any:
        voices = [{"id": name, "object": "audio.voice"} for name in context.voice_names]
        return {"object": "list", "data": voices}

    return router
