"""Reads the checkpoints of release 0.3.0, which `transformers.Trainer` wrote."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rubato_sdk.errors import ModelError, get_first_line
from rubato_sdk.training.lm.export import find_checkpoint_directories


@dataclass(frozen=True)
class ReleasedCheckpoint:
    """A `checkpoint-STEP` directory, which loads as a model, and the progress of its run."""

    directory: Path
    step: int
    steps: int
    """The number of steps in the whole run."""
    steps_per_epoch: int

    def read_optimizer_state(self, model: nn.Module) -> dict[str, dict[str, Tensor]]:
        """Return AdamW's state by the parameter names of `model`, or raise `ModelError`."""
        trainer_class: Any = transformers.Trainer
        decay_names = set(trainer_class.get_decay_parameter_names(None, model))
        parameters = dict(model.named_parameters())
        # The state is indexed through two groups: the parameters with weight decay, then the rest.
        names = sorted(parameters, key=lambda name: name not in decay_names)
        path = self.directory / "optimizer.pt"
        try:
            stored_state = torch.load(path, "cpu", weights_only=True)["state"]
            state = {names[index]: values for index, values in stored_state.items()}
        except Exception as error:  # torch.load raises many exception types for a corrupt file
            raise ModelError(f"can't resume from {path}: {get_first_line(error)}") from error
        if any(state[name]["exp_avg"].shape != parameters[name].shape for name in state):
            raise ModelError(f"can't resume from {path}: it does not match the model")
        return state


def find_released_checkpoint(directory: Path) -> ReleasedCheckpoint | None:
    """Return the latest complete checkpoint of release 0.3.0 in `directory`, if there is one."""
    for step, path in sorted(find_checkpoint_directories(directory).items(), reverse=True):
        # The Trainer writes this file last. msgspec would reject the NaN that its logs may contain.
        with suppress(FileNotFoundError, ValueError):
            state = json.loads((path / "trainer_state.json").read_bytes())
            return ReleasedCheckpoint(path, step, state["max_steps"], round(step / state["epoch"]))
    return None
