"""Loads a trainable RubatoCodec, and the w2v-BERT that its encoder needs."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from rubato_sdk.codecs.checkpoint import CheckpointLayout, CodecCheckpoint
from rubato_sdk.codecs.rubato.config import (
    DEFAULT_SEMANTIC_MODEL,
    LOG_MEL_SEMANTIC_MODEL,
    parse_rubato_config,
)
from rubato_sdk.codecs.rubato.filter_bank import LogMelFrontEnd
from rubato_sdk.codecs.rubato.model import RubatoModel, SemanticFrontEnd
from rubato_sdk.codecs.rubato.w2vbert import W2vBert, W2vBertConfig
from rubato_sdk.config.hub import convert_model_config, fetch_model_file, read_model_config
from rubato_sdk.runtime.checkpoint import WEIGHTS_FILE, Checkpoint
from rubato_sdk.runtime.device import Runtime

LAYOUT = CheckpointLayout(
    quantizer="generator.quantizer",
    encoder=("CodecEnc", "SemanticEncoder_module", "fc_prior", "firing_agg"),
    decoder=("firing", "fc_post_a", "generator.backbone", "generator.upsampler", "generator.head"),
    float32=("generator.quantizer", "firing", "fc_post_a", "generator.head"),
    allows_unexpected_tensors=False,
)
_PINNED_REVISIONS = {DEFAULT_SEMANTIC_MODEL: "da985ba0987f70aaeb84a80f2851cfac8c697a7b"}


def build_empty_model(checkpoint: CodecCheckpoint, w2vbert: SemanticFrontEnd | None) -> RubatoModel:
    """Build the model on the meta device."""
    with torch.device("meta"):
        return RubatoModel(checkpoint.spec, checkpoint.config, w2vbert)


def load_model(checkpoint: CodecCheckpoint) -> RubatoModel:
    """Load the trainable model."""
    w2vbert = load_w2vbert(checkpoint)
    model = build_empty_model(checkpoint, w2vbert)
    if Path(source := _locate_w2vbert(checkpoint)).is_dir():  # recorded for `save_codec_model`
        model.checkpoint_config = checkpoint.config | {"semantic_model": source}
    checkpoint.load_trainable(model)
    return model


def load_w2vbert(checkpoint: CodecCheckpoint, runtime: Runtime | None = None) -> SemanticFrontEnd:
    """Load the w2v-BERT that `checkpoint` names, optimized for `runtime` if one is given."""
    config = parse_rubato_config(checkpoint.config, checkpoint.spec.source)
    return load_semantic_model(_locate_w2vbert(checkpoint), config.semantic_layer_index, runtime)


def load_semantic_model(
    source: str, layer_count: int, runtime: Runtime | None = None
) -> SemanticFrontEnd:
    """Load the first `layer_count` layers of the w2v-BERT at `source`, or the log mel front end.

    Without a `runtime`, the weights are float32 buffers on the CPU, which are never trained.
    """
    if source == LOG_MEL_SEMANTIC_MODEL:
        return LogMelFrontEnd()
    revision = _PINNED_REVISIONS.get(source)
    config = convert_model_config(read_model_config(source, revision), W2vBertConfig, source)
    with torch.device("meta"):
        model = W2vBert(config, layer_count)
    weights = Checkpoint(fetch_model_file(source, WEIGHTS_FILE, revision))
    modules = {f"encoder.layers.{index}.": layer for index, layer in enumerate(model.layers)}
    modules["feature_projection."] = model.feature_projection
    for prefix, module in modules.items():
        if runtime is None:
            weights.load_trainable(module, prefix)
        else:
            weights.load_for_inference(module, prefix, runtime)
    if runtime is None:
        convert_parameters_to_buffers(model)
    return model


def _locate_w2vbert(checkpoint: CodecCheckpoint) -> str:
    """Return w2v-BERT's source, preferring a copy in the codec's directory for offline use."""
    codec_source = checkpoint.spec.source
    name = parse_rubato_config(checkpoint.config, codec_source).semantic_model
    bundled_directory = Path(codec_source, Path(name or DEFAULT_SEMANTIC_MODEL).name)
    return str(bundled_directory) if bundled_directory.is_dir() else name or DEFAULT_SEMANTIC_MODEL


def convert_parameters_to_buffers(model: nn.Module) -> None:
    """Freeze `model`. Non-persistent buffers follow `to()`, but are neither trained nor saved."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach(), persistent=False)
