"""Keeps float32 inference exact without changing torch's process-wide precision flags.

A user's language model may enable TF32 or bfloat16 for float32 matrix products, and torch has no
per-thread override. While such a flag is set, the SDK's products run in float64, which no
flag affects.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rubato_sdk.runtime.private_api import PACKED_LINEAR, Activation

_AFFECTED_FUNCTIONS = frozenset(
    {
        F.linear,
        F.conv1d,
        F.conv2d,
        F.scaled_dot_product_attention,
        torch.bmm,
        torch.einsum,
        torch.matmul,
        torch.mm,
        Tensor.matmul,
        Tensor.__matmul__,
    }
)
_X86_FEATURES = {"bf16": "amx_bf16", "tf32": "amx_fp16"}
"""oneDNN ignores a reduced precision on an x86 CPU that lacks the corresponding feature."""


def apply_activation(x: Tensor, activation: Activation) -> Tensor:
    """Apply one of the activations that a packed linear layer can fuse."""
    if activation == "none":
        return x
    return F.gelu(x) if activation == "gelu" else F.silu(x)


def is_float32_reduced(device: torch.device) -> bool:
    """Return whether the process's flags lower the precision of float32 products on `device`."""
    backends: Any = torch.backends
    if device.type == "cuda":  # the SDK's convolutions disable cuDNN's TF32 in each call
        return backends.cuda.matmul.fp32_precision not in ("ieee", "none")
    precisions = {backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision}
    return any(
        torch.cpu.get_capabilities().get(feature, True)
        for precision, feature in _X86_FEATURES.items()
        if precision in precisions
    )


def preserve_float32(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which the calling thread's products keep float32 accuracy."""
    return _Float64Products() if is_float32_reduced(device) else nullcontext()


class _Float64Products(TorchFunctionMode):
    """Torch function modes are thread-local, unlike the precision flags."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is PACKED_LINEAR and _is_float32(args[0]):
            x, weight, bias, activation = args[:4]
            output = F.linear(x.double(), weight.to_dense().double(), _cast_to_float64(bias))
            return apply_activation(output.float(), activation)
        if func not in _AFFECTED_FUNCTIONS or not any(map(_is_float32, args)):
            return func(*args, **kwargs)
        float64_kwargs = {name: _cast_to_float64(value) for name, value in kwargs.items()}
        return func(*map(_cast_to_float64, args), **float64_kwargs).float()


def _is_float32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _cast_to_float64(value: Any) -> Any:
    return value.double() if _is_float32(value) else value
