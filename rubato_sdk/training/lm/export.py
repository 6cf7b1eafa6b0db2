"""Writes a run's model to its output directory, and to `checkpoint-STEP` directories in it."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from rubato_sdk.io.files import open_atomic_path

_STAGING_DIRECTORY = ".rubato-export"
_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")


def export_checkpoint(
    directory: Path, write_files: Callable[[Path], None], step: int | None, keep_count: int
) -> None:
    """Replace each of the model's files in `directory` atomically.

    Args:
        directory: The run's output directory.
        write_files: Writes the model to the directory that it receives.
        step: The number of completed steps. If it is None, no checkpoint directory changes.
        keep_count: The number of `checkpoint-STEP` directories to keep, this step's included.
    """
    staging_directory = directory / _STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        write_files(staging_directory)
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            target_path = directory / path.relative_to(staging_directory)
            target_path.parent.mkdir(exist_ok=True)
            with open_atomic_path(target_path) as temporary_path:
                shutil.copyfile(path, temporary_path)
        if step is None:
            return
        checkpoint_directory = directory / f"checkpoint-{step}"
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        staging_directory.rename(checkpoint_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    checkpoints = find_checkpoint_directories(directory)
    earlier_steps = sorted((number for number in checkpoints if number <= step), reverse=True)
    for number in earlier_steps[keep_count:]:
        shutil.rmtree(checkpoints[number])


def find_checkpoint_directories(directory: Path) -> dict[int, Path]:
    """Return the `checkpoint-STEP` directories in `directory`, by step."""
    return {
        int(match[1]): path
        for path in directory.glob("checkpoint-*/")
        if (match := _CHECKPOINT_NAME.fullmatch(path.name)) and not path.is_symlink()
    }
