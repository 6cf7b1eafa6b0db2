"""The errors that users can act on. Each message is one line that names the cause."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_PACKAGES_WITHOUT_3_15_BUILD = ("ray", "onnxruntime")


class RubatoError(Exception):
    """The base class of this package's errors."""


class InputError(RubatoError, ValueError):
    """Audio, ids, events or a setting is invalid."""


class ModelError(RubatoError, OSError):
    """A model can't be found, downloaded or read."""


class PoolError(RubatoError, RuntimeError):
    """A pool of streams is closed, or has failed."""

    def raise_copy(self) -> NoReturn:
        """Raise a copy of this error, so that threads don't share one traceback."""
        raise PoolError(str(self)) from self.__cause__


class PoolFullError(PoolError):
    """A pool is at its capacity. A slot becomes free when a stream ends."""


class TruncationError(RubatoError, RuntimeError):
    """A limit, and not the model, ended generated speech."""


class UpstreamError(RubatoError, RuntimeError):
    """The server that runs a language model is unreachable, has failed or sent an invalid reply."""


class MissingExtraError(RubatoError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import into a `MissingExtraError` with the command to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        if error.name in _PACKAGES_WITHOUT_3_15_BUILD and sys.version_info >= (3, 15):
            raise MissingExtraError(
                f"this feature needs {error.name}, which has no build for Python 3.15: run "
                f"{command} in a Python 3.14 environment"
            ) from error
        raise MissingExtraError(
            f"{error.name} is not installed: run {command} in the Rubato SDK clone"
        ) from error


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's message, for quoting in an error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
