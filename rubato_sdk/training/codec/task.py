"""`CodecTask`: one adversarial training step of RubatoCodec, and its export and validation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from rubato_sdk.arrays import Samples
from rubato_sdk.codecs.checkpoint import save_codec_model
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.training.codec.crops import Crop
from rubato_sdk.training.codec.feature_cache import FeatureCache
from rubato_sdk.training.codec.loader import CropLoader
from rubato_sdk.training.codec.losses import (
    LossMask,
    compute_adversarial_losses,
    compute_band_ceiling_loss,
    compute_discriminator_losses,
    compute_mel_losses,
    compute_semantic_loss,
)
from rubato_sdk.training.codec.model import CodecTrainingModel, draw_depths
from rubato_sdk.training.codec.perceptual import PerceptualLoss
from rubato_sdk.training.codec.recipe import CodecRecipe
from rubato_sdk.training.codec.validation import measure_codebook_usage, validate_codec
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.task import (
    AudioSample,
    Batch,
    Losses,
    OptimizerGroup,
    TrainingStep,
    TrainingTask,
)

_AUDIO_SAMPLE_COUNT = 4


class CodecTask(TrainingTask):
    """Trains `model` by `recipe`, on the batches of `loader`.

    Args:
        model: The codec, its semantic head and the discriminators.
        recipe: The losses, their phases and the optimizers.
        loader: The training and held-out crops.
        settings: What must be equal for a run to resume.
        perceptual_loss: On the training device, or None to omit that loss.
        feature_cache: A cache of w2v-BERT's features, or None to compute them in every step.
        top_hz: The losses cover the frequencies above this, even where a recording has none.
    """

    CHANGEABLE_SETTINGS = frozenset({"gradient_checkpointing"})
    model: CodecTrainingModel

    def __init__(
        self,
        model: CodecTrainingModel,
        recipe: CodecRecipe,
        loader: CropLoader,
        settings: Mapping[str, Any],
        *,
        perceptual_loss: PerceptualLoss | None = None,
        feature_cache: FeatureCache | None = None,
        top_hz: float = math.inf,
    ) -> None:
        super().__init__(model, settings)
        self._recipe = recipe
        self._spec = model.codec.spec
        self._loader = loader
        self._perceptual_loss = perceptual_loss
        self._feature_cache = feature_cache
        self._top_hz = top_hz
        self._decoded: list[Samples] = []

    def load_batch(self, batch_index: int) -> Batch:
        """Return `collate_crops` of a batch, with each crop's codebook count in `depths`."""
        batch = self._loader.load_batch(batch_index)
        batch["depths"] = draw_depths(
            len(batch["audio"]), self._spec.max_depth, self._recipe.quantizer_dropout
        )
        return batch

    def build_optimizers(self, config: TrainingConfig) -> dict[str, OptimizerGroup]:
        recipe = self._recipe

        def build_group(name: str, weights: Iterable[nn.Parameter], start: float) -> OptimizerGroup:
            optimizer = AdamW(
                weights,
                betas=recipe.optimizer.betas,
                weight_decay=recipe.optimizer.weight_decay,
                fused=True,
            )
            return OptimizerGroup(
                {name: optimizer},
                recipe.compute_learning_rate,
                start_step=round(start * recipe.steps),
            )

        return {
            "generator": build_group("generator", self.model.get_generator_parameters(), 0),
            "discriminator": build_group(
                "discriminator",
                self.model.discriminators.parameters(),
                recipe.losses.adversarial_start,
            ),
        }

    def run_step(self, batch: Batch, step: TrainingStep) -> Losses:
        """Update the discriminators, and then the generator against the updated discriminators."""
        recipe = self._recipe
        sample_rate = self._spec.output_rate
        audio = batch["audio"]
        frame_counts, mask = self._build_masks(batch)
        semantic_features = self._load_semantic_features(audio, frame_counts)
        output = self.model(audio, semantic_features, frame_counts, batch["depths"])
        fake = mask.mask_audio(output.audio, sample_rate)
        real = mask.mask_audio(batch["target"], sample_rate)

        mel_losses = compute_mel_losses(fake, real, sample_rate, recipe.losses.mel_fft_sizes, mask)
        losses = {"mel": mel_losses.sum()}
        if output.semantic_prediction is not None:
            losses["semantic"] = compute_semantic_loss(
                output.semantic_prediction, semantic_features, output.durations
            )
            losses["vq"] = output.vq_losses.sum()
        if recipe.losses.band_ceiling:
            losses["band_ceiling"] = audio.new_zeros(())  # every rank must log the same names
            if mask.bandwidths_hz is not None:
                losses["band_ceiling"] = compute_band_ceiling_loss(
                    output.audio, batch["target"], sample_rate, mask
                )
        _, perplexities = measure_codebook_usage(
            output.codes[output.durations > 0], self._spec.codebook_size
        )
        metrics = {"codebook_perplexity": perplexities.mean()}
        if step.is_active("discriminator"):
            discriminators = self.model.discriminators
            metrics["discriminator"] = torch.stack(
                compute_discriminator_losses(discriminators, fake, real, mask)
            ).sum()
            step.update_parameters("discriminator", metrics["discriminator"])
            losses["adversarial"], losses["feature_matching"] = map(
                torch.sum, compute_adversarial_losses(discriminators, fake, real, mask)
            )
        perceptual_start_step = round(recipe.losses.perceptual_start * recipe.steps)
        if self._perceptual_loss is not None and step.index >= perceptual_start_step:
            losses["perceptual"] = self._perceptual_loss(fake, audio, mask)

        weighted_losses = [getattr(recipe.losses, name) * loss for name, loss in losses.items()]
        metrics["loss"] = torch.stack(weighted_losses).sum()
        step.update_parameters("generator", metrics["loss"])
        return losses | metrics

    def _build_masks(self, batch: Batch) -> tuple[Lengths, LossMask]:
        """Return the number of frames that the codec sees in each crop, and the losses' mask."""
        data = self._recipe.data
        counts = batch["frame_counts"]
        if not data.mask_padding:
            counts = torch.full_like(counts, data.crop_frames)
        frame_counts = Lengths(counts.cpu().numpy(), counts)
        lengths = frame_counts.get_if_ragged(data.crop_frames)
        has_masked_bands = data.mask_empty_bands and (batch["bandwidths_hz"] < self._top_hz).any()
        return frame_counts, LossMask(
            valid_fractions=None if lengths is None else lengths / data.crop_frames,
            bandwidths_hz=batch["bandwidths_hz"] if has_masked_bands else None,
            top_hz=self._top_hz,
        )

    def _load_semantic_features(self, audio: Tensor, frame_counts: Lengths) -> Tensor:
        lengths = frame_counts.get_if_ragged(self._recipe.data.crop_frames)
        if self._feature_cache is not None:
            return self._feature_cache.load_features(audio, lengths)
        return self.model.codec.extract_semantic_features(audio, lengths)

    def export_model(self, directory: Path) -> None:
        save_codec_model(self.model.codec, directory)

    @cached_property
    def _held_out_crops(self) -> list[Crop]:
        return self._loader.load_held_out_crops()

    def evaluate_model(self) -> dict[str, float]:
        scores, self._decoded = validate_codec(
            self.model.codec, self._held_out_crops, self._recipe.losses.mel_fft_sizes
        )
        return scores

    def generate_audio_samples(self) -> dict[str, AudioSample]:
        """Return the first few held-out crops, and their reconstructions."""
        sample_rate = self._spec.output_rate
        samples = {}
        for index, decoded in enumerate(self._decoded[:_AUDIO_SAMPLE_COUNT]):
            original = self._held_out_crops[index].target[: len(decoded)]
            samples[f"clip_{index}/original"] = AudioSample(original, sample_rate)
            samples[f"clip_{index}/decoded"] = AudioSample(decoded, sample_rate)
        return samples
