"""A linear layer whose weight can be packed for inference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.runtime.optimization import InferenceOptimizable, can_pack_weight
from rubato_sdk.runtime.precision import apply_activation, is_float32_reduced
from rubato_sdk.runtime.private_api import Activation, apply_packed_linear, pack_linear_weight


class Linear(nn.Linear, InferenceOptimizable):
    """`nn.Linear` followed by an activation, which oneDNN fuses into the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: Activation = "none",
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.activation = activation
        self.tolerates_int8 = True
        self._packed_weight: Tensor | None = None

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Build a layer with the given `weight` `[out_features, in_features]`."""
        with torch.device("meta"):
            layer = cls(weight.shape[1], weight.shape[0], bias is not None)
        layer.weight = nn.Parameter(weight.contiguous())
        if bias is not None:
            layer.bias = nn.Parameter(bias)
        return layer

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        if can_pack_weight(self.weight, dtype):
            self._packed_weight = pack_linear_weight(self.weight.to(dtype))
            del self.weight

    def forward(self, input: Tensor) -> Tensor:
        if self._packed_weight is not None:
            return apply_packed_linear(input, self._packed_weight, self.bias, self.activation)
        return apply_activation(F.linear(input, self.weight, self.bias), self.activation)


def add_projection(residual: Tensor, layer: nn.Module, x: Tensor) -> Tensor:
    """Return `residual + layer(x)`, for a linear `layer` with no bias or activation.

    Inference on a GPU overwrites `residual`, and takes one kernel.
    """
    if x.is_cpu or not torch.is_inference_mode_enabled() or is_float32_reduced(x.device):
        return torch.add(residual, layer(x))
    residual = residual.contiguous()
    residual.flatten(0, -2).addmm_(x.flatten(0, -2), layer.get_parameter("weight").T)
    return residual
