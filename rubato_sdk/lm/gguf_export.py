"""Writes a Llama-architecture speech model as GGUF, the format that llama.cpp loads."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.io.files import PathLike, open_atomic_path
from rubato_sdk.lm.loading import load_language_model
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.stacked_config import is_stacked_model
from rubato_sdk.tokens.text_tokenizer import is_sentencepiece

with require_extra("lm"):
    import gguf

_FILE_TYPES = {"float16": gguf.LlamaFileType.MOSTLY_F16, "float32": gguf.LlamaFileType.ALL_F32}
_CONVERTER_HINT = "use llama.cpp's convert_hf_to_gguf.py"


def export_gguf(directory: PathLike, output: PathLike, dtype: str = "float16") -> None:
    """Convert the model in `directory`, with any LoRA adapter merged. The write is atomic.

    The file names no pre-tokenizer, so llama.cpp may tokenize text differently from transformers.
    `UpstreamBackend` sends ids, and is not affected.

    Args:
        directory: A flat Llama model with SiLU, unscaled RoPE, no biases and a byte-level BPE
            tokenizer, such as SmolLM2.
        output: The path of the GGUF file.
        dtype: `float16` or `float32`, for the weight matrices.

    Raises:
        InputError: If the model, the tokenizer or `dtype` is not supported.
        ModelError: If the model can't be loaded.
    """
    if dtype not in _FILE_TYPES:
        raise InputError(f"dtype must be {' or '.join(_FILE_TYPES)}, not {dtype!r}")
    if is_stacked_model(directory):
        raise InputError(f"{directory} is a stacked model, which llama.cpp can't run")
    tokenizer = Prompter.from_pretrained(directory).text_tokenizer
    model = load_language_model(directory, device="cpu")
    _check_architecture(model.config)
    with open_atomic_path(output) as temporary_path:
        writer = gguf.GGUFWriter(temporary_path, "llama")
        try:
            writer.add_file_type(_FILE_TYPES[dtype])
            _add_hyperparameters(writer, model.config)
            _add_tokenizer(writer, tokenizer, model.config.vocab_size)
            _add_weights(writer, model, getattr(torch, dtype))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _check_architecture(config: Any) -> None:
    if config.model_type != "llama":
        raise InputError(
            f"model_type must be 'llama', not {config.model_type!r}: {_CONVERTER_HINT}"
        )
    for name, actual, expected in (
        ("hidden_act", config.hidden_act, "silu"),
        ("rope_type", config.rope_parameters["rope_type"], "default"),
        ("attention_bias", config.attention_bias, False),
        ("mlp_bias", config.mlp_bias, False),
    ):
        if actual != expected:
            raise InputError(f"{name} must be {expected!r}, not {actual!r}: {_CONVERTER_HINT}")


def _add_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, vocab_size: int) -> None:
    state = {} if is_sentencepiece(tokenizer) else json.loads(tokenizer.backend_tokenizer.to_str())
    if (state.get("decoder") or {}).get("type") != "ByteLevel" or state["model"]["type"] != "BPE":
        raise InputError(f"the text tokenizer must be a byte-level BPE: {_CONVERTER_HINT}")
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    token_types = [gguf.TokenType.UNUSED] * vocab_size
    added_tokens = tokenizer.get_added_vocab()
    for token, token_id in tokenizer.get_vocab().items():
        tokens[token_id] = token
        is_added = token in added_tokens
        token_types[token_id] = gguf.TokenType.CONTROL if is_added else gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in state["model"]["merges"]])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)


def _add_weights(writer: gguf.GGUFWriter, model: Any, dtype: torch.dtype) -> None:
    config = model.config
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied output matrix is not listed, and llama.cpp then uses the embeddings.
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_rotary_halves(weight, config.head_dim)
        weight = weight.to(dtype if weight.ndim == 2 else torch.float32)
        writer.add_tensor(f"{name_map[name.removesuffix('.weight')]}.weight", weight.numpy())


def _interleave_rotary_halves(weight: Tensor, head_dim: int) -> Tensor:
    """transformers rotates channels `i` and `i + head_dim / 2`; llama.cpp rotates adjacent ones."""
    return weight.reshape(-1, 2, head_dim // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
