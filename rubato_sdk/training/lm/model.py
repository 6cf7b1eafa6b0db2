"""`TrainableModel`: a base model that is prepared for either layout, with or without LoRA."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rubato_sdk.config.hub import read_model_config
from rubato_sdk.config.records import CONFIG_KEY
from rubato_sdk.detokenizer import Detokenizer
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.extension import extend, get_tag_ids, read_model_vocabulary
from rubato_sdk.lm.lora import (
    BASE_CHECKSUM_KEY,
    add_lora,
    is_adapter,
    load_causal_model,
    save_adapter,
)
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.stacked_config import is_stacked_model
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.tokens.text_tokenizer import load_text_tokenizer
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.training.lm.loss import FlatLoss
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.task import Batch

_REFERENCE_HIDDEN_SIZE = 576
_FULL_LEARNING_RATE = 5e-4
_LORA_LEARNING_RATE = 2e-3
_DEPTH_LEARNING_RATE = 1e-3
_TOKEN_ROW_RATE_SCALE = 5.0


def read_speech_depth(base_model: PathLike) -> int | None:
    """Return the depth of `base_model`'s speech tokens, or None if it has none."""
    if CONFIG_KEY not in read_model_config(os.fspath(base_model)):
        return None
    return Vocabulary.from_pretrained(base_model).depth


class TrainableModel:
    """Loads `base_model`, and adds the speech tokens, adapters and depth transformer.

    Args:
        base_model: A hub id or a directory. It may be the output of an earlier run.
        detokenizer: The detokenizer of the corpus.
        options: With `bfloat16`, the weights that LoRA freezes are stored in bfloat16.

    Attributes:
        tokenizer: The extended text tokenizer.
        vocabulary: The speech vocabulary, at its offset in `tokenizer`.
        backbone: The transformers model.
        module: `backbone`, or the `StackedModel` that contains it.
        default_learning_rate: A peak learning rate that suits the model's size.

    Raises:
        InputError: If `base_model` does not support `options` or the corpus's vocabulary.
        ModelError: If `base_model` can't be loaded.
    """

    def __init__(
        self, base_model: PathLike, detokenizer: Detokenizer, options: LanguageModelOptions
    ) -> None:
        uses_lora = options.lora_rank is not None
        self.tokenizer = load_text_tokenizer(base_model)
        is_base_stacked = is_stacked_model(base_model)
        if is_base_stacked and options.layout != "stacked":
            raise InputError(f"{base_model} is a stacked model, so the layout must be stacked")
        if uses_lora and is_adapter(base_model):
            raise InputError(
                f"{base_model} is a LoRA adapter, which can't be the base of another: convert it "
                "with `rubato merge-lora`"
            )
        dtype = torch.bfloat16 if uses_lora and options.bfloat16 else torch.float32
        self.backbone = backbone = load_causal_model(base_model, dtype=dtype)
        base_vocabulary = read_model_vocabulary(backbone.config)
        base_depth = base_vocabulary.depth if base_vocabulary else 0
        depth = detokenizer.vocabulary.depth
        if is_base_stacked and depth != base_depth:
            raise InputError(
                f"depth ({depth}) must equal that of the stacked model {base_model} ({base_depth})"
            )
        # A model that was only extended has no record of training examples.
        self._are_speech_rows_new = uses_lora and (
            depth > base_depth or not Prompter.from_pretrained(base_model).format.kinds
        )
        code_vectors = detokenizer.code_vectors()
        # PEFT grows the base model's table to the tokenizer's size, with no padding.
        self.vocabulary = vocabulary = extend(
            self.tokenizer,
            backbone,
            detokenizer.vocabulary,
            options.tags,
            code_vectors=code_vectors,
            pad_embeddings=not uses_lora,
        )
        hidden_size = backbone.get_input_embeddings().weight.shape[1]
        self.default_learning_rate = min(_REFERENCE_HIDDEN_SIZE / hidden_size, 1) * (
            _LORA_LEARNING_RATE if uses_lora else _FULL_LEARNING_RATE
        )

        torch.manual_seed(options.seed)
        self._adapter_model: Any = None
        if options.lora_rank is not None:
            speech_ids = range(vocabulary.offset, vocabulary.offset + vocabulary.size)
            token_ids = sorted([*get_tag_ids(self.tokenizer).values(), *speech_ids])
            self._adapter_model = add_lora(backbone, token_ids, options.lora_rank)
        if options.gradient_checkpointing:
            _enable_gradient_checkpointing(backbone)
        self.module: Any = backbone
        if is_base_stacked:
            self.module = StackedModel.from_pretrained(base_model, backbone=backbone)
        elif options.layout == "stacked":
            self.module = StackedModel(backbone, vocabulary, code_vectors=code_vectors)
        else:
            self._flat_loss = FlatLoss(backbone, vocabulary)
        self.module.eval()
        self._is_depth_transformer_new = not is_base_stacked

    @property
    def base_checksum(self) -> int | None:
        """The checksum of the weights that LoRA freezes, or None without LoRA."""
        return getattr(self.backbone.config, BASE_CHECKSUM_KEY, None)

    def get_rate_scale(self, parameter_name: str) -> float:
        """Return a parameter's learning rate, relative to the run's."""
        # Weights that the base model has trained get full fine-tuning's rate, also beside adapters.
        trained_scale = _FULL_LEARNING_RATE / _LORA_LEARNING_RATE if self._adapter_model else 1.0
        if parameter_name.startswith("depth_transformer."):
            new_scale = _DEPTH_LEARNING_RATE / self.default_learning_rate
            return new_scale if self._is_depth_transformer_new else trained_scale
        if "trainable_tokens" in parameter_name:
            return _TOKEN_ROW_RATE_SCALE if self._are_speech_rows_new else trained_scale
        return 1.0

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean loss of `input_ids` and `labels`, which hold one example a sequence."""
        loss: Tensor
        if self.module is self.backbone:
            loss = self._flat_loss(**batch, use_cache=False)
        else:
            loss = self.module(**batch).loss
        return loss

    def save(self, directory: Path) -> None:
        """Write the model, or only its trained weights if it has adapters."""
        if self._adapter_model is None:
            self.module.save_pretrained(directory)
            return
        if self.module is not self.backbone:
            self.module.save_depth_transformer(directory)
        save_adapter(self._adapter_model, directory)


def _enable_gradient_checkpointing(backbone: Any) -> None:
    if not backbone.supports_gradient_checkpointing:
        raise InputError(f"{type(backbone).__name__} does not support gradient checkpointing")
    backbone.activation_checkpointing_enable({"use_reentrant": False})
