"""Fine-tunes a Hugging Face causal language model on corpora of events."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.corpus.store import compute_digest
from rubato_sdk.detokenizer import Detokenizer
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.io.records import check_same_settings
from rubato_sdk.lm.context_length import get_context_length
from rubato_sdk.lm.generation import generation_options
from rubato_sdk.lm.prompt_format import TTS
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.truncation import TruncationWarning
from rubato_sdk.runtime.capabilities import has_native_bfloat16
from rubato_sdk.training.config import StepCallback, TrainingConfig, TrainingResult
from rubato_sdk.training.distributed import DistributedContext
from rubato_sdk.training.lm.data import (
    LanguageModelData,
    compute_corpus_digest,
    list_kinds,
    read_conversations,
    split_corpora,
)
from rubato_sdk.training.lm.model import TrainableModel, read_speech_depth
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.released_run import ReleasedCheckpoint, find_released_checkpoint
from rubato_sdk.training.lm.run_record import FinetuneRecord, read_run_record
from rubato_sdk.training.lm.task import LanguageModelTask
from rubato_sdk.training.task import AudioSample
from rubato_sdk.training.trainer import STATE_FILE, Trainer, read_run_settings

_DEFAULT_CONTEXT = 4096
_DEFAULT_EPOCHS = 3
_DEFAULT_PROMPT_SECONDS = 3.0
_MIN_DEFAULT_STEPS = 100
_MAX_WARMUP_STEPS = 200
_STEPS_PER_WARMUP_STEP = 10
_SAMPLE_TEMPERATURE = 0.7


@dataclass(frozen=True)
class LanguageModelRun:
    """A run that is ready to train. `steps` is its total length."""

    trainer: Trainer
    steps: int
    save_every: int
    clip_count: int
    skipped_count: int

    def train(
        self, *, minutes: float = math.inf, on_step: StepCallback | None = None
    ) -> TrainingResult:
        """Train as `Trainer.run` does, and return the counts and the validation loss."""
        scores = self.trainer.run(minutes=minutes, save_every=self.save_every, on_step=on_step)
        return TrainingResult(
            step=self.trainer.completed_steps,
            steps=self.steps,
            clips=self.clip_count,
            left_out=self.skipped_count,
            scores=scores,
        )


def prepare_training(
    base_model: PathLike,
    corpus: PathLike | Sequence[PathLike],
    output_directory: PathLike,
    options: LanguageModelOptions | None = None,
) -> LanguageModelRun:
    """Load the data, extend `base_model`, and restore any checkpoint in `output_directory`.

    Args:
        base_model: A hub id or a directory.
        corpus: A directory that `tokenize` wrote, or several of one codec and event rate.
        output_directory: Receives the model, the training state and the TensorBoard logs.
        options: The default is a full fine-tuning of the flat layout, for text to speech.

    Raises:
        InputError: If the data or the options are unusable, or `output_directory` has another
            model or a run with other settings.
        ModelError: If `base_model` or the checkpoint can't be loaded.
    """
    directory = Path(output_directory)
    locations = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    stored_record = read_run_record(directory)
    options = _apply_stored_defaults(options or LanguageModelOptions(), stored_record)
    if options.depth is None:
        options = replace(options, depth=read_speech_depth(base_model))
    corpora = [Corpus(location, options.depth) for location in locations]
    if not corpora:
        raise InputError("`corpus` must name at least one corpus; got an empty sequence")
    depth = min(opened_corpus.vocabulary.depth for opened_corpus in corpora)
    conversations = read_conversations(options.conversations) if options.conversations else None
    split = split_corpora(locations, corpora, options, conversations)
    options = replace(options, depth=depth, validation_clips=split.validation_clip_count)
    if options.prompt_seconds is None and split.has_several_speakers and TTS in list_kinds(options):
        options = replace(options, prompt_seconds=_DEFAULT_PROMPT_SECONDS)
    record = _build_record(base_model, corpora, conversations, options)
    released_checkpoint = None
    if stored_record is not None:
        released_checkpoint = _check_resumable(directory, stored_record, record)

    context = DistributedContext.from_environment()
    if options.bfloat16 is None:
        options = replace(options, bfloat16=_supports_bfloat16(context.device))
    detokenizer = Detokenizer.from_pretrained(locations[0], depth=depth, device="cpu")
    initial_model = released_checkpoint.directory if released_checkpoint else base_model
    trainable = TrainableModel(initial_model, detokenizer, options)
    learning_rate = options.learning_rate or trainable.default_learning_rate
    options = replace(options, context=_choose_context(options.context, trainable.backbone))
    record = msgspec.structs.replace(record, context=options.context, learning_rate=learning_rate)
    prompter = Prompter(trainable.tokenizer, trainable.vocabulary)
    data = LanguageModelData(split, conversations, prompter, options)

    generate_sample = None
    sample_text = options.sample_text or split.sample_text
    if sample_text and options.sample_seconds and TTS in data.prompter.format.kinds:
        generate_sample = partial(
            _generate_sample, trainable.module, data.prompter, detokenizer, sample_text, options
        )
    task = LanguageModelTask(trainable, data, options, record, generate_sample)
    if released_checkpoint:
        task.initial_optimizer_state = released_checkpoint.read_optimizer_state(trainable.module)
    steps_per_epoch = ceil_div(data.epoch_batch_count, context.world_size)
    steps = _choose_steps(options, steps_per_epoch, directory, released_checkpoint)
    config = TrainingConfig(
        steps,
        learning_rate,
        warmup_steps=min(steps // _STEPS_PER_WARMUP_STEP, _MAX_WARMUP_STEPS),
        weight_decay=0,
        bfloat16=bool(options.bfloat16),
        seed=options.seed,
    )
    initial_step = released_checkpoint.step if released_checkpoint else 0
    return LanguageModelRun(
        trainer=Trainer(task, config, directory, initial_step=initial_step),
        steps=steps,
        save_every=options.save_every,
        clip_count=max(split.training_clip_count - data.too_long_count, 0),
        skipped_count=data.too_long_count,
    )


def _apply_stored_defaults(
    options: LanguageModelOptions, record: FinetuneRecord | None
) -> LanguageModelOptions:
    """Take the options that were left to their defaults from the run that is being resumed."""
    if record is None:
        return options
    names = ["context", "depth", "learning_rate", "prompt_seconds"]
    if options.validation_corpus is None:
        names.append("validation_clips")
    return replace(
        options, **{name: getattr(record, name) for name in names if getattr(options, name) is None}
    )


def _build_record(
    base_model: PathLike,
    corpora: Sequence[Corpus],
    conversations: list[Any] | None,
    options: LanguageModelOptions,
) -> FinetuneRecord:
    kinds = options.kinds
    return FinetuneRecord(
        context=options.context or 0,
        prompt_seconds=options.prompt_seconds or 0.0,
        length_share=options.length_share,
        depth=options.depth or 0,
        base_model=Path(base_model).name,
        corpus_digest=compute_corpus_digest(corpora),
        learning_rate=options.learning_rate,
        global_speakers=options.global_speakers,
        layout=options.layout,
        lora_rank=options.lora_rank,
        tags=list(options.tags),
        kinds=dict(kinds) if isinstance(kinds, Mapping) else None if kinds is None else list(kinds),
        speakers=list(options.speakers),
        where=list(options.where),
        repeats=list(options.repeats),
        conversations_digest=compute_digest(repr(conversations)) if conversations else None,
        validation_clips=options.validation_clips or 0,
        seed=options.seed,
    )


def _check_resumable(
    directory: Path, stored_record: FinetuneRecord, record: FinetuneRecord
) -> ReleasedCheckpoint | None:
    """Raise `InputError` unless the run can resume. Return its checkpoint if 0.3.0 wrote that."""
    if stored_record.learning_rate is None:  # the earliest runs did not store one
        stored_record = msgspec.structs.replace(stored_record, learning_rate=record.learning_rate)
    check_same_settings(stored_record.to_dict(), record.to_dict(), directory)
    if (directory / STATE_FILE).exists():
        return None
    checkpoint = find_released_checkpoint(directory)
    if checkpoint is None and (directory / "config.json").exists():
        raise InputError(
            f"{directory} contains a finished model and no {STATE_FILE} to resume from: choose "
            "another output directory"
        )
    return checkpoint


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return has_native_bfloat16()


def _choose_context(context: int | None, backbone: Any) -> int:
    max_length = get_context_length(backbone.config)
    if context is None:
        return min(_DEFAULT_CONTEXT, max_length)
    if context > max_length:
        raise InputError(
            f"context ({context}) exceeds max_position_embeddings of {backbone.name_or_path} "
            f"({max_length})"
        )
    return context


def _choose_steps(
    options: LanguageModelOptions,
    steps_per_epoch: int,
    directory: Path,
    released_checkpoint: ReleasedCheckpoint | None,
) -> int:
    """Return the run's length. A resumed run keeps it, unless `steps` or `epochs` changes."""
    if options.steps is not None:
        return options.steps
    if released_checkpoint:
        if options.epochs is None:
            return released_checkpoint.steps
        return math.ceil(options.epochs * released_checkpoint.steps_per_epoch)
    stored_settings = read_run_settings(directory)
    if stored_settings and options.epochs in (None, stored_settings.get("epochs")):
        return int(stored_settings["steps"])
    if options.epochs is not None:
        return math.ceil(options.epochs * steps_per_epoch)
    return max(_DEFAULT_EPOCHS * steps_per_epoch, _MIN_DEFAULT_STEPS)


def _generate_sample(
    model: Any,
    prompter: Prompter,
    detokenizer: Detokenizer,
    text: str,
    options: LanguageModelOptions,
) -> AudioSample | None:
    """Speak `text` with the model as it is. Returns None if no event fits."""
    seconds = min(options.sample_seconds, prompter.seconds_left(options.context or 0, text))
    if seconds * prompter.vocabulary.rate < 1:
        return None
    autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=bool(options.bfloat16))
    with autocast, warnings.catch_warnings(action="ignore", category=TruncationWarning):
        (ids,) = model.generate(
            **prompter(text).to(model.device),
            **generation_options(prompter.vocabulary, max_seconds=seconds),
            do_sample=True,
            temperature=_SAMPLE_TEMPERATURE,
        )
    events = prompter.events(ids, allow_cut=True)
    return AudioSample(detokenizer.decode(events), detokenizer.sample_rate)
