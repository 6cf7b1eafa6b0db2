"""Admission control: a stream starts immediately or is refused, and is never queued."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus

from rubato_sdk.errors import PoolFullError
from rubato_sdk.server.errors import ApiError
from rubato_sdk.server.metrics import ServerMetrics
from rubato_sdk.tts import SpeechEngine


class AdmissionController:
    """Counts the open streams, on one event loop. `engine` enforces the limit on its load."""

    def __init__(self, engine: SpeechEngine, metrics: ServerMetrics) -> None:
        self.capacity = engine.capacity
        self.stream_count = 0
        """Unlike the engine's count, it includes streams whose decoded audio is not yet sent."""
        self.is_draining = False
        self._engine = engine
        self._metrics = metrics

    def check_accepting(self) -> None:
        """Raise `ApiError` with 503 during a drain, or `PoolError` if the engine has failed."""
        if self.is_draining:
            message = "the server is shutting down"
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message, code="draining")
        self._engine.check_running()

    @contextmanager
    def admit_stream(self, reserved_count: int) -> Iterator[None]:
        """Count one stream during the block, which may open one stream of the engine.

        Work outside the engine holds `reserved_count` idle streams of it, so that the load
        includes that work. An idle server reserves at most one, so it admits any stream.

        Raises `ApiError` with 429 if the server is full, and otherwise like `check_accepting`.
        """
        self.check_accepting()
        if self.stream_count >= self.capacity:
            raise self._reject_stream()
        try:
            with ExitStack() as stack:
                for _ in range(reserved_count if self.stream_count else min(reserved_count, 1)):
                    stack.enter_context(self._engine.reserve_stream())
                self.stream_count += 1
                try:
                    yield
                finally:
                    self.stream_count -= 1
        except PoolFullError:
            raise self._reject_stream() from None

    def _reject_stream(self) -> ApiError:
        self._metrics.rejections.inc()
        message = f"the server is full, with {self.stream_count} streams: retry later"
        return ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
