"""The authors' initial weights, for a codec that is trained from scratch."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rubato_sdk.codecs.rubato.model import RubatoModel
from rubato_sdk.nn.conv import CausalConv1d

_STANDARD_DEVIATION = 0.02
_KAISER_BETA = 4.663800128
_FILTER_SIZE = 12


@torch.no_grad()
def initialize_codec(codec: RubatoModel) -> None:
    """Initialize a newly constructed `codec` from torch's generator."""
    for module in (codec.CodecEnc, codec.SemanticEncoder_module, codec.generator):
        initialize_convolutions(module)
    for conv in _list_convolutions(codec.generator):
        if not conv.weight_norm:
            conv.weight.normal_(0, _STANDARD_DEVIATION)
    for module in (codec.CodecEnc, codec.generator):
        for conv in _list_convolutions(module):
            if conv.bias is not None and conv not in codec.generator.upsampler.upsample_layers:
                conv.bias.zero_()
    for embedding in (codec.firing.relpos_emb, codec.firing_agg.emb_dur):
        embedding.weight.normal_(0, _STANDARD_DEVIATION)
    for low_pass_filter in codec.CodecEnc.buffers():
        low_pass_filter.copy_(_build_half_band_filter())


@torch.no_grad()
def initialize_convolutions(module: nn.Module) -> None:
    """Give the convolutions in `module` the initial bias and weight norm of `nn.Conv1d`."""
    for conv in _list_convolutions(module):
        weight = conv.weight_v if conv.weight_norm else conv.weight
        if conv.weight_norm:
            conv.weight_g.copy_(torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True))
        if conv.bias is not None:
            bound = weight[0].numel() ** -0.5
            conv.bias.uniform_(-bound, bound)


def _list_convolutions(module: nn.Module) -> list[CausalConv1d]:
    return [layer for layer in module.modules() if isinstance(layer, CausalConv1d)]


def _build_half_band_filter() -> Tensor:
    window = torch.kaiser_window(_FILTER_SIZE, periodic=False, beta=_KAISER_BETA)
    taps = window * torch.sinc((torch.arange(_FILTER_SIZE) - (_FILTER_SIZE - 1) / 2) / 2)
    return taps / taps.sum()
