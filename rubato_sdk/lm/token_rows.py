"""Applies PEFT's trainable token rows without copying the table.

PEFT builds the whole merged table in each call, and its whole gradient in each backward pass. With
tens of thousands of speech rows, that is over a quarter of a small model's step on a CPU.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class OutputRows(NamedTuple):
    """Consecutive rows of an output layer."""

    weight: Tensor
    bias: Tensor | None


def bypass_table_copies(model: Any) -> None:
    """Replace the forward pass of the token adapters of `model` with an equal, faster one."""
    for layer, apply_rows in (
        (model.get_input_embeddings(), _embed_ids),
        (model.get_output_embeddings(), _compute_logits),
    ):
        adapter = layer.token_adapter
        (token_ids,) = adapter.token_indices.values()
        adapter.register_buffer("row_ids", torch.tensor(token_ids), persistent=False)
        adapter.forward = partial(apply_rows, adapter)


def get_output_bias(model: Any) -> Tensor | None:
    """Return the bias of `model`'s output layer, which PEFT's wrapper does not expose."""
    layer = model.get_output_embeddings()
    bias: Tensor | None = getattr(layer, "original_module", layer).bias
    return bias


def split_output_rows(model: Any, edges: list[int]) -> list[OutputRows]:
    """Return the output layer's rows between consecutive `edges`, which must all be trainable."""
    layer = model.get_output_embeddings()
    bias = get_output_bias(model)
    if hasattr(layer, "token_adapter"):
        weight = _get_trained_rows(layer.token_adapter)
        (token_ids,) = layer.token_adapter.token_indices.values()
        first_row = token_ids.index(edges[0])
    else:
        weight = layer.weight
        first_row = edges[0]
    sizes = [end - start for start, end in pairwise(edges)]
    # A split has one gradient of the table's size; each slice would have its own.
    weights = weight.split([first_row, *sizes, len(weight) - first_row - sum(sizes)])[1:-1]
    return [
        OutputRows(rows, None if bias is None else bias[start:end])
        for rows, (start, end) in zip(weights, pairwise(edges), strict=True)
    ]


def _get_trained_rows(adapter: Any) -> Any:
    (rows,) = adapter.trainable_tokens_delta.values()
    return rows


def _embed_ids(adapter: Any, ids: Tensor) -> Tensor:
    embeddings = adapter.base_layer(ids)
    row_indices = torch.searchsorted(adapter.row_ids, ids.contiguous())
    row_indices = row_indices.clamp_max(len(adapter.row_ids) - 1)
    rows = F.embedding(row_indices, _get_trained_rows(adapter))
    rows = rows * getattr(adapter.base_layer, "embed_scale", 1)
    is_trained = adapter.row_ids[row_indices] == ids
    return torch.where(is_trained[..., None], rows.to(embeddings.dtype), embeddings)


def _compute_logits(adapter: Any, states: Tensor) -> Tensor:
    logits: Tensor = adapter.base_layer(states)
    bias = adapter.base_layer.bias
    row_logits = F.linear(
        states,
        _get_trained_rows(adapter).to(states.dtype),
        None if bias is None else bias[adapter.row_ids],
    )
    return logits.index_copy(-1, adapter.row_ids, row_logits)
