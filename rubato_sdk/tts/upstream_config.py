"""`Upstream`: the address and options of a vLLM or llama.cpp server."""

from __future__ import annotations

import os
import re
from dataclasses import KW_ONLY, dataclass, field

import httpx2

from rubato_sdk.errors import InputError
from rubato_sdk.validation import validate_positive

API_KEY_VARIABLE = "RUBATO_UPSTREAM_API_KEY"
DEFAULT_TIMEOUT = 30.0
_VISIBLE_ASCII = re.compile("[!-~]*")


@dataclass(frozen=True)
class Upstream:
    """A server that runs a voice's language model.

    Attributes:
        url: Its `http` or `https` address, with or without a final `/v1`.
        api_key: Its bearer token. The default is `$RUBATO_UPSTREAM_API_KEY`, and `""` sends none.
        model: The model's name, which is required if the server lists several.
        timeout: The seconds to wait for each id, including the time in the server's queue.

    Raises:
        InputError: If an attribute is invalid. The message quotes neither `url` nor `api_key`.
    """

    url: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        api_key = os.environ.get(API_KEY_VARIABLE, "") if self.api_key is None else self.api_key
        if not isinstance(api_key, str) or not _VISIBLE_ASCII.fullmatch(api_key.strip()):
            raise InputError("the upstream API key must be ASCII text with no whitespace inside")
        object.__setattr__(self, "api_key", api_key.strip())
        object.__setattr__(self, "url", _normalize_url(self.url))
        object.__setattr__(self, "timeout", validate_positive(self.timeout, "the upstream timeout"))


def _normalize_url(url: object) -> str:
    if not isinstance(url, str) or not _is_http_url(url):
        raise InputError("the upstream URL must have the form http[s]://HOST[:PORT][/PATH]")
    if re.search("[@?#]", url):
        raise InputError(
            "the upstream URL must have no credentials, query or fragment: put an API key in "
            f"{API_KEY_VARIABLE}"
        )
    parsed_url = httpx2.URL(url)
    return str(parsed_url.copy_with(path=parsed_url.path.rstrip("/").removesuffix("/v1")))


def _is_http_url(url: str) -> bool:
    try:
        parts = httpx2.URL(url)
        has_address = bool(parts.host) and (parts.port is None or 0 < parts.port < 1 << 16)
    except (httpx2.InvalidURL, UnicodeError):
        return False
    return has_address and parts.scheme in ("http", "https") and bool(_VISIBLE_ASCII.fullmatch(url))
