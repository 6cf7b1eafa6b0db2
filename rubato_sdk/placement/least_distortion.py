"""Placement that minimizes the error of replacing each segment of an event by its mean."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.nn.spectral import compute_mel_power
from rubato_sdk.placement.features import EventCosts, FrameFeatures, compute_masked_mean
from rubato_sdk.placement.uniform import place_uniformly
from rubato_sdk.runtime.transfer import Lengths

_LOUDNESS_EXPONENT = 0.3
_MEL_EXPONENT = 0.23
_MEL_BAND_COUNT = 60
_MEL_WINDOW_SECONDS = 0.064
_SPECTRA_PER_FRAME = 2
_EPSILON = 1e-8
_LIVE_BUDGET_WEIGHT = 0.15


def place_by_least_distortion(features: FrameFeatures, event_counts: Lengths) -> Tensor:
    """Return the starts of least total cost, in the encoder's latents and the mel spectrum."""
    min_duration = features.spec.native_duration
    max_slack = int((features.frame_counts.host - event_counts.host * min_duration).max())
    if max_slack <= 0:
        return place_uniformly(features, event_counts)
    max_duration = min(features.spec.max_duration, min_duration + max_slack)
    costs = _compute_distortions(features, max_duration)
    # Integer costs make ties exact, so that rounding noise can't move boundaries in digital
    # silence. The squared duration then breaks those ties towards even spacing.
    durations = torch.arange(min_duration, max_duration + 1, device=costs.device)
    costs = (costs / _EPSILON).round() + durations**2
    return find_cheapest_starts(costs, features.frame_counts, event_counts, min_duration)


def compute_live_distortion_costs(features: FrameFeatures, max_duration: int) -> EventCosts:
    """Return the costs that `place_by_least_distortion` minimizes, for one stream."""
    min_duration = features.spec.native_duration
    costs_by_end = _compute_distortions(features, max_duration)[0].T
    durations = torch.arange(min_duration, max_duration + 1, device=costs_by_end.device)
    ends = torch.arange(features.padded_length, device=durations.device) + durations[:, None]
    return EventCosts(
        durations=range(min_duration, max_duration + 1),
        events=costs_by_end.gather(1, ends.clamp_max(features.padded_length)),
        budget_weight=_LIVE_BUDGET_WEIGHT,
    )


def compute_loudness_weights(features: FrameFeatures) -> Tensor:
    """Return a positive weight for each frame, `[batch, T]`, that increases with its power."""
    power = torch.unflatten(features.audio, 1, (features.padded_length, -1)).square().mean(2)
    mean_power = power.sum(1, keepdim=True) / features.frame_counts.device[:, None]
    weights: Tensor = (power / mean_power.clamp_min(_EPSILON**2) + _EPSILON) ** _LOUDNESS_EXPONENT
    return weights


def compute_event_costs(
    vectors: Tensor, weights: Tensor, segment_count: int, max_duration: int
) -> Tensor:
    """Return each event's cost, indexed by `[batch, end frame, duration - segment_count]`.

    An event has `segment_count` segments, the longer ones first. Its cost is the weighted squared
    distance of `vectors` `[batch, T, channels]` from their segment's mean. Events that would start
    before frame 0 get an arbitrary finite cost.
    """
    frame_count = vectors.shape[1]
    segment_errors = _compute_segment_errors(
        vectors, weights, ceil_div(max_duration, segment_count)
    )
    durations = torch.arange(segment_count, max_duration + 1, device=vectors.device)
    starts = torch.arange(frame_count + 1, device=vectors.device)[:, None]
    costs = segment_errors.new_zeros(())
    for segment_index in range(segment_count):  # from the last segment to the first
        segment_lengths = (durations + segment_index) // segment_count
        starts = starts - segment_lengths
        costs = costs + segment_errors[:, starts.clamp_min(0), segment_lengths - 1]
    return costs


