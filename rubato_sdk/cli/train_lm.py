"""`rubato train lm` and `rubato merge-lora`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rubato_sdk.cli import options
from rubato_sdk.cli.console import silence_transformers
from rubato_sdk.cli.train_options import (
    Minutes,
    OutputDirectory,
    SaveEvery,
    Seed,
    print_training_result,
    show_training_progress,
)
from rubato_sdk.errors import InputError

_DEFAULT_LORA_RANK = 16


def run_lm_training(
    base_model: Annotated[
        str, Argument(metavar="BASE", help="A causal language model's hub id or directory.")
    ],
    corpora: Annotated[
        list[str], Argument(metavar="CORPUS...", help="One or more corpora from `rubato tokenize`.")
    ],
    output_directory: OutputDirectory,
    steps: Annotated[
        int | None, Option(min=1, help="The total steps. [default: 3 epochs, at least 100 steps]")
    ] = None,
    epochs: Annotated[
        float | None, Option(help="Passes over the data, in place of --steps.")
    ] = None,
    minutes: Minutes = None,
    lora: Annotated[
        bool, Option("--lora", help="Train LoRA adapters and the speech embeddings only.")
    ] = False,
    lora_rank: Annotated[int | None, Option(help="Implies --lora. [default: 16]")] = None,
    layout: Annotated[
        str, Option(help="flat: one step for each token. stacked: one for each event.")
    ] = "flat",
    depth: Annotated[
        int | None, Option(help="Codes per event. [default: BASE's, or the corpus's]")
    ] = None,
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=WEIGHT]",
            help="tts, voice_transcript, transcription, continuation or dialogue. Repeat to mix. "
            "[default: tts]",
        ),
    ] = None,
    conversations: Annotated[
        Path | None, Option(help="A JSONL file of dialogues, whose messages name clips by id.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(help="A string such as '<laugh>' to keep as a token. Repeatable.")
    ] = None,
    speaker: Annotated[
        list[str] | None, Option(help="Use only this speaker's clips. Repeatable.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(help="Use only clips that meet a condition, such as 'snr>=20'.")
    ] = None,
    repeat: Annotated[
        list[float] | None, Option(help="How often an epoch uses a corpus; give one for each.")
    ] = None,
    context: Annotated[
        int | None, Option(help="Skip longer examples. [default: 4096, or the model's maximum]")
    ] = None,
    prompt_seconds: Annotated[
        float | None,
        Option(help="The length of voice prompts. [default: 3 with several speakers, else 0]"),
    ] = None,
    global_speakers: Annotated[
        bool, Option("--global-speakers", help="SPEAKER_00 is one person in all recordings.")
    ] = False,
    length_share: Annotated[
        float, Option(help="The fraction of examples with a length prefix.")
    ] = 0.5,
    validation_clips: Annotated[
        int | None, Option(help="The clips to hold out. [default: 1 in 20, up to 64]")
    ] = None,
    validation_corpus: Annotated[
        str | None, Option(help="Validate on this corpus, and hold out no clips.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="The peak learning rate. [default: by the model's hidden size]")
    ] = None,
    batch_tokens: Annotated[
        int | None, Option(help="Positions per batch, on each rank. [default: 2048; stacked, 512]")
    ] = None,
    micro_batches: Annotated[
        int, Option(help="Split each batch into this many passes, to save memory.")
    ] = 1,
    bfloat16: Annotated[
        bool | None, Option(help="Use mixed precision. [default: if the device has it natively]")
    ] = None,
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Recompute activations, to save memory.")
    ] = False,
    save_every: SaveEvery = 200,
    keep_checkpoints: Annotated[int, Option(help="The OUT/checkpoint-STEP models to keep.")] = 2,
    sample_text: Annotated[
        str | None, Option(help="The text of TensorBoard's audio sample. [default: a transcript]")
    ] = None,
    sample_seconds: Annotated[
        float, Option(help="The audio sample's maximum length; 0 for no sample.")
    ] = 4.0,
    seed: Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a language model on speech. TensorBoard logs are written to OUT/curves."""
    from rubato_sdk.training.lm.options import LanguageModelOptions

    training_options = LanguageModelOptions(
        layout=layout,
        lora_rank=_DEFAULT_LORA_RANK if lora and lora_rank is None else lora_rank,
        depth=depth,
        tags=tag or (),
        kinds=_parse_kinds(kind) if kind else None,
        conversations=conversations,
        speakers=speaker or (),
        where=where or (),
        repeats=repeat or (),
        context=context,
        prompt_seconds=prompt_seconds,
        length_share=length_share,
        global_speakers=global_speakers,
        validation_clips=validation_clips,
        validation_corpus=validation_corpus,
        steps=steps,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_tokens=batch_tokens,
        micro_batches=micro_batches,
        bfloat16=bfloat16,
        gradient_checkpointing=gradient_checkpointing,
        seed=seed,
        save_every=save_every,
        keep_checkpoints=keep_checkpoints,
        sample_text=sample_text,
        sample_seconds=sample_seconds,
    )
    silence_transformers("lm")
    from rubato_sdk.training.lm.train import prepare_training

    run = prepare_training(base_model, corpora, output_directory, training_options)
    with show_training_progress(run.steps) as on_step:
        result = run.train(minutes=math.inf if minutes is None else minutes, on_step=on_step)
    print_training_result(result, output_directory, as_json)


def run_lora_merge(
    adapter: Annotated[
        str, Argument(metavar="ADAPTER", help="A directory from `rubato train lm --lora`.")
    ],
    output_directory: Annotated[Path, Argument(metavar="OUT", help="A new or empty directory.")],
    base: Annotated[str | None, Option(help="The base model, if it has moved.")] = None,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Merge a LoRA adapter into its base model, for vLLM, llama.cpp or transformers."""
    silence_transformers("lm")
    from rubato_sdk.lm.loading import merge_lora

    merge_lora(adapter, output_directory, dtype=dtype, base_model=base)
    print(f"{output_directory}: merged {adapter} into its base model")


def _parse_kinds(arguments: list[str]) -> list[str] | dict[str, float]:
    """Parse `NAME[=WEIGHT]` arguments. If any has a weight, the others have the weight 1."""
    weights = {}
    for argument in arguments:
        name, separator, weight = argument.partition("=")
        if name in weights:
            raise InputError(f"--kind {name} is given twice")
        try:
            weights[name] = float(weight) if separator else 1.0
        except ValueError:
            raise InputError(f"--kind must be NAME or NAME=WEIGHT, not {argument!r}") from None
    return weights if any("=" in argument for argument in arguments) else arguments
