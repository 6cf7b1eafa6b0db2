"""`StackedModel`: a causal language model that takes one step for each event."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rubato_sdk.config.hub import fetch_model_file, read_model_config
from rubato_sdk.errors import InputError, ModelError, require_extra
from rubato_sdk.io.files import PathLike, open_atomic_path
from rubato_sdk.lm.collation import IGNORE_INDEX
from rubato_sdk.lm.extension import read_model_vocabulary, validate_code_vectors
from rubato_sdk.lm.lora import load_causal_model
from rubato_sdk.lm.stacked_config import DEPTH_WEIGHTS_FILE, STACKED_CONFIG_KEY, StackedConfig
from rubato_sdk.lm.stacked_depth import (
    DepthTransformer,
    EventPredictor,
    embed_steps,
    get_id_range,
    is_in_id_range,
)
from rubato_sdk.lm.stacked_generation import generate_ids
from rubato_sdk.runtime.checkpoint import Checkpoint
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tokens.vocabulary import Vocabulary

with require_extra("lm"):
    from transformers.utils.generic import ModelOutput

_MAX_DEFAULT_HIDDEN_SIZE = 512
_MAX_DEFAULT_CODE_SIZE = 256
_HEAD_SIZE = 64
_SCALE_SAMPLE_SIZE = 4096


@dataclass
class StackedOutput(ModelOutput):
    """The cross-entropy of a batch, in nats."""

    loss: Tensor | None = None
    """The mean over all labels."""
    token_losses: Tensor | None = None
    """The loss of each label, `[batch, length, tokens_per_event]`; 0 where there is none."""


class StackedModel(nn.Module):
    """A causal language model with a depth transformer, which predicts the ids within an event.

        >>> model = StackedModel(language_model, extend(tokenizer, language_model, vocabulary))

    The depth transformer predicts events and the end marker, and the language model's own output
    layer predicts text and the start marker.

    Args:
        backbone: An extended causal language model, which PEFT may wrap.
        vocabulary: The result of `extend`.
        code_vectors: The result of `Detokenizer.code_vectors()`. It initializes the codes'
            embeddings, so that similar codes share what they learn. The default is random vectors.
        hidden_size: The depth transformer's. The default is the backbone's, at most 512.
        layer_count: The depth transformer's.

    Raises:
        InputError: If `backbone` was not extended with `vocabulary`, or a size is invalid.
    """

    def __init__(
        self,
        backbone: Any,
        vocabulary: Vocabulary,
        *,
        code_vectors: ArrayLike | Tensor | None = None,
        hidden_size: int | None = None,
        layer_count: int = 2,
    ) -> None:
        super().__init__()
        _check_extended(backbone, vocabulary)
        self.backbone = backbone
        self.vocabulary = vocabulary
        with torch.no_grad():
            text_ids = torch.arange(min(vocabulary.offset, _SCALE_SAMPLE_SIZE), device=self.device)
            text_embeddings = backbone.get_input_embeddings()(text_ids)
        embedding_size = text_embeddings.shape[-1]
        if hidden_size is None:
            hidden_size = min(embedding_size, _MAX_DEFAULT_HIDDEN_SIZE)
        vectors = _prepare_code_vectors(code_vectors, vocabulary, embedding_size)
        config = StackedConfig(
            hidden_size=hidden_size,
            layer_count=layer_count,
            head_count=1 if hidden_size % _HEAD_SIZE else hidden_size // _HEAD_SIZE,
            code_size=vectors.shape[-1],
        )
        self.depth_transformer = DepthTransformer(config, vocabulary, embedding_size, vectors)
        self.depth_transformer.to(self.device)
        self.depth_transformer.embedding_scale.copy_(text_embeddings.float().std())
        self.register_state_dict_post_hook(_copy_tied_weights)  # type: ignore[no-untyped-call]

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device: str | torch.device | None = "cpu",
        dtype: str | torch.dtype | None = None,
        backbone: Any = None,
    ) -> StackedModel:
        """Load what `save_pretrained` wrote, in evaluation mode.

        Args:
            name: A directory or a hub id.
            device: `cpu`, `cuda` or `cuda:N`. None selects CUDA if it is available.
            dtype: The backbone's; the default is float32. The depth transformer uses float32.
            backbone: The language model of `name`, if it is already loaded. It keeps its device
                and dtype.

        Raises:
            InputError: If `device`, `dtype` or the stored config is invalid.
            ModelError: If `name` is not a stacked model, or a file is missing or corrupt.
        """
        source = os.fspath(name)
        stored_config = read_model_config(source)
        if STACKED_CONFIG_KEY not in stored_config:
            raise ModelError(f"{source} is not a stacked model: load it with load_language_model")
        config = StackedConfig.from_dict(
            stored_config[STACKED_CONFIG_KEY], f"{STACKED_CONFIG_KEY} in {source}"
        )
        vocabulary = Vocabulary.from_pretrained(name)
        weights_path = fetch_model_file(source, DEPTH_WEIGHTS_FILE)
        vector_shape = (vocabulary.depth, vocabulary.codec.codebook_size, config.code_size)
        # A corrupt config must not allocate much more memory than the weights take.
        min_parameter_count = math.prod(vector_shape) + config.layer_count * config.hidden_size**2
        if weights_path.stat().st_size < min_parameter_count:
            raise ModelError(
                f"{weights_path} is corrupt or truncated: it is too small for the sizes in "
                f"{STACKED_CONFIG_KEY}"
            )
        if backbone is None:
            runtime = Runtime.choose(device, dtype)
            backbone = load_causal_model(name, dtype=runtime.dtype)
            backbone.to(runtime.device)
        with torch.random.fork_rng([]):
            model = cls(
                backbone,
                vocabulary,
                code_vectors=torch.randn(vector_shape),
                hidden_size=config.hidden_size,
                layer_count=config.layer_count,
            )
        Checkpoint(weights_path, allow_unexpected=False).load_trainable(model.depth_transformer, "")
        model.depth_transformer.to(model.device)
        return model.eval()

    def save_pretrained(self, directory: PathLike, **options: Any) -> None:
        """Write the backbone or its adapter, the depth transformer and `config.json`.

        `options` are passed to the backbone's `save_pretrained`. Save the tokenizer separately.
        """
        self.save_depth_transformer(directory)
        self.backbone.save_pretrained(os.fspath(directory), **options)

    def save_depth_transformer(self, directory: PathLike) -> None:
        """Write all but the backbone's weights, and record the stacked layout in its config."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        with open_atomic_path(Path(directory, DEPTH_WEIGHTS_FILE)) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(self.depth_transformer.state_dict()))
        setattr(self.config, STACKED_CONFIG_KEY, self.depth_transformer.config.to_dict())
        self.config.save_pretrained(directory)

    @property
    def config(self) -> Any:
        """The backbone's config."""
        return self.backbone.config

    @property
    def generation_config(self) -> Any:
        """The backbone's generation config, which has the defaults of `generate`."""
        return self.backbone.generation_config

    @property
    def device(self) -> torch.device:
        """The device of the backbone."""
        return torch.device(self.backbone.device)

    def activation_checkpointing_enable(self, *arguments: Any, **options: Any) -> None:
        """Recompute the backbone's activations in the backward pass."""
        self.backbone.activation_checkpointing_enable(*arguments, **options)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **backbone_arguments: Any,
    ) -> StackedOutput:
        """Return the loss of a batch from `TrainingRows(layout="stacked")`.

        Args:
            input_ids: `[batch, length, tokens_per_event]`. Each step is an event's ids, or a text
                id or a marker in token position 0.
            labels: `input_ids`, with -100 for the ids that have no loss.
            position_ids: `[batch, length]`, which restart at each packed example.
            num_items_in_batch: Divides the summed loss, in place of this batch's label count.
            backbone_arguments: Such as `attention_mask`, or flash attention's boundaries.

        Raises:
            InputError: If `input_ids` or `labels` has another shape.
        """
        vocabulary = self.vocabulary
        if input_ids.shape[2:] != (vocabulary.tokens_per_event,) or labels.shape != input_ids.shape:
            raise InputError(
                f"input_ids and labels must be [batch, length, {vocabulary.tokens_per_event}], as "
                f'TrainingRows(layout="stacked") gives; got {list(input_ids.shape)} and '
                f"{list(labels.shape)}"
            )
        next_ids = input_ids.roll(-1, 1)
        targets = F.pad(labels[:, 1:], (0, 0, 0, 1), value=IGNORE_INDEX)
        is_speech = is_in_id_range(vocabulary, next_ids[..., 0])
        is_text = ~is_speech & (targets[..., 0] != IGNORE_INDEX)
        is_speech &= (targets != IGNORE_INDEX).any(-1)
        output = self.backbone(
            **embed_steps(self.backbone, self.depth_transformer, input_ids),
            position_ids=position_ids,
            logits_to_keep=is_text,
            output_hidden_states=True,
            **{"use_cache": False} | backbone_arguments,
        )
        losses = torch.zeros(targets.shape, device=targets.device)
        losses[..., 0][is_text] = F.cross_entropy(
            output.logits.float(), targets[..., 0][is_text], reduction="none"
        )
        losses[is_speech] = self._compute_speech_losses(
            output.hidden_states[-1][is_speech], next_ids[is_speech], targets[is_speech]
        )
        if num_items_in_batch is None:
            is_event = is_speech & (next_ids[..., 0] != vocabulary.end_id)
            has_label = targets != IGNORE_INDEX
            has_label[..., 1:] &= is_event[..., None]
            num_items_in_batch = has_label.sum().clamp_min(1)
        return StackedOutput(
            loss=losses.sum() / num_items_in_batch, token_losses=losses.detach().roll(1, 1)
        )

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Generate as a flat model's `generate` does: the prompts and the result are flat ids.

        Args:
            input_ids, attention_mask: The result of `Prompter`, `[batch, prompt_length]`.
            options: `max_new_tokens` (required), `logits_processor`, `eos_token_id`,
                `pad_token_id`, `do_sample`, `temperature`, `top_k`, `top_p`,
                `num_return_sequences`, `streamer` and `stopping_criteria`, as in transformers.
                `seed` is one integer for each returned sequence, which then does not depend on
                the rest of the batch; by default torch's global generator provides the seeds.

        Returns:
            `[batch * num_return_sequences, length]`: each prompt, its new ids, and padding.

        Raises:
            InputError: If an option is invalid or unsupported, or a prompt ends inside an event
                or exceeds the context.
        """
        return generate_ids(
            self.backbone, self.depth_transformer, input_ids, attention_mask, **options
        )

    def _compute_speech_losses(self, hidden_states: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
        """Return the losses of `labels`. They and `ids` are `[events, tokens_per_event]`."""
        predictor = EventPredictor(self.depth_transformer, hidden_states)
        logits = predictor.predict_first_token()
        losses = []
        for token_position, position_labels in enumerate(labels.unbind(1)):
            if token_position:
                logits = predictor.predict_next_token(ids[:, token_position - 1])
            # This ignores -100, and the copies of an end marker after token position 0.
            classes = position_labels - get_id_range(self.vocabulary, token_position).start
            losses.append(
                F.cross_entropy(
                    logits.float(), classes.clamp_min(-1), ignore_index=-1, reduction="none"
                )
            )
        return torch.stack(losses, 1)


def _copy_tied_weights(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give each name its own memory, which the Trainer needs to save a checkpoint."""
    unique_names = dict(model.named_parameters())
    for name, _parameter in model.named_parameters(remove_duplicate=False):
        if name not in unique_names and prefix + name in state:
            state[prefix + name] = state[prefix + name].clone()


def _check_extended(backbone: Any, vocabulary: Vocabulary) -> None:
    actual = read_model_vocabulary(getattr(backbone, "config", None))
    if actual is None or (actual.offset, actual.depth) != (vocabulary.offset, vocabulary.depth):
        raise InputError(
            "`vocabulary` must be the result of extend(tokenizer, backbone, vocabulary): "
            f"`backbone` has no speech tokens of depth {vocabulary.depth} at offset "
            f"{vocabulary.offset}"
        )
    vocabulary.codec.check_same(actual.codec, "the speech tokens of `backbone`")


def _prepare_code_vectors(
    code_vectors: ArrayLike | Tensor | None, vocabulary: Vocabulary, embedding_size: int
) -> Tensor:
    if code_vectors is not None:
        return validate_code_vectors(code_vectors, vocabulary)
    code_size = min(embedding_size, _MAX_DEFAULT_CODE_SIZE)
    return torch.randn(vocabulary.depth, vocabulary.codec.codebook_size, code_size)
