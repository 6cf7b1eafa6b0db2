"""Generates one segment on an upstream server, and validates every id that arrives."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from rubato_sdk.errors import InputError, TruncationError, UpstreamError
from rubato_sdk.events import Events
from rubato_sdk.lm.duration_constraints import compute_duration_bias
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.tokens.reader import IdReader
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.tts.lm_prompts import PreparedSegment
from rubato_sdk.tts.upstream_client import UpstreamClient
from rubato_sdk.tts.upstream_protocols import MAX_BIAS, Completion, EngineProtocol


class SegmentGenerator:
    """The requests for one segment, and its progress.

    A segment is usually one request. For an exact length, each duration's bias depends on the
    durations before it, so each event is a request, whose prompt the server has in its KV cache.

    Args:
        vocabulary: The model's speech vocabulary.
        prepared: The prompt, the length limits and the seed.
        sampling: The sampling settings.
        handle_event: Receives each valid event.

    Attributes:
        is_truncated: Whether the maximum length ended the speech.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prepared: PreparedSegment,
        sampling: SamplingSettings,
        handle_event: Callable[[Events], None],
    ) -> None:
        self._vocabulary = vocabulary
        self._ids: list[int] = prepared.prompt_ids.tolist()
        self._limits = prepared.limits
        self._seed_generator = np.random.default_rng(prepared.seed)
        self._sampling = sampling
        self._handle_event = handle_event
        self._reader = IdReader(vocabulary)
        self._event_count = 0
        self._frame_count = 0
        self.is_truncated = False

    async def generate_events(self, client: UpstreamClient, protocol: EngineProtocol) -> None:
        """Generate the whole segment.

        Raises:
            UpstreamError: If the server fails, or sends an invalid id.
            TruncationError: If the server's own token limit ends the speech.
        """
        await self._run_completion(client, protocol)
        while self._event_count < self._limits.event_count:
            await self._run_completion(client, protocol)

    async def _run_completion(self, client: UpstreamClient, protocol: EngineProtocol) -> None:
        duration_bias = self._compute_duration_bias()
        completion = Completion(
            prompt_ids=list(self._ids),
            max_tokens=self._count_max_tokens(),
            logit_bias=self._build_logit_bias(duration_bias),
            seed=int(self._seed_generator.integers(1 << 31)),
            sampling=self._sampling,
        )
        max_length = len(self._ids) + completion.max_tokens

        def handle_data(data: str) -> bool:
            chunk = protocol.parse_chunk(data)
            for token_id in chunk.ids:
                self._read_id(token_id, duration_bias)
                if self._reader.ended or self.is_truncated or len(self._ids) == max_length:
                    return True
            if chunk.is_at_token_limit:
                raise TruncationError(
                    "the speech is truncated, because the upstream's own token limit ended it "
                    f"after {self._event_count} events: raise that limit or its context length"
                )
            if chunk.is_last:
                raise UpstreamError("the upstream stopped before the speech's end marker")
            return False

        body = protocol.build_body(completion)
        await client.read_stream(protocol.completion_path, body, handle_data)

    def _compute_duration_bias(self) -> dict[int, float]:
        """Return the bias of each duration that the next request may generate."""
        bias = compute_duration_bias(
            torch.tensor([self._limits]),
            torch.tensor([self._event_count]),
            torch.tensor([self._frame_count]),
            self._vocabulary.codec.max_duration,
        )[0, 1:]
        values = (bias - bias.max()).tolist()
        return {duration: value for duration, value in enumerate(values, 1) if value > -math.inf}

    def _count_max_tokens(self) -> int:
        tokens_per_event = self._vocabulary.tokens_per_event
        if not self._limits.event_count:
            return self._limits.max_event_count * tokens_per_event + 1  # and the end marker
        if self._vocabulary.has_duration_token:
            return tokens_per_event
        return self._limits.event_count * tokens_per_event

    def _build_logit_bias(self, duration_bias: dict[int, float]) -> dict[int, float]:
        vocabulary = self._vocabulary
        logit_bias = {vocabulary.end_id: -MAX_BIAS} if self._limits.event_count else {}
        if vocabulary.has_duration_token:
            for duration, token_id in enumerate(range(*vocabulary.slot_edges[:2]), 1):
                # A server divides the bias by the temperature, which must not scale it.
                bias = duration_bias.get(duration, -math.inf) * self._sampling.temperature
                if bias:
                    logit_bias[token_id] = max(bias, -MAX_BIAS)
        return logit_bias

    def _read_id(self, token_id: int, duration_bias: dict[int, float]) -> None:
        limits = self._limits
        try:
            event = self._reader.read([token_id])
        except InputError as error:
            raise UpstreamError(
                f"the upstream ignored the speech grammar: it sent id {token_id} after "
                f"{self._event_count} events"
            ) from error
        self._ids.append(token_id)
        if self._reader.ended:
            if self._event_count < max(limits.event_count, 1):
                raise UpstreamError(
                    "the upstream ignored the speech grammar or logit_bias: it sent the end "
                    f"marker after {self._event_count} events"
                )
        elif self._event_count >= limits.max_event_count or (
            not limits.event_count and self._frame_count + event.frames > limits.frame_count
        ):
            self.is_truncated = True
        elif len(event):
            if event.frames not in duration_bias:
                raise UpstreamError(
                    f"the upstream ignored logit_bias: it sent a duration of {event.frames} "
                    f"frames, outside {min(duration_bias)} to {max(duration_bias)}"
                )
            self._event_count += 1
            self._frame_count += event.frames
            self._handle_event(event)
