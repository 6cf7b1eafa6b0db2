"""`SpeechStream`: one request to a `SpeechEngine`."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.streaming.decode_engine import StreamOptions
from rubato_sdk.streaming.stream_reader import StreamReader
from rubato_sdk.tts.backend import SpeechBackend
from rubato_sdk.tts.engine_worker import EngineWorker, StreamState
from rubato_sdk.tts.planning import PlannedSegment, SegmentPlanner
from rubato_sdk.tts.time_stretch import TimeStretcher
from rubato_sdk.tts.timeline import SpeechProgress, Timeline, WordTimestamp
from rubato_sdk.tts.utterance import Utterance
from rubato_sdk.validation import validate_float, validate_int

_MAX_INDEX = 1 << 40


class SpeechStream(StreamReader):
    """Text in and audio out. Push from one thread or task, and read from another.

    Create one with `SpeechEngine.open`. Its slot is freed after its last audio, when it is
    cancelled, or when it is garbage collected.
    """

    def __init__(
        self,
        owner: object,
        worker: EngineWorker,
        backend: SpeechBackend[Any],
        planner: SegmentPlanner,
        options: StreamOptions,
        **reader_options: Any,
    ) -> None:
        stretcher = TimeStretcher(planner.tempo, options.sample_rate)
        super().__init__(worker, options, **reader_options)
        self._owner = owner  # keeps the worker alive
        self._engine_worker = worker
        self._planner = planner
        self._timeline = Timeline(backend, planner.tempo)
        self._is_aligned = backend.has_alignment
        self._push_lock = threading.RLock()
        self._is_finished = False
        self._is_cancelled = False
        state = StreamState(
            channel=self._channel,
            sample_rate=options.sample_rate,
            utterance=Utterance(backend, self._timeline),
            stretcher=stretcher,
            deadline=time.monotonic(),
        )
        worker.attach_state(state)

    @property
    def tempo(self) -> float:
        """The seconds of events in each second of audio, or 0 once all audio is decoded."""
        return self._planner.tempo if self._finalizer.alive else 0.0

    def push_text(self, piece: str) -> None:
        """Append `piece` to the text, without blocking. After `cancel` it is dropped.

        A clause is spoken once the character after it has arrived.

        Raises:
            InputError: If the stream is finished, or `piece` is invalid or too long, which changes
                nothing. If the model lacks the text's language, the reader also gets the error.
            PoolError: If the engine is closed or has failed.
        """
        self._planner.validate_piece(piece)
        self._queue_text(partial(self._planner.push_text, piece), is_last=False)

    def flush(self) -> None:
        """Speak the buffered text now, though its clause is incomplete. More text may follow."""
        self._queue_text(self._planner.flush, is_last=False)

    def finish(self) -> None:
        """End the text, without blocking. After `cancel` or `finish` the call has no effect.

        Raises `InputError` as `push_text` does, and if `seconds` is out of range for the text.
        """
        with self._push_lock:
            if not self._is_finished:
                self._queue_text(self._planner.finish, is_last=True)

    def fail(self, error: Exception) -> None:
        """End the text. The reader gets the audio of the complete clauses, and then `error`.

        After `finish` or `cancel`, the call has no effect.
        """
        with self._push_lock:
            if not self._is_finished:
                self._channel.producer_error = error
                self._queue_segments([], is_last=True)

    def feed_text(self, pieces: Iterable[str]) -> None:
        """Push each of `pieces`, and `finish`. Any exception goes to the reader, by `fail`.

        Iteration stops when the stream is cancelled.
        """
        self._feed_pieces(pieces, self.push_text)

    async def afeed_text(self, pieces: AsyncIterable[str]) -> None:
        """Do as `feed_text` does, for an asynchronous iterable."""

        async def push_piece(piece: str) -> None:
            self.push_text(piece)

        await self._feed_pieces_async(pieces, push_piece)

    def cancel(self, played_seconds: float | None = None) -> SpeechProgress:
        """Free the model and the decoder, discard the unread audio, and return the progress.

        Blocked reads return None. `played_seconds` is as in `get_progress`. The call is also valid
        after the stream has ended.
        """
        self._abort_stream()
        return self.get_progress(played_seconds)

    def get_progress(self, played_seconds: float | None = None) -> SpeechProgress:
        """Return the amount of audio that has been read, and the text that it covers.

        `played_seconds` limits the audio, for a listener who has heard less than was read. Raises
        `InputError` if it is negative.
        """
        sample_count = self._channel.read_count
        if played_seconds is not None:
            played_seconds = validate_float(played_seconds, "played_seconds", 0, _MAX_INDEX)
            sample_count = min(sample_count, round(played_seconds * self.sample_rate))
        text = self._planner.text
        # One more sample covers the rounding of the audio's length.
        end_seconds = (sample_count + 1) / self.sample_rate
        character_count = self._timeline.count_spoken_characters(end_seconds, text)
        return SpeechProgress(
            sample_count=sample_count,
            seconds=sample_count / self.sample_rate,
            character_count=character_count,
            text=text[:character_count],
            is_aligned=self._is_aligned,
        )

    def get_words(self, start_index: int = 0) -> list[WordTimestamp]:
        """Return the generated words from `start_index` on. They may be ahead of the audio.

        The list is empty for a model that has no alignment.
        """
        return self._timeline.get_words(validate_int(start_index, "start_index", 0, _MAX_INDEX))

    def get_events(self, start_index: int = 0) -> Events:
        """Return the generated events from `start_index` on, before any time stretch."""
        return self._timeline.get_events(validate_int(start_index, "start_index", 0, _MAX_INDEX))

    def _abort_stream(self) -> None:
        self._is_cancelled = True
        super()._abort_stream()

    def _queue_text(self, plan: Callable[[], list[PlannedSegment]], is_last: bool) -> None:
        with self._push_lock:
            if self._is_cancelled:
                return
            if self._is_finished:
                raise InputError("this stream is finished: open another stream")
            self._worker.check_running()
            try:
                segments = plan()
            except InputError as error:  # the speech would lack part of the text
                self.fail(error)
                raise
            if segments or is_last:
                self._queue_segments(segments, is_last)

    def _queue_segments(self, segments: Sequence[PlannedSegment], is_last: bool) -> None:
        self._is_finished = is_last
        self._engine_worker.queue_segments(self._channel, segments, is_last)
