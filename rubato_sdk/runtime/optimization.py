"""The load-time step that turns a trainable model into a faster, inference-only one."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rubato_sdk.runtime.capabilities import has_native_bfloat16, has_onednn_kernels
from rubato_sdk.runtime.quantization import Int8Linear, can_quantize_layer

_OPTIMIZED_DTYPE_KEY = "_optimized_dtype"


class InferenceOptimizable(nn.Module):
    """A module with a faster form for inference."""

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        """Fold the float32 weights in place, for use in `dtype`.

        Called once, before the child modules are optimized.
        """
        raise NotImplementedError


@torch.no_grad()
def optimize_for_inference[Model: nn.Module](
    model: Model, dtype: torch.dtype = torch.float32, *, quantize: bool = False
) -> Model:
    """Fold and pack every layer of `model`, which can then be neither trained nor moved.

    Parameters and floating-point buffers are cast to `dtype`. With `quantize`, large linear layers
    on a CPU become 8-bit. A module that is already optimized, such as one with two parents, is left
    unchanged.

    Raises:
        ValueError: If a module is already optimized for another `dtype`.
    """
    if (optimized_dtype := vars(model).get(_OPTIMIZED_DTYPE_KEY)) is not None:
        if optimized_dtype != dtype:
            raise ValueError(
                f"{type(model).__name__} is already optimized for {optimized_dtype}; "
                f"got dtype={dtype}"
            )
        return model
    if isinstance(model, InferenceOptimizable):
        model.optimize_for_inference(dtype)
    for name, child in model.named_children():
        if quantize and can_quantize_layer(child):
            setattr(model, name, Int8Linear(child))
        else:
            optimize_for_inference(child, dtype, quantize=quantize)
    # Copy each tensor: one view of a memory-mapped checkpoint would keep all of it resident.
    for name, parameter in list(model.named_parameters(recurse=False)):
        setattr(model, name, nn.Parameter(parameter.to(dtype, copy=True), requires_grad=False))
    for name, buffer in list(model.named_buffers(recurse=False)):
        buffer_dtype = dtype if buffer.is_floating_point() else buffer.dtype
        setattr(model, name, buffer.to(buffer_dtype, copy=True))
    model.training = False
    vars(model)[_OPTIMIZED_DTYPE_KEY] = dtype
    return model


def can_pack_weight(weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether oneDNN can store `weight` in its blocked layout.

    A short step is bound by reading the weights, and packing makes it three times as fast.
    """
    if dtype == torch.bfloat16:
        return weight.is_cpu and has_native_bfloat16()
    return weight.is_cpu and dtype == torch.float32 and has_onednn_kernels()
