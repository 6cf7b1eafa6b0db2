"""Samples tokens with one random generator for each sequence, so batching changes no result.

Random numbers are drawn on the host, and so are the same on every device.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.runtime.device import copy_to_device
from rubato_sdk.validation import validate_float, validate_int


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """How a language model's tokens are sampled. Raises `InputError` if a value is out of range."""

    temperature: float = 0.7
    top_k: int = 50
    """The number of most likely tokens that are kept: 1 is greedy, and 0 keeps all."""
    top_p: float = 1.0
    """The probability mass that is kept, after `top_k`."""

    def __post_init__(self) -> None:
        validate_float(self.temperature, "temperature", 1e-3, 100)
        object.__setattr__(self, "top_k", validate_int(self.top_k, "top_k", 0, 1 << 30))
        validate_float(self.top_p, "top_p", 0, 1)


def draw_quantiles(
    generators: Sequence[np.random.Generator], count: int, device: torch.device
) -> Tensor:
    """Return `[batch, count]` values in (0, 1], each row from its sequence's generator.

    One call can serve all the tokens of a step, with one copy to `device`.
    """
    values = np.stack([generator.random(count, np.float32) for generator in generators])
    return copy_to_device(1 - values, device)


def sample_categorical(logits: Tensor, quantiles: Tensor) -> Tensor:
    """Sample `[batch]` from `logits` `[batch, classes]`, by inverting the CDF.

    `quantiles` `[batch]` is a column of `draw_quantiles`. No quantile is 0, so a class with
    probability 0 is never selected.
    """
    cumulative_probabilities = logits.softmax(-1, torch.float32).cumsum(-1)
    thresholds = quantiles[:, None] * cumulative_probabilities[:, -1:]
    return (cumulative_probabilities < thresholds).sum(-1)


def sample_tokens(
    logits: Tensor, quantiles: Tensor, settings: SamplingSettings, bias: Tensor | None = None
) -> Tensor:
    """Sample as `sample_categorical` does, under `settings`.

    `bias` `[batch, classes]` is a log-likelihood, so the temperature does not scale it.
    """
    logits = logits.float() / settings.temperature
    if bias is not None:
        logits = logits + bias
    class_count = logits.shape[1]
    kept_count = min(settings.top_k or class_count, class_count)
    if kept_count == class_count and settings.top_p == 1:
        return sample_categorical(logits, quantiles)
    logits, classes = logits.topk(kept_count)
    if settings.top_p < 1:
        is_removed = logits.softmax(-1).cumsum(-1)[:, :-1] >= settings.top_p
        logits[:, 1:].masked_fill_(is_removed, -torch.inf)
    return classes.gather(1, sample_categorical(logits, quantiles)[:, None])[:, 0]
