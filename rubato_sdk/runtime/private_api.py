"""Wrappers of every private torch API that this package calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["none", "gelu", "swish"]
PACKED_LINEAR = torch.ops.mkldnn._linear_pointwise.default
_TYPICAL_SEQUENCE_LENGTH = 64
_WEIGHT_ZERO_POINT = torch.zeros(1, dtype=torch.int32, device="cpu")


def pack_linear_weight(weight: Tensor) -> Tensor:
    """Reorder a floating-point CPU weight `[outputs, inputs]` into oneDNN's blocked layout."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_SEQUENCE_LENGTH)
    return packed


def apply_packed_linear(
    x: Tensor, packed_weight: Tensor, bias: Tensor | None, activation: Activation
) -> Tensor:
    """Apply a linear layer and its activation in one oneDNN kernel."""
    algorithm = "none" if activation == "gelu" else ""
    output: Tensor = PACKED_LINEAR(x, packed_weight, bias, activation, [], algorithm)
    return output


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Reorder an int8 CPU weight `[outputs, inputs]` into oneDNN's blocked layout."""
    input_shape = [_TYPICAL_SEQUENCE_LENGTH, weight.shape[1]]
    packed: Tensor = torch.ops.onednn.qlinear_prepack(weight, input_shape)
    return packed


def apply_int8_linear(
    x: Tensor, zero_point: int, packed_weight: Tensor, scales: Tensor, output_dtype: torch.dtype
) -> Tensor:
    """Return `(x - zero_point) @ weight.T * scales`, for uint8 `x`."""
    output: Tensor = torch.ops.onednn.qlinear_pointwise.default(
        qx=x,
        x_scale=1.0,
        x_zero_point=zero_point,
        qw=packed_weight,
        w_scale=scales,
        w_zero_point=_WEIGHT_ZERO_POINT,
        bias=None,
        output_scale=1.0,
        output_zero_point=0,
        output_dtype=output_dtype,
        post_op_name="none",
        post_op_args=[],
        post_op_algorithm="",
    )
    return output


def conv2d_without_tf32(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Run `F.conv2d` with cuDNN's TF32 disabled for this call only."""
    return torch._convolution(
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
        benchmark=False,
        deterministic=False,
        cudnn_enabled=True,
        allow_tf32=False,
    )


def zero_tensors(tensors: list[Tensor]) -> None:
    """Zero `tensors` in place, in as few kernel launches as possible."""
    if tensors:
        torch._foreach_zero_(tensors)


def clear_cublas_workspaces() -> None:
    """Release cuBLAS's workspaces, so that a CUDA graph allocates and owns its own."""
    torch._C._cuda_clearCublasWorkspaces()
