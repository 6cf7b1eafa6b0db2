"""`CodecModel`: the trainable model that every codec implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import Samples
from rubato_sdk.audio.resampling import resample_blocks
from rubato_sdk.nn.state import StreamState
from rubato_sdk.placement import PLACEMENTS, LivePlacement, Placement, place_events
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.spec import CodecSpec


class Quantized(NamedTuple):
    """`codes` `[batch, K, depth]`, their straight-through `latents`, and the quantizer's loss."""

    codes: Tensor
    latents: Tensor
    loss: Tensor


class CodecOutput(NamedTuple):
    """The result of `CodecModel.forward`, for `T` frames and `K` events.

    `audio` is `[batch, T * hop]`, `codes` is `[batch, K, depth]`, `quantizer_loss` is a scalar,
    and `durations` is `[batch, K]`, with zeros as padding.
    """

    audio: Tensor
    durations: Tensor
    codes: Tensor
    quantizer_loss: Tensor


class FrameLayout(NamedTuple):
    """For each frame, `[batch, T]`: its event's index and duration, and its offset in the event."""

    event_indices: Tensor
    offsets: Tensor
    durations: Tensor


class CodecModel(nn.Module, ABC):
    """A codec whose `state_dict()` is its checkpoint's.

    Its three stages are batched and differentiable: `compute_features`, `quantize` and `decode`.
    Placement runs between the first two.
    """

    placements: ClassVar[dict[str, Placement]] = PLACEMENTS
    """A codec may implement a placement with a distortion model of its own."""
    live_placements: ClassVar[dict[str, LivePlacement]] = {}
    """The costs of each placement in a live stream. It is empty unless the encoder is causal."""
    context_frames: ClassVar[int] = 0
    """Frames that a window needs on both sides, if the encoder carries no state across windows."""

    def __init__(self, spec: CodecSpec, checkpoint_config: dict[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        self.checkpoint_config = checkpoint_config
        self.network_dtype = torch.float32

    def forward(
        self,
        audio: Tensor,
        lengths: Sequence[int] | None = None,
        *,
        depth: int | None = None,
        event_rate: float | None = None,
        placement: str | None = None,
    ) -> CodecOutput:
        """Encode and decode a batch, differentiably.

        Args:
            audio: Float32 `[batch, samples]` at `spec.input_rate`, padded with zeros.
            lengths: Each entry's valid sample count. The default is every sample.
            depth: The number of codebooks. The default is all of them.
            event_rate: Events per second. The default is the codec's.
            placement: A key of `placements`. The default is the codec's.
        """
        features = self.compute_features(audio, lengths)
        frame_counts = features.frame_counts
        event_counts = self.spec.count_events(
            frame_counts.host, event_rate or self.spec.default_event_rate
        )
        durations = place_events(
            self.placements[placement or self.spec.default_placement],
            features,
            Lengths.from_host(event_counts, audio.device),
        )
        codes, latents, loss = self.quantize(features, durations, depth)
        return CodecOutput(
            audio=self.decode(latents, durations, frame_counts.max),
            durations=durations,
            codes=codes,
            quantizer_loss=loss,
        )

    def compute_features(
        self,
        audio: Tensor,
        lengths: Lengths | Sequence[int] | None = None,
        state: StreamState | None = None,
    ) -> FrameFeatures:
        """Encode float32 `audio` `[batch, samples]`, which must be zero after `lengths`.

        `state` carries a causal encoder from each window of a recording to the next.
        """
        if not isinstance(lengths, Lengths):
            lengths = [audio.shape[1]] * len(audio) if lengths is None else lengths
            lengths = Lengths.from_host(lengths, audio.device)
        hop = self.spec.input_hop
        native_duration = self.spec.native_duration
        frame_counts = lengths.map(
            lambda counts: ceil_div(counts, hop * native_duration) * native_duration
        )
        if padding := frame_counts.max * hop - audio.shape[1]:
            audio = F.pad(audio, (0, padding))
        return FrameFeatures(
            latents=self.encode_frames(audio, lengths, frame_counts, state),
            audio=audio,
            frame_counts=frame_counts,
            sample_counts=lengths,
            spec=self.spec,
        )

    def join_features(self, earlier: FrameFeatures, later: FrameFeatures) -> FrameFeatures:
        """Return the features of two consecutive spans of one live stream, as one span."""
        return earlier.append_frames(later)

    def resample(self, blocks: Iterable[Samples], sample_rate: int) -> Iterable[Samples]:
        """Resample `blocks` from `sample_rate` to the codec's input sample rate."""
        return resample_blocks(blocks, sample_rate, self.spec.input_rate)

    @abstractmethod
    def encode_frames(
        self,
        audio: Tensor,
        sample_counts: Lengths,
        frame_counts: Lengths,
        state: StreamState | None,
    ) -> Tensor:
        """Map `audio` `[batch, T * hop]` to float32 latents `[batch, T, channels]`."""

    @abstractmethod
    def quantize(
        self, features: FrameFeatures, durations: Tensor, depth: int | None = None
    ) -> Quantized:
        """Pool the frames of each event of `durations` `[batch, K]`, and quantize the result."""

    @abstractmethod
    def search_codes(
        self,
        features: FrameFeatures,
        durations: Tensor,
        event_counts: Lengths,
        state: StreamState,
        *,
        depth: int,
        event_rate: float,
    ) -> Tensor:
        """Return the codes `[batch, K, depth]` that the tokenizer emits, for inference only."""

    @abstractmethod
    def decode(self, latents: Tensor, durations: Tensor, frame_count: int | None = None) -> Tensor:
        """Map quantized `latents` `[batch, K, channels]` to audio `[batch, T * hop]`.

        Passing `T` as `frame_count` may avoid reading `durations` from the device.
        """


def compute_frame_layout(durations: Tensor, frame_count: int | None = None) -> FrameLayout:
    """Expand `durations` `[batch, K]` to frames. Padding frames extend each entry's last event."""
    ends = durations.cumsum(1)
    frame_count = int(ends.max()) if frame_count is None else frame_count
    frame_indices = torch.arange(frame_count, device=durations.device).repeat(len(durations), 1)
    event_indices = torch.searchsorted(ends, frame_indices.minimum(ends[:, -1:] - 1), right=True)
    offsets = frame_indices - (ends - durations).gather(1, event_indices)
    return FrameLayout(
        event_indices=event_indices, offsets=offsets, durations=durations.gather(1, event_indices)
    )


def build_span_mask(starts: Tensor, ends: Tensor, frame_count: int) -> Tensor:
    """Return `[batch, spans, frame_count]`, true from each span's start up to its end."""
    frame_indices = torch.arange(frame_count, device=starts.device)
    return (starts[..., None] <= frame_indices) & (frame_indices < ends[..., None])


def compute_event_mse(actual: Tensor, expected: Tensor, event_mask: Tensor) -> Tensor:
    """Return the mean squared error of `[batch, K, channels]` over the events in `event_mask`."""
    return ((actual - expected).square().mean(-1) * event_mask).sum() / event_mask.sum()
