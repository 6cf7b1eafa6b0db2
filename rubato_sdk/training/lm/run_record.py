"""The settings that a fine-tuning run must keep when it resumes."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

import msgspec

from rubato_sdk.config.records import CORPUS_FILE
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import open_atomic_path
from rubato_sdk.io.records import Record

RUN_FILE = "rubato_run.json"
_MODEL_FILE_PATTERNS = ("*config.json", "tokenizer.json", "*.safetensors", "checkpoint-*")


class FinetuneRecord(Record, frozen=True, kw_only=True):
    """The contents of `rubato_run.json`. The defaults describe a run that lacks those keys."""

    FORMAT: ClassVar[str] = "rubato-finetune"

    context: int
    prompt_seconds: float
    length_share: float
    depth: int
    base_model: str = msgspec.field(name="base model")
    corpus_digest: int = msgspec.field(name="corpus")
    learning_rate: float | None = msgspec.field(name="learning rate", default=None)
    global_speakers: bool = False
    layout: str = "flat"
    lora_rank: int | None = None
    tags: list[str] = msgspec.field(default_factory=list)
    kinds: list[str] | dict[str, float] | None = None
    speakers: list[str] = msgspec.field(default_factory=list)
    where: list[str] = msgspec.field(default_factory=list)
    repeats: list[float] = msgspec.field(default_factory=list)
    conversations_digest: int | None = msgspec.field(name="conversations", default=None)
    validation_clips: int = 0
    seed: int = 0

    def write(self, directory: Path) -> None:
        """Write this record to `directory`, atomically."""
        with open_atomic_path(directory / RUN_FILE) as temporary_path:
            temporary_path.write_bytes(self.to_json())


def read_run_record(directory: Path) -> FinetuneRecord | None:
    """Return the record of the run that has saved a model in `directory`, or None for a new run.

    Raises:
        InputError: If `directory` is a file or a corpus, has a model that a new run would
            overwrite, or has a corrupt record.
    """
    if directory.is_file():
        raise InputError(f"the output {directory} is a file, not a directory")
    if (directory / CORPUS_FILE).exists():
        raise InputError(f"the output {directory} is a corpus: choose another output directory")
    has_model = any(any(directory.glob(pattern)) for pattern in _MODEL_FILE_PATTERNS)
    if (directory / RUN_FILE).exists():
        record = FinetuneRecord.read(directory / RUN_FILE)
        return record if has_model else None
    if has_model:
        raise InputError(f"{directory} already contains a model: choose another output directory")
    return None
