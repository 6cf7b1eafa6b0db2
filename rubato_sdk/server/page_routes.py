"""The `/api` routes, which only the page calls."""

from __future__ import annotations

from dataclasses import replace
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from rubato_sdk.audio.reading import read_audio
from rubato_sdk.budget import Budget
from rubato_sdk.server.context import ServerContext
from rubato_sdk.server.encoder import SharedEncoder
from rubato_sdk.server.errors import ApiError
from rubato_sdk.server.limits import ConcurrencyLimiter, read_body

_MAX_UPLOAD_BYTES = 25_000_000
_MAX_UPLOAD_SECONDS = 60
_MAX_CONCURRENT_UPLOADS = 2
_UPLOAD_WEIGHT = 4  # in speech streams
_CONTEXT_LENGTH = 4096


def create_page_router(context: ServerContext, encoder: SharedEncoder) -> APIRouter:
    """Return the page's routes. `encoder` encodes the uploads."""
    router = APIRouter(prefix="/api")
    limiter = ConcurrencyLimiter(_MAX_CONCURRENT_UPLOADS)
    vocabulary = context.voice.detokenizer.vocabulary
    codec = vocabulary.codec

    def encode_recording(data: bytes, event_rate: float) -> dict[str, Any]:
        samples, sample_rate = read_audio(data, 0, _MAX_UPLOAD_SECONDS + 1)
        if len(samples) > _MAX_UPLOAD_SECONDS * sample_rate:
            message = f"the recording exceeds the limit of {_MAX_UPLOAD_SECONDS} s"
            raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        events = encoder.load_tokenizer(event_rate).encode(samples, sample_rate)
        return {
            "seconds": len(samples) / sample_rate,
            "durations": events.durations.tolist(),
            "codes": events.codes.tolist(),
        }

    @router.post("/encode")
    async def encode_upload(request: Request, rate: float = vocabulary.rate) -> Any:
        with limiter.acquire():
            data = await read_body(request, _MAX_UPLOAD_BYTES)
            with context.admit_stream(_UPLOAD_WEIGHT):
                return await run_in_threadpool(encode_recording, data, rate)

    @router.get("/budget")
    async def get_budget(seconds: float, depth: int, rate: float) -> Any:
        budget = Budget(replace(vocabulary, depth=depth, rate=rate))
        return {
            "events": budget.events(seconds=seconds),
            "tokens": budget.tokens(seconds=seconds),
            "bitrate": budget.bitrate,
            "context_seconds": budget.seconds(tokens=_CONTEXT_LENGTH),
        }

    @router.get("/status")
    async def get_status() -> Any:
        return {
            "model": context.settings.model_name,
            "voices": context.voice_names,
            "voice": {"depth": vocabulary.depth, "rate": vocabulary.rate},
            "codec": codec.name,
            "grid": codec.grid,
            "fixed_duration": codec.fixed_duration,
            "min_rate": codec.min_event_rate,
            "max_rate": codec.max_event_rate,
            "max_depth": encoder.vocabulary.depth,
            "max_recording_seconds": _MAX_UPLOAD_SECONDS,
            "end_id": vocabulary.end_id,
            "slot_edges": encoder.vocabulary.slot_edges.tolist(),
        }

    return router
