"""The options and console output that the `rubato train` commands share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from rubato_sdk.cli.console import print_json, show_progress
from rubato_sdk.cli.interruption import checkpoint_on_interrupt

if TYPE_CHECKING:
    from rubato_sdk.training.config import StepCallback, TrainingResult

_CLIPS_PER_LOG_LINE = 250

train_app = Typer(
    help="Train a model. Run the same command again to resume.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
OutputDirectory = Annotated[
    Path, Argument(metavar="OUT", help="The directory for the checkpoint and the model.")
]
Steps = Annotated[int, Option(min=1, help="The total number of training steps.")]
Minutes = Annotated[float | None, Option(min=0, help="Save and stop after this many minutes.")]
LearningRate = Annotated[float, Option(min=0, help="The peak learning rate.")]
Bfloat16 = Annotated[bool, Option("--bfloat16", help="Use mixed precision.")]
SaveEvery = Annotated[int, Option(min=1, help="Steps between checkpoints.")]
Seed = Annotated[int, Option(min=0, max=1 << 31, help="Seeds the weights and the batches.")]


def omit_none(**arguments: int | None) -> dict[str, int]:
    """Return the keyword arguments whose value is not None."""
    return {name: value for name, value in arguments.items() if value is not None}


def is_main_rank() -> bool:
    """Return whether this process has rank 0, or runs without torchrun."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def show_training_progress(total_steps: int) -> Iterator[StepCallback]:
    """Yield an `on_step` callback that shows progress and prints the validation scores.

    Within the block, Ctrl-C and SIGTERM save a checkpoint before the command exits.
    """
    previous_step = 0

    def report_step(step: int, metrics: dict[str, float]) -> None:
        nonlocal previous_step
        advance_progress(step - previous_step)
        previous_step = step
        for name, value in metrics.items():
            if name.startswith("held_out"):
                print(f"step {step}: {name} {value:.3f}", file=sys.stderr)

    with (
        checkpoint_on_interrupt(),
        show_progress("training", total_steps, "steps") as advance_progress,
    ):
        yield report_step


def make_clip_logger() -> Callable[[], None]:
    """Return an `on_clip` callback that prints the count of prepared clips at intervals."""
    clip_count = 0

    def log_clip() -> None:
        nonlocal clip_count
        clip_count += 1
        if clip_count % _CLIPS_PER_LOG_LINE == 0 and is_main_rank():
            print(f"preparing: {clip_count} clips read or encoded", file=sys.stderr)

    return log_clip


def print_training_result(result: TrainingResult, output_directory: Path, as_json: bool) -> None:
    """Print `result` on rank 0, as one line of text or JSON."""
    if not is_main_rank():
        return
    if as_json:
        print_json(asdict(result))
        return
    scores = "".join(f", {name} {value:.3f}" for name, value in result.scores.items())
    clips = f"{result.clips} clips ({result.left_out} skipped)"
    print(f"{output_directory}: step {result.step} of {result.steps}, on {clips}{scores}")
