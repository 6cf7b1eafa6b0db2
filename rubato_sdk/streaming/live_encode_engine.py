"""The encode engine for one live stream: short windows, whose last frames stay pending."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.audio.windows import EncodeWindow, WindowSplitter
from rubato_sdk.codecs.base import CodecModel
from rubato_sdk.placement import place_events
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.placement.live import LivePlanner
from rubato_sdk.runtime.device import Runtime, copy_to_device
from rubato_sdk.runtime.transfer import Download, Lengths
from rubato_sdk.spec import CodecSpec
from rubato_sdk.streaming.encode_engine import EncodeEngine, PendingEvents
from rubato_sdk.tokens.vocabulary import Vocabulary

_HISTORY_SECONDS = 0.4  # of committed frames, as context for the costs of the pending ones


class _LiveWindowSplitter(WindowSplitter):
    """Ends each window at the frame index that `get_horizon` returns.

    Placement sets a window's event count later. The last window may have no samples.
    """

    def __init__(self, spec: CodecSpec, event_rate: float, get_horizon: Callable[[], int]) -> None:
        super().__init__(spec, event_rate)
        self._get_horizon = get_horizon

    def pop_window(self) -> EncodeWindow:
        is_last = not self._has_full_window
        sample_count = min(self._window_sample_count, self._buffered_sample_count)
        frame_count = int(self._spec.count_frames(sample_count, self._spec.input_rate))
        self._first_frame_index += frame_count
        return EncodeWindow(
            blocks=self._take_samples(sample_count),
            sample_count=sample_count,
            context_before=0,
            frame_count=frame_count,
            event_count=0,
            is_last=is_last,
        )

    @property
    def _window_sample_count(self) -> int:
        return (self._get_horizon() - self._first_frame_index) * self._spec.input_hop

    @property
    def _has_full_window(self) -> bool:
        return self._buffered_sample_count >= self._window_sample_count


class LiveEncodeEngine(EncodeEngine):
    """An engine for a single stream, whose steps are due when `window_frame_count` are pending.

    Each frame passes through the networks once. A step waits for the device, because the events
    that it commits determine the shapes of the rest of it.
    """

    def __init__(
        self,
        model: CodecModel,
        runtime: Runtime,
        vocabulary: Vocabulary,
        placement: str,
        window_frame_count: int,
    ) -> None:
        super().__init__(model, runtime, vocabulary, placement)
        self._compute_costs = model.live_placements[placement]
        self._planner = LivePlanner(model.spec, vocabulary.rate, window_frame_count)
        self._features: FrameFeatures | None = None  # some history, and then the pending frames
        self._frame_count = 0

    def open(self, stream_id: int) -> None:
        planner = self._planner
        self._cutters[stream_id] = _LiveWindowSplitter(
            self._model.spec, self._vocabulary.rate, lambda: planner.horizon_frame_index
        )

    def step(self) -> PendingEvents:
        ((stream_id, cutter),) = self._cutters.items()
        window = cutter.pop_window()
        self._frame_count += window.frame_count
        pending_count = self._frame_count - self._planner.frame_count
        with self._runtime.inference():
            if window.sample_count:
                self._append_features(self._compute_features({stream_id: window})[0])
            if self._features is not None and pending_count:
                features, durations = self._place_events(self._features, window.is_last)
                window = replace(window, event_count=durations.shape[1])
                download = self._search_codes(
                    features, durations, self._make_lengths(window.event_count)
                )
            else:
                codes = torch.empty((1, 0, self._vocabulary.depth), dtype=torch.int64, device="cpu")
                download = Download([codes[..., 0], codes])
        return self._complete_step({stream_id: window}, download)

    def _append_features(self, features: FrameFeatures) -> None:
        if self._features is not None and not self._planner.is_fixed_rate:
            pending_count = self._frame_count - self._planner.frame_count
            kept_count = pending_count - features.padded_length
            kept_count += round(_HISTORY_SECONDS * features.spec.grid)
            earlier = self._select_last_frames(self._features, kept_count)
            features = self._model.join_features(earlier, features)
        self._features = features

    def _place_events(self, features: FrameFeatures, is_last: bool) -> tuple[FrameFeatures, Tensor]:
        """Return the features of the frames to commit, and their events' durations `[1, K]`."""
        planner = self._planner
        pending_count = self._frame_count - planner.frame_count
        if is_last:
            features = self._select_last_frames(features, pending_count)
            event_counts = self._make_lengths(planner.count_remaining_events(self._frame_count))
            return features, place_events(self._placement, features, event_counts)
        durations = np.array([pending_count])
        if not planner.is_fixed_rate:
            max_duration = min(pending_count, features.spec.max_duration)
            durations = planner.choose_durations(self._compute_costs(features, max_duration))
        planner.commit(durations)
        features = features.crop_frames(
            self._make_lengths(features.padded_length - pending_count),
            self._make_lengths(int(durations.sum())),
        )
        return features, copy_to_device(durations[None], self._runtime.device)

    def _select_last_frames(self, features: FrameFeatures, frame_count: int) -> FrameFeatures:
        frame_count = min(frame_count, features.padded_length)
        return features.crop_frames(
            self._make_lengths(features.padded_length - frame_count),
            self._make_lengths(frame_count),
        )

    def _make_lengths(self, value: int) -> Lengths:
        return Lengths.from_host([value], self._runtime.device)
