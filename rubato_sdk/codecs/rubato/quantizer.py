"""RubatoCodec's quantizer: finite scalar quantization (FSQ), then an RVQ with cosine codebooks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.codecs.rubato.config import DecoderConfig
from rubato_sdk.events import OMITTED
from rubato_sdk.nn.conv import CausalConv1d
from rubato_sdk.runtime.optimization import InferenceOptimizable

_FSQ_LEVELS = 8
_FSQ_DIMENSIONS = 4
_FSQ_BOUND = 1.001 * (_FSQ_LEVELS - 1) / 2
_CODEBOOK_SIZE = _FSQ_LEVELS**_FSQ_DIMENSIONS
_COMMITMENT_WEIGHT = 0.25
_SEARCH_CHUNK_LENGTH = 4096  # bounds the matrix of cosine similarities
_ARGMAX_GROUP_SIZE = 64


class QuantizerOutput(NamedTuple):
    """The result of `RubatoQuantizer.forward`."""

    codes: Tensor
    """`[batch, K, depth]`."""
    latents: Tensor
    """`[batch, K, latent]`, the sum over the codebooks."""
    first_latents: Tensor
    """`[batch, K, latent]`, from the first codebook alone."""
    losses: Tensor
    """`[depth]`. The first codebook's is 0."""


def compute_fsq_codes(projected: Tensor) -> Tensor:
    """Map `[..., 4]` to the first codebook's codes."""
    digits = _bound_to_levels(projected).round().long() + _FSQ_LEVELS // 2
    return (digits * _compute_radix_powers(projected.device)).sum(-1)


def _bound_to_levels(projected: Tensor) -> Tensor:
    return _FSQ_BOUND * (projected + math.atanh(0.5 / _FSQ_BOUND)).tanh() - 0.5


