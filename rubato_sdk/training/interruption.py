"""Lets a signal handler stop a training loop after its current step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class StopRequest:
    """The state that a `Trainer` shares with the code that may stop it."""

    is_requested: bool = False
    """Set it to make the trainer save a checkpoint and return after the current step."""
    is_training: bool = False
    """Whether a training loop is running, and will therefore see the request."""


_active_request: ContextVar[StopRequest | None] = ContextVar("stop_request", default=None)


@contextmanager
def open_stop_request() -> Iterator[StopRequest]:
    """Yield a request that applies to every `Trainer.run` that the block calls."""
    request = StopRequest()
    token = _active_request.set(request)
    try:
        yield request
    finally:
        _active_request.reset(token)


@contextmanager
def watch_stop_request() -> Iterator[StopRequest]:
    """Yield the caller's request, or an inert one, with `is_training` set during the block."""
    request = _active_request.get() or StopRequest()
    request.is_training = True
    try:
        yield request
    finally:
        request.is_training = False
