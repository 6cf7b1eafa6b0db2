"""Process-wide settings of other libraries. The SDK itself never applies them."""

from __future__ import annotations

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40
_MAX_POLL_SECONDS = (2**31 - 1) // 1000  # a longer timeout raises OverflowError in the hub client


def configure_process() -> None:
    """Tune this process for CPU inference, as the `rubato` command does. It needs glibc.

    It makes the allocator retain up to 256 MB of freed memory, and ends the calling thread's idle
    OpenMP threads. Call it after loading models and before creating a pool; calls may repeat.
    """
    configure_allocator()
    release_openmp_threads()


def configure_allocator() -> None:
    """Make glibc reuse freed tensors. Page faults otherwise take a quarter of inference time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)  # prevents other threads' arenas from being unmapped


def release_openmp_threads() -> None:
    """End the calling thread's idle OpenMP threads, which torch restarts on demand.

    GNU OpenMP stops spin-waiting once it has more threads than cores, which slows small operators.
    """
    if platform.libc_ver()[0] == "glibc" and not _is_forked():
        library = ctypes.CDLL(None)  # torch loads OpenMP's symbols globally
        if hasattr(library, "omp_pause_resource_all"):
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _is_forked() -> bool:
    """Return whether this is a forked child, in which pausing OpenMP would deadlock."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)


def configure_hub_client() -> None:
    """Set the environment of the Hugging Face hub's client, which reads it on import."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # suppresses a log line for each retry
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (value := os.environ.get(name, "")).isdecimal():
            os.environ[name] = str(min(int(value), _MAX_POLL_SECONDS))
