"""`DepthTransformer`: the parameters that a stacked model adds to a language model.

The names of submodules and parameters are checkpoint keys.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.lm.depth_head import DepthCache, DepthHead, normalize_code_vectors
from rubato_sdk.lm.stacked_config import StackedConfig
from rubato_sdk.tokens.vocabulary import Vocabulary


def get_id_range(vocabulary: Vocabulary, token_position: int) -> slice:
    """Return the ids that are valid at `token_position`. Position 0 begins with the end marker."""
    start, stop = vocabulary.slot_edges[token_position : token_position + 2].tolist()
    return slice(start if token_position else vocabulary.end_id, stop)


def is_in_id_range(vocabulary: Vocabulary, ids: Tensor) -> Tensor:
    """Return a mask of the `ids` that are the end marker, or valid at token position 0."""
    id_range = get_id_range(vocabulary, 0)
    mask: Tensor = (ids >= id_range.start) & (ids < id_range.stop)
    return mask


class DepthTransformer(nn.Module):
    """Embeds events for the backbone, and predicts an event's ids from the backbone's output.

    `code_vectors` `[depth, codebook_size, code_size]` initializes the codes' embeddings and keys.
    """

    embedding_scale: Tensor

    def __init__(
        self,
        config: StackedConfig,
        vocabulary: Vocabulary,
        embedding_size: int,
        code_vectors: Tensor,
    ) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary
        self.embedding_size = embedding_size
        hidden_size = config.hidden_size
        duration_count = vocabulary.codec.max_duration if vocabulary.has_duration_token else 0
        code_embeddings, code_keys = normalize_code_vectors(code_vectors)
        self.code_embeddings = nn.ParameterList([table.clone() for table in code_embeddings])
        self.code_keys = nn.ParameterList([table.clone() for table in code_keys])
        if duration_count:
            self.duration_embeddings = nn.Embedding(duration_count, hidden_size)
        # The codebooks after the first share a projection, so they sum to an RVQ reconstruction.
        self.code_projections = nn.ModuleList(
            nn.Linear(config.code_size, hidden_size, bias=False)
            for _ in range(min(vocabulary.depth, 2))
        )
        self.from_backbone = nn.Sequential(
            nn.LayerNorm(embedding_size), nn.Linear(embedding_size, hidden_size)
        )
        self.to_backbone = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, embedding_size)
        )
        self.register_buffer("embedding_scale", torch.ones(()))
        self.head = DepthHead(
            hidden_size=hidden_size,
            layer_count=config.layer_count,
            depth=vocabulary.depth,
            codebook_size=vocabulary.codec.codebook_size,
            key_size=config.code_size + 1,
            duration_count=1 + duration_count,  # class 0 is the end marker
            head_count=config.head_count,
        )

    def embed_tokens(self, token_position: int, ids: Tensor) -> Tensor:
        """Embed `ids` `[...]` as `[..., hidden_size]`. An id of another range is clamped."""
        start, stop = self.vocabulary.slot_edges[token_position : token_position + 2].tolist()
        indices = ids.clamp(start, stop - 1) - start
        codebook = self.vocabulary.get_codebook(token_position)
        if codebook is None:
            layer: nn.Module = self.duration_embeddings
            inputs = indices
        else:
            layer = self.code_projections[min(codebook, 1)]
            inputs = F.embedding(indices, self.code_embeddings[codebook])
        embeddings: Tensor = layer(inputs)
        return embeddings

    def embed_events(self, ids: Tensor) -> Tensor:
        """Embed `ids` `[..., tokens_per_event]` as backbone inputs `[..., embedding_size]`."""
        embedding_sum = sum(map(self.embed_tokens, range(ids.shape[-1]), ids.unbind(-1)))
        embeddings: Tensor = self.to_backbone(embedding_sum) * self.embedding_scale
        return embeddings


def embed_steps(backbone: Any, transformer: DepthTransformer, ids: Tensor) -> dict[str, Tensor]:
    """Return the backbone's input arguments for `ids` `[..., tokens_per_event]`.

    A text id or a marker, in token position 0, has the backbone's own embedding.
    """
    vocabulary = transformer.vocabulary
    first_ids = ids[..., 0]
    is_event = is_in_id_range(vocabulary, first_ids) & (first_ids != vocabulary.end_id)
    text_embeddings = backbone.get_input_embeddings()(first_ids)
    event_embeddings = transformer.embed_events(ids).to(text_embeddings)
    inputs = {"inputs_embeds": torch.where(is_event[..., None], event_embeddings, text_embeddings)}
    decoder = backbone.get_decoder()
    # Gemma also embeds ids in each layer, where every speech step gets id 0.
    if getattr(decoder, "hidden_size_per_layer_input", 0):
        text_ids = first_ids.where(first_ids < vocabulary.offset, 0)
        layer_embeddings = decoder.embed_tokens_per_layer(text_ids)
        inputs["per_layer_inputs"] = layer_embeddings.unflatten(
            -1, (-1, decoder.hidden_size_per_layer_input)
        )
    return inputs


def run_backbone(
    backbone: Any,
    transformer: DepthTransformer,
    ids: Tensor,
    *,
    has_logits: bool = False,
    **arguments: Any,
) -> Tensor:
    """Return the last step's hidden states for `ids` `[batch, length, tokens_per_event]`.

    The result is `[batch, embedding_size]`, followed by the text logits if `has_logits`.
    `arguments` are the backbone's, and include its cache.
    """
    output = backbone(
        **embed_steps(backbone, transformer, ids),
        logits_to_keep=1 if has_logits else ids.new_empty(0),
        output_hidden_states=True,
        use_cache=True,
        **arguments,
    )
    return torch.cat([output.hidden_states[-1][:, -1], output.logits.flatten(1)], 1)


class EventPredictor:
    """Predicts one event for each of `hidden_states` `[events, embedding_size]`, token by token.

    Each result is the logits `[events, classes]` of the ids in `get_id_range`.
    """

    def __init__(self, transformer: DepthTransformer, hidden_states: Tensor) -> None:
        self._transformer = transformer
        self._input = transformer.from_backbone(hidden_states.to(transformer.embedding_scale))
        self._cache = DepthCache()
        self._token_position = 0

    def predict_first_token(self) -> Tensor:
        """Return the logits of the end marker and the ids of token position 0."""
        logits = self._run_head(0)
        if self._transformer.vocabulary.has_duration_token:
            return logits
        return torch.cat([logits, self._run_head(1)], -1)

    def predict_next_token(self, previous_ids: Tensor) -> Tensor:
        """Return the logits of the token position after that of `previous_ids` `[events]`."""
        transformer = self._transformer
        self._input = self._input + transformer.embed_tokens(self._token_position, previous_ids)
        self._token_position += 1
        return self._run_head(
            self._token_position + (not transformer.vocabulary.has_duration_token)
        )

    def _run_head(self, head_position: int) -> Tensor:
        transformer = self._transformer
        logits: Tensor = transformer.head(
            self._input, head_position, transformer.code_keys, self._cache
        )
        return logits
