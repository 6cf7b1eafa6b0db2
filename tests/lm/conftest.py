"""Fixtures that the language model tests share."""

import pytest
from helpers.small_lm import make_chat_model, make_extended_model


@pytest.fixture(scope="module")
def extended_model(tiny_mimi):
    """A model and its prompter at depth 2: markers 258 and 259, 64 durations, 64 codes each."""
    return make_extended_model(f"mimi:{tiny_mimi}")


@pytest.fixture(scope="module")
def fixed_rate_model(tiny_mimi):
    """The same for `mimi-fixed`, whose codebooks begin at ids 260 and 324."""
    return make_extended_model(f"mimi-fixed:{tiny_mimi}")


@pytest.fixture(scope="module")
def warp_model(tiny_mimi):
    """The same for `mimi-warp`: durations from id 260, and codebooks from ids 516 and 580."""
    return make_extended_model(f"mimi-warp:{tiny_mimi}")


@pytest.fixture
def model(extended_model):
    return extended_model[0]


@pytest.fixture
def prompter(extended_model):
    return extended_model[1]


@pytest.fixture
def chat_prompter(tiny_mimi):
    """A new prompter with a chat template and the tag `<laugh>`."""
    return make_chat_model(f"mimi:{tiny_mimi}")[1]
