"""The thread that runs an engine's model and its decoder."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rubato_sdk.arrays import Samples
from rubato_sdk.errors import PoolError, RubatoError, get_first_line
from rubato_sdk.streaming.channel import AudioChannel
from rubato_sdk.streaming.decode_engine import DecodePipeline
from rubato_sdk.streaming.pool_worker import PoolWorker
from rubato_sdk.tts.backend import SegmentBatch, SpeechBackend
from rubato_sdk.tts.load import CostModel, measure_generation_cost
from rubato_sdk.tts.planning import PlannedSegment
from rubato_sdk.tts.scheduling import MIN_DECODE_SECONDS, StreamStatus, choose_step
from rubato_sdk.tts.time_stretch import TimeStretcher
from rubato_sdk.tts.utterance import Utterance

_logger = logging.getLogger(__name__)
_CALIBRATION_EVENT_COUNT = 8
_MAX_WARM_UP_SECONDS = 3
_WARM_UP_DURATIONS = ([2], [1, 2], [2, 2])
# A decoder step delays every new stream, so it is split unless that would waste much time.
_MAX_DECODE_STEP_SECONDS = 0.04
_MAX_OVERHEAD_FRACTION = 0.25
_MIN_SPLIT_BATCH_SIZE = 4


@dataclass(eq=False, kw_only=True)
class StreamState:
    """The worker's state for one stream. `deadline` is when its listener runs out of audio."""

    channel: AudioChannel
    sample_rate: int
    utterance: Utterance
    stretcher: TimeStretcher
    deadline: float
    generated_seconds: float = 0.0
    decoded_seconds: float = 0.0
    has_started: bool = False
    """Whether audio was written since the stream last waited for text."""
    is_text_complete: bool = False


