"""`LanguageModelTask`: the training steps, validation and audio samples of a language model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from rubato_sdk.errors import RubatoError
from rubato_sdk.lm.collation import IGNORE_INDEX
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.lm.data import LanguageModelData
from rubato_sdk.training.lm.export import export_checkpoint
from rubato_sdk.training.lm.model import TrainableModel
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.run_record import FinetuneRecord
from rubato_sdk.training.task import (
    DEFAULT_GROUP,
    LEARNING_RATE_SCALE,
    AudioSample,
    Batch,
    Losses,
    OptimizerGroup,
    TrainingStep,
    TrainingTask,
    move_batch,
)

_OPTIMIZER_KEY = "optimizer"
logger = logging.getLogger(__name__)


class LanguageModelTask(TrainingTask):
    """Trains `trainable` on `data`. `generate_sample` returns the audio for TensorBoard."""

    # `FinetuneRecord` fixes what a resumed run must share. These alter only order and rounding.
    CHANGEABLE_SETTINGS = frozenset({"steps", "epochs", "warmup_steps", "bfloat16", "ranks"})

    def __init__(
        self,
        trainable: TrainableModel,
        data: LanguageModelData,
        options: LanguageModelOptions,
        record: FinetuneRecord,
        generate_sample: Callable[[], AudioSample | None] | None = None,
    ) -> None:
        settings = record.to_dict() | {
            "epochs": options.epochs,
            "base checksum": trainable.base_checksum,
        }
        super().__init__(trainable.module, settings)
        self._trainable = trainable
        self._data = data
        self._options = options
        self._record = record
        self._generate_sample = generate_sample
        self._completed_steps: int | None = None
        self.initial_optimizer_state: Mapping[str, Mapping[str, Tensor]] = {}
        """AdamW's state by parameter name, for a run that another trainer began."""

    def load_batch(self, batch_index: int) -> Batch:
        return self._data.load_batch(batch_index)

    def build_optimizers(self, config: TrainingConfig) -> dict[str, OptimizerGroup]:
        parameters = self._get_trained_parameters()
        names_by_scale: dict[float, list[str]] = {}
        for name in parameters:
            names_by_scale.setdefault(self._trainable.get_rate_scale(name), []).append(name)
        parameter_groups = [
            {"params": [parameters[name] for name in names], LEARNING_RATE_SCALE: scale}
            for scale, names in names_by_scale.items()
        ]
        optimizer = AdamW(
            parameter_groups, betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
        )
        ordered_names = [name for names in names_by_scale.values() for name in names]
        state = {
            index: self.initial_optimizer_state[name]
            for index, name in enumerate(ordered_names)
            if name in self.initial_optimizer_state
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.initial_optimizer_state = {}
        return {
            DEFAULT_GROUP: OptimizerGroup({_OPTIMIZER_KEY: optimizer}, config.compute_learning_rate)
        }

    def run_step(self, batch: Batch, step: TrainingStep) -> Losses:
        label_count = _count_labels(batch)
        # Every label has the same weight, on whichever rank it is.
        mean_label_count = step.context.average_tensor(label_count.float())
        micro_batches = list(_split_batch(batch, self._options.micro_batches))
        losses = []
        for micro_batch in micro_batches:
            weight = _count_labels(micro_batch) / mean_label_count
            loss = self._trainable.compute_loss(micro_batch) * weight
            losses.append(loss.detach())
            if micro_batch is micro_batches[-1]:
                step.update_parameters(DEFAULT_GROUP, loss)
            else:
                step.accumulate_gradients(DEFAULT_GROUP, loss)
        self._completed_steps = step.index + 1
        return {"loss": torch.stack(losses).sum()}

    def get_model_state(self) -> Mapping[str, Tensor]:
        return {name: weight.detach() for name, weight in self._get_trained_parameters().items()}

    def load_model_state(self, state: Mapping[str, Tensor]) -> None:
        if differing_names := state.keys() ^ self._get_trained_parameters().keys():
            raise RuntimeError(f"the parameter {min(differing_names)} is missing or unexpected")
        self.model.load_state_dict(state, strict=False)

    def export_model(self, directory: Path) -> None:
        def write_files(target_directory: Path) -> None:
            self._trainable.save(target_directory)
            self._data.prompter.text_tokenizer.save_pretrained(target_directory)

        self._record.write(directory)
        export_checkpoint(
            directory, write_files, self._completed_steps, self._options.keep_checkpoints
        )

    def evaluate_model(self) -> dict[str, float]:
        total_loss = 0.0
        label_count = 0
        for batch in self._data.iterate_validation_batches():
            device_batch = move_batch(batch, self._trainable.backbone.device)
            for micro_batch in _split_batch(device_batch, self._options.micro_batches):
                count = int(_count_labels(micro_batch))
                with self._open_autocast():
                    total_loss += count * float(self._trainable.compute_loss(micro_batch))
                label_count += count
        return {"held_out_loss": total_loss / label_count} if label_count else {}

    def generate_audio_samples(self) -> dict[str, AudioSample]:
        try:
            sample = self._generate_sample() if self._generate_sample else None
        except RubatoError as error:  # training does not depend on generation
            logger.warning("there is no audio sample, since %s", error)
            return {}
        return {} if sample is None else {"sample": sample}

    def _open_autocast(self) -> Any:
        device_type = self._trainable.backbone.device.type
        return torch.autocast(device_type, torch.bfloat16, enabled=bool(self._options.bfloat16))

    def _get_trained_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }


def _count_labels(batch: Batch) -> Tensor:
    return (batch["labels"][:, 1:] != IGNORE_INDEX).sum()


def _split_batch(batch: Batch, part_count: int) -> Iterator[Batch]:
    """Split the sequences of `batch` into at most `part_count` batches."""
    part_count = min(part_count, len(batch["labels"]))
    chunks = [tensor.tensor_split(part_count) for tensor in batch.values()]
    for tensors in zip(*chunks, strict=True):
        yield dict(zip(batch, tensors, strict=True))
