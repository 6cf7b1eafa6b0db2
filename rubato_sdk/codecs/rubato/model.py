"""`RubatoModel`: RubatoCodec's encoder, quantizer and decoder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.resampling import SincFilter, SincResampler
from rubato_sdk.codecs.base import CodecModel, Quantized, build_span_mask, compute_frame_layout
from rubato_sdk.codecs.rubato.acoustic import AcousticEncoder
from rubato_sdk.codecs.rubato.config import RubatoConfig, parse_rubato_config
from rubato_sdk.codecs.rubato.filter_bank import LogMelFrontEnd
from rubato_sdk.codecs.rubato.synthesis import Generator
from rubato_sdk.codecs.rubato.w2vbert import W2vBert
from rubato_sdk.nn.conv import CenteredConv1d
from rubato_sdk.nn.linear import Linear
from rubato_sdk.nn.state import StreamState, gather_steps, mask_padding
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.spec import CodecSpec

# torchaudio's default, which the model was trained with. soxr's output gives different codes.
TRAINING_FILTER = SincFilter(crossings=6, rolloff=0.99, window_power=2)
SemanticFrontEnd = W2vBert | LogMelFrontEnd


class SemanticAdapter(nn.Module):
    """Maps w2v-BERT's output `[batch, T, channels]` to the same shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.initial_conv = CenteredConv1d(channels, channels, 3, bias=False)
        self.residual_blocks = nn.ModuleDict(
            {name: CenteredConv1d(channels, channels, 3) for name in ("1", "3")}
        )
        self.final_conv = CenteredConv1d(channels, channels, 3, bias=False)

    def forward(self, x: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        # The skip connection carries the rectified signal, as it did in training.
        x = self.initial_conv(mask_padding(x, frame_counts)).relu()
        hidden_states = self.residual_blocks["1"](mask_padding(x, frame_counts)).relu()
        x = x + self.residual_blocks["3"](mask_padding(hidden_states, frame_counts))
        output: Tensor = self.final_conv(mask_padding(x, frame_counts))
        return output


class EventAggregator(nn.Module):
    """Describes an event by its first frame, its mean frame and its duration."""

    def __init__(self, config: RubatoConfig) -> None:
        super().__init__()
        latent_size = config.codec_decoder.vq_dim
        self.emb_dur = nn.Embedding(config.firing.max_gap + 1, latent_size)
        self.proj = nn.Sequential(
            Linear(3 * latent_size, latent_size, activation="swish"),
            nn.Identity(),
            Linear(latent_size, latent_size),
        )

    def forward(self, latents: Tensor, durations: Tensor) -> Tensor:
        """Map float32 frames `[batch, T, channels]` to events `[batch, K, channels]`."""
        frame_count = latents.shape[1]
        ends = durations.cumsum(1)
        starts = ends - durations
        first_frame_latents = gather_steps(latents, starts.clamp_max(frame_count - 1))
        sums = build_span_mask(starts, ends, frame_count).to(latents) @ latents
        means = sums / durations.clamp_min(1)[..., None]
        embeddings = self.emb_dur(durations.clamp_max(self.emb_dur.num_embeddings - 1))
        inputs = torch.cat([first_frame_latents, means, embeddings], 2).to(embeddings.dtype)
        return torch.add(first_frame_latents, self.proj(inputs))


class OffsetEmbedding(nn.Module):
    """The embedding of a frame's offset in its event."""

    def __init__(self, config: RubatoConfig) -> None:
        super().__init__()
        latent_size = config.codec_decoder.vq_dim
        self.empty_emb = nn.Parameter(torch.zeros(latent_size))
        self.relpos_emb = nn.Embedding(config.firing.max_gap + 1, latent_size)

    def forward(self) -> Tensor:
        """Return `[max_gap + 1, channels]`. Greater offsets use the last row."""
        embeddings = self.relpos_emb.weight
        return torch.cat([embeddings[:1], embeddings[1:] + self.empty_emb])


class RubatoModel(CodecModel):
    """Fuses acoustic and semantic frames, and decodes events with a causal transformer.

    `w2vbert` is frozen, and absent from `state_dict()`. Without it, only the decoder is built.
    """

    context_frames = 64  # w2v-BERT's greatest relative distance; the convolutions see 27 frames

    def __init__(
        self, spec: CodecSpec, checkpoint_config: dict[str, Any], w2vbert: SemanticFrontEnd | None
    ) -> None:
        super().__init__(spec, checkpoint_config)
        self.config = config = parse_rubato_config(checkpoint_config, spec.source)
        latent_size = config.codec_decoder.vq_dim
        if w2vbert is not None:
            self.w2vbert = w2vbert
            self.CodecEnc = AcousticEncoder(config.codec_encoder)
            self.SemanticEncoder_module = SemanticAdapter(w2vbert.hidden_size)
            fused_size = w2vbert.hidden_size + config.codec_encoder.hidden_dim
            self.fc_prior = Linear(fused_size, latent_size)
            self.firing_agg = EventAggregator(config)
        self.firing = OffsetEmbedding(config)
        self.fc_post_a = Linear(latent_size, config.codec_decoder.hidden_dim)
        self.generator = Generator(config)

    def resample(self, blocks: Iterable[Samples], sample_rate: int) -> Iterator[Samples]:
        if sample_rate == self.spec.input_rate:
            yield from blocks
            return
        resampler = SincResampler(sample_rate, self.spec.input_rate, TRAINING_FILTER)
        yield from map(resampler.push, blocks)
        yield resampler.finish()

    def encode_frames(
        self,
        audio: Tensor,
        sample_counts: Lengths,
        frame_counts: Lengths,
        state: StreamState | None,
    ) -> Tensor:
        lengths = frame_counts.get_if_ragged(frame_counts.max)
        return self.fuse_features(audio, self.extract_semantic_features(audio, lengths), lengths)

    @torch.no_grad()
    def extract_semantic_features(self, audio: Tensor, lengths: Tensor | None) -> Tensor:
        """Map `audio` `[batch, T * hop]`, of `lengths` frames, to frozen `[batch, T, channels]`."""
        return self.w2vbert.extract_features(audio, lengths, self.network_dtype)

    def fuse_features(
        self, audio: Tensor, semantic_features: Tensor, lengths: Tensor | None
    ) -> Tensor:
        """Map `audio` and its `extract_semantic_features` to float32 `[batch, T, channels]`."""
        semantic_features = self.SemanticEncoder_module(semantic_features, lengths)
        acoustic_features = self.CodecEnc(audio.to(self.network_dtype), lengths)
        latents: Tensor = self.fc_prior(torch.cat([semantic_features, acoustic_features], -1))
        return latents.float()

    def quantize(
        self, features: FrameFeatures, durations: Tensor, depth: int | None = None
    ) -> Quantized:
        latents = self.firing_agg(features.latents, durations)
        output = self.generator.quantizer(latents, depth or self.spec.max_depth, durations > 0)
        return Quantized(codes=output.codes, latents=output.latents, loss=output.losses.sum())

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
        return self.generator.quantizer.encode(self.firing_agg(features.latents, durations), depth)

    def compose_frames(
        self, latents: Tensor, durations: Tensor, frame_count: int | None = None
    ) -> Tensor:
        """Expand events `[batch, K, channels]` to frames `[batch, T, channels]`."""
        layout = compute_frame_layout(durations, frame_count)
        embeddings = self.firing()[layout.offsets.clamp_max(self.config.firing.max_gap)]
        is_first = (layout.offsets == 0)[..., None]
        return torch.add(embeddings, gather_steps(latents, layout.event_indices) * is_first)

    def decode(self, latents: Tensor, durations: Tensor, frame_count: int | None = None) -> Tensor:
        """Decode in a single window, as in training. The detokenizer restarts on long audio."""
        frames = self.fc_post_a(self.compose_frames(latents, durations, frame_count))
        return self.generator.synthesize_audio(self.generator.backbone(frames))
