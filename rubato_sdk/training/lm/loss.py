"""The cross-entropy of a flat model, without its `[positions, vocabulary]` logits.

Each token position of an event has its own range of ids, so the loss of a speech token is exactly

    -log P(token | range) - log P(range)

The first term needs only the range's logits, about 3% of them. The second, which teaches the model
to stay in the range, needs them all. Training estimates it from a random subset of the positions,
so the loss and its gradient are unbiased.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.lm.collation import IGNORE_INDEX
from rubato_sdk.lm.token_rows import split_output_rows
from rubato_sdk.tokens.vocabulary import Vocabulary

_POSITIONS_PER_SAMPLE = 16
_MIN_SAMPLE_COUNT = 32
_POSITIONS_PER_CHUNK = 256


class FlatLoss:
    """Computes the mean loss over the labelled positions of a batch from `TrainingRows`.

    In eval mode it equals `model(**batch).loss`; in training mode its expectation does.

    Args:
        model: An extended causal language model, with or without adapters.
        vocabulary: Its speech vocabulary.
    """

    def __init__(self, model: Any, vocabulary: Vocabulary) -> None:
        self._model = model
        # The end marker precedes the first range, and is an alternative to that range's ids.
        self._range_edges: list[int] = [vocabulary.end_id, *vocabulary.slot_edges[1:].tolist()]
        self._has_linear_logits = _has_linear_logits(model)

    def __call__(self, input_ids: Tensor, labels: Tensor, **arguments: Any) -> Tensor:
        """Return the loss. `labels` is `[batch, length]`, and `arguments` go to the model."""
        next_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        is_labelled = next_labels != IGNORE_INDEX
        targets = next_labels[is_labelled]
        if not self._has_linear_logits:
            logits = self._run_model(lambda states: states[is_labelled][None], input_ids, arguments)
            return F.cross_entropy(logits[0].float(), targets)

        captured_states = []

        def capture_states(states: Tensor) -> Tensor:
            captured_states.append(states[is_labelled])
            return states[:, :0]

        self._run_model(capture_states, input_ids, arguments)
        sum_losses = self._estimate_total_loss if self._model.training else self._compute_total_loss
        return sum_losses(captured_states[0], targets) / len(targets)

    def _run_model(
        self, select_states: Callable[[Tensor], Tensor], input_ids: Tensor, arguments: Any
    ) -> Tensor:
        """Return the logits of the hidden states that `select_states` passes to the head."""
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: select_states(inputs[0])):
            logits: Tensor = self._model(input_ids=input_ids, **arguments).logits
        return logits

    def _estimate_total_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Estimate the summed loss of `states` `[count, hidden_size]` and `targets` `[count]`."""
        edges = torch.tensor(self._range_edges, device=targets.device)
        # Bucket 0 has the ids before the ranges, and the last bucket those after them.
        buckets = torch.bucketize(targets, edges, right=True)
        is_speech = (buckets > 0) & (buckets < len(edges))
        speech_indices = is_speech.nonzero()[:, 0]
        text_indices = (~is_speech).nonzero()[:, 0]
        sample_count = max(len(speech_indices) // _POSITIONS_PER_SAMPLE, _MIN_SAMPLE_COUNT)
        sample_indices = speech_indices[torch.randperm(len(speech_indices))[:sample_count]]

        head = self._model.get_output_embeddings()
        logits = head(states[torch.cat([text_indices, sample_indices])]).float()
        text_logits, sample_logits = logits.split_with_sizes(
            [len(text_indices), len(sample_indices)]
        )
        text_loss = F.cross_entropy(text_logits, targets[text_indices], reduction="sum")
        ids = torch.arange(logits.shape[1], device=logits.device)
        is_outside = torch.bucketize(ids, edges, right=True) != buckets[sample_indices, None]
        range_logits = sample_logits.masked_fill(is_outside, -torch.inf)
        range_loss = (sample_logits.logsumexp(1) - range_logits.logsumexp(1)).sum()
        range_loss = range_loss * len(speech_indices) / max(len(sample_indices), 1)
        loss: Tensor = text_loss + range_loss + self._sum_losses_in_ranges(states, targets, buckets)
        return loss

    def _sum_losses_in_ranges(self, states: Tensor, targets: Tensor, buckets: Tensor) -> Tensor:
        """Return the sum of `-log P(token | range)` over the speech tokens in `targets`."""
        edges = self._range_edges
        order = buckets.argsort(stable=True)
        counts = buckets.bincount(minlength=len(edges) + 1).tolist()
        losses = [
            F.cross_entropy(
                F.linear(range_states, *rows).float(), range_targets - start, reduction="sum"
            )
            for range_states, range_targets, rows, start in zip(
                states[order].split_with_sizes(counts)[1:-1],
                targets[order].split_with_sizes(counts)[1:-1],
                split_output_rows(self._model, edges),
                edges[:-1],
                strict=True,
            )
        ]
        return torch.stack(losses).sum()

    def _compute_total_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the exact summed loss. Without gradients, memory holds one chunk of logits."""
        head = self._model.get_output_embeddings()
        losses = [
            F.cross_entropy(head(chunk_states).float(), chunk_targets, reduction="sum")
            for chunk_states, chunk_targets in zip(
                torch.split(states, _POSITIONS_PER_CHUNK),
                torch.split(targets, _POSITIONS_PER_CHUNK),
                strict=True,
            )
        ]
        return torch.stack(losses).sum()


@torch.no_grad()
def _has_linear_logits(model: Any) -> bool:
    """Return whether `model` returns its output layer's logits without scaling or capping them."""
    outputs = []
    head = model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        logits = model(torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
    return len(outputs) == 1 and torch.equal(outputs[0].float(), logits.float())