def find_cheapest_starts(
    costs: Tensor, frame_counts: Lengths, event_counts: Lengths, min_duration: int
) -> Tensor:
    """Return the starts `[batch, K]` of least total cost, by dynamic programming.

    `costs` is indexed by `[batch, end frame, duration - min_duration]`. Event `k` ends at
    `(k + 1) * min_duration + slack`, so the state is the slack that has been used.
    """
    batch_size, end_count, choice_count = costs.shape
    event_count = event_counts.max
    slack_count = int((frame_counts.host - event_counts.host * min_duration).max()) + 1
    costs = F.pad(costs, (0, 0, 0, max(event_count * min_duration + slack_count - end_count, 0)))
    # Totals are stored by decreasing slack, so that each state's predecessors follow it in memory.
    costs = costs.flip(1)
    totals = costs.new_full((batch_size, slack_count + choice_count - 1), torch.inf)
    totals[:, slack_count - 1] = 0
    predecessors = totals.unfold(1, choice_count, 1)
    current_totals = totals[:, :slack_count]
    choices = costs.new_empty((event_count, batch_size, slack_count), dtype=torch.int64)
    for event_index, event_choices in enumerate(choices):
        first_row = costs.shape[1] - (event_index + 1) * min_duration - slack_count
        candidates = predecessors + costs.narrow(1, first_row, slack_count)
        torch.min(candidates, 2, out=(current_totals, event_choices))

    choices *= event_counts.build_mask(event_count).T[..., None]
    final_slack = frame_counts.device - event_counts.device * min_duration
    states = [(slack_count - 1 - final_slack)[:, None]]
    for event_choices in reversed(choices.unbind()):
        states.append(states[-1] + event_choices.gather(1, states[-1]))
    slack_before = slack_count - 1 - torch.cat(states[:0:-1], 1)
    return slack_before + torch.arange(event_count, device=costs.device) * min_duration


def _compute_distortions(features: FrameFeatures, max_duration: int) -> Tensor:
    """Return each event's cost, indexed by `[batch, end frame, duration - native_duration]`."""
    min_duration = features.spec.native_duration
    loudness = compute_loudness_weights(features)
    # Each representation is scaled by the mean cost of its events of `min_duration + 1` frames.
    end_mask = features.frame_counts.build_mask(features.padded_length)[:, min_duration:]
    costs = loudness.new_zeros((), dtype=torch.float64)
    for vectors, weights in (
        (features.latents, loudness),
        (_compute_compressed_mel(features), torch.ones_like(loudness)),
    ):
        cost = compute_event_costs(vectors, weights, min_duration, max_duration)
        scale = compute_masked_mean(cost[:, min_duration + 1 :, 1], end_mask)
        costs = costs + cost / scale.clamp_min(_EPSILON)[..., None]
    return costs


def _compute_segment_errors(vectors: Tensor, weights: Tensor, max_length: int) -> Tensor:
    """Return each segment's weighted squared error, indexed by `[batch, start, length - 1]`.

    The error is the weighted sum of the segment's pairwise squared distances, divided by its total
    weight. Two prefix sums over a band of the Gram matrix give it for every segment.
    """
    vectors = vectors.double()
    weights = weights.double()
    vectors = vectors - vectors.mean(1, keepdim=True)
    gram = vectors @ vectors.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    frame_indices = torch.arange(vectors.shape[1], device=vectors.device)[:, None]
    lags = torch.arange(max_length, device=vectors.device)

    earlier_indices = (frame_indices - lags).clamp_min(0)
    distances = (
        norms[..., None] + norms[:, earlier_indices] - 2 * gram[:, frame_indices, earlier_indices]
    ).clamp_min(0)
    sums_by_last_frame = (distances * weights[..., None] * weights[:, earlier_indices]).cumsum(2)
    later_indices = (frame_indices + lags).clamp_max(len(frame_indices) - 1)
    return sums_by_last_frame[:, later_indices, lags].cumsum(2) / weights[:, later_indices].cumsum(
        2
    )


def _compute_compressed_mel(features: FrameFeatures) -> Tensor:
    sample_rate = features.spec.input_rate
    hop = features.spec.input_hop // _SPECTRA_PER_FRAME
    fft_size = round(_MEL_WINDOW_SECONDS * sample_rate)
    audio = F.pad(features.audio, ((fft_size - hop) // 2, (fft_size - hop) // 2))
    power = compute_mel_power(audio, sample_rate, fft_size, hop, _MEL_BAND_COUNT)
    power = power.reshape(len(power), features.padded_length, -1)
    mask = features.frame_counts.build_mask(features.padded_length)
    mean_power = compute_masked_mean(power.mean(2), mask)[..., None]
    compressed: Tensor = (power / mean_power.clamp_min(_EPSILON**2)) ** _MEL_EXPONENT
    return compressed
