"""The load-time changes that make a language model's steps faster, and only fit for speech."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from rubato_sdk.lm.stacked_depth import get_id_range
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.lm.step_batch import can_share_steps
from rubato_sdk.nn.linear import Linear
from rubato_sdk.runtime.quantization import Int8Linear, can_quantize_layer
from rubato_sdk.tokens.vocabulary import Vocabulary

# A model may read the weight of any other layer, such as a router's, which packing deletes.
_PROJECTION_NAMES = frozenset(
    {"q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "o_proj", "out_proj", "dense"}
    | {"gate_proj", "up_proj", "gate_up_proj", "dense_h_to_4h", "fc1"}
    | {"down_proj", "dense_4h_to_h", "fc2"}
)


class SpeechOutputLayer(nn.Module):
    """An output layer that computes only the logits of one token position's ids.

    It replaces the model's own, so the model still applies its logit scaling or soft cap.
    """

    def __init__(self, output_layer: nn.Linear, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.weight = output_layer.weight[:0].clone()  # some models read its dtype
        self.layers = nn.ModuleList()
        for token_position in range(vocabulary.tokens_per_event):
            ids = get_id_range(vocabulary, token_position)
            bias = None if output_layer.bias is None else output_layer.bias[ids].clone()
            self.layers.append(_pack_weight(output_layer.weight[ids].clone(), bias))
        self._selection = threading.local()

    def select_token_position(self, token_position: int) -> None:
        """Choose the ids of `get_id_range` for the calling thread's forward passes."""
        self._selection.token_position = token_position

    def forward(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.layers[self._selection.token_position](hidden_states)
        return logits


@torch.no_grad()
def optimize_speech_steps(model: Any, vocabulary: Vocabulary, quantize: bool = False) -> None:
    """Modify a flat or stacked `model` in place, so that only `EventBatch` can use it.

    With `quantize`, the backbone's large projections become 8-bit.
    """
    backbone = model
    if isinstance(model, StackedModel):
        backbone = model.backbone
        _pack_layers(model.depth_transformer, None, quantize=False)
    elif type(model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(SpeechOutputLayer(model.get_output_embeddings(), vocabulary))
    if can_share_steps(backbone):
        _pack_layers(backbone, _PROJECTION_NAMES, quantize)


def _pack_layers(module: nn.Module, names: frozenset[str] | None, quantize: bool) -> None:
    """Pack the linear layers whose attribute name is in `names`, or all of them if it is None."""
    for name, child in list(module.named_children()):
        if type(child) is not nn.Linear:
            _pack_layers(child, names, quantize)
        elif names is not None and name not in names:
            continue
        elif quantize and can_quantize_layer(child):
            setattr(module, name, Int8Linear(child))
        else:
            setattr(module, name, _pack_weight(child.weight, child.bias))


def _pack_weight(weight: Tensor, bias: Tensor | None) -> Linear:
    layer = Linear.from_weight(weight, bias)
    layer.optimize_for_inference(weight.dtype)
    return layer
