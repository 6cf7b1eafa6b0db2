"""Adds the speech vocabulary to a text tokenizer and its model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from rubato_sdk.codecs.registry import identify_codec
from rubato_sdk.config.records import CONFIG_KEY, VocabularyRecord
from rubato_sdk.errors import InputError
from rubato_sdk.lm.prompt_format import (
    PromptFormat,
    read_prompt_format,
    record_prompt_format,
    validate_tags,
)
from rubato_sdk.tokens.text_tokenizer import is_sentencepiece, load_text_tokenizer
from rubato_sdk.tokens.vocabulary import Vocabulary

_EMBEDDING_COUNT_MULTIPLE = 64  # matrix multiplication on GPUs is faster at aligned sizes
_NOISE_SCALE = 0.7
"""New rows' deviation, relative to the text rows'. More raises the initial loss; less makes the
rows too alike as inputs."""
_OFFSET_SCALE = 0.5


def extend(
    tokenizer: Any,
    model: Any,
    vocabulary: Vocabulary,
    tags: str | Iterable[str] = (),
    *,
    code_vectors: ArrayLike | None = None,
    pad_embeddings: bool = True,
) -> Vocabulary:
    """Add the speech tokens and `tags` to `tokenizer` and `model`, in place.

    The vocabulary is recorded in the model's config, so every checkpoint includes it. A second
    call adds nothing, or only new tags and the codebooks of a greater depth.

    Args:
        tokenizer: A transformers or SentencePiece tokenizer. A path is accepted only if no token
            must be added: that of a SentencePiece model, or of an extended tokenizer.
        model: A causal language model, or None to extend only the tokenizer.
        vocabulary: The speech vocabulary. Its offset is ignored.
        tags: Strings such as `<laugh>`, which become single tokens wherever a text has them.
        code_vectors: The result of `Detokenizer.code_vectors()`. With it, similar codes start with
            similar embeddings, and so share what they learn.
        pad_embeddings: Whether a table that grows is padded to a multiple of 64 rows.

    Returns:
        `vocabulary` with the offset of its tokens in `tokenizer`.

    Raises:
        InputError: If existing speech ids would change, the new ids would not be contiguous, a tag
            is invalid, or `tokenizer` is a path and needs new tokens. Neither argument is modified.
        ModelError: If `tokenizer` is a path that can't be loaded.
    """
    tokenizer_path = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
    tokenizer = load_text_tokenizer(tokenizer)
    model_vocabulary = read_model_vocabulary(getattr(model, "config", None))
    codec = vocabulary.codec
    if Path(codec.source).is_dir():  # local weights can be retrained in place, so hash them
        codec = identify_codec(codec)
    tags = validate_tags(tokenizer, tags)
    new_tags = [tag for tag in tags if tag not in tokenizer.get_vocab()]
    offset = _find_offset(tokenizer, vocabulary, len(new_tags))
    vocabulary = replace(vocabulary, codec=codec, offset=offset)
    vectors = None if code_vectors is None else validate_code_vectors(code_vectors, vocabulary)
    if model_vocabulary is not None:
        _check_vocabulary_prefix(model_vocabulary, vocabulary)
    if not is_sentencepiece(tokenizer):
        new_tokens = _find_new_tokens(tokenizer, vocabulary, new_tags)
        if new_tokens and tokenizer_path is not None:
            raise InputError(
                f"tokenizer={tokenizer_path!r} is a path, so its {len(new_tokens)} new tokens "
                "would be discarded: load it with AutoTokenizer.from_pretrained, pass that "
                "object, and then save it"
            )
        _add_tokens(tokenizer, [*new_tokens, *tags])
        if tags:
            record_prompt_format(tokenizer, PromptFormat(tags=tags))
    if model is not None:
        first_new_id = vocabulary.offset + (
            0 if model_vocabulary is None else model_vocabulary.size
        )
        new_ids = list(range(first_new_id, vocabulary.offset + vocabulary.size))
        new_ids += [
            token_id
            for tag, token_id in get_tag_ids(tokenizer).items()
            if tag in new_tags or (model_vocabulary is None and token_id >= tokenizer.vocab_size)
        ]
        if new_ids:
            _add_embeddings(model, sorted(new_ids), vocabulary, vectors, pad_embeddings)
        update_model_configs(model, vocabulary)
    return vocabulary


def validate_code_vectors(code_vectors: ArrayLike | Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return float32 `[depth, codebook_size, code_size]`, or raise `InputError`."""
    vectors = torch.as_tensor(code_vectors, dtype=torch.float32, device="cpu")
    if vectors.shape[:-1] != (vocabulary.depth, vocabulary.codec.codebook_size):
        raise InputError(
            f"code_vectors must be [{vocabulary.depth}, {vocabulary.codec.codebook_size}, "
            f"code_size], not {list(vectors.shape)}"
        )
    return vectors


def get_tag_ids(tokenizer: Any) -> dict[str, int]:
    """Return the id of each tag that `extend` recorded in `tokenizer`."""
    return {tag: tokenizer.convert_tokens_to_ids(tag) for tag in read_prompt_format(tokenizer).tags}


def read_model_vocabulary(config: object) -> Vocabulary | None:
    """Return the vocabulary that `extend` recorded in a model's `config`, or None."""
    if not (record_fields := getattr(config, CONFIG_KEY, None)):
        return None
    return Vocabulary.from_record(VocabularyRecord.from_dict(record_fields, "the model's config"))


def _find_offset(tokenizer: Any, vocabulary: Vocabulary, new_tag_count: int) -> int:
    if is_sentencepiece(tokenizer):
        return int(tokenizer.get_piece_size())
    existing_ids = tokenizer.get_vocab()
    first_free_id = max(existing_ids.values()) + 1 + new_tag_count
    return int(existing_ids.get(vocabulary.tokens[0], first_free_id))


