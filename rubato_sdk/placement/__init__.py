"""Placements choose the boundaries of each window's `K` events, without reading the device."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.errors import InputError
from rubato_sdk.placement.features import EventCosts, FrameFeatures
from rubato_sdk.placement.firing import compute_live_firing_costs, place_by_firing
from rubato_sdk.placement.least_distortion import (
    compute_live_distortion_costs,
    place_by_least_distortion,
)
from rubato_sdk.placement.uniform import compute_live_uniform_costs, place_uniformly
from rubato_sdk.runtime.transfer import Lengths

Placement = Callable[[FrameFeatures, Lengths], Tensor]
"""Maps features and event counts to increasing start frames `[batch, K]`, which begin at 0."""

PLACEMENTS: dict[str, Placement] = {
    "least-distortion": place_by_least_distortion,
    "adaptive-firing": place_by_firing,
    "uniform": place_uniformly,
}

LivePlacement = Callable[[FrameFeatures, int], EventCosts]
"""Maps one stream's features, and the longest duration, to the costs for `LivePlanner`."""

LIVE_PLACEMENTS: dict[str, LivePlacement] = {
    "least-distortion": compute_live_distortion_costs,
    "adaptive-firing": compute_live_firing_costs,
    "uniform": compute_live_uniform_costs,
}


def parse_placement_name(name: str) -> str:
    """Return the key of `PLACEMENTS` that matches `name`, or raise `InputError`."""
    key = str(name).lower().replace("_", "-").replace(" ", "-")
    if key not in PLACEMENTS:
        raise InputError(f"placement must be one of {', '.join(PLACEMENTS)}, not {name!r}")
    return key


@torch.no_grad()
def place_events(placement: Placement, features: FrameFeatures, event_counts: Lengths) -> Tensor:
    """Return durations `[batch, K]` from `placement`, with zeros as padding.

    Each entry gets exactly its event count, and each event from 1 to `max_duration` frames.
    """
    if event_counts.max == 1 or features.spec.fixed_duration:
        placement = place_uniformly
    with torch.autocast("cuda" if features.latents.is_cuda else "cpu", enabled=False):
        starts = placement(features, event_counts)
    return limit_durations(starts, features.frame_counts, event_counts, features.spec.max_duration)


def limit_durations(
    starts: Tensor, frame_counts: Lengths, event_counts: Lengths, max_duration: int
) -> Tensor:
    """Convert `starts` to durations, moving the boundaries of any event over `max_duration`."""
    ends = frame_counts.device[:, None]
    boundary_count = starts.shape[1] + 1
    boundaries = torch.where(event_counts.build_mask(boundary_count), F.pad(starts, (0, 1)), ends)
    # No event exceeds the maximum if and only if `boundaries - max_boundaries` never increases.
    max_boundaries = torch.arange(boundary_count, device=starts.device) * max_duration
    offsets = (boundaries - max_boundaries).cummin(1).values
    offsets = offsets.maximum(ends - event_counts.device[:, None] * max_duration)
    return (offsets + max_boundaries).minimum(ends).diff()
