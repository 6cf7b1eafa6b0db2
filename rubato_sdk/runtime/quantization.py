"""8-bit linear layers for CPUs, where a short step is bound by reading the weights."""

from __future__ import annotations

from typing import TypeGuard

import torch
from torch import Tensor, nn

from rubato_sdk.runtime.capabilities import has_int8_dot_product, has_onednn_kernels
from rubato_sdk.runtime.precision import apply_activation
from rubato_sdk.runtime.private_api import Activation, apply_int8_linear, pack_int8_weight

MIN_WEIGHT_COUNT = 1 << 19
"""A smaller layer saves less time than quantizing its input takes."""
_INPUT_LIMIT = 127
_INPUT_ZERO_POINT = 128
_MIN_SCALE = 1e-20


class Int8Linear(nn.Module):
    """A linear layer with one scale for each output's weights, and one for each input vector.

    An input vector's result therefore does not depend on the others in its batch. The output has
    the input's dtype.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.activation: Activation = getattr(layer, "activation", "none")
        weight = layer.weight.detach().float()
        # Without VNNI, sums of two products saturate at 16 bits unless the weights have 7.
        weight_limit = 127 if has_int8_dot_product() else 63
        weight_scales = weight.abs().amax(1).clamp_min(_MIN_SCALE) / weight_limit
        quantized_weight = (weight / weight_scales[:, None]).round().to(torch.int8)
        self._packed_weight = pack_int8_weight(quantized_weight)
        self._weight_scales = weight_scales / _INPUT_LIMIT
        self._bias = (
            None if layer.bias is None else layer.bias.detach().to(torch.float32, copy=True)
        )
        self._rounding_offset = torch.full((1,), _INPUT_ZERO_POINT + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        peaks = x.abs().amax(-1, keepdim=True).clamp_min_(_MIN_SCALE)
        quantized_input = torch.addcdiv(self._rounding_offset, x, peaks, value=_INPUT_LIMIT)
        output = apply_int8_linear(
            quantized_input.to(torch.uint8, memory_format=torch.contiguous_format),
            _INPUT_ZERO_POINT,
            self._packed_weight,
            self._weight_scales,
            x.dtype,
        ).mul_(peaks)
        if self._bias is not None:
            output += self._bias
        return apply_activation(output, self.activation)


def can_quantize_layer(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether `module` is a linear layer that runs faster as an `Int8Linear`.

    A layer opts out with the attribute `tolerates_int8 = False`.
    """
    return (
        isinstance(module, nn.Linear)
        and getattr(module, "tolerates_int8", True)
        and module.weight.is_cpu
        and module.weight.numel() >= MIN_WEIGHT_COUNT
        and has_onednn_kernels()
    )
