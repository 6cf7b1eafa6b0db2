"""Trains a voice on a corpus with transcripts."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.io.files import PathLike
from rubato_sdk.tokens.text_tokenizer import load_text_tokenizer
from rubato_sdk.training.config import StepCallback, TrainingConfig, TrainingResult
from rubato_sdk.training.task import Batch, TrainingTask, move_batch
from rubato_sdk.training.trainer import Trainer, read_run_settings, validate_run_directory
from rubato_sdk.training.tts.data import (
    BucketSampler,
    VoiceData,
    collate_examples,
    prepare_voice_data,
)
from rubato_sdk.tts.event_backend import load_event_backend, save_voice
from rubato_sdk.tts.model import EventModel, EventModelConfig
from rubato_sdk.tts.voice_directory import BUNDLED_VOICE
from rubato_sdk.validation import validate_int, validate_positive

with require_extra("train"):
    import sentencepiece

_CLIPS_PER_HELD_OUT_CLIP = 100
_MAX_HELD_OUT_COUNT = 128
_NORMALIZATION_SETTING = "text_normalization"


class VoiceTask(TrainingTask):
    """Trains an `EventModel` on `data`, of which the last 1%, up to 128 clips, is held out.

    The model is `initial_model`, or else a new one with the `EventModelConfig` fields in `sizes`.
    The exported voice's natural duration is `stretch` times the corpus's. A resumed run may change
    `stretch`.
    """

    def __init__(
        self,
        data: VoiceData,
        *,
        batch_events: int,
        seed: int,
        stretch: float = 1.0,
        sizes: Mapping[str, Any] = {},
        initial_model: EventModel | None = None,
    ) -> None:
        model = _build_model(data, sizes, seed) if initial_model is None else initial_model
        durations_and_codes = torch.cat(data.targets)[:, :-1].contiguous()
        checksum = zlib.crc32(durations_and_codes.numpy().data)
        settings = asdict(model.sizes) | {
            "corpus": zlib.crc32(torch.cat(data.text_ids).numpy().data, checksum),
            "batch_events": batch_events,
            "start": None,
            _NORMALIZATION_SETTING: True if data.is_text_normalized else None,
        }
        if initial_model is not None:
            settings["start"] = zlib.crc32(model.text.embedding.weight.detach().cpu().numpy().data)
        super().__init__(model, settings)
        self._event_model = model
        self._data = data
        self._speaking_rate = sum(map(len, data.text_ids)) / sum(map(len, data.targets)) / stretch
        held_out_count = min(len(data.text_ids) // _CLIPS_PER_HELD_OUT_CLIP, _MAX_HELD_OUT_COUNT)
        self.training_clip_count = len(data.text_ids) - held_out_count
        training_slice = slice(self.training_clip_count)
        self._sampler = BucketSampler(
            data.text_ids[training_slice], data.targets[training_slice], batch_events, seed
        )

    def load_batch(self, batch_index: int) -> Batch:
        return self._sampler.sample_batch(batch_index)

    def export_model(self, directory: Path) -> None:
        data = self._data
        save_voice(
            directory, self._event_model, data.text_model, self._speaking_rate, data.vocabulary
        )

    def evaluate_model(self) -> dict[str, float]:
        text_ids = self._data.text_ids[self.training_clip_count :]
        targets = self._data.targets[self.training_clip_count :]
        if not text_ids:
            return {}
        batch = collate_examples(text_ids, targets, torch.zeros(len(text_ids), dtype=torch.bool))
        losses = self._event_model(move_batch(batch, self._event_model.device))
        return {f"held_out_{name}": float(loss) for name, loss in losses.items()}


def _build_model(data: VoiceData, sizes: Mapping[str, Any], seed: int) -> EventModel:
    text_token_count = len(sentencepiece.SentencePieceProcessor(model_proto=data.text_model))
    model_config = EventModelConfig(
        text_tokens=text_token_count, max_duration=data.vocabulary.codec.max_duration, **sizes
    )
    torch.manual_seed(seed)
    return EventModel(model_config, data.code_vectors)


def train_voice(
    corpus: PathLike,
    output_directory: PathLike,
    config: TrainingConfig,
    *,
    depth: int | None = None,
    text_tokenizer: PathLike | None = None,
    start_from: PathLike | None = None,
    sizes: Mapping[str, Any] = {},
    batch_events: int = 1000,
    stretch: float = 1.0,
    minutes: float = math.inf,
    save_every: int = 200,
    on_step: StepCallback | None = None,
) -> TrainingResult:
    """Train or resume a voice in `output_directory`, with `corpus` in memory.

    `depth` defaults to the corpus's. `text_tokenizer` is a SentencePiece model of phonemes.
    `start_from` is "shipped" or a voice directory, which supplies the initial weights, `depth`,
    `sizes` and `text_tokenizer`. Each rank's batch has about `batch_events` events. `VoiceTask`
    describes `sizes` and `stretch`, and `Trainer.run` the other arguments.

    Returns the step and clip counts, and the held-out scores. Raises `InputError` for unusable data
    or settings, and `ModelError` if `start_from` or the checkpoint can't be loaded.
    """
    batch_events = validate_int(batch_events, "batch_events", 1, 1 << 30)
    stretch = validate_positive(stretch, "stretch")
    validate_run_directory(output_directory)
    initial_model = None
    text_model = None
    if start_from is not None:
        if depth or text_tokenizer or sizes:
            raise InputError(
                "start_from determines the depth, the model sizes and the text tokenizer, so omit "
                f"them; got depth={depth}, sizes={dict(sizes)} and text_tokenizer={text_tokenizer}"
            )
        directory = BUNDLED_VOICE if start_from == "shipped" else start_from
        backend, _ = load_event_backend(directory, device="cpu")
        vocabulary = backend.vocabulary
        vocabulary.codec.check_same(Corpus(corpus).vocabulary.codec, "the corpus's events")
        initial_model = backend.model
        text_model = backend.text_model
        depth = vocabulary.depth
    elif text_tokenizer:
        text_model = load_text_tokenizer(text_tokenizer).serialized_model_proto()

    # A run from release 0.3.0 or earlier must resume on the unnormalized text that it began with.
    stored_settings = read_run_settings(output_directory)
    normalize = stored_settings is None or bool(stored_settings.get(_NORMALIZATION_SETTING))
    data = prepare_voice_data(corpus, depth, text_model, normalize=normalize)
    task = VoiceTask(
        data,
        batch_events=batch_events,
        seed=config.seed,
        stretch=stretch,
        sizes=sizes,
        initial_model=initial_model,
    )
    trainer = Trainer(task, config, output_directory)
    scores = trainer.run(minutes=minutes, save_every=save_every, on_step=on_step)
    return TrainingResult(
        step=trainer.completed_steps,
        steps=config.steps,
        clips=task.training_clip_count,
        left_out=data.skipped_count,
        scores=scores,
    )
