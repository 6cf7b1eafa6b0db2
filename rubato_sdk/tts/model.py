"""The event LM: one backbone step for each event, and a depth head for the tokens within it.

The model reads the text through a monotonic pointer, and predicts how far it advances after each
event. This trains on a few hours of speech, where cross-attention would skip and repeat words.

An event's token positions are: 0, the duration minus 1; 1 to `depth`, the codes; and `depth + 1`,
the advance. The names of submodules and parameters are checkpoint keys.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.lm.depth_head import DepthHead, normalize_code_vectors
from rubato_sdk.validation import validate_float, validate_int

with require_extra("tts"):
    from x_transformers import Decoder, Encoder

MAX_ADVANCE = 9
"""The maximum number of text tokens that one event covers."""
_SPEAKING_RATE_FEATURE_COUNT = 4
_TYPICAL_SPEAKING_RATE = 1.6
_TEXT_KERNEL_SIZE = 5
_TEXT_LOOKAHEAD = 2


@dataclass(frozen=True)
class EventModelConfig:
    """The hyperparameters in `voice.json`. The defaults give about 6 million parameters.

    Raises `InputError` if a value has the wrong type or is out of range.
    """

    text_tokens: int
    max_duration: int
    width: int = 256
    heads: int = 4
    text_layers: int = 2
    layers: int = 4
    head_layers: int = 2
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "dropout":
                object.__setattr__(self, name, validate_int(value, name, 1, 1 << 24))
        if validate_float(self.dropout, "dropout", 0, 1) == 1:
            raise InputError(f"dropout must be less than 1, not {self.dropout}")
        if self.width % (2 * self.heads):
            raise InputError(
                f"width must be a multiple of 2 * heads ({2 * self.heads}), not {self.width}"
            )

    @property
    def min_parameter_count(self) -> int:
        """A lower bound on the number of parameters."""
        layer_count = self.text_layers + self.layers + self.head_layers
        return self.width * (4 * self.width * layer_count + self.text_tokens + self.max_duration)


def compute_speaking_rate_features(
    speaking_rate: Tensor,
    remaining_token_counts: Tensor,
    remaining_event_counts: Tensor,
    has_target_length: Tensor,
) -> Tensor:
    """Return the length conditioning, `[..., 4]`, for arguments that broadcast to `[...]`.

    `speaking_rate` is in text tokens per event. The features of the remaining counts are zero where
    `has_target_length` is false.
    """
    remaining_event_counts = remaining_event_counts.clamp_min(1)
    log_speaking_rate_ratio = (
        ((remaining_token_counts + 1) / remaining_event_counts / speaking_rate).log().clamp(-1, 1)
    )
    features = (
        4 * (speaking_rate / _TYPICAL_SPEAKING_RATE).log(),
        has_target_length.float(),
        torch.where(has_target_length, 3 * log_speaking_rate_ratio, 0),
        torch.where(has_target_length, 1 / remaining_event_counts.sqrt(), 0),
    )
    return torch.stack([feature.expand_as(log_speaking_rate_ratio) for feature in features], -1)


def apply_convolutions(layers: Iterable[nn.Module], x: Tensor, mask: Tensor | None) -> Tensor:
    """Apply residual convolutions, stored as linear `layers`, to `[batch, tokens, channels]`."""
    padding = _TEXT_KERNEL_SIZE // 2
    for layer in layers:
        padded_input = F.pad(x if mask is None else x * mask[..., None], (0, 0, padding, padding))
        shifted_inputs = [
            padded_input.narrow(1, offset, x.shape[1]) for offset in range(_TEXT_KERNEL_SIZE)
        ]
        x = x + F.gelu(layer(torch.cat(shifted_inputs, -1)))
    return x


class _TextEncoder(nn.Module):
    """Two residual convolutions, stored as linear layers, and a transformer encoder."""

    def __init__(self, config: EventModelConfig, transformer_options: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.text_tokens, config.width)
        self.neighbours = nn.ModuleList(
            nn.Linear(_TEXT_KERNEL_SIZE * config.width, config.width) for _ in range(2)
        )
        self.layers = Encoder(depth=config.text_layers, ff_mult=2, **transformer_options)

    def forward(self, text_ids: Tensor, mask: Tensor | None) -> Tensor:
        x = apply_convolutions(self.neighbours, self.embedding(text_ids), mask)
        encoded_text: Tensor = self.layers(x, mask=mask)
        return encoded_text


class EventModel(nn.Module):
    """Predicts events from text.

    Codes are embedded and scored with the codec's fixed `code_vectors`, which are
    `[depth, codebook_size, code_size]`.
    """

    code_embeddings: Tensor
    code_keys: Tensor

    def __init__(self, config: EventModelConfig, code_vectors: Tensor) -> None:
        super().__init__()
        self.sizes = config
        self.depth, codebook_size, code_size = code_vectors.shape
        code_embeddings, code_keys = normalize_code_vectors(code_vectors)
        self.register_buffer("code_embeddings", code_embeddings, persistent=False)
        self.register_buffer("code_keys", code_keys, persistent=False)

        hidden_size = config.width
        transformer_options = {
            "dim": hidden_size,
            "heads": config.heads,
            "attn_dim_head": hidden_size // config.heads,
            "rotary_pos_emb": True,
            "attn_flash": True,
            "verbose": False,
        }
        self.text = _TextEncoder(config, transformer_options)
        self.backbone = Decoder(depth=config.layers, ff_mult=3, **transformer_options)
        self.durations = nn.Embedding(config.max_duration, hidden_size)
        self.first_code = nn.Linear(code_size, hidden_size, bias=False)
        self.later_codes = nn.Linear(code_size, hidden_size, bias=False)
        self.previous = nn.Linear(hidden_size, hidden_size)
        self.pace = nn.Linear(_SPEAKING_RATE_FEATURE_COUNT, hidden_size)
        self.reading = nn.Linear(2 * hidden_size, hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.head = DepthHead(
            hidden_size=hidden_size,
            layer_count=config.head_layers,
            depth=self.depth,
            codebook_size=codebook_size,
            key_size=code_size + 1,
            duration_count=config.max_duration,
            advance_count=MAX_ADVANCE + 1,
        )

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.code_keys.device

    def embed_tokens(self, token_position: int, tokens: Tensor) -> Tensor:
        """Embed `tokens` `[...]` as `[..., hidden_size]`.

        The tokens are durations minus 1 if `token_position` is 0, and otherwise codes.
        """
        if token_position == 0:
            layer: nn.Module = self.durations
            inputs = tokens
        else:
            layer = self.first_code if token_position == 1 else self.later_codes
            inputs = self.code_embeddings[token_position - 1, tokens]
        embeddings: Tensor = layer(inputs)
        return embeddings

    def read_text(self, encoded_text: Tensor, pointers: Tensor) -> Tensor:
        """Return `[batch, events, hidden_size]`, for the text at `pointers` `[batch, events]`.

        `encoded_text` is `[batch, tokens, hidden_size]`.
        """
        batch_indices = torch.arange(len(encoded_text), device=encoded_text.device)[:, None]
        lookahead_pointers = (pointers + _TEXT_LOOKAHEAD).clamp_max(encoded_text.shape[1] - 1)
        current_text = encoded_text[batch_indices, pointers]
        lookahead_text = encoded_text[batch_indices, lookahead_pointers]
        text_input: Tensor = self.reading(torch.cat([current_text, lookahead_text], -1))
        return text_input

    def build_backbone_input(
        self, text_input: Tensor, previous_event: Tensor, speaking_rate_features: Tensor
    ) -> Tensor:
        """Return `[..., hidden_size]`, for `text_input` from `read_text`.

        `previous_event` is the summed embeddings `[..., hidden_size]`, and
        `speaking_rate_features` is `[..., 4]`.
        """
        inputs: Tensor = self.dropout(
            text_input + self.previous(previous_event) + self.pace(speaking_rate_features)
        )
        return inputs

    def compute_logits(
        self, hidden_states: Tensor, prefix_embedding: Tensor, token_position: int
    ) -> Tensor:
        """Return the logits `[..., classes]` of the token at `token_position`.

        `hidden_states` is the backbone's output, and `prefix_embedding` is the sum of the
        embeddings of the event's earlier tokens. Both are `[..., hidden_size]`.
        """
        logits: Tensor = self.head(hidden_states + prefix_embedding, token_position, self.code_keys)
        return logits

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the cross-entropy losses of `batch`, in nats per event.

        The keys are `text_ids` and `text_mask` `[batch, tokens]`, `targets`
        `[batch, events, depth + 2]`, `event_mask` `[batch, events]` and `has_target_length`
        `[batch]`.
        """
        targets = batch["targets"]
        event_mask = batch["event_mask"]
        token_counts = batch["text_mask"].sum(1, keepdim=True)
        event_counts = event_mask.sum(1, keepdim=True)
        advances = targets[..., -1]
        pointers = (advances.cumsum(1) - advances).minimum(token_counts - 1)
        event_indices = torch.arange(targets.shape[1], device=targets.device)
        speaking_rate_features = compute_speaking_rate_features(
            speaking_rate=token_counts / event_counts,
            remaining_token_counts=token_counts - pointers,
            remaining_event_counts=event_counts - event_indices,
            has_target_length=batch["has_target_length"][:, None],
        )
        embeddings = [
            self.embed_tokens(token_position, targets[..., token_position])
            for token_position in range(self.depth + 1)
        ]
        prefix_sums = torch.stack(embeddings).cumsum(0)
        previous_event = F.pad(prefix_sums[-1], (0, 0, 1, -1))
        encoded_text = self.text(batch["text_ids"], batch["text_mask"])
        inputs = self.build_backbone_input(
            self.read_text(encoded_text, pointers), previous_event, speaking_rate_features
        )
        hidden_states = self.backbone(inputs)[event_mask]
        losses = []
        for token_position, target in enumerate(targets[event_mask].T):
            prefix_embedding = (
                prefix_sums[token_position - 1][event_mask]
                if token_position
                else torch.zeros_like(hidden_states)
            )
            logits = self.compute_logits(hidden_states, prefix_embedding, token_position)
            losses.append(F.cross_entropy(logits.float(), target))
        return {
            "duration": losses[0],
            "first_code": losses[1],
            "advance": losses[-1],
            "loss": torch.stack(losses).sum(),
        }