class EngineWorker(PoolWorker):
    """A pool's worker that also generates the events. Each stream has one segment in the batch."""

    def __init__(
        self, backend: SpeechBackend[Any], pipeline: DecodePipeline, capacity: int, warm_up: bool
    ) -> None:
        self._backend = backend
        self._batch: SegmentBatch[Any] | None = None
        self._streams: dict[AudioChannel, StreamState] = {}
        self._generation_cost = CostModel()
        self._decoding_cost = CostModel()
        self._generation_seconds = 0.0
        self.underrun_count = 0
        self.is_real_time = True
        """False from a calibration that is slower than real time, until a step is fast enough."""
        super().__init__(pipeline, capacity, warm_up)

    def estimate_load(self, tempos: Sequence[float]) -> float:
        """Return the fraction of this thread's time that streams of `tempos` would need."""
        decoding_load = self._decoding_cost.estimate_load(tempos, self._compute_max_batch_size())
        return self._generation_cost.estimate_load(tempos) + decoding_load

    def attach_state(self, state: StreamState) -> None:
        """Register the state of a stream that was just added."""
        self.submit_job(self._attach_state, state)

    def queue_segments(
        self, channel: AudioChannel, segments: Sequence[PlannedSegment], is_last: bool
    ) -> None:
        """Queue a stream's segments."""
        self.submit_job(self._push_segments, channel, segments, is_last)

    def _attach_state(self, state: StreamState) -> None:
        if state.channel in self._slots:
            self._streams[state.channel] = state

    def _push_segments(
        self, channel: AudioChannel, segments: Sequence[PlannedSegment], is_last: bool
    ) -> None:
        if (state := self._streams.get(channel)) is None:
            return
        is_idle = not (state.utterance.segment_count or self._engine.has_work(self._slots[channel]))
        if is_idle and state.deadline < (now := time.monotonic()):
            state.deadline = now  # a wait for text is not an underrun
            state.has_started = False
        state.utterance.queue_segments(segments)
        state.is_text_complete |= is_last
        self._close_if_generated(state)

    def _close_if_generated(self, state: StreamState) -> None:
        utterance = state.utterance
        if utterance.error:
            state.channel.producer_error = utterance.error
        if utterance.error or (state.is_text_complete and not utterance.segment_count):
            self._engine.close(self._slots[state.channel])

    def _free_slot(self, channel: AudioChannel) -> None:
        if (state := self._streams.pop(channel, None)) is not None:
            state.utterance.stop(self._batch)
        super()._free_slot(channel)

    def _release_state(self) -> None:
        super()._release_state()
        self._streams.clear()
        self._close_batch()

    def _get_batch(self) -> SegmentBatch[Any]:
        if self._batch is None:
            self._batch = self._backend.create_batch(self._capacity)
        return self._batch

    def _close_batch(self) -> None:
        batch = self._batch
        self._batch = None
        if batch is not None:
            batch.close()

    def _run_step(self) -> bool:
        start_time = time.monotonic()
        statuses = {
            state: status
            for state in self._streams.values()
            if state.channel.is_writable
            and ((status := self._get_status(state, start_time)).can_generate or status.can_decode)
        }
        if not statuses:
            return False
        step = choose_step(
            list(statuses.values()), self._generation_seconds, self._compute_max_batch_size()
        )
        candidates = list(statuses)
        states = [candidates[index] for index in step.indices]
        if step.is_generation:
            audio_seconds = self._generate_events(states)
            elapsed_seconds = time.monotonic() - start_time
            self._generation_cost.record_step(len(states), audio_seconds, elapsed_seconds)
            self._generation_seconds += elapsed_seconds
        else:
            audio_seconds = -sum(state.decoded_seconds for state in states)
            self._decode_streams([state.channel for state in states])
            audio_seconds += sum(state.decoded_seconds for state in states)
            elapsed_seconds = time.monotonic() - start_time
            self._decoding_cost.record_step(len(states), audio_seconds, elapsed_seconds)
            self._generation_seconds = 0.0
            self.is_real_time |= self.estimate_load([1]) < 1
        return True

    def _get_status(self, state: StreamState, now: float) -> StreamStatus:
        can_decode = self._engine.has_work(self._slots[state.channel])
        queued_seconds = state.generated_seconds - state.decoded_seconds - self._pipeline.delay
        slack_seconds = state.deadline - now
        if unread_count := state.channel.unread_count:  # the reader may be slower than real time
            slack_seconds = max(slack_seconds, unread_count / state.sample_rate)
        return StreamStatus(
            slack_seconds=slack_seconds,
            queued_seconds=queued_seconds if can_decode else 0.0,
            has_started=state.has_started,
            can_generate=state.utterance.segment_count > 0,
            can_decode=can_decode,
        )

    def _compute_max_batch_size(self) -> int:
        cost = self._decoding_cost
        max_cost = max(
            _MAX_DECODE_STEP_SECONDS / MIN_DECODE_SECONDS / cost.slowdown,
            cost.overhead / _MAX_OVERHEAD_FRACTION,
        )
        return max(int((max_cost - cost.overhead) / cost.marginal), _MIN_SPLIT_BATCH_SIZE)

    def _generate_events(self, states: Sequence[StreamState]) -> float:
        """Run one step of the model, and return the duration of the new events."""
        try:
            batch = self._get_batch()
            utterances: dict[Hashable, Utterance] = {
                key: state.utterance
                for state in states
                for key in state.utterance.start_segments(batch, 1)
            }
            for update in batch.run_step(list(utterances)) if utterances else []:
                utterances[update.key].add_update(update)
        except Exception as error:  # such as out of memory: the engine continues with a new batch
            self._fail_generation(error)
            return 0.0
        audio_seconds = 0.0
        for state in states:
            for events in state.utterance.pop_events(batch):
                self._engine.push(self._slots[state.channel], events)
                state.generated_seconds += events.seconds
                audio_seconds += events.seconds
            self._close_if_generated(state)
        return audio_seconds

    def _fail_generation(self, cause: Exception) -> None:
        _logger.error("a generation step failed with %s", type(cause).__name__)
        traceback.clear_frames(cause.__traceback__)  # they reference the batch's tensors
        error = cause
        if not isinstance(cause, RubatoError):
            error = PoolError(f"the model has failed: {get_first_line(cause)}")
            error.__cause__ = cause
        self._close_batch()
        for state in self._streams.values():
            if state.utterance.segment_count:
                state.utterance.stop(None, error)
                self._close_if_generated(state)

    def _write_audio(self, channel: AudioChannel, samples: Samples, is_last: bool) -> None:
        state = self._streams[channel]
        state.decoded_seconds += len(samples) / state.sample_rate
        samples = state.stretcher.push(samples, is_last)
        if len(samples):
            now = time.monotonic()
            if state.has_started and state.deadline < now and not channel.unread_count:
                self.underrun_count += 1
            state.deadline = max(state.deadline, now) + len(samples) / state.sample_rate
            state.has_started = True
        super()._write_audio(channel, samples, is_last)

    def _warm_up(self) -> None:
        super()._warm_up()
        measure_cost = partial(measure_generation_cost, self._backend, self._get_batch())
        self._generation_cost = CostModel.calibrate(measure_cost, self._capacity)
        self._decoding_cost = CostModel.calibrate(self._measure_decoding_cost, self._capacity)
        self.is_real_time = self.estimate_load([1]) < 1
        if self._pipeline.decoder.runtime.device.type == "cpu":
            self._warm_up_batch_sizes(measure_cost)

    def _warm_up_batch_sizes(self, generate_speech: Callable[[int], object]) -> None:
        """Run each batch size once, since oneDNN generates a kernel for every new shape."""
        deadline = time.monotonic() + _MAX_WARM_UP_SECONDS
        utterance_durations = [
            self._apply_fixed_duration(durations) for durations in _WARM_UP_DURATIONS
        ]
        for stream_count in range(1, self._capacity + 1):
            if time.monotonic() > deadline or self.estimate_load([1] * stream_count) > 1:
                return
            generate_speech(stream_count)
            for durations in utterance_durations:
                self._engine.drain(self._queue_random_events(stream_count, durations))

    def _measure_decoding_cost(self, stream_count: int) -> float:
        vocabulary = self._pipeline.vocabulary
        codec = vocabulary.codec
        duration = codec.fixed_duration or max(round(codec.grid / vocabulary.rate), 1)
        durations = [min(duration, codec.max_duration)] * _CALIBRATION_EVENT_COUNT
        slots = self._queue_random_events(stream_count, durations)
        start_time = time.monotonic()
        self._engine.drain(slots)
        return (time.monotonic() - start_time) * codec.grid / sum(durations)
