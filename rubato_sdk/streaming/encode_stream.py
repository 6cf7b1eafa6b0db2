"""`EncodeStream`: live audio to events, in the calling thread."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.live_input import LiveInput
from rubato_sdk.codecs.base import CodecModel
from rubato_sdk.errors import InputError, RubatoError
from rubato_sdk.events import Events
from rubato_sdk.placement.live import compute_min_window_frame_count
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.streaming.live_encode_engine import LiveEncodeEngine
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_float, validate_sample_rate

DEFAULT_LATENCY = 1.0
MAX_LATENCY = 5.0
_STREAM_ID = 0


class EncodeStream:
    """Encodes audio as it arrives, for one thread at a time. `Tokenizer.stream` creates it.

    The events do not depend on how the audio is split into chunks, and their total is the budget.
    A call that raises `InputError` changes no state.

    >>> stream = tokenizer.stream(sample_rate=16_000)
    >>> events = Events.join([stream.push(chunk) for chunk in microphone] + [stream.finish()])

    Attributes:
        sample_rate: The sample rate of the input, in Hz.
        latency: The most seconds of pushed audio that the returned events leave uncovered.
    """

    def __init__(
        self,
        model: CodecModel,
        runtime: Runtime,
        vocabulary: Vocabulary,
        placement: str,
        *,
        sample_rate: int,
        latency: float,
        channel_axis: int | None,
        correct_audio: bool,
    ) -> None:
        spec = model.spec
        if not model.live_placements:
            raise InputError(
                f"the encoder of {spec.name} is not causal, so it can't encode a live stream: "
                "use encode on the whole recording, or the codec mimi-warp, mimi or mimi-fixed"
            )
        self.sample_rate = validate_sample_rate(sample_rate)
        self._input = LiveInput(
            self.sample_rate,
            spec.input_rate,
            spec.native_duration * spec.input_hop,
            channel_axis=channel_axis,
            correct_audio=correct_audio,
        )
        # A step waits for a multiple of the native duration, unless its window is one.
        is_fixed_rate = vocabulary.rate == spec.max_event_rate
        delay = self._input.delay + (0 if is_fixed_rate else spec.native_duration - 1) / spec.grid
        latency = validate_float(latency, "latency", 0, MAX_LATENCY)
        window_frame_count = math.floor(round((latency - delay) * spec.grid, 9))
        min_frame_count = compute_min_window_frame_count(spec, vocabulary.rate)
        if window_frame_count < min_frame_count:
            min_latency = math.ceil(round(1000 * (min_frame_count / spec.grid + delay), 6)) / 1000
            raise InputError(
                f"latency must be at least {min_latency:g} s for {spec.name} at "
                f"{vocabulary.rate:g} events/s and sample_rate={sample_rate}, not {latency:g}"
            )
        if is_fixed_rate:
            window_frame_count = min_frame_count
        self.latency = round(window_frame_count / spec.grid + delay, 12)
        self._engine: LiveEncodeEngine | None = LiveEncodeEngine(
            model, runtime, vocabulary, placement, window_frame_count
        )
        self._engine.open(_STREAM_ID)
        self._no_events = Events([], np.empty((0, vocabulary.depth), np.int64), spec)
        self._is_interrupted = False

    @property
    def corrections(self) -> tuple[str, ...]:
        """The corrections that apply to the latest audio: "polarity", "dc_offset" or "level"."""
        return self._input.corrections

    def push(self, samples: ArrayLike) -> Events:
        """Append `samples`, and return the events that are complete, which may be none.

        Args:
            samples: Floats or integers, `[n]`, or with one more axis of channels. They are copied.

        Raises:
            InputError: If `samples` is invalid, or the stream is finished.
            RubatoError: If an exception interrupted an earlier call.
        """
        if self._engine is None:
            raise InputError("the stream is finished: call tokenizer.stream to start another")
        self._input.push(samples)
        return self._encode_blocks(self._engine, self._input.read_blocks(), is_last=False)

    def finish(self) -> Events:
        """End the audio, and return the remaining events. Later calls return none.

        Raises:
            RubatoError: If an exception interrupted an earlier call.
        """
        if self._engine is None:
            return self._no_events
        events = self._encode_blocks(self._engine, self._input.read_last_blocks(), is_last=True)
        self._engine = None
        return events

    def _encode_blocks(
        self, engine: LiveEncodeEngine, blocks: Iterable[Samples], *, is_last: bool
    ) -> Events:
        if self._is_interrupted:
            raise RubatoError(
                "an exception interrupted this stream, and its events were lost: "
                "call tokenizer.stream to start another"
            )
        self._is_interrupted = True
        parts = []
        for block in blocks:
            engine.push(_STREAM_ID, block)
            if engine.is_ready(_STREAM_ID):
                parts.append(engine.step().wait()[_STREAM_ID])
        if is_last:
            engine.close(_STREAM_ID)
            parts.append(engine.step().wait()[_STREAM_ID])
        self._is_interrupted = False
        return Events.join(parts) if parts else self._no_events