def _check_vocabulary_prefix(model_vocabulary: Vocabulary, vocabulary: Vocabulary) -> None:
    """Raise `InputError` unless the ids of `model_vocabulary` are a prefix of `vocabulary`'s."""
    vocabulary.codec.check_same(model_vocabulary.codec, "the speech tokens of `model`")
    if model_vocabulary.offset != vocabulary.offset:
        raise InputError(
            f"the speech tokens have offset {model_vocabulary.offset} in `model`, but offset "
            f"{vocabulary.offset} in `tokenizer`: pass the tokenizer that was saved with the model"
        )
    if model_vocabulary.depth > vocabulary.depth:
        raise InputError(
            f"vocabulary.depth ({vocabulary.depth}) must be at least the depth of the speech "
            f"tokens of `model` ({model_vocabulary.depth})"
        )


def _find_new_tokens(tokenizer: Any, vocabulary: Vocabulary, new_tags: Sequence[str]) -> list[str]:
    """Return the tokens that `tokenizer` lacks. Raise `InputError` if an id would differ."""
    existing_ids = tokenizer.get_vocab()
    new_tokens = [token for token in vocabulary.tokens if token not in existing_ids]
    # Tags precede new speech ids, so that a later call can append codebooks to those.
    is_extended = vocabulary.tokens[0] in existing_ids
    new_tokens = [*new_tokens, *new_tags] if is_extended else [*new_tags, *new_tokens]
    new_ids = {token: token_id for token_id, token in enumerate(new_tokens, len(existing_ids))}
    assigned_ids = existing_ids | new_ids
    for token, expected_id in vocabulary.token_ids.items():
        if assigned_ids[token] != expected_id:
            raise InputError(
                f"`tokenizer` would assign {token} the id {assigned_ids[token]}, not "
                f"{expected_id}: speech ids must be contiguous, so use a tokenizer with no gaps "
                "in its ids and no other speech tokens"
            )
    return new_tokens


def _add_tokens(tokenizer: Any, new_tokens: list[str]) -> None:
    from tokenizers import AddedToken

    # Servers drop special tokens from streamed text, so these are ordinary tokens.
    tokenizer.add_tokens(
        [AddedToken(token, special=False, normalized=False) for token in new_tokens]
    )


@torch.no_grad()
def _add_embeddings(
    model: Any, new_ids: list[int], vocabulary: Vocabulary, code_vectors: Tensor | None, pad: bool
) -> None:
    """Initialize the rows `new_ids`, which are sorted, around the mean of the text rows."""
    if len(model.get_input_embeddings().weight) <= new_ids[-1]:
        multiple = _EMBEDDING_COUNT_MULTIPLE if pad else None
        with torch.random.fork_rng(devices=[]):  # the same padding rows in every run
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(new_ids[-1] + 1, multiple, mean_resizing=False)
    text_row_count = min(vocabulary.offset, new_ids[0])
    output_layer = model.get_output_embeddings()
    weights = [model.get_input_embeddings().weight]
    if output_layer is not None and output_layer.weight is not weights[0]:
        weights.append(output_layer.weight)
    generator = torch.Generator().manual_seed(new_ids[0])  # the same values on every rank
    for weight in weights:
        std, mean = torch.std_mean(weight[:text_row_count].float().cpu(), dim=0)
        noise = torch.randn((len(new_ids), len(mean)), generator=generator, dtype=mean.dtype)
        if code_vectors is not None:
            projections = _project_code_vectors(code_vectors, len(mean), generator)
            first_code_id = vocabulary.offset + vocabulary.size - len(projections)
            code_indices = torch.tensor(new_ids) - first_code_id
            is_code = (code_indices >= 0) & (code_indices < len(projections))
            noise[is_code] = projections[code_indices[is_code]]
        weight[new_ids] = (mean + _NOISE_SCALE * std * noise).to(weight)
    if (bias := getattr(output_layer, "bias", None)) is not None:
        bias[new_ids] = bias[:text_row_count].median()


def _project_code_vectors(code_vectors: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Return `[depth * codebook_size, size]` rows of unit variance, with the codes' geometry."""
    depth, _, code_size = code_vectors.shape
    centered_vectors = code_vectors - code_vectors.mean(1, keepdim=True)
    projections = centered_vectors @ torch.randn(depth, code_size, size, generator=generator)
    # A shared offset makes each codebook a direction that the model can predict and attend to.
    offsets = torch.randn(depth, 1, size, generator=generator)
    rows = F.rms_norm(F.rms_norm(projections, [size]) + _OFFSET_SCALE * offsets, [size])
    return rows.flatten(0, 1)


def update_model_configs(model: Any, vocabulary: Vocabulary) -> None:
    """Record `vocabulary` in the config of `model`, and adapt its generation config to speech."""
    setattr(model.config, CONFIG_KEY, vocabulary.to_record().to_dict())
    # With a KV cache, transformers does not mask attention between packed examples.
    model.config.use_cache = False
    generation_config = getattr(model, "generation_config", None)
    if generation_config is None:
        return
    generation_config.use_cache = True
    eos_ids = generation_config.eos_token_id
    if isinstance(eos_ids, int):
        eos_ids = [eos_ids]
    generation_config.eos_token_id = list(dict.fromkeys([*(eos_ids or ()), vocabulary.end_id]))
    # Repetition penalties would bias durations towards rare, long ones.
    generation_config.repetition_penalty = 1.0
    generation_config.no_repeat_ngram_size = 0
