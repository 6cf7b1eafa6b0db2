"""Trains RubatoCodec from scratch, or fine-tunes a checkpoint."""

from __future__ import annotations

import math
from pathlib import Path

import msgspec
import torch

from rubato_sdk.codecs.registry import open_checkpoint
from rubato_sdk.codecs.rubato.checkpoint import load_model, load_semantic_model
from rubato_sdk.codecs.rubato.config import (
    DEFAULT_SEMANTIC_MODEL,
    LOG_MEL_SEMANTIC_MODEL,
    parse_rubato_config,
)
from rubato_sdk.codecs.rubato.model import RubatoModel
from rubato_sdk.config.pretrained import parse_codec_spec, resolve_pretrained
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.sources.options import SourceOptions
from rubato_sdk.sources.source import resolve_source
from rubato_sdk.spec import RUBATO
from rubato_sdk.training.codec.clip_index import ClipIndex
from rubato_sdk.training.codec.feature_cache import FeatureCache
from rubato_sdk.training.codec.initialization import initialize_codec
from rubato_sdk.training.codec.loader import CropLoader
from rubato_sdk.training.codec.model import CodecTrainingModel
from rubato_sdk.training.codec.perceptual import load_perceptual_loss
from rubato_sdk.training.codec.presets import flatten_settings
from rubato_sdk.training.codec.recipe import CodecRecipe
from rubato_sdk.training.codec.task import CodecTask
from rubato_sdk.training.config import StepCallback, TrainingConfig, TrainingResult
from rubato_sdk.training.distributed import initialize_distributed
from rubato_sdk.training.trainer import Trainer, validate_run_directory
from rubato_sdk.validation import validate_int

_MODEL_NAME = "the recipe's model"


def train_codec(
    source: PathLike,
    output_directory: PathLike,
    recipe: CodecRecipe,
    *,
    source_options: SourceOptions | None = None,
    feature_cache: PathLike | None = None,
    workers: int = 4,
    minutes: float = math.inf,
    save_every: int = 500,
    on_step: StepCallback | None = None,
) -> TrainingResult:
    """Train or resume a codec in `output_directory`, which every `from_pretrained` then accepts.

    Args:
        source: Any source of clips. Its audio is streamed.
        output_directory: The directory of the checkpoint, the model and the TensorBoard logs.
        recipe: The result of `build_recipe`.
        source_options: Overrides for how `source` is read.
        feature_cache: A directory for w2v-BERT's features. It needs `recipe.data.crop_variants`.
        workers: The number of threads that decode and resample audio, on each rank.
        minutes: The time after which the run saves and stops.
        save_every: The number of steps between checkpoints, each of which is validated.
        on_step: Called after each step, on the main rank.

    Returns:
        The step and clip counts, and the held-out scores.

    Raises:
        InputError: The data or the settings are unusable, or differ from the checkpoint's.
        ModelError: A model or the checkpoint can't be loaded, or the architecture is unsupported.
    """
    validate_run_directory(output_directory)
    workers = validate_int(workers, "workers", 1, 256)
    if feature_cache is not None:
        _validate_feature_cache(feature_cache, output_directory, recipe)
    clips = resolve_source(source, source_options)
    context = initialize_distributed()
    torch.manual_seed(recipe.seed)
    codec = build_codec(recipe)
    spec = codec.spec
    _validate_crop_length(recipe, spec.output_hop)
    model = CodecTrainingModel(codec, recipe)
    perceptual_loss = None
    if recipe.losses.perceptual:  # loaded now, so that a missing model can't end a long run
        perceptual_loss = load_perceptual_loss(recipe.losses, spec.output_rate).to(context.device)
    cache = None if feature_cache is None else FeatureCache(feature_cache, codec, recipe.bfloat16)

    with (
        ClipIndex(clips, recipe.data.held_out_clips) as index,
        CropLoader(index, spec, recipe, context, workers) as loader,
    ):
        # A new decoder would emit noise in a band that no recording ever supervises.
        top_hz = loader.find_max_bandwidth() if recipe.start_from is None else math.inf
        settings = flatten_settings(msgspec.to_builtins(recipe)) | {
            "start_from": recipe.start_from and f"{spec}, encoder {spec.encoder_identity}",
            "source": index.checksum,
            "feature_cache": cache is not None,
        }
        task = CodecTask(
            model,
            recipe,
            loader,
            settings,
            perceptual_loss=perceptual_loss,
            feature_cache=cache,
            top_hz=top_hz,
        )
        config = TrainingConfig(
            steps=recipe.steps,
            learning_rate=recipe.optimizer.learning_rate,
            warmup_steps=recipe.optimizer.warmup_steps,
            weight_decay=recipe.optimizer.weight_decay,
            bfloat16=recipe.bfloat16,
            seed=recipe.seed,
        )
        trainer = Trainer(task, config, output_directory)
        scores = trainer.run(minutes=minutes, save_every=save_every, on_step=on_step)
    return TrainingResult(
        step=trainer.completed_steps,
        steps=recipe.steps,
        clips=len(index.training_indices),
        left_out=index.skipped_count + len(loader.unreadable_ids),
        scores=scores,
    )


def build_codec(recipe: CodecRecipe) -> RubatoModel:
    """Load `recipe.start_from`, or initialize `recipe.model` from torch's generator.

    Raises:
        InputError: `recipe.start_from` is not a RubatoCodec.
        ModelError: A model can't be loaded, or its architecture is unsupported.
    """
    if recipe.start_from is not None:
        spec = resolve_pretrained(recipe.start_from).codec
        if spec.architecture != RUBATO.architecture:
            raise InputError(f"start_from must be a RubatoCodec, but it is {spec.name}")
        return load_model(open_checkpoint(spec))
    assert recipe.model is not None
    config = parse_rubato_config(recipe.model, _MODEL_NAME)
    semantic_source = config.semantic_model or DEFAULT_SEMANTIC_MODEL
    if semantic_source != LOG_MEL_SEMANTIC_MODEL and Path(semantic_source).is_dir():
        semantic_source = str(Path(semantic_source).resolve())
    codec = RubatoModel(
        parse_codec_spec(recipe.model, _MODEL_NAME),
        recipe.model | {"semantic_model": semantic_source},
        load_semantic_model(semantic_source, config.semantic_layer_index),
    )
    initialize_codec(codec)
    return codec


def _validate_feature_cache(
    directory: PathLike, output_directory: PathLike, recipe: CodecRecipe
) -> None:
    if recipe.data.crop_variants is None:
        raise InputError(
            "feature_cache needs crops that repeat: set data.crop_variants to the number of epochs "
            "after which they do, such as 4"
        )
    if Path(directory).resolve().is_relative_to(Path(output_directory).resolve()):
        raise InputError(f"feature_cache must be outside the output directory {output_directory}")


def _validate_crop_length(recipe: CodecRecipe, output_hop: int) -> None:
    """Raise `InputError` if a crop is shorter than the reflection padding of a loss."""
    discriminators = recipe.discriminators
    fft_sizes = (*recipe.losses.mel_fft_sizes, *discriminators.fft_sizes)
    padding = max(max(fft_sizes) // 2, *discriminators.periods, 0)
    if (sample_count := recipe.data.crop_frames * output_hop) <= padding:
        raise InputError(
            f"data.crop_seconds gives {sample_count} output samples, but the FFT sizes and the "
            f"periods need more than {padding}"
        )
