"""LoRA adapters that also train the speech rows of the embeddings and the output layer.

An adapter directory has PEFT's two files, the extended tokenizer, and the extended model's
`config.json`, from which every `from_pretrained` of this package reads the vocabulary.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from rubato_sdk.config.hub import fetch_model_file, read_model_config
from rubato_sdk.errors import InputError, ModelError, get_first_line, require_extra
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.extension import update_model_configs
from rubato_sdk.lm.token_rows import bypass_table_copies, get_output_bias
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_int

with require_extra("lm"):
    import transformers

ADAPTER_CONFIG_FILE = "adapter_config.json"
BASE_CHECKSUM_KEY = "rubato_base_checksum"
"""The key of `compute_base_checksum`'s result in an adapter directory's `config.json`."""
_ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_LORA_ALPHA = 32  # independent of the rank, which makes the best learning rate so too
_MAX_RANK = 1024
_CHECKSUM_ELEMENT_COUNT = 4096
_MAMBA_FUSED_LAYERS = ("out_proj", "dt_proj")  # the model reads their weights without calling them
_LOAD_ERRORS = (OSError, ValueError, RuntimeError, SafetensorError)


def add_lora(model: Any, token_ids: Sequence[int], rank: int = 16) -> Any:
    """Freeze `model`, and add adapters to its linear layers, in place.

    Args:
        model: An extended causal language model, from `from_pretrained`.
        token_ids: The rows of the embeddings and the output layer that remain trainable.
        rank: The rank of the adapters.

    Returns:
        The `PeftModel` that wraps `model`. Its trainable parameters are float32. It is for
        training and `save_adapter`; reload it to merge, disable or add adapters.

    Raises:
        InputError: If `rank` is out of range, or PEFT does not support the architecture.
    """
    peft = _import_peft()
    rank = validate_int(rank, "rank", 1, _MAX_RANK)
    module_names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    is_tied = tables[0].weight is tables[1].weight
    base_name = model.name_or_path
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=_LORA_ALPHA,
        target_modules=_find_target_modules(model),
        fan_in_fan_out=any(
            isinstance(module, transformers.pytorch_utils.Conv1D) for module in module_names
        ),
        trainable_token_indices={
            module_names[table]: sorted(token_ids) for table in tables[: 1 if is_tied else 2]
        },
    )
    setattr(model.config, BASE_CHECKSUM_KEY, compute_base_checksum(model))
    try:
        adapter_model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"can't add LoRA to {base_name}: {get_first_line(error)}") from error
    # The adapter must find the same weights from any working directory, and at any later time.
    config = adapter_model.active_peft_config
    if Path(base_name).is_dir():
        config.base_model_name_or_path = str(Path(base_name).resolve())
    else:  # the hub's cache names a snapshot's directory by its commit
        config.revision = fetch_model_file(base_name, "config.json").parent.name
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    bypass_table_copies(model)
    return adapter_model


def save_adapter(adapter_model: Any, directory: PathLike) -> None:
    """Write the result of `add_lora` to `directory`, without the base model's weights."""
    model = adapter_model.get_base_model()
    tensors = _import_peft().get_peft_model_state_dict(adapter_model, save_embedding_layers=False)
    # `extend` also sets the output bias of the new rows, which PEFT does not save.
    output_bias = get_output_bias(model)
    tensors |= {
        name: parameter
        for name, parameter in adapter_model.named_parameters()
        if output_bias is not None and parameter is output_bias
    }
    adapter_model.active_peft_config.save_pretrained(os.fspath(directory))
    safetensors.torch.save_file(tensors, Path(directory, _ADAPTER_WEIGHTS_FILE), {"format": "pt"})
    model.config.save_pretrained(directory)


def is_adapter(name: PathLike) -> bool:
    """Return whether the directory or hub id `name` is a PEFT adapter."""
    if Path(name).is_dir():
        return Path(name, ADAPTER_CONFIG_FILE).is_file()
    return BASE_CHECKSUM_KEY in read_model_config(os.fspath(name))


def load_causal_model(
    name: PathLike, *, dtype: torch.dtype = torch.float32, base_model: PathLike | None = None
) -> Any:
    """Load a transformers causal language model on the CPU. An adapter is merged into its base.

    Args:
        name: A directory or a hub id.
        dtype: The dtype of the weights.
        base_model: The location of an adapter's base model, if it has moved.

    Raises:
        ModelError: If the model can't be loaded, or is an adapter of other base weights.
    """
    if not is_adapter(name):
        return load_pretrained_model(name, dtype)
    peft = _import_peft()
    model_config = read_model_config(os.fspath(name))
    try:
        config = peft.PeftConfig.from_pretrained(os.fspath(name))
    except (*_LOAD_ERRORS, KeyError, TypeError) as error:
        raise ModelError(f"can't load the adapter {name}: {get_first_line(error)}") from error
    base_name = base_model or config.base_model_name_or_path
    try:
        model = load_pretrained_model(base_name, dtype, None if base_model else config.revision)
    except ModelError as error:
        raise ModelError(
            f"{name} is a LoRA adapter, and needs its base model: {error}; if that has moved, set "
            f"base_model_name_or_path in {ADAPTER_CONFIG_FILE}"
        ) from error
    if model_config.get(BASE_CHECKSUM_KEY) not in (None, compute_base_checksum(model)):
        raise ModelError(
            f"the weights of {base_name} differ from those that the adapter {name} was trained on"
        )
    row_count = model_config.get("text_config", model_config).get("vocab_size", 0)
    if row_count > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(row_count, mean_resizing=False)
    try:
        adapter_model = peft.PeftModel.from_pretrained(
            model, os.fspath(name), config=config, torch_device="cpu"
        )
    except (*_LOAD_ERRORS, KeyError) as error:
        raise ModelError(f"can't load the adapter {name}: {get_first_line(error)}") from error
    model = adapter_model.merge_and_unload()
    update_model_configs(model, Vocabulary.from_pretrained(name))
    return model.requires_grad_().eval()


def load_pretrained_model(name: PathLike, dtype: torch.dtype, revision: str | None = None) -> Any:
    """Load a causal language model that has all its weights, or raise `ModelError`."""
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, revision=revision, trust_remote_code=False
        )
    except _LOAD_ERRORS as error:
        raise ModelError(f"can't load the model {name}: {get_first_line(error)}") from error


def compute_base_checksum(model: Any) -> int:
    """Hash the signs of a sample of each weight matrix, but for the token tables.

    The result is independent of the dtype and of `extend`, and changes with any fine-tuning.
    """
    tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    checksum = 0
    weight: Tensor
    for _, weight in sorted(model.named_parameters(), key=lambda entry: entry[0]):
        if weight.ndim > 1 and not any(weight is table for table in tables):
            signs = weight.detach().flatten()[:_CHECKSUM_ELEMENT_COUNT].signbit()
            checksum = zlib.crc32(signs.cpu().numpy().tobytes(), checksum)
    return checksum


def _find_target_modules(model: Any) -> list[str]:
    """Return the names of the linear layers, but for the output layer."""
    is_mamba = any("Mamba" in type(module).__name__ for module in model.modules())
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | transformers.pytorch_utils.Conv1D)
        and module is not model.get_output_embeddings()
        and not (is_mamba and name.endswith(_MAMBA_FUSED_LAYERS))
    ]


def _import_peft() -> Any:
    with require_extra("lm"):
        import peft
    return peft
