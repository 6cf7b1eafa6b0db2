"""Loads and applies the text tokenizer whose ids share a context with speech."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rubato_sdk.errors import InputError, ModelError, get_first_line, require_extra


def load_text_tokenizer(name: Any) -> Any:
    """Load a SentencePiece `.model` file, a `tokenizer.json`, a directory or a hub id.

    A tokenizer object is returned unchanged.

    Raises:
        ModelError: If `name` can't be loaded.
        ImportError: If the `lm` extra is not installed.
    """
    if not isinstance(name, str | os.PathLike):
        return name
    path = Path(name)
    try:
        with require_extra("lm"):
            if path.suffix == ".model":
                import sentencepiece

                return sentencepiece.SentencePieceProcessor(os.fspath(name))
            import transformers

        untyped_transformers: Any = transformers
        if path.is_file():
            return untyped_transformers.PreTrainedTokenizerFast(tokenizer_file=os.fspath(name))
        return untyped_transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception for an invalid file
        raise ModelError(
            f"can't load the text tokenizer {name}: {get_first_line(error)}"
        ) from error


def is_sentencepiece(tokenizer: Any) -> bool:
    """Return whether `tokenizer` is a `SentencePieceProcessor`, and not one from transformers."""
    return hasattr(tokenizer, "piece_to_id")


def get_prefix_ids(tokenizer: Any) -> list[int]:
    """Return `[bos_token_id]` if `tokenizer` prepends it to a text, or else an empty list."""
    if is_sentencepiece(tokenizer):
        return []
    first_ids: list[int] = tokenizer("a")["input_ids"][:1]
    return first_ids if first_ids == [tokenizer.bos_token_id] else []


def get_eos_id(tokenizer: Any) -> int:
    """Return the id that ends a text, or raise `InputError` if `tokenizer` has none."""
    eos_id = tokenizer.eos_id() if is_sentencepiece(tokenizer) else tokenizer.eos_token_id
    if eos_id is None or eos_id < 0:
        raise InputError("transcription requires an end-of-text token: set tokenizer.eos_token")
    return int(eos_id)


def list_control_ids(tokenizer: Any) -> list[int]:
    """Return the ids of the special tokens of `tokenizer`, which no text encodes to."""
    if is_sentencepiece(tokenizer):
        return list(filter(tokenizer.is_control, range(tokenizer.get_piece_size())))
    return [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]


def decode_text(tokenizer: Any, ids: list[int]) -> str:
    """Return the text of `ids`. An incomplete character becomes U+FFFD."""
    if is_sentencepiece(tokenizer):
        return str(tokenizer.decode(ids)) if ids else ""
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


class TextEncoder:
    """Tokenizes texts. A control or speech token inside a text is encoded as ordinary text.

    Args:
        tokenizer: A transformers or SentencePiece tokenizer.
        tags: The added tokens of `tokenizer` that stay single tokens.

    Attributes:
        tag_ids: The id of each tag.

    Raises:
        InputError: If a tag is not an added token of `tokenizer`.
    """

    def __init__(self, tokenizer: Any, tags: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        added_ids = {} if is_sentencepiece(tokenizer) else tokenizer.get_added_vocab()
        if missing_tags := [tag for tag in tags if tag not in added_ids]:
            raise InputError(
                f"the tokenizer has no token for the tag {missing_tags[0]!r}: pass it to extend"
            )
        self.tag_ids: dict[str, int] = {tag: added_ids[tag] for tag in tags}
        # Splitting a text after a token's first character prevents the token from matching.
        suffix_patterns = [r"\|"]
        suffix_patterns += (
            re.escape(token[1:])
            for token in added_ids
            if token[0] in "<[" and token[1:2] not in "|" and token not in self.tag_ids
        )
        split_patterns = [f"(?<=[<[])(?={'|'.join(suffix_patterns)})"]
        chat_template = str(getattr(tokenizer, "chat_template", None) or "")
        split_patterns += (
            f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})"
            for token in added_ids
            if token[0] not in "<[" and token[1:].strip() and token in chat_template
        )
        self._split_pattern = re.compile("|".join(split_patterns))
        tag_patterns = map(re.escape, sorted(tags, key=len, reverse=True))
        self._tag_pattern = re.compile(f"({'|'.join(tag_patterns)})")

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each of `texts`, without special tokens."""
        if is_sentencepiece(self._tokenizer):
            return list(self._tokenizer.encode(list(texts)))
        if not texts:
            return []
        segments_by_text = list(map(self._split_text, texts))
        segments = list(chain.from_iterable(segments_by_text))
        encoding = self._tokenizer(
            segments,
            split_special_tokens=True,
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )
        segment_ids = (
            [self.tag_ids[segment]] if segment in self.tag_ids else ids
            for segment, ids in zip(segments, encoding["input_ids"], strict=True)
        )
        return [
            list(chain.from_iterable(islice(segment_ids, len(text_segments))))
            for text_segments in segments_by_text
        ]

    def _split_text(self, text: str) -> list[str]:
        """Return segments that are each a tag, or a text without any added token."""
        if not self.tag_ids:
            return self._split_pattern.split(text)
        segments = []
        for piece in self._tag_pattern.split(text):
            segments += [piece] if piece in self.tag_ids else self._split_pattern.split(piece)
        return segments
