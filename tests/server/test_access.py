"""Access control, called in process with no socket."""

import asyncio
import base64

import pytest

from rubato_sdk import InputError
from rubato_sdk.server import ServerSettings
from rubato_sdk.server.access import AccessMiddleware
from rubato_sdk.server.errors import ApiError

LOOPBACK_HOSTS = ["127.0.0.1", "127.0.0.2", "localhost", "LOCALHOST", "::1", "0:0:0:0:0:0:0:1"]
OTHER_HOSTS = ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid", "127.0.0.1.example.invalid"]


def get_status(api_key=None, path="/", scope_type="http", server=("127.0.0.1", 80), **headers):
    """Return 200 if the request reaches the app, and otherwise the error's status."""
    calls = []

    async def record_call(*arguments):
        calls.append(arguments)

    headers = {"host": "localhost"} | headers
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": scope_type, "path": path, "server": server, "headers": raw_headers}
    try:
        asyncio.run(AccessMiddleware(record_call, api_key)(scope, None, None))
    except ApiError as error:
        assert not calls
        return error.status
    assert calls
    return 200


@pytest.mark.parametrize("host", LOOPBACK_HOSTS)
def test_loopback_needs_no_api_key(host):
    assert ServerSettings(host=host).api_key is None
    header = f"[{host}]:8000" if ":" in host else f"{host}:8000"
    assert get_status(host=header, origin=f"http://{header}") == 200


@pytest.mark.parametrize("host", [*OTHER_HOSTS, "["])
def test_other_addresses_need_an_api_key(host):
    with pytest.raises(InputError, match="requires an API key"):
        ServerSettings(host=host)
    assert "secret" not in repr(ServerSettings(host=host, api_key="secret"))
    assert get_status(host=host) == 403
    assert get_status(server=(host, 80)) == 403
    assert get_status("secret", server=(host, 80), authorization="Bearer secret") == 200


def test_unix_socket_needs_no_api_key():
    assert get_status(server=("server.sock", None)) == 200


@pytest.mark.parametrize("api_key", ["", " ", "a b", "secret\n", "é"])
def test_malformed_api_key_is_rejected(api_key):
    with pytest.raises(InputError, match="API key must be"):
        ServerSettings(api_key=api_key)


@pytest.mark.parametrize("scope_type", ["http", "websocket"])
def test_api_key_is_a_bearer_token_or_a_basic_password(scope_type):
    def get_key_status(authorization):
        return get_status("se:cret", scope_type=scope_type, authorization=authorization)

    basic = f"Basic {base64.b64encode(b'anyone:se:cret').decode()}"
    assert [*map(get_key_status, ["Bearer se:cret", "bearer  se:cret", basic])] == [200] * 3
    invalid = ["", "Bearer", "Bearer se", "Bearer é", "se:cret", "Basic se:cret", "Basic é"]
    assert set(map(get_key_status, invalid)) == {401}


def test_only_the_health_check_is_exempt():
    paths = ["/health", "/", "/metrics", "/health/x"]
    assert [get_status("secret", path) for path in paths] == [200, 401, 401, 401]


@pytest.mark.parametrize("api_key", [None, "secret"])
@pytest.mark.parametrize("origin", ["https://example.invalid", "null", "http://localhost:1"])
def test_cross_origin_request_is_rejected(api_key, origin):
    assert get_status(api_key, origin=origin, authorization="Bearer secret") == 403
