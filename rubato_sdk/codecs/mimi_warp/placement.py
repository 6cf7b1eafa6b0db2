"""Finds the events whose warps cost least, by dynamic programming."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.codecs.mimi_warp.costs import WarpCosts, compute_warp_costs
from rubato_sdk.codecs.mimi_warp.warp import (
    MAX_SPLICE_DURATION,
    NATIVE_DURATION,
    RESAMPLED_DURATION,
)
from rubato_sdk.placement.features import EventCosts, FrameFeatures
from rubato_sdk.placement.uniform import place_uniformly
from rubato_sdk.runtime.transfer import Lengths

CANDIDATE_DURATIONS = (
    *range(RESAMPLED_DURATION, MAX_SPLICE_DURATION + 1),
    *range(16, 32, 2),
    *range(32, 64, 4),
    *range(64, 257, 8),
)
"""The resampled durations that the search considers. A long pause needs no finer resolution."""
_LIVE_BUDGET_WEIGHT = 0.5
_COST_SCALE = 1e6
# Totals are integers whose low bits record the choice, so one minimum gives both.
_CHOICE_BITS = 9
_SPEED_CHANGE_BIT = 1
_INFEASIBLE = 1 << 61


def place_by_warp_cost(features: FrameFeatures, event_counts: Lengths) -> Tensor:
    """Return the starts `[batch, K]` of the events of least total cost."""
    max_slack = int((features.frame_counts.host - event_counts.host * NATIVE_DURATION).max())
    if max_slack <= 0:
        return place_uniformly(features, event_counts)
    candidates, costs = _compute_candidate_costs(features, NATIVE_DURATION + max_slack)
    return find_cheapest_starts(costs, candidates, features.frame_counts, event_counts)


def compute_live_warp_costs(features: FrameFeatures, max_duration: int) -> EventCosts:
    """Return the costs that `place_by_warp_cost` minimizes, for one stream."""
    candidates, costs = _compute_candidate_costs(features, max_duration)
    return EventCosts(
        durations=[NATIVE_DURATION, *candidates],
        events=F.pad(costs.events[0], (0, 0, 1, 0)),  # an unchanged event costs nothing
        transitions=costs.speed_changes[0],
        budget_weight=_LIVE_BUDGET_WEIGHT,
    )


def _compute_candidate_costs(
    features: FrameFeatures, max_duration: int
) -> tuple[list[int], WarpCosts]:
    max_duration = max(max_duration, MAX_SPLICE_DURATION)
    candidates = [duration for duration in CANDIDATE_DURATIONS if duration <= max_duration]
    durations = _get_candidate_durations(features.audio.device)[: len(candidates)]
    return candidates, compute_warp_costs(features, durations, candidates[-1])


def find_cheapest_starts(
    costs: WarpCosts, candidates: list[int], frame_counts: Lengths, event_counts: Lengths
) -> Tensor:
    """Return the starts of least total cost, for `candidates`, a prefix of `CANDIDATE_DURATIONS`.

    The state after each event is whether it was resampled, and the slack used so far: the frames
    by which the events exceed their native duration.
    """
    device = costs.events.device
    batch_size = len(costs.events)
    event_count = event_counts.max
    final_slack = frame_counts.device - event_counts.device * NATIVE_DURATION
    slack_count = int((frame_counts.host - event_counts.host * NATIVE_DURATION).max()) + 1
    extra_frame_counts = _get_candidate_durations(device)[: len(candidates), None] - NATIVE_DURATION
    max_extra_frame_count = candidates[-1] - NATIVE_DURATION
    frame_count = (event_count - 1) * NATIVE_DURATION + slack_count

    # Integer costs make ties exact. The squared extra frame count then favors even spacing.
    event_costs = (
        (costs.events * _COST_SCALE).round().long() + extra_frame_counts**2 << _CHOICE_BITS
    ) + 2 * extra_frame_counts
    starts = (torch.arange(frame_count, device=device) - extra_frame_counts).clamp(
        0, costs.events.shape[2] - 1
    )
    event_costs = event_costs.gather(2, starts.expand(batch_size, -1, -1))  # by the state reached
    change_costs = (costs.speed_changes * _COST_SCALE).round().long() << _CHOICE_BITS
    change_costs = F.pad(change_costs, (0, frame_count))[:, None] + _SPEED_CHANGE_BIT

    totals = event_costs.new_full((batch_size, 2, slack_count), _INFEASIBLE)
    totals[:, :, 0] = 0
    padded_entries = totals.new_full(
        (batch_size, 2, max_extra_frame_count + slack_count), _INFEASIBLE
    )
    entries = padded_entries[:, :, max_extra_frame_count:]
    unchanged_entries = entries[:, 0]
    shifted_entries = padded_entries[:, 1].unfold(1, slack_count, 1)
    shifts = (max_extra_frame_count - extra_frame_counts).flatten()
    totals_by_event = totals.new_empty((event_count, *totals.shape))
    for event_index, event_totals in enumerate(totals_by_event):
        first_frame_index = event_index * NATIVE_DURATION
        switched_totals = totals.flip(1).add_(
            change_costs.narrow(2, first_frame_index, slack_count)
        )
        torch.minimum(totals, switched_totals, out=entries)
        candidate_totals = shifted_entries[:, shifts].add_(
            event_costs.narrow(2, first_frame_index, slack_count)
        )
        torch.stack([unchanged_entries, candidate_totals.amin(1)], 1, out=event_totals)
        totals = event_totals & (-1 << _CHOICE_BITS)
    return _backtrack_starts(totals_by_event, final_slack, event_counts)


def _backtrack_starts(
    totals_by_event: Tensor, final_slack: Tensor, event_counts: Lengths
) -> Tensor:
    """Follow the choices in `totals_by_event` `[K, batch, 2, slack]` back from the last event."""
    event_count, batch_size, _, slack_count = totals_by_event.shape
    device = totals_by_event.device
    batch_indices = torch.arange(batch_size, device=device)
    final_totals = totals_by_event[event_counts.device - 1, batch_indices, :, final_slack]
    states = [(final_totals.argmin(1) * slack_count + final_slack)[:, None]]
    choices = totals_by_event & ((1 << _CHOICE_BITS) - 1)
    choices *= event_counts.build_mask(event_count).T[..., None, None]
    was_resampled = (choices & _SPEED_CHANGE_BIT) ^ torch.arange(2, device=device)[:, None]
    predecessors = was_resampled * slack_count + torch.arange(slack_count, device=device)
    predecessors -= choices >> 1
    for event_predecessors in reversed(predecessors.flatten(2).unbind()):
        states.append(event_predecessors.gather(1, states[-1]))
    slack_before = torch.cat(states[:0:-1], 1) % slack_count
    return slack_before + torch.arange(event_count, device=device) * NATIVE_DURATION


@cache
def _get_candidate_durations(device: torch.device) -> Tensor:
    return torch.tensor(CANDIDATE_DURATIONS).to(device)
