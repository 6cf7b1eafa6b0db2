"""The built-in recipes, and overrides of their settings."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import msgspec

from rubato_sdk.codecs.rubato.config import DEFAULT_SEMANTIC_MODEL, LOG_MEL_SEMANTIC_MODEL
from rubato_sdk.errors import InputError, get_first_line
from rubato_sdk.training.codec.recipe import CodecRecipe

_PAPER_MODEL = {
    "semantic_model": DEFAULT_SEMANTIC_MODEL,
    "semantic_layer_index": 16,
    "sr": 16_000,
    "output_sr": 44_100,
    "codec_encoder": {
        "ngf": 48,
        "hidden_dim": 1024,
        "up_ratios": [2, 2, 4, 4, 5],
        "dilations": [1, 3, 9],
        "activation": "snake_beta",
    },
    "codec_decoder": {
        "hidden_dim": 1024,
        "activation": "snake_beta",
        "conv_padding_mode": "causal_full",
        "resnet_kernel_size": 1,
        "embed_kernel_size": 3,
        "depth": 12,
        "heads": 16,
        "pos_emb_dim": 64,
        "vq_dim": 2048,
        "attn_causal": True,
        "mlp_expansion": 4,
        "upsampler_factors": [3],
        "upsampler_kernel_sizes": [9],
        "output_n_fft": 1176,
        "output_hop_length": 294,
        "quantizer": {
            "mode": "rvq",
            "num_quantizers": 16,
            "codebook_size": 4096,
            "fsq_levels": [8, 8, 8, 8],
            "cb1_type": "fsq",
            "residual_type": "vq",
            "vq_codebook_dim": 8,
        },
    },
    "firing": {
        "enabled": True,
        "mode": "adaptive",
        "target_ratio": 0.25,
        "decision": "clock",
        "head_in_budget": True,
        "hnet_ms_offsets": [[1, 0], [1, 1], [2, 1]],
        "max_gap": 64,
        "aggregate": "mean",
        "signals": ["hnet_ms", "flux"],
    },
    "inference": {
        "attention_window_seconds": 6.0,
        "decode_window_frames": 300,
        "decode_stride_frames": 100,
        "decode_crossfade_ms": 10.0,
    },
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "model.semantic_model": LOG_MEL_SEMANTIC_MODEL,
        "model.output_sr": 16_000,
        "model.codec_encoder.ngf": 1,
        "model.codec_encoder.hidden_dim": 16,
        "model.codec_encoder.up_ratios": [16, 20],
        "model.codec_encoder.dilations": [1],
        "model.codec_decoder.hidden_dim": 192,
        "model.codec_decoder.embed_kernel_size": 7,
        "model.codec_decoder.depth": 2,
        "model.codec_decoder.heads": 3,
        "model.codec_decoder.vq_dim": 192,
        "model.codec_decoder.mlp_expansion": 2,
        "model.codec_decoder.upsampler_factors": [2],
        "model.codec_decoder.upsampler_kernel_sizes": [4],
        "model.codec_decoder.output_n_fft": 640,
        "model.codec_decoder.output_hop_length": 160,
        "model.inference.attention_window_seconds": 0.64,  # half a crop
        "steps": 8500,
        "bfloat16": False,
        "gradient_checkpointing": False,
        "dropout": 0.0,
        "quantizer_dropout": 0.25,
        "data.batch_size": 8,
        "data.crop_seconds": 1.28,
        "data.crops_per_clip": 8,
        "losses.mel": 45.0,
        "losses.mel_fft_sizes": [128, 512, 1024],
        "losses.adversarial_start": 0.5,
        "losses.perceptual": 0.0,
        "losses.band_ceiling": 0.0,
        "discriminators.periods": [3, 5],
        "discriminators.period_channels": [4, 16, 32, 32, 32],
        "discriminators.fft_sizes": [348, 920],
        "discriminators.spectrogram_channels": [8, 16, 16, 32, 32],
        "optimizer.learning_rate": 1.5e-3,
        "optimizer.final_fraction": 0.02,
        "optimizer.warmup_steps": 50,
    },
}
"""Each preset's differences from the authors' recipe."""


def build_recipe(preset: str = "paper", overrides: Mapping[str, Any] | None = None) -> CodecRecipe:
    """Return the recipe of `preset` with `overrides`, such as `{"data.batch_size": 8}`.

    If `overrides` has "start_from", that codec replaces the preset's model.

    Raises:
        InputError: The preset or a key is unknown, or a value is invalid.
    """
    if preset not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    overrides = overrides or {}
    settings = msgspec.to_builtins(CodecRecipe(model=_PAPER_MODEL))
    for key, value in (*PRESETS[preset].items(), *overrides.items()):
        _replace_setting(settings, key, copy.deepcopy(value))
    if settings["start_from"] is not None:
        if model_keys := [key for key in overrides if key.partition(".")[0] == "model"]:
            raise InputError(
                f"start_from fixes the architecture and the placement, so {model_keys[0]} can't "
                "be set with it"
            )
        settings["model"] = None
    try:
        return msgspec.convert(settings, CodecRecipe)
    except msgspec.ValidationError as error:
        raise InputError(f"the recipe is invalid: {get_first_line(error)}") from error


def _replace_setting(settings: dict[str, Any], key: str, value: object) -> None:
    *section_names, name = key.split(".")
    section: Any = settings
    for section_name in section_names:
        section = section.get(section_name) if isinstance(section, dict) else None
    if not isinstance(section, dict):
        raise InputError(f"the recipe has no section {key.rpartition('.')[0]!r}")
    if name not in section:
        raise InputError(f"the recipe has no setting {key!r}; its section has {', '.join(section)}")
    section[name] = value


def flatten_settings(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by the dotted keys that `build_recipe` takes."""
    settings: dict[str, Any] = {}
    for name, value in section.items():
        if isinstance(value, dict):
            settings |= flatten_settings(value, f"{prefix}{name}.")
        else:
            settings[prefix + name] = list(value) if isinstance(value, tuple) else value
    return settings
