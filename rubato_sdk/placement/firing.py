"""Adaptive Firing, from the RubatoCodec paper: an event starts when enough change accumulates."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.nn.spectral import compute_mel_power
from rubato_sdk.placement.features import EventCosts, FrameFeatures, compute_masked_mean
from rubato_sdk.runtime.transfer import Lengths

COMPARISON_OFFSETS = ((1, 0), (1, 1), (2, 1))
"""Each pair of compared latents, as frame offsets before and after frame `t`."""
_FLUX_WINDOW_SECONDS = 0.064
_FLUX_BAND_COUNT = 80
_EPSILON = 1e-8


def place_by_firing(features: FrameFeatures, event_counts: Lengths) -> Tensor:
    """Return starts that divide the latent and spectral change equally between events."""
    # In digital silence the signal is only rounding noise. Zeroing it spaces the events evenly.
    signal = compute_firing_signal(features) * features.audio.any(1, keepdim=True)
    return allocate_starts(signal, features.frame_counts, event_counts)


def compute_live_firing_costs(features: FrameFeatures, max_duration: int) -> EventCosts:
    """Return each event's squared change, whose sum is least if the events share it equally."""
    (signal,) = compute_firing_signal(features) * features.audio.any()
    sums = F.pad(F.pad(signal, (0, max_duration)).cumsum(0), (1, 0))
    spans = sums.unfold(0, max_duration + 1, 1)[: len(signal)].T
    min_duration = features.spec.native_duration
    return EventCosts(
        durations=range(min_duration, max_duration + 1),
        events=(spans[min_duration:] - spans[0]).square(),
    )


def compute_spectral_flux(features: FrameFeatures) -> Tensor:
    """Return each frame's mean change in log mel power, `[batch, T]`, which is 0 at both ends."""
    frame_count = features.padded_length
    if frame_count < 3:
        return features.audio.new_zeros(len(features.audio), frame_count)
    spec = features.spec
    fft_size = round(_FLUX_WINDOW_SECONDS * spec.input_rate)
    audio = F.pad(features.audio, (fft_size // 2, 0), mode="reflect")
    audio = F.pad(audio, (0, fft_size // 2))
    power = compute_mel_power(audio, spec.input_rate, fft_size, spec.input_hop, _FLUX_BAND_COUNT)
    change = (power[:, : frame_count - 1] + 1e-5).log().diff(dim=1).abs().mean(2)
    return F.pad(change, (1, 1)) * _mask_all_but_last(features, 1)


def compute_firing_signal(features: FrameFeatures) -> Tensor:
    """Return how much each frame differs from its neighbors, `[batch, T]`."""
    mask = _mask_all_but_last(features, 0)

    def normalize_mean(values: Tensor) -> Tensor:
        return values / compute_masked_mean(values, mask).clamp_min(_EPSILON)

    directions = F.normalize(features.latents, dim=2, eps=_EPSILON)
    change = directions.new_zeros(mask.shape)
    for frames_before, frames_after in COMPARISON_OFFSETS:
        lag = frames_before + frames_after
        if lag < features.padded_length:
            distances = 1 - (directions[:, :-lag] * directions[:, lag:]).sum(2)
            distances = F.pad(distances.clamp_min(0), (frames_before, frames_after))
            change += normalize_mean(distances * _mask_all_but_last(features, frames_after))
    return normalize_mean(change) + normalize_mean(compute_spectral_flux(features))


def allocate_starts(signal: Tensor, frame_counts: Lengths, event_counts: Lengths) -> Tensor:
    """Integrate `signal` `[batch, T]` into starts `[batch, K]`, with no limit on the durations."""
    # The first event always starts at frame 0, and the others fire on the remaining frames.
    mask = frame_counts.build_mask(signal.shape[1])[:, 1:]
    weights = F.pad(signal[:, 1:].double().clamp_min(0) * mask, (0, 1))
    fire_counts = (event_counts.device[:, None] - 1).double()

    # A frame fires at most once. Saturating the `n` largest weights leaves `fire_counts - n` for
    # the others, which bounds the gain from below, and the correct `n` gives the highest bound.
    sorted_weights = weights.sort(descending=True).values
    suffix_sums = sorted_weights.flip(1).cumsum(1).flip(1)
    bounds = (
        fire_counts - torch.arange(sorted_weights.shape[1], device=signal.device)
    ) / suffix_sums
    gain = torch.where(sorted_weights > 0, bounds, 0).amax(1, keepdim=True)
    uniform_increment = fire_counts / mask.sum(1, keepdim=True).clamp_min(1)
    increments = torch.where(
        suffix_sums[:, :1] > _EPSILON, (gain * weights).clamp_max(1), uniform_increment
    )

    indices = torch.arange(event_counts.max, device=signal.device)
    thresholds = (indices[1:].double() - 0.5).repeat(len(signal), 1)
    crossings = F.pad(torch.searchsorted(increments.cumsum(1), thresholds) + 1, (1, 0))
    max_delay = (frame_counts.device - event_counts.device)[:, None]
    return (crossings - indices).cummax(1).values.minimum(max_delay) + indices


def _mask_all_but_last(features: FrameFeatures, count: int) -> Tensor:
    """Return `[batch, T]`, true for each entry's frames except its last `count`."""
    lengths = features.frame_counts.map(lambda frame_counts: frame_counts - count)
    return lengths.build_mask(features.padded_length)
