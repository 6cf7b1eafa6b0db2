"""`rubato train tts` and `rubato train vocoder`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rubato_sdk.cli import options
from rubato_sdk.cli.train_options import (
    Bfloat16,
    LearningRate,
    Minutes,
    OutputDirectory,
    SaveEvery,
    Seed,
    Steps,
    make_clip_logger,
    omit_none,
    print_training_result,
    show_training_progress,
)

_VOCODER_WEIGHT_DECAY = 0.01


def run_tts_training(
    corpus: Annotated[
        str, Argument(metavar="CORPUS", help="A corpus from `rubato tokenize`, with transcripts.")
    ],
    output_directory: OutputDirectory,
    steps: Steps = 5000,
    minutes: Minutes = None,
    depth: Annotated[int | None, Option(help="Codes per event. [default: the corpus's]")] = None,
    batch_events: Annotated[int, Option(min=1, help="Events per batch, on each rank.")] = 1000,
    learning_rate: LearningRate = 1.5e-3,
    start_from: Annotated[
        str | None, Option(help="shipped, or a voice directory. [default: random weights]")
    ] = None,
    width: Annotated[
        int | None, Option(min=8, max=4096, help="The hidden size, a multiple of 8. [default: 256]")
    ] = None,
    layers: Annotated[
        int | None, Option(min=1, max=64, help="The backbone's layer count. [default: 4]")
    ] = None,
    stretch: Annotated[
        float, Option(min=0.5, max=2, help="The natural duration, relative to the corpus's.")
    ] = 1.0,
    muon: Annotated[bool, Option("--muon", help="Train the linear layers with Muon.")] = False,
    bfloat16: Bfloat16 = False,
    text_tokenizer: Annotated[
        Path | None, Option(help="A SentencePiece model of phonemes. [default: characters]")
    ] = None,
    save_every: SaveEvery = 200,
    seed: Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train a voice for `rubato speak`. TensorBoard logs are written to OUT/curves."""
    from rubato_sdk.training.config import TrainingConfig
    from rubato_sdk.training.tts.train import train_voice

    with show_training_progress(steps) as on_step:
        result = train_voice(
            corpus,
            output_directory,
            TrainingConfig(steps, learning_rate, bfloat16=bfloat16, seed=seed, muon=muon),
            depth=depth,
            batch_events=batch_events,
            sizes=omit_none(width=width, layers=layers),
            start_from=start_from,
            stretch=stretch,
            text_tokenizer=text_tokenizer,
            minutes=math.inf if minutes is None else minutes,
            save_every=save_every,
            on_step=on_step,
        )
    print_training_result(result, output_directory, as_json)


def run_vocoder_training(
    source: Annotated[str, Argument(metavar="SOURCE", help=options.SOURCE_HELP)],
    output_directory: OutputDirectory,
    above: Annotated[
        str | None, Option(help="Generate only the bands above this codec's. [default: all bands]")
    ] = None,
    sample_rate: Annotated[
        int | None, Option(help="The output sample rate. [default: 24000; with --above, 44100]")
    ] = None,
    steps: Steps = 5000,
    minutes: Minutes = None,
    batch_clips: Annotated[int, Option(min=1, help="Crops per batch, on each rank.")] = 16,
    clip_frames: Annotated[int, Option(min=8, help="The crop length, in frames of 11 ms.")] = 64,
    learning_rate: LearningRate = 1e-3,
    width: Annotated[
        int | None,
        Option(min=4, max=4096, help="The hidden size. [default: 256; with --above, 128]"),
    ] = None,
    layers: Annotated[
        int | None, Option(min=1, max=64, help="The layer count. [default: 6; with --above, 4]")
    ] = None,
    bfloat16: Bfloat16 = False,
    save_every: SaveEvery = 200,
    seed: Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train an RFWave model for `--vocoder`. TensorBoard logs are written to OUT/curves."""
    from rubato_sdk.rfwave.config import make_full_band_config, make_upper_band_config
    from rubato_sdk.training.config import TrainingConfig
    from rubato_sdk.training.vocoder.train import train_vocoder

    sizes = omit_none(sample_rate=sample_rate, width=width, layers=layers)
    config = (
        make_full_band_config(**sizes) if above is None else make_upper_band_config(above, **sizes)
    )
    training_config = TrainingConfig(
        steps, learning_rate, weight_decay=_VOCODER_WEIGHT_DECAY, bfloat16=bfloat16, seed=seed
    )
    with show_training_progress(steps) as on_step:
        result = train_vocoder(
            source,
            output_directory,
            training_config,
            config,
            codec=above,
            batch_clips=batch_clips,
            clip_frames=clip_frames,
            minutes=math.inf if minutes is None else minutes,
            save_every=save_every,
            on_step=on_step,
            on_clip=make_clip_logger(),
        )
    print_training_result(result, output_directory, as_json)
