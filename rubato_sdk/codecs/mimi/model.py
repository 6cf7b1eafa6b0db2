"""`MimiModel`: Mimi's networks, applied to events of variable duration."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arithmetic import ceil_div, compute_chunk_length
from rubato_sdk.codecs.base import CodecModel, Quantized, build_span_mask, compute_frame_layout
from rubato_sdk.codecs.mimi.config import SAMPLES_PER_FRAME, parse_mimi_config
from rubato_sdk.codecs.mimi.decorrelator import AllPassDecorrelator, compute_filter_indices
from rubato_sdk.codecs.mimi.quantizer import SplitQuantizer
from rubato_sdk.codecs.mimi.seanet import (
    ConvLayer,
    build_seanet_decoder,
    build_seanet_encoder,
    get_chunk_frame_count,
)
from rubato_sdk.codecs.mimi.transformer import Transformer
from rubato_sdk.nn.conv import CausalConv1d, CausalConvTranspose1d
from rubato_sdk.nn.state import Step, StreamState, gather_steps, run_in_chunks
from rubato_sdk.placement import LIVE_PLACEMENTS
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.placement.least_distortion import compute_loudness_weights
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.spec import CodecSpec

BEAM_WIDTH = 4


class MimiModel(CodecModel):
    """Encodes the mean frame of each half of an event, and repeats it to decode that half."""

    live_placements = LIVE_PLACEMENTS

    def __init__(self, spec: CodecSpec, checkpoint_config: dict[str, Any]) -> None:
        super().__init__(spec, checkpoint_config)
        self.config = config = parse_mimi_config(checkpoint_config, spec.source)
        hidden_size = config.hidden_size
        self.encoder = build_seanet_encoder(config)
        self.encoder_transformer = Transformer(config)
        self.downsample = ConvLayer(
            CausalConv1d(hidden_size, hidden_size, 4, stride=2, bias=False, replicate_padding=True),
            has_activation=False,
        )
        self.quantizer = SplitQuantizer(config)
        self.upsample = ConvLayer(
            CausalConvTranspose1d(hidden_size, hidden_size, 4, 2, groups=hidden_size, bias=False),
            has_activation=False,
        )
        self.decoder_transformer = Transformer(config)
        self.decoder = build_seanet_decoder(config)
        self.decorrelator = AllPassDecorrelator()

    def encode_frames(
        self,
        audio: Tensor,
        sample_counts: Lengths,
        frame_counts: Lengths,
        state: StreamState | None,
    ) -> Tensor:
        latents = self.run_seanet_encoder(audio, sample_counts, state)
        # Frames come in pairs. A last frame with no samples repeats its predecessor.
        last_frame_indices = (sample_counts.device[:, None] - 1) // SAMPLES_PER_FRAME
        indices = torch.arange(frame_counts.max, device=audio.device).minimum(last_frame_indices)
        return gather_steps(latents, indices).float()

    def quantize(
        self, features: FrameFeatures, durations: Tensor, depth: int | None = None
    ) -> Quantized:
        latents = self.downsample(self.encode_event_frames(features, durations, None, None))
        quantized: Quantized = self.quantizer(latents, depth or self.spec.max_depth, durations > 0)
        return quantized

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
        hidden_states = self.encode_event_frames(features, durations, event_counts, state)
        step = state.make_step(event_counts.map(lambda counts: 2 * counts), hidden_states.shape[1])
        latents = self.downsample(hidden_states, step).float()
        return self.quantizer.encode(latents, depth, self.get_beam_width(event_rate))

    def get_beam_width(self, event_rate: float) -> int:
        """Return 1 at Mimi's native `event_rate`, to match Mimi's codes, or else `BEAM_WIDTH`."""
        return 1 if event_rate == self.spec.max_event_rate else BEAM_WIDTH

    def encode_event_frames(
        self,
        features: FrameFeatures,
        durations: Tensor,
        event_counts: Lengths | None,
        state: StreamState | None,
    ) -> Tensor:
        """Return the encoder transformer's two frames for each event, `[batch, 2 * K, hidden]`."""
        half_means = compute_half_means(features, durations)
        hidden_states = self.run_encoder_transformer(half_means, event_counts, state)
        return _repeat_unpaired_frame(hidden_states, features, durations)

    def run_seanet_encoder(
        self, audio: Tensor, sample_counts: Lengths, state: StreamState | None
    ) -> Tensor:
        """Map `audio` `[batch, samples]` to 25 Hz frames. With a `state`, run in chunks."""
        frame_count = chunk_frame_count = ceil_div(sample_counts.max, SAMPLES_PER_FRAME)
        if state is not None:
            max_chunk_frame_count = get_chunk_frame_count(audio.device, len(audio))
            chunk_frame_count = compute_chunk_length(frame_count, max_chunk_frame_count)
        return run_in_chunks(
            self.encoder,
            audio[:, : frame_count * SAMPLES_PER_FRAME, None].to(self.network_dtype),
            sample_counts,
            chunk_frame_count * SAMPLES_PER_FRAME,
            state or StreamState(len(audio)),
        )

    def run_encoder_transformer(
        self, frames: Tensor, event_counts: Lengths | None, state: StreamState | None
    ) -> Tensor:
        """Run the transformer on two `frames` for each event, in chunks if there is a `state`."""
        frames = frames.to(self.network_dtype)
        if event_counts is None or state is None:
            hidden_states: Tensor = self.encoder_transformer(frames)
            return hidden_states
        lengths = event_counts.map(lambda counts: 2 * counts)
        return run_in_chunks(
            self.encoder_transformer, frames, lengths, state.max_step_length, state
        )

    def decode(self, latents: Tensor, durations: Tensor, frame_count: int | None = None) -> Tensor:
        layout = compute_frame_layout(durations, frame_count)
        frame_indices = torch.arange(layout.offsets.shape[1], device=latents.device)
        frame_inputs = compute_frame_inputs(layout.offsets, layout.durations, frame_indices)
        events = gather_steps(self.decode_events(latents), layout.event_indices)
        return self.synthesize_audio(events, torch.stack(frame_inputs, -1)).flatten(1)

    def decode_events(self, latents: Tensor, step: Step | None = None) -> Tensor:
        """Map latents `[batch, K, hidden]` to each event's two frames, `[batch, K, 2 * hidden]`."""
        frames: Tensor = self.decoder_transformer(self.upsample(latents, step), step)
        return frames.reshape(*latents.shape[:2], -1)

    def synthesize_audio(
        self, events: Tensor, frame_inputs: Tensor, step: Step | None = None
    ) -> Tensor:
        """Map each frame's event and `compute_frame_inputs` to audio `[batch, frames, hop]`."""
        first_half, second_half = events.chunk(2, -1)
        frames = first_half.lerp(second_half, frame_inputs[..., :1].to(events) / 2)
        audio = self.decoder(frames, step).float().reshape(*events.shape[:2], -1)
        host_indices = (
            None if step is None or step.host_inputs is None else step.host_inputs[..., -2:]
        )
        return self.decorrelator(audio, frame_inputs[..., 1:], step, host_indices)


