"""The per-frame features that a codec computes and a placement reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rubato_sdk.nn.state import gather_steps, mask_padding
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.spec import CodecSpec


@dataclass(frozen=True)
class FrameFeatures:
    """A padded batch in float32. `audio` is zero after each entry's `sample_counts`."""

    latents: Tensor
    """`[batch, T, channels]`."""
    audio: Tensor
    """`[batch, T * hop]`."""
    frame_counts: Lengths
    sample_counts: Lengths
    spec: CodecSpec

    @property
    def padded_length(self) -> int:
        """The padded frame count, `T`."""
        return self.latents.shape[1]

    def crop_frames(self, start_frame_indices: Lengths, frame_counts: Lengths) -> FrameFeatures:
        """Keep `frame_counts` frames of each entry, starting at `start_frame_indices`.

        The result's `sample_counts` exclude the padding of a partial last frame.
        """
        if (frame_counts.host == self.frame_counts.host).all():
            return self
        hop = self.spec.input_hop
        offsets = torch.arange(frame_counts.max, device=self.latents.device)
        indices = (start_frame_indices.device[:, None] + offsets).clamp_max(self.padded_length - 1)
        audio = gather_steps(torch.unflatten(self.audio, 1, (-1, hop)), indices)
        sample_counts = Lengths(
            host=(self.sample_counts.host - start_frame_indices.host * hop).clip(
                max=frame_counts.host * hop
            ),
            device=(self.sample_counts.device - start_frame_indices.device * hop).clip(
                max=frame_counts.device * hop
            ),
        )
        return FrameFeatures(
            latents=gather_steps(self.latents, indices),
            audio=mask_padding(audio, frame_counts.device).flatten(1),
            frame_counts=frame_counts,
            sample_counts=sample_counts,
            spec=self.spec,
        )

    def append_frames(self, later: FrameFeatures) -> FrameFeatures:
        """Return these frames followed by those of `later`. Neither batch may have padding."""
        device = self.latents.device
        return FrameFeatures(
            latents=torch.cat([self.latents, later.latents], 1),
            audio=torch.cat([self.audio, later.audio], 1),
            frame_counts=Lengths.from_host(
                self.frame_counts.host + later.frame_counts.host, device
            ),
            sample_counts=Lengths.from_host(
                self.sample_counts.host + later.sample_counts.host, device
            ),
            spec=self.spec,
        )


@dataclass(frozen=True, kw_only=True)
class EventCosts:
    """The cost of each possible event in one stream's `T` frames, for live placement."""

    durations: Sequence[int]
    """The candidates, in increasing order from the native duration."""
    events: Tensor
    """`[durations, T]`, by start frame. An event that ends after `T` has any finite cost."""
    transitions: Tensor | None = None
    """`[T]`: the cost of a boundary between an event of the native duration and a longer one."""
    budget_weight: float = 100.0
    """The penalty for a plan that is one event off the budget, in costs of a typical event."""


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean `[batch, 1]` of `values` `[batch, n]` where `mask` is true.

    The mean is 0 where `mask` is all false.
    """
    total = torch.where(mask, values, 0).sum(1, keepdim=True)
    return total / mask.sum(1, keepdim=True).clamp_min(1)
