"""`CodecTrainingModel`: a codec with the modules that only training needs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rubato_sdk.codecs.rubato.checkpoint import LAYOUT
from rubato_sdk.codecs.rubato.model import RubatoModel, SemanticAdapter
from rubato_sdk.placement import place_events
from rubato_sdk.placement.features import FrameFeatures
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.training.codec.discriminators import build_discriminators
from rubato_sdk.training.codec.initialization import initialize_convolutions
from rubato_sdk.training.codec.recipe import CodecRecipe

_FROZEN_MODULES = {
    "all": (),
    "quantizer-and-decoder": ("CodecEnc", "SemanticEncoder_module", "fc_prior"),
    "decoder": (*LAYOUT.encoder, LAYOUT.quantizer),
}


class GeneratorOutput(NamedTuple):
    """The result of `CodecTrainingModel.forward`, for `T` frames and `K` events."""

    audio: Tensor
    """Float32 `[batch, T * output_hop]`."""
    durations: Tensor
    """`[batch, K]`, with zeros as padding."""
    codes: Tensor
    """`[batch, K, codebooks]`, including the codebooks that were dropped."""
    vq_losses: Tensor
    """`[codebooks]`."""
    semantic_prediction: Tensor | None
    """`[batch, T, channels]`, or None if only the decoder is trained."""


class CodecTrainingModel(nn.Module):
    """Adds a new semantic head and new discriminators to `codec`, and freezes parts of it."""

    def __init__(self, codec: RubatoModel, recipe: CodecRecipe) -> None:
        super().__init__()
        self.codec = codec
        codec.generator.backbone.set_dropout(recipe.dropout)
        if recipe.gradient_checkpointing:
            codec.CodecEnc.enable_gradient_checkpointing()
        for name in _FROZEN_MODULES[recipe.train]:
            codec.get_submodule(name).requires_grad_(False)
        self.semantic_head: nn.Sequential | None = None
        if recipe.train != "decoder":
            semantic_size = codec.w2vbert.hidden_size
            self.semantic_head = nn.Sequential(
                nn.Linear(codec.config.codec_decoder.vq_dim, semantic_size),
                SemanticAdapter(semantic_size),
            )
            initialize_convolutions(self.semantic_head)
        self.discriminators = build_discriminators(recipe.discriminators)

    def get_generator_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters of the codec and of the semantic head."""
        modules = nn.ModuleList(filter(None, [self.codec, self.semantic_head]))
        return [parameter for parameter in modules.parameters() if parameter.requires_grad]

    def forward(
        self,
        audio: Tensor,
        semantic_features: Tensor,
        frame_counts: Lengths,
        depths: Tensor | None = None,
    ) -> GeneratorOutput:
        """Encode and decode a batch of crops.

        Args:
            audio: `[batch, T * input_hop]`, zero after `frame_counts`.
            semantic_features: The codec's `extract_semantic_features` of `audio`.
            frame_counts: The number of valid frames in each crop.
            depths: `[batch]`, the codebooks that the decoder receives. The default is all.
        """
        codec = self.codec
        spec = codec.spec
        frame_count = semantic_features.shape[1]
        lengths = frame_counts.get_if_ragged(frame_count)
        features = FrameFeatures(
            latents=codec.fuse_features(audio, semantic_features, lengths),
            audio=audio,
            frame_counts=frame_counts,
            sample_counts=frame_counts.map(lambda counts: counts * spec.input_hop),
            spec=spec,
        )
        event_counts = spec.count_events(frame_counts.host, spec.default_event_rate)
        durations = place_events(
            codec.placements[spec.default_placement],
            features,
            Lengths.from_host(event_counts, audio.device),
        )
        events = codec.firing_agg(features.latents, durations)
        quantized = codec.generator.quantizer(events, spec.max_depth, durations > 0, depths)
        prediction = None
        if self.semantic_head is not None:
            projection, adapter = self.semantic_head
            grid = codec.compose_frames(quantized.first_latents, durations, frame_count)
            prediction = adapter(projection(grid), lengths)
        return GeneratorOutput(
            audio=codec.decode(quantized.latents, durations, frame_count),
            durations=durations,
            codes=quantized.codes,
            vq_losses=quantized.losses,
            semantic_prediction=prediction,
        )


def draw_depths(batch_size: int, max_depth: int, dropout_fraction: float) -> Tensor:
    """Return `[batch_size]` depths: uniform for the first `dropout_fraction`, then `max_depth`."""
    depths = torch.randint(1, max_depth + 1, (batch_size,))
    depths[int(batch_size * dropout_fraction) :] = max_depth
    return depths
