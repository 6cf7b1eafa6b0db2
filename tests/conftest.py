import os
import shutil

import pytest
import torch
from helpers.seeded_rubato import make_full_rubato, make_tiny_rubato
from helpers.support import SPEECH_DIRECTORY, make_tiny_mimi
from huggingface_hub import constants as hub_constants
from hypothesis import HealthCheck, settings

from rubato_sdk import Detokenizer, Tokenizer
from rubato_sdk.runtime.process import configure_hub_client
from rubato_sdk.spec import BUILT_IN

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
configure_hub_client()
if "HF_HUB_ETAG_TIMEOUT" in os.environ:  # the client is already imported
    hub_constants.HF_HUB_ETAG_TIMEOUT = int(os.environ["HF_HUB_ETAG_TIMEOUT"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def tiny_mimi(tmp_path_factory):
    """The directory of a small Mimi with seeded weights, saved by transformers."""
    return make_tiny_mimi(tmp_path_factory.mktemp("tiny-mimi"))


@pytest.fixture(scope="session")
def tiny_rubato(tmp_path_factory):
    """The directory of a small RubatoCodec, and its w2v-BERT, with seeded weights."""
    return make_tiny_rubato(tmp_path_factory.mktemp("tiny-rubato"))


@pytest.fixture(scope="session")
def full_rubato(tmp_path_factory):
    """The directory of a full-size RubatoCodec with seeded weights. It uses the real w2v-BERT."""
    directory = make_full_rubato(tmp_path_factory.mktemp("full-rubato"))
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session", params=["mimi-warp", "mimi", "mimi-fixed", "rubato"])
def codec_source(request):
    """The `from_pretrained` name of each codec, with small seeded weights."""
    directory = request.getfixturevalue(f"tiny_{BUILT_IN[request.param].architecture}")
    return f"{request.param}:{directory}"


@pytest.fixture(scope="session")
def tokenizer(tiny_mimi):
    return Tokenizer.from_pretrained(tiny_mimi, device="cpu")


@pytest.fixture(scope="session")
def detokenizer(tiny_mimi):
    return Detokenizer.from_pretrained(tiny_mimi, device="cpu")


@pytest.fixture(scope="session")
def real_tokenizer():
    return Tokenizer.from_pretrained("mimi")


@pytest.fixture(scope="session")
def real_detokenizer():
    return Detokenizer.from_pretrained("mimi")


@pytest.fixture(scope="session")
def speech():
    """The directory of real speech, which is not part of the repository."""
    if not SPEECH_DIRECTORY.is_dir():
        pytest.skip("set RUBATO_SPEECH to a directory of real speech")
    return SPEECH_DIRECTORY
