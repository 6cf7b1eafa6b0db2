"""`rubato train codec`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from typer import Argument, Option

from rubato_sdk.cli import options
from rubato_sdk.cli.source_options import add_source_options
from rubato_sdk.cli.train_options import (
    Minutes,
    OutputDirectory,
    SaveEvery,
    print_training_result,
    show_training_progress,
)
from rubato_sdk.errors import InputError
from rubato_sdk.sources.options import SourceOptions

_FIRING_MODES = {None: None, "adaptive-firing": "adaptive", "uniform": "stride"}
_PRESET_DEFAULT = "[default: the preset's]"


@add_source_options
def run_codec_training(
    source: Annotated[str, Argument(metavar="SOURCE", help=options.SOURCE_HELP)],
    output_directory: OutputDirectory,
    source_options: SourceOptions,
    preset: Annotated[
        str, Option(help="paper: the authors' recipe, for GPUs. small: for a CPU, no w2v-BERT.")
    ] = "paper",
    start_from: Annotated[
        str | None, Option(help="rubato, a hub id or a directory. [default: random weights]")
    ] = None,
    train: Annotated[
        Literal["all", "quantizer-and-decoder", "decoder"] | None,
        Option(help="Only decoder keeps existing corpora and LMs valid. [default: all]"),
    ] = None,
    placement: Annotated[
        Literal["adaptive-firing", "uniform"] | None,
        Option(help="The placement of a new codec. [default: adaptive-firing]"),
    ] = None,
    steps: Annotated[int | None, Option(help=f"Training steps. {_PRESET_DEFAULT}")] = None,
    minutes: Minutes = None,
    batch_clips: Annotated[
        int | None, Option(help=f"Crops per batch, on each rank. {_PRESET_DEFAULT}")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help=f"The peak learning rate. {_PRESET_DEFAULT}")
    ] = None,
    bfloat16: Annotated[
        bool | None, Option(help=f"Use mixed precision. {_PRESET_DEFAULT}", show_default=False)
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any recipe setting, as in losses.perceptual=0."),
    ] = None,
    feature_cache: Annotated[
        Path | None, Option(help="A directory for w2v-BERT's features; needs data.crop_variants.")
    ] = None,
    workers: Annotated[int, Option(min=1, help="Threads that read audio, on each rank.")] = 4,
    save_every: SaveEvery = 500,
    seed: Annotated[
        int | None, Option(help=f"Seeds the weights and the batches. {_PRESET_DEFAULT}")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune RubatoCodec. TensorBoard logs are written to OUT/curves."""
    option_values = {
        "start_from": start_from,
        "train": train,
        "model.firing.mode": _FIRING_MODES[placement],
        "steps": steps,
        "data.batch_size": batch_clips,
        "optimizer.learning_rate": learning_rate,
        "bfloat16": bfloat16,
        "seed": seed,
    }
    overrides = dict(map(_parse_assignment, assignments or ()))
    for key, value in option_values.items():
        if value is not None and overrides.setdefault(key, value) != value:
            raise InputError(f"{key} is {value} by its option, but {overrides[key]} by --set")

    from rubato_sdk.training.codec.presets import build_recipe
    from rubato_sdk.training.codec.train import train_codec

    recipe = build_recipe(preset, overrides)
    with show_training_progress(recipe.steps) as on_step:
        result = train_codec(
            source,
            output_directory,
            recipe,
            source_options=source_options,
            feature_cache=feature_cache,
            workers=workers,
            minutes=math.inf if minutes is None else minutes,
            save_every=save_every,
            on_step=on_step,
        )
    print_training_result(result, output_directory, as_json)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`, where a value that is not JSON is a string."""
    key, _, value = assignment.partition("=")
    if not value:
        raise InputError(f"--set takes KEY=VALUE, such as data.crop_seconds=3, not {assignment!r}")
    try:
        return key, msgspec.json.decode(value)
    except msgspec.DecodeError:
        return key, value
