"""`PromptFormat`: the record of the prompts that a model was trained on.

The record is a key of the tokenizer's config, so every trainer that saves the tokenizer saves it,
also beside an adapter.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import msgspec

from rubato_sdk.errors import InputError
from rubato_sdk.io.records import Record
from rubato_sdk.tokens.table import SPEECH_TOKEN_PATTERN
from rubato_sdk.tokens.text_tokenizer import is_sentencepiece

FORMAT_KEY = "rubato_prompts"
"""The key of a `PromptFormat` in `tokenizer_config.json`."""
TTS = "tts"
VOICE_TRANSCRIPT = "voice_transcript"
TRANSCRIPTION = "transcription"
CONTINUATION = "continuation"
DIALOGUE = "dialogue"
KINDS = (TTS, VOICE_TRANSCRIPT, TRANSCRIPTION, CONTINUATION, DIALOGUE)
"""The kinds of example."""

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class PromptFormat(Record, frozen=True, kw_only=True):
    """What a model's training examples contained.

    Attributes:
        kinds: The kinds of example. If it is empty, only `tags` is known.
        tags: The strings that are single tokens wherever they occur in a text.
        has_length_prefix: Whether any text-to-speech example had a length prefix.
        requires_length_prefix: Whether all of them had one.
        prompt_seconds: The length of voice prompts without a transcript, or 0 if there were none.
        seconds_per_character: The mean pace of the transcribed speech, or 0 if it is unknown.
    """

    FORMAT: ClassVar[str] = "rubato-prompts"

    kinds: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    has_length_prefix: bool = False
    requires_length_prefix: bool = False
    prompt_seconds: _Seconds = 0.0
    seconds_per_character: _Seconds = 0.0

    @property
    def accepts_voice_prompt(self) -> bool:
        """Whether the model is known to imitate a voice prompt, with or without its transcript."""
        return self.prompt_seconds > 0 or VOICE_TRANSCRIPT in self.kinds

    def check_kind(self, *kinds: str) -> None:
        """Raise `InputError` if the model is known to be trained on none of `kinds`."""
        if self.kinds and not set(kinds) & set(self.kinds):
            raise InputError(
                f"the model was not trained on {kinds[0]} examples, only on "
                f"{', '.join(self.kinds)}: add {kinds[0]} to the kinds of its training rows"
            )

    def merge_with(self, later: PromptFormat) -> PromptFormat:
        """Return the format of a model that is trained on both this format and `later`."""
        requirements = [
            prompt_format.requires_length_prefix
            for prompt_format in (self, later)
            if {TTS, VOICE_TRANSCRIPT} & set(prompt_format.kinds)
        ]
        return PromptFormat(
            kinds=tuple(dict.fromkeys(self.kinds + later.kinds)),
            tags=tuple(dict.fromkeys(self.tags + later.tags)),
            has_length_prefix=self.has_length_prefix or later.has_length_prefix,
            requires_length_prefix=bool(requirements) and all(requirements),
            prompt_seconds=max(self.prompt_seconds, later.prompt_seconds),
            seconds_per_character=later.seconds_per_character or self.seconds_per_character,
        )


def read_prompt_format(tokenizer: Any) -> PromptFormat:
    """Return the format that `tokenizer` carries, or an empty one.

    Raises:
        InputError: If the record is corrupt, or has a newer version.
    """
    if is_sentencepiece(tokenizer) or FORMAT_KEY not in tokenizer.init_kwargs:
        return PromptFormat()
    return PromptFormat.from_dict(tokenizer.init_kwargs[FORMAT_KEY], "the tokenizer's config")


def record_prompt_format(tokenizer: Any, prompt_format: PromptFormat) -> None:
    """Merge `prompt_format` into the record of `tokenizer`. A SentencePiece model has no record."""
    if not is_sentencepiece(tokenizer):
        merged_format = read_prompt_format(tokenizer).merge_with(prompt_format)
        tokenizer.init_kwargs[FORMAT_KEY] = merged_format.to_dict()


def validate_tags(tokenizer: Any, tags: str | Iterable[str]) -> tuple[str, ...]:
    """Return `tags` without duplicates.

    Raises:
        InputError: If a tag is blank, has surrounding white space, or is a control or speech token
            of `tokenizer`, or if `tokenizer` is a SentencePiece model.
    """
    tags = [tags] if isinstance(tags, str) else list(tags)
    if not tags:
        return ()
    if is_sentencepiece(tokenizer):
        raise InputError("tags require a transformers tokenizer, not a SentencePiece model")
    declared_tags = read_prompt_format(tokenizer).tags
    chat_template = str(tokenizer.chat_template or "")
    added_tokens = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    for tag in tags:
        if not isinstance(tag, str) or not tag or tag != tag.strip():
            raise InputError(
                f"a tag must be a non-empty string without surrounding white space, not {tag!r}"
            )
        is_control_token = tag in added_tokens and (
            added_tokens[tag].special or tag in chat_template
        )
        if tag not in declared_tags and (is_control_token or SPEECH_TOKEN_PATTERN.fullmatch(tag)):
            raise InputError(f"the tag {tag!r} is a control or speech token: choose another name")
    return tuple(dict.fromkeys(tags))
