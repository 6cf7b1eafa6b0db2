"""`UpstreamBackend`: speech from a language model that a vLLM or llama.cpp server runs."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import NamedTuple

from anyio.from_thread import start_blocking_portal

from rubato_sdk.errors import InputError, UpstreamError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.lm.stacked_config import is_stacked_model
from rubato_sdk.tokens.text_tokenizer import is_sentencepiece
from rubato_sdk.tts.backend import Segment, SegmentBatch, SegmentUpdate, SpeechBackend
from rubato_sdk.tts.lm_prompts import PreparedSegment, SegmentPrompter
from rubato_sdk.tts.upstream_checks import check_grammar, check_vocabulary
from rubato_sdk.tts.upstream_client import UpstreamClient
from rubato_sdk.tts.upstream_config import Upstream
from rubato_sdk.tts.upstream_generation import SegmentGenerator
from rubato_sdk.tts.upstream_protocols import EngineProtocol, detect_protocol
from rubato_sdk.validation import validate_float

_MAX_TEMPERATURE = 2.0  # vLLM's limit, at which `MAX_BIAS` still forbids an id
_STEP_TIMEOUT = 0.01
_RECHECK_SECONDS = 10.0  # a server can be restarted with another model between two requests
_THREAD_NAME = "rubato-upstream"

_EventHandler = Callable[[Events], None]


class UpstreamBackend(SpeechBackend[PreparedSegment]):
    """Sends each segment to a server, and reads its ids. The server must be running.

    Args:
        directory: The model's directory or hub id. Only its tokenizer and settings are read.
        upstream: The server, or its URL.
        sampling: The default is `SamplingSettings()`. The temperature must be at most 2.

    Raises:
        InputError: If an argument is invalid, or the model is stacked or uses SentencePiece.
        ModelError: If `directory` can't be read.
        UpstreamError: If the server is unreachable, has another vocabulary or ignores the grammar.
    """

    def __init__(
        self,
        directory: PathLike,
        upstream: str | Upstream,
        sampling: SamplingSettings | None = None,
    ) -> None:
        self._upstream = upstream if isinstance(upstream, Upstream) else Upstream(upstream)
        self._sampling = sampling or SamplingSettings()
        validate_float(self._sampling.temperature, "an upstream's temperature", 0, _MAX_TEMPERATURE)
        if is_stacked_model(directory):
            raise InputError(
                f"{directory} is a stacked model, and vLLM and llama.cpp can't run its depth "
                "transformer: omit the upstream, or train a flat model"
            )
        self._prompter = Prompter.from_pretrained(directory)
        if is_sentencepiece(self._prompter.text_tokenizer):
            raise InputError(
                f"{directory} has a SentencePiece text.model, but an upstream requires a "
                "transformers tokenizer with the speech tokens: omit the upstream"
            )
        self.vocabulary = self._prompter.vocabulary
        try:
            # The event loop has its own thread, because the caller's thread may be running one.
            with start_blocking_portal(name=_THREAD_NAME) as portal:
                self._protocol, context_length = portal.call(self._inspect_server)
        except UpstreamError as error:
            raise UpstreamError(f"{self._upstream.url}: {error}") from None
        self._segment_prompter = SegmentPrompter(self._prompter, context_length)
        self.accepts_voice_prompt = self._segment_prompter.accepts_voice_prompt
        self._recheck_time = -math.inf

    def estimate_seconds(self, text: str) -> float:
        return self._segment_prompter.estimate_seconds(text)

    def prepare_segment(self, segment: Segment) -> PreparedSegment:
        return self._segment_prompter.prepare_segment(segment)

    def create_batch(self, capacity: int) -> SegmentBatch[PreparedSegment]:
        """Return an empty batch. It allocates nothing for `capacity`, as the server has a queue."""
        return _UpstreamBatch(self._upstream, self._generate_segment)

    async def _inspect_server(self) -> tuple[EngineProtocol, int]:
        async with UpstreamClient(self._upstream) as client:
            protocol, context_length = await detect_protocol(
                client, self._upstream.model, self._prompter.text_tokenizer, self.vocabulary
            )
            await check_vocabulary(client, protocol, self._prompter)
            await check_grammar(client, protocol, self._prompter)
        return protocol, context_length

    async def _generate_segment(
        self, client: UpstreamClient, prepared: PreparedSegment, handle_event: _EventHandler
    ) -> None:
        generator = SegmentGenerator(self.vocabulary, prepared, self._sampling, handle_event)
        try:
            if time.monotonic() > self._recheck_time:
                await check_vocabulary(client, self._protocol, self._prompter)
                self._recheck_time = time.monotonic() + _RECHECK_SECONDS
            await generator.generate_events(client, self._protocol)
        except UpstreamError:
            self._recheck_time = -math.inf
            raise
        if generator.is_truncated:
            raise self._segment_prompter.create_truncation_error(prepared)


class _RunningSegment(NamedTuple):
    task: Future[None]
    unread_events: list[Events]

    def has_update(self) -> bool:
        return bool(self.unread_events) or self.task.done()


class _UpstreamBatch(SegmentBatch[PreparedSegment]):
    """Runs each segment as a task on an event loop's thread, independently of `run_step`.

    A server can't pause a request, so events are buffered, up to the model's context.
    """

    def __init__(
        self,
        upstream: Upstream,
        generate_segment: Callable[
            [UpstreamClient, PreparedSegment, _EventHandler], Awaitable[None]
        ],
    ) -> None:
        self._generate_segment = generate_segment
        self._segments: dict[Hashable, _RunningSegment] = {}
        self._condition = threading.Condition()
        client = UpstreamClient(upstream)
        stack = ExitStack()
        self._portal = stack.enter_context(start_blocking_portal(name=_THREAD_NAME))
        self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
        stack.callback(_cancel_segments, self._segments)
        self._finalizer = weakref.finalize(self, stack.close)  # it also runs at interpreter exit

    def add_segment(self, key: Hashable, prepared: PreparedSegment) -> None:
        self.remove_segment(key)
        unread_events: list[Events] = []
        condition = self._condition  # the callbacks must not keep the batch alive

        def handle_event(event: Events) -> None:
            with condition:
                unread_events.append(event)
                condition.notify()

        def handle_done(_: Future[None]) -> None:
            with condition:
                condition.notify()

        task = self._portal.start_task_soon(
            self._generate_segment, self._client, prepared, handle_event
        )
        task.add_done_callback(handle_done)
        self._segments[key] = _RunningSegment(task, unread_events)

    def remove_segment(self, key: Hashable) -> None:
        if segment := self._segments.pop(key, None):
            segment.task.cancel()

    def run_step(self, keys: list[Hashable]) -> list[SegmentUpdate]:
        segments = {key: self._segments[key] for key in keys if key in self._segments}
        if not segments:
            return []
        with self._condition:
            self._condition.wait_for(
                lambda: any(segment.has_update() for segment in segments.values()), _STEP_TIMEOUT
            )
            return [self._take_update(key) for key in segments if segments[key].has_update()]

    def close(self) -> None:
        self._finalizer()

    def _take_update(self, key: Hashable) -> SegmentUpdate:
        segment = self._segments[key]
        events = Events.join(segment.unread_events) if segment.unread_events else None
        segment.unread_events.clear()
        if not segment.task.done():
            return SegmentUpdate(key=key, events=events)
        del self._segments[key]
        error = segment.task.exception()
        assert isinstance(error, Exception | None)
        return SegmentUpdate(key=key, events=events, is_last=True, error=error)


def _cancel_segments(segments: dict[Hashable, _RunningSegment]) -> None:
    while segments:
        segments.popitem()[1].task.cancel()
