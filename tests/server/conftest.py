import pytest
from helpers.fake_backend import FakeBackend
from helpers.server import run_test_server

from rubato_sdk.tts import Voice


@pytest.fixture(scope="module")
def fake_voice(detokenizer):
    """A scripted voice that speaks one event for each character."""
    return Voice(FakeBackend(detokenizer.vocabulary), detokenizer)


@pytest.fixture(scope="module")
def shared_server(fake_voice):
    with run_test_server(fake_voice, capacity=2) as server:
        yield server


@pytest.fixture
def fake_server(shared_server):
    """A server for `fake_voice` with two slots, both of which a test must free."""
    yield shared_server
    shared_server.wait_until_idle()
