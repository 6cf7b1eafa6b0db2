"""Saves a checkpoint when a training command receives SIGINT or SIGTERM."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rubato_sdk.training.interruption import open_stop_request

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DUPLICATE_SIGNAL_SECONDS = 1.0  # `timeout` signals both a process and its process group
_STDERR_DESCRIPTOR = 2


@contextmanager
def checkpoint_on_interrupt() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until a `Trainer` in the block has saved its current step.

    The block then exits with `SystemExit(128 + signal number)`. A second signal, or one outside
    the training loop, exits at once. Call it on the main thread.
    """
    first_signal_number = 0
    first_signal_time = 0.0

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        nonlocal first_signal_number, first_signal_time
        if request.is_training and not request.is_requested:
            request.is_requested = True
            first_signal_number = signal_number
            first_signal_time = time.monotonic()
            _write_message("saving a checkpoint after this step; interrupt again to exit without")
        elif time.monotonic() - first_signal_time > _DUPLICATE_SIGNAL_SECONDS:
            raise SystemExit(128 + signal_number)

    with open_stop_request() as request:
        previous_handlers = {number: signal.signal(number, handle_signal) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
    if request.is_requested:
        _write_message("the checkpoint is saved; run the same command to resume")
        raise SystemExit(128 + first_signal_number)


def _write_message(message: str) -> None:
    # `print` is not reentrant, and Ctrl-C also ends the reader of a pipe, such as `tee`.
    with suppress(OSError):
        os.write(_STDERR_DESCRIPTOR, f"\nrubato: {message}\n".encode())
