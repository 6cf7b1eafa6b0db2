"""Convolutions over `[batch, time, channels]`, the layout in which CPUs run them fastest."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.nn.linear import Linear
from rubato_sdk.nn.state import Step, mask_padding, prepend_history
from rubato_sdk.runtime.optimization import InferenceOptimizable, can_pack_weight
from rubato_sdk.runtime.private_api import conv2d_without_tf32

Kernel = tuple[Tensor, Tensor | None]
_MAX_SHORT_KERNEL_SIZE = 2


def conv2d(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """`F.conv2d`, except that inference never uses TF32, which cuDNN enables by default."""
    is_cuda_inference = image.is_cuda and torch.is_inference_mode_enabled()
    function = conv2d_without_tf32 if is_cuda_inference else F.conv2d
    return function(image, weight, bias, stride, padding, dilation, groups)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv1d` for `[batch, time, channels]`, viewed as a channels-last image of height 1."""
    image = x.contiguous()[:, None].permute(0, 3, 1, 2)
    image = conv2d(
        image, weight[:, :, None], bias, (1, stride), (0, padding), (1, dilation), groups
    )
    return image[:, :, 0].transpose(1, 2)


def to_channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `weight` into the memory layout that `convolve` reads."""
    return weight[:, :, None].to(dtype, copy=True, memory_format=torch.channels_last)[:, :, 0]


class CausalConv1d(InferenceOptimizable):
    """A causal convolution, with the weight shape of `nn.Conv1d`.

    The signal is preceded by zeros, or by its first step if `replicate_padding`. With `weight_norm`
    the weight is stored as a direction, `weight_v`, and a magnitude, `weight_g`.
    """

    # oneDNN reorders a convolution's weight on every call. Above this many elements, that costs
    # more than im2col and a packed matrix product. cuDNN is also slower on short, wide inputs.
    im2col_threshold: float = 350_000
    tolerates_int8 = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        replicate_padding: bool = False,
        weight_norm: bool = False,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.dilation = dilation
        self.groups = groups
        self.replicate_padding = replicate_padding
        self.weight_norm = weight_norm
        self.history_length = (kernel_size - 1) * dilation + 1 - stride
        self._create_weight(out_channels, in_channels // groups, kernel_size)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.im2col_linear: Linear | None = None
        self._folded_kernel: Kernel | None = None

    def _create_weight(self, *shape: int) -> None:
        bound = (shape[1] * shape[2]) ** -0.5
        weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        if self.weight_norm:
            self.weight_g = nn.Parameter(torch.ones(shape[0], 1, 1))
            self.weight_v = weight
        else:
            self.weight = weight

    def compute_kernel(self) -> Kernel:
        """Return the weight and bias of the plain convolution that computes this layer."""
        if not self.weight_norm:
            return self.weight, self.bias
        norm = torch.linalg.vector_norm(self.weight_v, dim=(1, 2), keepdim=True)
        return self.weight_v * (self.weight_g / norm), self.bias

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        weight, bias = self.compute_kernel()
        suits_im2col = self.groups == 1 and (
            weight.numel() > self.im2col_threshold or weight.shape[2] <= _MAX_SHORT_KERNEL_SIZE
        )
        for name, _ in list(self.named_parameters(recurse=False)):
            delattr(self, name)
        if suits_im2col and (not weight.is_cpu or can_pack_weight(weight, dtype)):
            self.im2col_linear = Linear.from_weight(weight.transpose(1, 2).flatten(1), bias)
            self.im2col_linear.tolerates_int8 = self.tolerates_int8
        else:
            bias = None if bias is None else bias.to(dtype, copy=True)
            self._folded_kernel = to_channels_last(weight, dtype), bias

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        """Map `[batch, time, in_channels]` to `[batch, time / stride, out_channels]`."""
        if step is not None and self.stride > 1:  # the last output may span valid steps and padding
            x = mask_padding(x, step.get_valid_lengths(x.shape[1]))
        if self.history_length:
            x = prepend_history(x, self.history_length, step, self, self.replicate_padding)
        return self._apply_kernel(x)

    def _apply_kernel(self, x: Tensor, padding: int = 0) -> Tensor:
        if self.im2col_linear is None:
            weight, bias = self._folded_kernel or self.compute_kernel()
            return convolve(x, weight, bias, padding, self.stride, self.dilation, self.groups)
        if padding:
            x = F.pad(x, (0, 0, padding, padding))
        windows = x.unfold(1, self.history_length + self.stride, self.stride)[..., :: self.dilation]
        output: Tensor = self.im2col_linear(windows.transpose(2, 3).contiguous().flatten(2))
        return output


class CenteredConv1d(CausalConv1d):
    """A non-causal convolution of a whole signal, zero-padded on both sides to keep its length."""

    im2col_threshold = math.inf  # a whole signal amortizes reordering the weight

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        return self._apply_kernel(x, (self.history_length + 1) // 2)


class CausalConvTranspose1d(CausalConv1d):
    """A causal transposed convolution, with the weight shape of `nn.ConvTranspose1d`.

    It runs in polyphase form: a plain convolution that gives all `factor` output phases at once.
    """

    tolerates_int8 = False  # these layers alone would cost Mimi 0.02 PESQ

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        factor: int,
        groups: int = 1,
        bias: bool = True,
        weight_norm: bool = False,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size // factor,
            groups=groups,
            bias=bias,
            weight_norm=weight_norm,
        )
        self.factor = factor
        self._create_weight(in_channels, out_channels // groups, kernel_size)

    def compute_kernel(self) -> Kernel:
        # [group, input, output, tap, phase] -> [group, phase, output, input, tap], oldest tap first
        weight, _ = super().compute_kernel()
        in_channels, out_channels, _ = weight.shape
        weight = weight.view(self.groups, in_channels // self.groups, out_channels, -1, self.factor)
        weight = weight.flip(3).permute(0, 4, 2, 1, 3).flatten(0, 2)
        if self.bias is None:
            return weight, None
        return weight, self.bias.view(self.groups, 1, -1).expand(-1, self.factor, -1).flatten()

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        """Map `[batch, time, in_channels]` to `[batch, time * factor, out_channels]`."""
        batch_size, sequence_length, _ = x.shape
        phases = (
            super()
            .forward(x, step)
            .reshape(batch_size, sequence_length, self.groups, self.factor, -1)
        )
        return phases.transpose(2, 3).reshape(batch_size, sequence_length * self.factor, -1)
