"""The server's settings, and the rule that only a loopback address may go without an API key."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass, field

from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.streaming.pool import MAX_CAPACITY
from rubato_sdk.validation import validate_float, validate_int

_MAX_DRAIN_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The options of `create_app`. Raises `InputError` if one is invalid."""

    host: str = "127.0.0.1"
    """The address that the server binds to. Unless it is loopback, `api_key` is required."""
    api_key: str | None = field(default=None, repr=False)
    capacity: int = 16
    """The maximum number of concurrent streams."""
    admission: str = "load"
    """"load" admits the streams that the measured speed sustains; "capacity" fills `capacity`."""
    voices_directory: PathLike | None = None
    """Prompt recordings, each a voice with its file's stem as the name."""
    model_name: str = "rubato"
    """The id in `/v1/models`."""
    device: str | None = None
    """The device that encodes audio."""
    drain_seconds: float = 30
    """How long a shutdown waits for open streams."""

    def __post_init__(self) -> None:
        validate_int(self.capacity, "capacity", 1, MAX_CAPACITY)
        validate_float(self.drain_seconds, "drain_seconds", 0, _MAX_DRAIN_SECONDS)
        if self.admission not in ("load", "capacity"):
            raise InputError(f"admission must be load or capacity, not {self.admission!r}")
        if self.api_key is None:
            if not is_loopback_host(self.host):
                raise InputError(
                    f"the host {self.host!r} is not a loopback address, so it requires an API key: "
                    "set RUBATO_API_KEY for `rubato serve`, or api_key in ServerSettings"
                )
        elif not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("the API key must be non-empty, printable ASCII with no whitespace")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. It does no DNS lookup."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
