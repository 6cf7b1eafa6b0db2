"""`MimiWarpModel`: Mimi's networks, unchanged, between a time warp and its inverse."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.codecs.mimi.model import MimiModel
from rubato_sdk.codecs.mimi_warp.costs import compute_compressed_mel
from rubato_sdk.codecs.mimi_warp.placement import compute_live_warp_costs, place_by_warp_cost
from rubato_sdk.codecs.mimi_warp.warp import (
    HOP_LENGTH,
    NATIVE_DURATION,
    compress_events,
    expand_events,
)
from rubato_sdk.nn.state import Step, StreamState
from rubato_sdk.placement import LIVE_PLACEMENTS, PLACEMENTS
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.runtime.transfer import Lengths

BEAM_WIDTH = 8


class MimiWarpModel(MimiModel):
    """The frame features are a mel spectrum, since the networks run only after placement."""

    placements = PLACEMENTS | {"least-distortion": place_by_warp_cost}
    live_placements = LIVE_PLACEMENTS | {"least-distortion": compute_live_warp_costs}

    def encode_frames(
        self,
        audio: Tensor,
        sample_counts: Lengths,
        frame_counts: Lengths,
        state: StreamState | None,
    ) -> Tensor:
        return compute_compressed_mel(audio, frame_counts)

    def join_features(self, earlier: FrameFeatures, later: FrameFeatures) -> FrameFeatures:
        features = earlier.append_frames(later)
        # The spectrum depends on the audio on both sides of a frame, and on its overall level.
        latents = compute_compressed_mel(features.audio, features.frame_counts)
        return replace(features, latents=latents)

    def encode_event_frames(
        self,
        features: FrameFeatures,
        durations: Tensor,
        event_counts: Lengths | None,
        state: StreamState | None,
    ) -> Tensor:
        audio = compress_events(features.audio, durations)
        if event_counts is None or state is None:  # causal layers are not affected by the padding
            return self.run_encoder_transformer(self.encoder(audio[..., None]), None, None)
        sample_counts = event_counts.map(lambda counts: counts * NATIVE_DURATION * HOP_LENGTH)
        frames = self.run_seanet_encoder(audio, sample_counts, state)
        return self.run_encoder_transformer(frames, event_counts, state)

    def get_beam_width(self, event_rate: float) -> int:
        return BEAM_WIDTH

    def decode(self, latents: Tensor, durations: Tensor, frame_count: int | None = None) -> Tensor:
        """Decode a batch. The warp's shapes depend on `durations`, which are always downloaded."""
        host_durations = durations.cpu().numpy()
        indices = np.nonzero(host_durations)
        decoded_events = self.synthesize_events(self.decode_events(latents))[indices]
        audio = expand_events(decoded_events, host_durations[indices], indices[1])
        sample_counts = (host_durations.sum(1) * HOP_LENGTH).tolist()
        padded_length = max(sample_counts) if frame_count is None else frame_count * HOP_LENGTH
        clips = torch.split(audio, sample_counts)
        return torch.stack([F.pad(clip, (0, padded_length - len(clip))) for clip in clips])

    def synthesize_events(self, events: Tensor, step: Step | None = None) -> Tensor:
        """Map the output of `decode_events` to Mimi's audio, `[batch, K, 8 * HOP_LENGTH]`."""
        frames = events.reshape(len(events), 2 * events.shape[1], -1)
        audio: Tensor = self.decoder(frames, step)
        return audio.float().reshape(*events.shape[:2], -1)
