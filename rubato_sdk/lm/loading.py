"""Loads any trained language model: flat or stacked, whole or a LoRA adapter."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from rubato_sdk.errors import InputError, ModelError
from rubato_sdk.io.files import PathLike, make_temporary_name
from rubato_sdk.lm.extension import read_model_vocabulary
from rubato_sdk.lm.lora import ADAPTER_CONFIG_FILE, is_adapter, load_causal_model
from rubato_sdk.lm.stacked_config import is_stacked_model
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tokens.text_tokenizer import load_text_tokenizer


def load_language_model(
    name: PathLike,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    base_model: PathLike | None = None,
) -> Any:
    """Return a transformers model or a `StackedModel`, in eval mode, with any adapter merged.

    Args:
        name: A directory or a hub id.
        device: `cpu`, `cuda` or `cuda:N`. The default is CUDA if it is available.
        dtype: `float32`, the default, `bfloat16` or `float16`.
        base_model: The location of an adapter's base model, if it has moved.

    Raises:
        InputError: If `device` or `dtype` is invalid.
        ModelError: If `name` can't be loaded or has no speech tokens, or is an adapter whose base
            model is missing or has changed.
    """
    runtime = Runtime.choose(device, dtype)
    is_stacked = is_stacked_model(name)
    model = load_causal_model(name, dtype=runtime.dtype, base_model=base_model).to(runtime.device)
    if read_model_vocabulary(model.config) is None:
        raise ModelError(f"{name} has no speech tokens: train it with `rubato train lm`")
    return StackedModel.from_pretrained(name, backbone=model) if is_stacked else model


def merge_lora(
    adapter: PathLike,
    output_directory: PathLike,
    *,
    dtype: str | torch.dtype | None = None,
    base_model: PathLike | None = None,
) -> None:
    """Write `adapter` and its base model as one model, which a server loads without PEFT.

    Args:
        adapter: The directory or hub id of a LoRA adapter.
        output_directory: A new or empty directory.
        dtype: The dtype of the stored weights. The default is float32.
        base_model: The location of the base model, if it has moved.

    Raises:
        InputError: If `adapter` is not an adapter, or `output_directory` is not empty.
        ModelError: As for `load_language_model`.
    """
    if not is_adapter(adapter):
        raise InputError(f"{adapter} is not a LoRA adapter: it has no {ADAPTER_CONFIG_FILE}")
    directory = Path(output_directory).resolve()
    if directory.is_file() or any(directory.glob("*")):
        raise InputError(f"{output_directory} is not an empty directory: choose another output")
    model = load_language_model(adapter, device="cpu", dtype=dtype, base_model=base_model)
    staging_directory = directory / make_temporary_name()
    try:
        model.save_pretrained(staging_directory)
        load_text_tokenizer(adapter).save_pretrained(staging_directory)
        # The directory is not a model until it has its config.
        for path in sorted(
            staging_directory.iterdir(), key=lambda path: path.name == "config.json"
        ):
            path.rename(directory / path.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
