"""Validation of an upstream's address and API key."""

import pytest

from rubato_sdk.errors import InputError
from rubato_sdk.tts.upstream_config import Upstream


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://127.0.0.1:8080/", "http://127.0.0.1:8080"),
        ("HTTPS://[::1]/lm/v1/", "https://[::1]/lm"),
        ("http://v1", "http://v1"),
    ],
)
def test_url_is_normalized(url, expected):
    assert Upstream(url).url == expected


@pytest.mark.parametrize(
    "url",
    [
        None,
        "",
        "localhost:8080",
        "ftp://localhost",
        "http://",
        "http://[::1",
        "http://127.0.0.256",
        "http://localhost:secret",
        "http://localhost:70000",
        "http://localhost/a b",
        "http://user:secret@localhost",
        "http://localhost?key=secret",
    ],
)
def test_invalid_url_is_refused_without_quoting_it(url):
    with pytest.raises(InputError, match="upstream URL") as caught:
        Upstream(url)
    assert "secret" not in str(caught.value)


def test_key_defaults_to_the_environment_and_is_not_shown(monkeypatch):
    monkeypatch.setenv("RUBATO_UPSTREAM_API_KEY", "secret\n")
    upstream = Upstream("http://localhost")
    assert upstream.api_key == "secret"
    assert "secret" not in repr(upstream)
    assert Upstream("http://localhost", api_key="").api_key == ""


@pytest.mark.parametrize("options", [{"api_key": "secret\nkey"}, {"timeout": 0}])
def test_invalid_option_is_refused(options):
    with pytest.raises(InputError) as caught:
        Upstream("http://localhost", **options)
    assert "secret" not in str(caught.value)
