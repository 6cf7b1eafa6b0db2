"""Encodes the audio that is pushed into any number of streams, one batch of windows at a time."""

from __future__ import annotations

import numpy as np
import torch

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.windows import EncodeWindow, WindowSplitter
from rubato_sdk.codecs.base import CodecModel
from rubato_sdk.events import Events
from rubato_sdk.nn.state import StreamState
from rubato_sdk.placement import place_events
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.runtime.transfer import Download, Lengths, upload_audio_batch
from rubato_sdk.spec import CodecSpec
from rubato_sdk.tokens.vocabulary import Vocabulary


class PendingEvents:
    """The result of a step, which the device may still be computing."""

    def __init__(
        self, windows: dict[int, EncodeWindow], download: Download, spec: CodecSpec
    ) -> None:
        self.finished_streams = [
            stream_id for stream_id, window in windows.items() if window.is_last
        ]
        self._event_counts = {
            stream_id: window.event_count for stream_id, window in windows.items()
        }
        self._download = download
        self._spec = spec

    def wait(self) -> dict[int, Events]:
        """Block until the device is done, and return each stream's new events."""
        durations, codes = self._download.wait()
        return {
            stream_id: Events(
                durations[index, :event_count], codes[index, :event_count], self._spec
            )
            for index, (stream_id, event_count) in enumerate(self._event_counts.items())
        }


class EncodeEngine:
    """A set of streams, identified by integers, for one thread at a time.

    A stream's events depend neither on the other streams nor on how its audio is split. Each step
    makes one upload and one download, and never waits for the device.
    """

    def __init__(
        self, model: CodecModel, runtime: Runtime, vocabulary: Vocabulary, placement: str
    ) -> None:
        self._model = model
        self._runtime = runtime
        self._vocabulary = vocabulary
        self._placement = model.placements[placement]
        self._cutters: dict[int, WindowSplitter] = {}
        self._state = StreamState(0)
        self._state_slots: dict[int, int] = {}

    def open(self, stream_id: int) -> None:
        """Start a stream."""
        self._cutters[stream_id] = WindowSplitter(
            self._model.spec, self._vocabulary.rate, self._model.context_frames
        )

    def push(self, stream_id: int, samples: Samples) -> None:
        """Append validated mono samples at the codec's input rate."""
        self._cutters[stream_id].push(samples)

    def close(self, stream_id: int) -> None:
        """Mark the end of a stream, which must have had at least one sample."""
        self._cutters[stream_id].close()

    def is_ready(self, stream_id: int) -> bool:
        """Return whether `stream_id` has buffered a whole window, or is closed."""
        return self._cutters[stream_id].has_window

    def step(self) -> PendingEvents:
        """Encode the next window of each open stream. All of them must be ready."""
        windows = {stream_id: cutter.pop_window() for stream_id, cutter in self._cutters.items()}
        with self._runtime.inference():
            features, event_counts = self._compute_features(windows)
            durations = place_events(self._placement, features, event_counts)
            download = self._search_codes(features, durations, event_counts)
        return self._complete_step(windows, download)

    def _complete_step(self, windows: dict[int, EncodeWindow], download: Download) -> PendingEvents:
        pending_events = PendingEvents(windows, download, self._model.spec)
        for stream_id in pending_events.finished_streams:
            del self._cutters[stream_id]
            self._state_slots.pop(stream_id, None)
        return pending_events

    def _compute_features(self, windows: dict[int, EncodeWindow]) -> tuple[FrameFeatures, Lengths]:
        """Upload `windows`, and return their features, without context, and their event counts."""
        metadata = [
            (
                self._state_slots.get(stream_id, -1),
                window.sample_count,
                window.context_before,
                window.frame_count,
                window.event_count,
            )
            for stream_id, window in windows.items()
        ]
        spec = self._model.spec
        max_sample_count = max(window.sample_count for window in windows.values())
        audio, fields = upload_audio_batch(
            [window.blocks for window in windows.values()],
            int(spec.count_frames(max_sample_count, spec.input_rate)) * spec.input_hop,
            np.array(metadata).T,
            self._runtime.device,
        )
        state_slots, sample_counts, context_before, frame_counts, event_counts = fields
        self._state = self._state.select_slots(state_slots)
        self._state_slots = {stream_id: slot for slot, stream_id in enumerate(windows)}
        features = self._model.compute_features(audio, sample_counts, self._state)
        return features.crop_frames(context_before, frame_counts), event_counts

    def _search_codes(
        self, features: FrameFeatures, durations: torch.Tensor, event_counts: Lengths
    ) -> Download:
        """Encode the events of `durations`, and start to download their durations and codes."""
        codes = self._model.search_codes(
            features,
            durations,
            event_counts,
            self._state,
            depth=self._vocabulary.depth,
            event_rate=self._vocabulary.rate,
        )
        return Download([durations, codes])
