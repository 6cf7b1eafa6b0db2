"""The training loop: seeding, data parallelism, checkpoints, resuming and logging."""

from __future__ import annotations

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim import Optimizer

from rubato_sdk.errors import InputError, ModelError, get_first_line, require_extra
from rubato_sdk.io.files import PathLike, open_atomic_path
from rubato_sdk.io.records import Record, check_same_settings
from rubato_sdk.training.config import StepCallback, TrainingConfig
from rubato_sdk.training.distributed import initialize_distributed
from rubato_sdk.training.interruption import StopRequest, watch_stop_request
from rubato_sdk.training.task import TrainingStep, TrainingTask, move_batch
from rubato_sdk.validation import validate_int

with require_extra("train"):
    from torch.utils.tensorboard import SummaryWriter

STATE_FILE = "training.pt"
DATA_CACHE_FILE = "prepared.npz"
LOG_DIRECTORY = "curves"


class _StateRecord(Record, frozen=True):
    """`training.pt` also has the key "model", and one key for each optimizer."""

    FORMAT: ClassVar[str] = "rubato-training"

    identity: dict[str, Any]
    step: int


_RESERVED_KEYS = ("format", "version", "identity", "step", "model")


def validate_run_directory(directory: PathLike) -> None:
    """Raise `InputError` if a new run in `directory` could overwrite unrelated files."""
    if Path(directory).is_file():
        raise InputError(f"the output {directory} is a file, not a directory")
    if Path(directory, STATE_FILE).exists():
        return
    for path in Path(directory).glob("[!.]*"):
        if path.name not in (LOG_DIRECTORY, DATA_CACHE_FILE):
            raise InputError(
                f"{directory} is not empty and has no {STATE_FILE} to resume from: choose another "
                "output directory"
            )


def read_run_settings(directory: PathLike) -> dict[str, Any] | None:
    """Return the settings of the run in `directory`, or None if it has no checkpoint.

    Raises `ModelError` if the checkpoint is corrupt.
    """
    path = Path(directory, STATE_FILE)
    return _read_state(path, mmap=True)[0].identity if path.exists() else None


