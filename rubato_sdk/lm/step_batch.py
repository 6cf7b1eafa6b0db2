"""Runs the steps of a transformers causal language model for a changing set of sequences."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rubato_sdk.arithmetic import split_into_batches
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.lm.kv_cache import BatchCache
from rubato_sdk.runtime.device import copy_to_device

with require_extra("lm"):
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_MAX_PREFILL_POSITIONS = 2048

RunModel = Callable[..., Tensor]
"""Maps ids `[batch, length, ...]` and the model's keyword arguments to `[batch, features]`."""


class StepBatch(ABC):
    """The model's state for each of a set of sequences. Call it in inference mode."""

    @abstractmethod
    def run_step(self, inputs: Mapping[Hashable, Tensor], run_model: RunModel) -> Tensor:
        """Advance the sequences in `inputs`, and return their `[batch, features]` in its order.

        A new key's input is its prompt, `[length, ...]`, and a later input is `[1, ...]`. The other
        sequences keep their state.
        """

    @abstractmethod
    def remove_sequence(self, key: Hashable) -> None:
        """Free the state of `key`, if it has any."""


class SharedStepBatch(StepBatch):
    """Runs one forward pass for all sequences."""

    def __init__(self) -> None:
        self._cache = BatchCache()

    def run_step(self, inputs: Mapping[Hashable, Tensor], run_model: RunModel) -> Tensor:
        outputs: dict[Hashable, Tensor] = {}
        if running_keys := [key for key in inputs if key in self._cache]:
            keys, arguments = self._cache.begin_step(running_keys)
            features = run_model(torch.stack([inputs[key] for key in keys]), **arguments)
            self._cache.end_step()
            outputs.update(zip(keys, features, strict=True))
        new_keys = [key for key in inputs if key not in outputs]
        new_keys.sort(key=lambda key: len(inputs[key]))
        lengths = np.array([len(inputs[key]) for key in new_keys], np.int64)
        for span in split_into_batches(lengths, _MAX_PREFILL_POSITIONS, len(lengths)):
            features = self._prefill({key: inputs[key] for key in new_keys[span]}, run_model)
            outputs.update(zip(new_keys[span], features, strict=True))
        return torch.stack([outputs[key] for key in inputs])

    def remove_sequence(self, key: Hashable) -> None:
        self._cache.remove_sequence(key)

    def _prefill(self, prompts: Mapping[Hashable, Tensor], run_model: RunModel) -> Tensor:
        ids = pad_sequence(list(prompts.values()), batch_first=True, padding_side="left")
        starts = [ids.shape[1] - len(prompt) for prompt in prompts.values()]
        positions = copy_to_device(np.arange(ids.shape[1]) - np.array(starts)[:, None], ids.device)
        cache = DynamicCache()  # with no config, it keeps the positions outside a sliding window
        features = run_model(
            ids, cache=cache, attention_mask=positions >= 0, position_ids=positions.clamp_min(0)
        )
        tensors = [tensor for keys, values, _ in cache for tensor in (keys, values)]
        for row, (key, start) in enumerate(zip(prompts, starts, strict=True)):
            self._cache.add_sequence(key, [tensor[row, :, start:] for tensor in tensors])
        return features


class SequentialStepBatch(StepBatch):
    """Runs one forward pass for each sequence, with transformers' own cache for the model."""

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._accepts_position_ids = _has_parameter(model, "position_ids")
        self._caches: dict[Hashable, DynamicCache] = {}
        self._lengths: dict[Hashable, int] = {}

    def run_step(self, inputs: Mapping[Hashable, Tensor], run_model: RunModel) -> Tensor:
        outputs = []
        for key, ids in inputs.items():
            if key not in self._caches:
                self._caches[key] = DynamicCache(config=self._config)
            start = self._lengths.get(key, 0)
            end = self._lengths[key] = start + len(ids)
            arguments: dict[str, Any] = {"cache": self._caches[key]}
            if self._accepts_position_ids:
                arguments["position_ids"] = torch.arange(start, end, device=ids.device)[None]
            outputs.append(run_model(ids[None], **arguments))
        return torch.cat(outputs)

    def remove_sequence(self, key: Hashable) -> None:
        self._caches.pop(key, None)
        self._lengths.pop(key, None)


def create_step_batch(model: Any) -> StepBatch:
    """Return an empty batch for a causal language model.

    Raises:
        InputError: If `model` does not use transformers' cache, or its training mode disables it.
    """
    if model.training and model.is_activation_checkpointing:
        raise InputError("gradient checkpointing disables the KV cache: call model.eval() first")
    return SharedStepBatch() if can_share_steps(model) else SequentialStepBatch(model)


def can_share_steps(model: Any) -> bool:
    """Return whether `model`'s state is only keys and values, at positions that it is given.

    Raises:
        InputError: If `model` does not use transformers' cache.
    """
    model = _unwrap_adapter(model)
    if not (_has_parameter(model, "cache") and model._supports_default_dynamic_cache()):
        raise InputError(
            f"{type(model).__name__} does not use transformers' DynamicCache, which batched speech "
            "generation requires: choose another base model"
        )
    layer_types = {type(layer) for layer in DynamicCache(config=model.config).layers}
    return layer_types <= {DynamicLayer, DynamicSlidingWindowLayer} and _has_parameter(
        model, "position_ids"
    )


def _has_parameter(model: Any, name: str) -> bool:
    return name in inspect.signature(_unwrap_adapter(model).forward).parameters


def _unwrap_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
