"""`DepthHead`: predicts the tokens within one event, from one hidden state of a backbone.

The names of submodules and parameters are checkpoint keys.
"""

from __future__ import annotations

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DepthCache(defaultdict[int, list[Tensor]]):
    """The keys and values of one event's earlier token positions, by layer index."""

    def __init__(self) -> None:
        super().__init__(list)


class _DepthAttention(nn.Module):
    """Self-attention from one token position to itself and the event's earlier positions."""

    def __init__(self, hidden_size: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(hidden_size)
        self.query_key_value = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, layer_cache: list[Tensor]) -> Tensor:
        """Attend from `x` `[events, hidden_size]`, and append its keys and values to the cache."""
        projected = self.query_key_value(self.norm(x)).unflatten(-1, (3, self.head_count, -1))
        layer_cache.append(projected[:, 1:])
        keys, values = torch.stack(layer_cache, -2).unbind(1)
        attended = F.scaled_dot_product_attention(projected[:, 0, :, None], keys, values)
        output: Tensor = self.output(attended.flatten(1))
        return output


class DepthHead(nn.Module):
    """A causal transformer over an event's token positions, which runs one position at a time.

    Token position 0 has `duration_count` classes, and positions 1 to `depth` are the codes. If
    `advance_count` is not 0, position `depth + 1` has that many classes. With `head_count` 0 there
    is no attention, so the input alone must describe the event's earlier tokens.
    """

    def __init__(
        self,
        *,
        hidden_size: int,
        layer_count: int,
        depth: int,
        codebook_size: int,
        key_size: int,
        duration_count: int,
        advance_count: int = 0,
        head_count: int = 0,
    ) -> None:
        super().__init__()
        position_count = 1 + depth + (advance_count > 0)
        self.slots = nn.Parameter(0.3 * torch.randn(position_count, hidden_size))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(hidden_size),
                nn.Linear(hidden_size, 2 * hidden_size),
                nn.GELU(),
                nn.Linear(2 * hidden_size, hidden_size),
            )
            for _ in range(layer_count)
        )
        self.attentions = nn.ModuleList(
            _DepthAttention(hidden_size, head_count) for _ in range(layer_count) if head_count
        )
        self.norm = nn.LayerNorm(hidden_size)
        self.duration = nn.Linear(hidden_size, duration_count)
        if advance_count:
            self.advance = nn.Linear(hidden_size, advance_count)
        self.queries = nn.ModuleList(nn.Linear(hidden_size, key_size) for _ in range(depth))
        for parameter in self.queries.parameters():  # start from a uniform distribution
            nn.init.zeros_(parameter)
        self.code_bias = nn.Parameter(torch.zeros(depth, codebook_size))

    def forward(
        self,
        x: Tensor,
        token_position: int,
        code_keys: Tensor | nn.ParameterList,
        cache: DepthCache | None = None,
    ) -> Tensor:
        """Return the logits `[..., classes]` of the token at `token_position`.

        Args:
            x: The input at this position, `[..., hidden_size]`; `[events, hidden_size]` if the head
                has attention.
            token_position: The position in the event.
            code_keys: `[depth, codebook_size, key_size]`. A code's logit is the dot product of a
                query with its key.
            cache: Required for attention: one cache for all of the event's positions, in order.
        """
        x = x + self.slots[token_position]
        for layer_index, block in enumerate(self.blocks):
            if cache is not None:
                x = x + self.attentions[layer_index](x, cache[layer_index])
            x = x + block(x)
        x = self.norm(x)
        logits: Tensor
        if token_position == 0:
            logits = self.duration(x)
        elif token_position > len(self.queries):
            logits = self.advance(x)
        else:
            codebook = token_position - 1
            query = self.queries[codebook](x)
            logits = F.linear(query, code_keys[codebook], self.code_bias[codebook])
        return logits


def normalize_code_vectors(code_vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input embeddings and output keys of `[depth, codebook_size, code_size]` vectors.

    The embeddings have the same shape, and the keys have `code_size + 1` channels.
    """
    depth, _, code_size = code_vectors.shape
    centered_vectors = code_vectors - code_vectors.mean(1, keepdim=True)
    deviations = centered_vectors.std((1, 2), keepdim=True)
    # Codebooks after the first share one scale, so that their sum remains an RVQ reconstruction.
    residual_scale = deviations[1:].square().sum(0, keepdim=True).sqrt()
    embeddings = centered_vectors / torch.cat(
        [deviations[:1], residual_scale.expand(depth - 1, 1, 1)]
    )
    # With the squared norm appended, a dot product can express a squared distance.
    scaled_vectors = centered_vectors / deviations / code_size**0.25
    squared_norms = scaled_vectors.square().sum(-1, keepdim=True)
    keys = torch.cat(
        [scaled_vectors, (squared_norms - squared_norms.mean(1, keepdim=True)) / 2], -1
    )
    return embeddings, keys