class Trainer:
    """Runs `task` in `directory`, and resumes from the checkpoint there if one exists.

    Each step seeds torch from `config.seed` and its batch index, so a resumed run reproduces an
    uninterrupted one exactly. Under `torchrun`, each rank loads different batches.

    A caller that has validated `directory` itself passes `initial_step`: the number of steps that
    `task` has already completed, which applies if there is no checkpoint.

    Raises `InputError` if the checkpoint has other settings, and `ModelError` if it is corrupt.
    """

    def __init__(
        self,
        task: TrainingTask,
        config: TrainingConfig,
        directory: PathLike,
        *,
        initial_step: int | None = None,
    ) -> None:
        if initial_step is None:
            validate_run_directory(directory)
        self.context = initialize_distributed()
        self.completed_steps = initial_step or 0
        self._task = task
        self._config = config
        self._directory = Path(directory)
        self._settings = {**task.settings, **asdict(config), "ranks": self.context.world_size}
        self._model = task.model.to(self.context.device)
        self._groups = task.build_optimizers(config)
        self._optimizers: dict[str, Optimizer] = {}
        for group in self._groups.values():
            for key, optimizer in group.optimizers.items():
                if key in _RESERVED_KEYS:
                    raise ValueError(f"the optimizer key {key!r} is reserved")
                if key in self._optimizers:
                    raise ValueError(f"the optimizer key {key!r} is already in use")
                self._optimizers[key] = optimizer
        self._persistent_keys = set(self._model.state_dict())
        if (self._directory / STATE_FILE).exists():
            self._load_checkpoint()

    def run(
        self,
        *,
        minutes: float = math.inf,
        save_every: int = 200,
        on_step: StepCallback | None = None,
    ) -> dict[str, float]:
        """Train until the last step or for `minutes`, and return the final held-out scores.

        The main rank saves, exports and evaluates every `save_every` steps and at the end, even if
        no step remained. A `StopRequest` on any rank ends the run early, with a checkpoint. Only
        the main rank calls `on_step` and returns scores. Raises `InputError` if a loss or a
        gradient is not finite; the last checkpoint is then unchanged.
        """
        validate_int(save_every, "save_every", 1, 1 << 40)
        deadline = time.monotonic() + 60 * minutes
        if self.completed_steps >= self._config.steps:
            if not self.context.is_main:
                return {}
            self._export_model()
            return self._evaluate_model(writer=None)
        self.context.broadcast_tensors(self._model.parameters())
        writer: Any = None
        if self.context.is_main:
            # purge_step discards the points that an interrupted run logged after its checkpoint.
            writer = SummaryWriter(
                self._directory / LOG_DIRECTORY, purge_step=self.completed_steps + 1
            )
        with watch_stop_request() as stop_request:
            try:
                scores = self._run_steps(writer, deadline, stop_request, save_every, on_step)
            finally:
                self._model.eval()
                if writer is not None:
                    writer.close()
            self.context.wait_for_all_ranks()  # so that every rank can now read the checkpoint
        return scores

    def _run_steps(
        self,
        writer: Any,
        deadline: float,
        stop_request: StopRequest,
        save_every: int,
        on_step: StepCallback | None,
    ) -> dict[str, float]:
        scores: dict[str, float] = {}
        should_stop = False
        while not should_stop:
            metrics, should_stop = self._run_step(deadline, stop_request)
            should_stop = should_stop or self.completed_steps == self._config.steps
            if not self.context.is_main:
                continue
            self._log_metrics(writer, metrics)
            if should_stop or self.completed_steps % save_every == 0:
                writer.flush()
                self._save_checkpoint()
                self._export_model()
                # torchrun and job schedulers kill a process soon after they signal it.
                scores = {} if stop_request.is_requested else self._evaluate_model(writer)
                metrics |= scores
            if on_step:
                on_step(self.completed_steps, metrics)
        return scores

    def _run_step(
        self, deadline: float, stop_request: StopRequest
    ) -> tuple[dict[str, float], bool]:
        """Return the losses averaged over the ranks, and whether any rank must stop."""
        context = self.context
        if not self._model.training:
            self._model.train()
        if context.world_size > 1:  # only the main rank's buffers are checkpointed
            buffers = self._model.named_buffers()
            context.broadcast_tensors(
                buffer for key, buffer in buffers if key in self._persistent_keys
            )
        batch_index = self.completed_steps * context.world_size + context.rank
        seed_sequence = np.random.SeedSequence([self._config.seed, batch_index])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        batch = move_batch(self._task.load_batch(batch_index), context.device)
        step = TrainingStep(self.completed_steps, self._groups, context)
        with torch.autocast(context.device.type, torch.bfloat16, enabled=self._config.bfloat16):
            losses = self._task.run_step(batch, step)

        scalars = losses | {
            f"{name}_gradient_norm": norm for name, norm in step.gradient_norms.items()
        }
        stop_flag = torch.tensor(float(stop_request.is_requested or time.monotonic() > deadline))
        stacked_scalars = torch.stack(
            [value.detach().to(context.device).float() for value in (*scalars.values(), stop_flag)]
        )
        *mean_values, stopping_fraction = context.average_tensor(stacked_scalars).tolist()
        averages = dict(zip(scalars, mean_values, strict=True))
        for name, value in averages.items():
            if not math.isfinite(value):
                raise InputError(
                    f"training diverged at step {self.completed_steps + 1} ({name} is {value}): "
                    f"use a learning rate below {self._config.learning_rate:g}"
                )
        self.completed_steps += 1
        return {name: averages[name] for name in losses}, stopping_fraction > 0

    def _log_metrics(self, writer: Any, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, self.completed_steps)

    @torch.no_grad()
    def _export_model(self) -> None:
        self._model.eval()
        self._task.export_model(self._directory)

    @torch.no_grad()
    def _evaluate_model(self, writer: Any) -> dict[str, float]:
        """Return the held-out scores. If `writer` is not None, log them with the audio samples."""
        scores = self._task.evaluate_model()
        if writer is not None:
            self._log_metrics(writer, scores)
            for tag, (audio, sample_rate) in self._task.generate_audio_samples().items():
                writer.add_audio(tag, audio.clip(-1, 1), self.completed_steps, sample_rate)
        return scores

    def _save_checkpoint(self) -> None:
        state = _StateRecord(identity={}, step=self.completed_steps).to_dict()
        state["identity"] = self._settings
        state["model"] = self._task.get_model_state()
        state |= {key: optimizer.state_dict() for key, optimizer in self._optimizers.items()}
        with open_atomic_path(self._directory / STATE_FILE) as temporary_path:
            torch.save(state, temporary_path)

    def _load_checkpoint(self) -> None:
        path = self._directory / STATE_FILE
        record, state = _read_state(path, mmap=False)
        stored_settings = {"muon": False} | record.identity  # release 0.2.0 did not store `muon`
        fixed_settings = {
            name: value
            for name, value in self._settings.items()
            if name not in self._task.CHANGEABLE_SETTINGS
        }
        check_same_settings(stored_settings, fixed_settings, self._directory)
        try:
            self._task.load_model_state(state["model"])
            for key, optimizer in self._optimizers.items():
                optimizer.load_state_dict(state[key])
        except (KeyError, RuntimeError, ValueError) as error:
            raise ModelError(
                f"{path} does not match the model or its optimizers: {get_first_line(error)}"
            ) from error
        self.completed_steps = record.step


def _read_state(path: Path, mmap: bool) -> tuple[_StateRecord, dict[str, Any]]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # torch.load raises many exception types for a corrupt file
        raise ModelError(f"can't resume from {path}: {get_first_line(error)}") from error
    return _StateRecord.from_dict(state, path), state
