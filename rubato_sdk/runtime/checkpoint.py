"""Loads modules from safetensors files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from rubato_sdk.errors import ModelError, get_first_line
from rubato_sdk.runtime.compilation import compile_blocks
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.runtime.optimization import optimize_for_inference

WEIGHTS_FILE = "model.safetensors"
_PARAMETRIZATION_NAMES = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
"""torch has two names for each tensor of a weight norm."""


class Checkpoint:
    """A weights file. It is mapped only while one module loads, which bounds resident memory."""

    def __init__(self, path: Path, *, allow_unexpected: bool = True) -> None:
        self.path = path
        self._allow_unexpected = allow_unexpected

    def read_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names begin with `prefix`, which is removed.

        Raises:
            ModelError: If the file is missing or corrupt.
        """
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                return {
                    _normalize_name(name.removeprefix(prefix)): file.get_tensor(name)
                    for name in file.keys()  # noqa: SIM118 - the file is not iterable
                    if name.startswith(prefix)
                }
        except FileNotFoundError as error:
            raise ModelError(f"the directory {self.path.parent} has no {self.path.name}") from error
        except safetensors.SafetensorError as error:
            message = f"{self.path} is corrupt or truncated: {get_first_line(error)}"
            raise ModelError(message) from error

    def load_trainable(self, module: nn.Module, prefix: str) -> None:
        """Copy the tensors under `prefix` into `module`, in float32 on the CPU."""
        tensors = {name: tensor.clone() for name, tensor in self.read_tensors(prefix).items()}
        load_state_dict_checked(
            module, tensors, self.path, torch.device("cpu"), self._allow_unexpected, prefix
        )

    def load_for_inference(self, module: nn.Module, prefix: str, runtime: Runtime) -> None:
        """Load the tensors under `prefix` into `module`, and optimize it for `runtime`."""
        load_state_dict_checked(
            module,
            self.read_tensors(prefix),
            self.path,
            runtime.device,
            self._allow_unexpected,
            prefix,
        )
        optimize_for_inference(module, runtime.dtype, quantize=runtime.is_quantized)
        if runtime.is_compiled:
            compile_blocks(module)


def load_state_dict_checked(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    path: Path,
    device: torch.device,
    allow_unexpected: bool,
    prefix: str = "",
) -> None:
    """Assign `tensors`, read from `path`, to `module` in float32.

    Raises:
        ModelError: If a tensor has the wrong shape, is missing, or is unexpected and
            `allow_unexpected` is false. The message has the tensor's full name.
    """
    state = {}
    for full_name, expected in module.state_dict().items():
        name = _normalize_name(full_name)
        if name not in tensors:
            raise ModelError(f"{path} has no tensor {prefix}{name}")
        if tensors[name].shape != expected.shape:
            raise ModelError(
                f"{prefix}{name} in {path} has shape {list(tensors[name].shape)}, but "
                f"its config implies {list(expected.shape)}"
            )
        state[name] = tensors[name].to(device, torch.float32)
    if not allow_unexpected and (unexpected_names := tensors.keys() - state.keys()):
        raise ModelError(
            f"{path} has the tensor {prefix}{min(unexpected_names)}, "
            "which its config does not imply"
        )
    module.load_state_dict(state, assign=True)


def use_parametrization_names(module: nn.Module) -> None:
    """Make `module.state_dict()` name its weight norm as `torch.nn.utils.parametrizations` does."""
    module.register_state_dict_post_hook(_rename_on_save)  # type: ignore[no-untyped-call]
    module.register_load_state_dict_pre_hook(_rename_on_load)  # type: ignore[no-untyped-call]


def _rename_on_save(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, parametrized_name in _PARAMETRIZATION_NAMES.items():
        if prefix + name in state:
            state[prefix + parametrized_name] = state.pop(prefix + name)


def _rename_on_load(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    for name in list(state):
        state[_normalize_name(name)] = state.pop(name)


def _normalize_name(name: str) -> str:
    for short_name, parametrized_name in _PARAMETRIZATION_NAMES.items():
        name = name.replace(parametrized_name, short_name)
    return name
