"""Which of oneDNN's fast kernels this CPU can run."""

from __future__ import annotations

import torch


def has_onednn_kernels() -> bool:
    """Return whether oneDNN has packed float32 and int8 matrix products for this CPU."""
    is_available = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return bool(is_available) and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_native_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 matrices faster than float32 ones."""
    return has_onednn_kernels() and _has_any_feature("avx512_bf16", "amx_bf16")


def has_int8_dot_product() -> bool:
    """Return whether the CPU accumulates 8-bit products in 32 bits."""
    return _has_any_feature("avx512_vnni", "avx_vnni")


def _has_any_feature(*names: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in names)
