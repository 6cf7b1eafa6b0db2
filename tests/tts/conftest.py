import pytest
from helpers.fake_backend import FakeBackend
from helpers.training import get_small_voice_directory

from rubato_sdk.tts import Voice


@pytest.fixture(scope="session")
def voice(tiny_mimi):
    return Voice.from_pretrained(get_small_voice_directory(tiny_mimi), device="cpu")


@pytest.fixture
def backend(detokenizer):
    return FakeBackend(detokenizer.vocabulary)


@pytest.fixture
def fake_voice(backend, detokenizer):
    return Voice(backend, detokenizer)