def _find_best_codes(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)` in two stages, since a CPU vectorizes `amax` but not `argmax`."""
    groups = scores.view(len(scores), _CODEBOOK_SIZE // _ARGMAX_GROUP_SIZE, _ARGMAX_GROUP_SIZE)
    group_indices = groups.amax(2).argmax(1)
    best_groups = groups[torch.arange(len(scores), device=scores.device), group_indices]
    return group_indices * _ARGMAX_GROUP_SIZE + best_groups.argmax(1)


def _compute_radix_powers(device: torch.device) -> Tensor:
    return torch.pow(_FSQ_LEVELS, torch.arange(_FSQ_DIMENSIONS, device=device))


@dataclass(frozen=True, kw_only=True)
class _CodebookWeights:
    in_weight: Tensor  # [dim, latent]
    in_bias: Tensor
    vectors: Tensor  # [4096, dim]
    out_weight: Tensor  # [latent, dim]
    out_bias: Tensor

    def pad_to(self, dimension: int) -> _CodebookWeights:
        padding = (0, dimension - len(self.in_bias))
        return _CodebookWeights(
            in_weight=F.pad(self.in_weight, (0, 0, *padding)),
            in_bias=F.pad(self.in_bias, padding),
            vectors=F.pad(self.vectors, padding),
            out_weight=F.pad(self.out_weight, padding),
            out_bias=self.out_bias,
        )


class _ScalarQuantizer(nn.Module):
    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(latent_size, _FSQ_DIMENSIONS)
        self.project_out = nn.Linear(_FSQ_DIMENSIONS, latent_size)

    def forward(self, latents: Tensor) -> Tensor:
        bounded = _bound_to_levels(self.project_in(latents))
        rounded = bounded + (bounded.round() - bounded).detach()
        output: Tensor = self.project_out(rounded / (_FSQ_LEVELS // 2))
        return output

    def compute_weights(self) -> _CodebookWeights:
        codes = torch.arange(_CODEBOOK_SIZE, device=self.project_out.weight.device)[:, None]
        digits = codes // _compute_radix_powers(codes.device) % _FSQ_LEVELS
        return _CodebookWeights(
            in_weight=self.project_in.weight,
            in_bias=self.project_in.bias,
            vectors=digits.float() / (_FSQ_LEVELS // 2) - 1,
            out_weight=self.project_out.weight,
            out_bias=self.project_out.bias,
        )


class _VectorQuantizer(nn.Module):
    def __init__(self, latent_size: int, dimension: int) -> None:
        super().__init__()
        self.in_proj = CausalConv1d(latent_size, dimension, 1, weight_norm=True)
        self.out_proj = CausalConv1d(dimension, latent_size, 1, weight_norm=True)
        self.codebook = nn.Embedding(_CODEBOOK_SIZE, dimension)

    def forward(self, residuals: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the straight-through output, and each event's commitment and codebook loss."""
        weights = self.compute_weights()
        projected = F.linear(residuals, weights.in_weight, weights.in_bias)
        vectors = self.codebook(codes)
        errors = _COMMITMENT_WEIGHT * (projected - vectors.detach()).square()
        errors = errors + (vectors - projected.detach()).square()
        straight_through = projected + (vectors - projected).detach()
        return F.linear(straight_through, weights.out_weight, weights.out_bias), errors.mean(-1)

    def compute_weights(self) -> _CodebookWeights:
        in_weight, in_bias = self.in_proj.compute_kernel()
        out_weight, out_bias = self.out_proj.compute_kernel()
        assert in_bias is not None and out_bias is not None
        return _CodebookWeights(
            in_weight=in_weight[..., 0],
            in_bias=in_bias,
            vectors=self.codebook.weight,
            out_weight=out_weight[..., 0],
            out_bias=out_bias,
        )


@dataclass(frozen=True, kw_only=True)
class _FoldedWeights:
    """All codebooks, stacked. Each vector is augmented with a 1, which applies the output bias."""

    in_weight: Tensor  # [codebooks * dim, latent]
    in_bias: Tensor  # [codebooks * dim]
    unit_vectors: Tensor  # [codebooks, 4096, dim]
    augmented_vectors: Tensor  # [codebooks, 4096, dim + 1]
    out_weight: Tensor  # [codebooks, dim + 1, latent]
    residual_weight: Tensor  # [codebooks, dim + 1, codebooks * dim]


class RubatoQuantizer(InferenceOptimizable):
    """The search tracks the residual in the codebooks' projections, not in the full latent."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        dimension = config.quantizer.vq_codebook_dim
        self._dimension = max(dimension, _FSQ_DIMENSIONS)
        self.cb1 = _ScalarQuantizer(config.vq_dim)
        self.residual_layers = nn.ModuleList(
            _VectorQuantizer(config.vq_dim, dimension)
            for _ in range(config.quantizer.num_quantizers - 1)
        )
        self._folded: _FoldedWeights | None = None

    def _get_folded_weights(self) -> _FoldedWeights:
        if self._folded:
            return self._folded
        codebooks = [
            module.compute_weights().pad_to(self._dimension)
            for module in self.modules()
            if isinstance(module, _ScalarQuantizer | _VectorQuantizer)
        ]
        in_weight = torch.cat([codebook.in_weight for codebook in codebooks])
        vectors = torch.stack([codebook.vectors for codebook in codebooks])
        out_weight = torch.stack(
            [torch.cat([codebook.out_weight.T, codebook.out_bias[None]]) for codebook in codebooks]
        )
        return _FoldedWeights(
            in_weight=in_weight,
            in_bias=torch.cat([codebook.in_bias for codebook in codebooks]),
            unit_vectors=F.normalize(vectors, dim=-1),
            augmented_vectors=F.pad(vectors, (0, 1), value=1.0),
            out_weight=out_weight,
            residual_weight=(out_weight.double() @ in_weight.double().T).float(),
        )

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self._folded = self._get_folded_weights()
        del self.cb1, self.residual_layers

    def forward(
        self, latents: Tensor, depth: int, event_mask: Tensor, entry_depths: Tensor | None = None
    ) -> QuantizerOutput:
        """Quantize `[batch, events, latent]` with `depth` codebooks and straight-through gradients.

        `entry_depths` `[batch]` is for quantizer dropout: an entry's deeper codebooks still update
        its residual, but add nothing to its output or to the losses.
        """
        with torch.autocast(latents.device.type, enabled=False):
            codes = self.encode(latents, depth)
            quantized = first_latents = self.cb1(latents)
            residuals = latents - quantized
            event_weights = event_mask / event_mask.sum()
            losses = [latents.new_zeros(())]
            for index, layer in enumerate(self.residual_layers[: depth - 1], 1):
                output, errors = layer(residuals, codes[..., index])
                residuals = residuals - output
                if entry_depths is not None:
                    is_used = (index < entry_depths)[:, None]
                    output = output * is_used[..., None]
                    errors = errors * is_used
                quantized = quantized + output
                losses.append((errors * event_weights).sum())
        return QuantizerOutput(codes, quantized, first_latents, torch.stack(losses))

    @torch.no_grad()
    def encode(self, latents: Tensor, depth: int) -> Tensor:
        """Map `[..., latent]` to codes `[..., depth]`."""
        weights = self._get_folded_weights()
        residuals = F.linear(latents.flatten(0, -2), weights.in_weight, weights.in_bias)
        codes = [compute_fsq_codes(residuals[:, :_FSQ_DIMENSIONS])]
        for index in range(1, depth):
            previous_vectors = weights.augmented_vectors[index - 1, codes[-1]]
            residuals = residuals - previous_vectors @ weights.residual_weight[index - 1]
            targets = residuals.narrow(1, index * self._dimension, self._dimension)
            nearest_codes = [
                _find_best_codes(chunk @ weights.unit_vectors[index].T)
                for chunk in torch.split(targets, _SEARCH_CHUNK_LENGTH)
            ]
            codes.append(torch.cat(nearest_codes))
        return torch.stack(codes, 1).view(*latents.shape[:-1], depth)

    def decode(self, codes: Tensor) -> Tensor:
        """Map codes `[..., depth]`, which may be `OMITTED`, to `[..., latent]`."""
        weights = self._get_folded_weights()
        depth = codes.shape[-1]
        vectors = weights.augmented_vectors[torch.arange(depth, device=codes.device), codes]
        vectors = vectors * (codes != OMITTED)[..., None]
        return vectors.flatten(-2) @ weights.out_weight[:depth].flatten(0, 1)

    def compute_code_vectors(self, depth: int) -> Tensor:
        """Return each code's vector in the space that the codebooks span, `[depth, 4096, n]`."""
        weights = self._get_folded_weights()
        out_weight = weights.out_weight[:depth]
        # A Cholesky factor preserves every distance, and unlike a QR basis it is unique.
        stacked = out_weight.flatten(0, 1).double()
        gram = stacked @ stacked.T
        ridge = 1e-9 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
        basis = torch.linalg.cholesky(gram + ridge).float().view(*out_weight.shape[:2], -1)
        return torch.matmul(weights.augmented_vectors[:depth], basis)