def compute_frame_inputs(offsets: Any, durations: Any, frame_indices: Any) -> list[Any]:
    """Return twice the second half's weight, and two filter indices, for arrays or tensors.

    An event of one frame gets the mean of its halves.
    """
    doubled_weights = 1 * (durations == 1) + 2 * (2 * offsets >= durations)
    return [doubled_weights, *compute_filter_indices(offsets, durations, frame_indices)]


def compute_half_means(features: FrameFeatures, durations: Tensor) -> Tensor:
    """Return the loudness-weighted mean of each half of each event, `[batch, 2 * K, channels]`.

    The first half is the longer one. An event of one frame gives that frame twice.
    """
    ends = durations.cumsum(1)
    starts = ends - durations
    half_starts = torch.stack([starts, ends - (durations // 2).clamp_min(1)], 2).flatten(1)
    half_ends = torch.stack([starts + ceil_div(durations, 2), ends], 2).flatten(1)
    mask = build_span_mask(half_starts, half_ends, features.padded_length)
    weights = mask * compute_loudness_weights(features)[:, None]
    return F.normalize(weights, p=1, dim=2) @ features.latents


def _repeat_unpaired_frame(
    hidden_states: Tensor, features: FrameFeatures, durations: Tensor
) -> Tensor:
    """Match Mimi, which pads an odd frame count after its transformer and not before it."""
    last_event_indices = (durations > 0).sum(1, keepdim=True) - 1
    sampled_frame_counts = ceil_div(features.sample_counts.device, SAMPLES_PER_FRAME)
    is_unpaired = (sampled_frame_counts < features.frame_counts.device)[:, None]
    is_repeated = is_unpaired & (durations.gather(1, last_event_indices) == 2)
    indices = torch.arange(hidden_states.shape[1], device=hidden_states.device)
    return gather_steps(
        hidden_states, indices - (is_repeated & (indices == 2 * last_event_indices + 1)).long()
    )
