"""The device and precision that models run in."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from rubato_sdk.errors import InputError
from rubato_sdk.runtime.capabilities import has_native_bfloat16, has_onednn_kernels
from rubato_sdk.runtime.precision import preserve_float32

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    """A device and the dtype of the networks. Placement and quantizers always use float32."""

    device: torch.device
    dtype: torch.dtype
    is_quantized: bool = False
    """Whether large linear layers have 8-bit weights and inputs."""
    is_compiled: bool = False
    """Whether the hot blocks run through `torch.compile`."""

    @staticmethod
    def choose(device: str | torch.device | None, dtype: str | torch.dtype | None) -> Runtime:
        """Validate a user's options. The defaults are CUDA if it is available, and float32.

        Raises:
            InputError: If `dtype` is unsupported, or `device` is invalid or unavailable.
        """
        dtype_name = _parse_dtype_name(dtype, list(_DTYPES))
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9][0-9]?))?", str(device)):
            raise InputError(f"device must be cpu, cuda or cuda:N, not {device}")
        device_type, _, index = str(device).partition(":")
        if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
            raise InputError(
                f"device {device} is unavailable: torch detects {torch.cuda.device_count()} GPUs"
            )
        if device_type == "cuda" and not index:  # each thread has its own current device
            device = f"cuda:{torch.cuda.current_device()}"
        return Runtime(torch.device(device), _DTYPES[dtype_name])

    @staticmethod
    def choose_for_decoding(
        device: str | torch.device | None,
        dtype: str | torch.dtype | None,
        *,
        tolerates_int8: bool = True,
    ) -> Runtime:
        """Like `choose`, but `dtype` may also be "int8" or "auto".

        "int8" runs the layers that it does not quantize in bfloat16, if that is faster. "auto" is
        "int8" if the device has it and the model `tolerates_int8`, and otherwise float32.

        Raises:
            InputError: If `dtype` is unsupported on `device`, or `device` is invalid.
        """
        dtype_name = _parse_dtype_name(dtype, [*_DTYPES, "int8", "auto"])
        if dtype_name in _DTYPES:
            return Runtime.choose(device, dtype)
        runtime = Runtime.choose(device, None)
        has_int8 = runtime.device.type == "cpu" and has_onednn_kernels()
        if dtype_name == "auto" and not (has_int8 and tolerates_int8):
            return runtime
        if not has_int8:
            raise InputError(
                f"dtype int8 needs an x86 CPU with AVX2, and the device is {runtime.device} on "
                f"{platform.machine()}: use bfloat16 or float32"
            )
        activation_dtype = torch.bfloat16 if has_native_bfloat16() else torch.float32
        return Runtime(runtime.device, activation_dtype, is_quantized=True)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run models in their loaded precision, whatever autocast or TF32 the caller enabled.

        Only the calling thread is affected.
        """
        autocast = torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False)
        with torch.inference_mode(), autocast, preserve_float32(self.device):
            yield


def _parse_dtype_name(dtype: str | torch.dtype | None, supported_names: list[str]) -> str:
    dtype_name = str(dtype or "float32").removeprefix("torch.")
    if dtype_name not in supported_names:
        raise InputError(f"dtype must be one of {', '.join(supported_names)}, not {dtype_name}")
    return dtype_name


def copy_to_device(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Copy host values to `device` without waiting for the work queued there."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)
