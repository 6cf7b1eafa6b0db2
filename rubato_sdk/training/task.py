"""`TrainingTask`: the model-specific interface that `Trainer` calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from rubato_sdk.arrays import Samples
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.distributed import DistributedContext

Batch = dict[str, Tensor]
Losses = dict[str, Tensor]
DEFAULT_GROUP = "model"
LEARNING_RATE_SCALE = "learning_rate_scale"
"""The optional key of an optimizer's parameter group that multiplies the scheduled rate."""


class AudioSample(NamedTuple):
    """Mono audio for TensorBoard."""

    audio: Samples
    sample_rate: int


@dataclass(frozen=True)
class OptimizerGroup:
    """The optimizers that one loss updates, with a shared schedule and gradient norm limit."""

    optimizers: Mapping[str, Optimizer]
    """Each optimizer by its key in the checkpoint, which must be unique within the task."""
    schedule: Callable[[int], float]
    """Maps the number of steps since `start_step` to the learning rate."""
    max_gradient_norm: float = 1.0
    start_step: int = 0
    """The index of the first step in which the group is active."""

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters of all the optimizers."""
        return [
            parameter
            for optimizer in self.optimizers.values()
            for parameter_group in optimizer.param_groups
            for parameter in parameter_group["params"]
        ]


class TrainingStep:
    """One step of a run, through which a task updates its optimizer groups."""

    def __init__(
        self, index: int, groups: Mapping[str, OptimizerGroup], context: DistributedContext
    ) -> None:
        self.index = index
        self.context = context
        self.gradient_norms: dict[str, Tensor] = {}
        self._groups = groups

    def is_active(self, group_name: str) -> bool:
        """Return whether the optimizer group `group_name` has reached its `start_step`."""
        return self.index >= self._groups[group_name].start_step

    def accumulate_gradients(
        self, group_name: str, loss: Tensor, retain_graph: bool = False
    ) -> None:
        """Add the gradients of `loss` to those that the group's next update applies."""
        group = self._groups[group_name]
        parameters = [parameter for parameter in group.parameters if parameter.requires_grad]
        with torch.autocast(self.context.device.type, enabled=False):
            torch.autograd.backward(loss, retain_graph=retain_graph, inputs=parameters)

    def update_parameters(self, group_name: str, loss: Tensor, retain_graph: bool = False) -> None:
        """Backpropagate `loss`, average the gradients over the ranks, clip them, and step.

        Only the parameters of `group_name` receive gradients. Set `retain_graph` if a later loss
        shares the autograd graph. Every rank must update the same groups in the same order. Raises
        `ValueError` if the group is not active.
        """
        group = self._groups[group_name]
        if not self.is_active(group_name):
            raise ValueError(
                f"the optimizer group {group_name!r} has start_step={group.start_step}, but the "
                f"step index is {self.index}"
            )
        parameters = [parameter for parameter in group.parameters if parameter.requires_grad]
        learning_rate = group.schedule(self.index - group.start_step)
        self.accumulate_gradients(group_name, loss, retain_graph)
        with torch.autocast(self.context.device.type, enabled=False):
            self.context.average_gradients(parameters)
            self.gradient_norms[group_name] = nn.utils.clip_grad_norm_(
                parameters, group.max_gradient_norm
            )
            for optimizer in group.optimizers.values():
                for parameter_group in optimizer.param_groups:
                    scale = parameter_group.get(LEARNING_RATE_SCALE, 1)
                    parameter_group["lr"] = learning_rate * scale
                optimizer.step()
                optimizer.zero_grad()
        torch.clear_autocast_cache()  # the cache has bfloat16 copies of the previous weights


class TrainingTask(ABC):
    """A model with its data, optimizers, losses, export and evaluation.

    The `state_dict` of `model` must contain all mutable state, including any discriminators and
    moving averages. `settings` must be equal for a run to resume; a None value matches a missing
    key, so a setting can be added without invalidating existing runs.

    By default, `model(batch)` returns the losses, and the one named "loss" is minimized.
    """

    CHANGEABLE_SETTINGS: ClassVar[frozenset[str]] = frozenset()
    """The settings, `TrainingConfig` fields or "ranks" that may differ when a run resumes."""

    def __init__(self, model: nn.Module, settings: Mapping[str, Any]) -> None:
        self.model = model
        self.settings = settings

    @abstractmethod
    def load_batch(self, batch_index: int) -> Batch:
        """Return a batch that depends only on `batch_index` and on torch's seeded generator."""

    def build_optimizers(self, config: TrainingConfig) -> dict[str, OptimizerGroup]:
        """Return the optimizer groups by name. `model` is already on its device."""
        return {DEFAULT_GROUP: build_default_optimizers(self.model, config)}

    def run_step(self, batch: Batch, step: TrainingStep) -> Losses:
        """Compute the losses of `batch` and update the parameters. Called under autocast.

        Returns the scalars to log. Their names may differ between steps, but not between ranks.
        """
        losses: Losses = self.model(batch)
        step.update_parameters(DEFAULT_GROUP, losses["loss"])
        return losses

    def get_model_state(self) -> Mapping[str, Tensor]:
        """Return the tensors to checkpoint. An override may omit frozen weights."""
        return self.model.state_dict()

    def load_model_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore the result of `get_model_state`. Raises `RuntimeError` if it does not match."""
        self.model.load_state_dict(state)

    @abstractmethod
    def export_model(self, directory: Path) -> None:
        """Write the inference files to `directory`. Called on the main rank at each checkpoint."""

    def evaluate_model(self) -> dict[str, float]:
        """Return held-out metrics. Called on the main rank, in eval mode, without gradients."""
        return {}

    def generate_audio_samples(self) -> dict[str, AudioSample]:
        """Return audio for TensorBoard, by tag. Called after `evaluate_model`, in the same mode."""
        return {}


def build_default_optimizers(model: nn.Module, config: TrainingConfig) -> OptimizerGroup:
    """Return AdamW, with weight decay only on matrices, and Muon if `config.muon` is true."""
    muon_parameters = []
    if config.muon:
        muon_parameters = [
            layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)
        ]
    muon_ids = set(map(id, muon_parameters))
    adamw_parameters = [weight for weight in model.parameters() if id(weight) not in muon_ids]
    matrices = [weight for weight in adamw_parameters if weight.ndim > 1]
    vectors = [weight for weight in adamw_parameters if weight.ndim <= 1]
    parameter_groups = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    optimizers: dict[str, Optimizer] = {
        "optimizer": AdamW(parameter_groups, betas=(0.9, 0.98), fused=True)
    }
    if muon_parameters:  # match AdamW's update RMS, so that one learning rate applies to both
        optimizers["muon"] = Muon(
            muon_parameters, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
    return OptimizerGroup(optimizers, config.compute_learning_rate)


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` with every tensor on `device`."""
    return {name: tensor.to(device) for name, tensor in batch.items()}
