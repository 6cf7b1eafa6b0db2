"""The record that marks a model directory as stacked."""

from __future__ import annotations

import os
from pathlib import Path
from typing import ClassVar

from rubato_sdk.config.hub import read_model_config
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.io.records import Record
from rubato_sdk.validation import validate_int

STACKED_CONFIG_KEY = "rubato_stacked"
"""The key of a `StackedConfig` in a stacked model's `config.json`."""
DEPTH_WEIGHTS_FILE = "depth_transformer.safetensors"


class StackedConfig(Record, frozen=True, kw_only=True):
    """The sizes of a depth transformer. Raises `InputError` if one is out of range."""

    FORMAT: ClassVar[str] = "rubato-stacked"

    hidden_size: int
    layer_count: int
    head_count: int
    code_size: int

    def __post_init__(self) -> None:
        validate_int(self.hidden_size, "hidden_size", 1, 1 << 14)
        validate_int(self.layer_count, "layer_count", 1, 64)
        validate_int(self.head_count, "head_count", 1, self.hidden_size)
        validate_int(self.code_size, "code_size", 1, 1 << 14)
        if self.hidden_size % self.head_count:
            raise InputError(
                f"hidden_size ({self.hidden_size}) must be a multiple of head_count "
                f"({self.head_count})"
            )


def is_stacked_model(name: PathLike) -> bool:
    """Return whether the directory or hub id `name` contains a stacked model. No weights are read.

    Raises:
        ModelError: If its `config.json` can't be downloaded or parsed.
    """
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        return False
    return STACKED_CONFIG_KEY in read_model_config(os.fspath(name))
