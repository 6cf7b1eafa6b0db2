"""Placement that ignores the audio."""

from __future__ import annotations

import torch
from torch import Tensor

from rubato_sdk.placement.features import EventCosts, FrameFeatures
from rubato_sdk.runtime.transfer import Lengths


def place_uniformly(features: FrameFeatures, event_counts: Lengths) -> Tensor:
    """Return the starts of events whose durations differ by at most one frame."""
    indices = torch.arange(event_counts.max, device=features.latents.device)
    return indices * features.frame_counts.device[:, None] // event_counts.device[:, None]


def compute_live_uniform_costs(features: FrameFeatures, max_duration: int) -> EventCosts:
    """Return each event's squared duration, whose sum is least if the durations are equal."""
    durations = range(features.spec.native_duration, max_duration + 1)
    costs = torch.tensor(durations).square()[:, None].expand(-1, features.padded_length)
    return EventCosts(durations=durations, events=costs)
