"""Encodes messages of text and speech through a tokenizer's chat template.

The template is rendered with placeholders, and never sees the content. Only the template's own
text can therefore become a control token.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError, get_first_line
from rubato_sdk.events import Events
from rubato_sdk.lm.examples import Example
from rubato_sdk.tokens.text_tokenizer import is_sentencepiece

USER = "user"
ASSISTANT = "assistant"
_ROLES = ("system", USER, ASSISTANT)
_PLACEHOLDER_PATTERN = re.compile(r"@@content-(\d+)@@")
_MAX_CACHED_ROLE_SEQUENCES = 1024

type Message = Mapping[str, Any]
"""A `role`, and as its `content` a text, `Events`, or a list of these."""
type Part = str | Events


class Turn(NamedTuple):
    """A validated message."""

    role: str
    parts: list[Part]


def parse_messages(
    messages: Sequence[Message], read_clip: Callable[[str], Events] | None = None
) -> list[Turn]:
    """Validate `messages`.

    Args:
        messages: Each has a `role` and a `content`. A part of the content may also be
            `{"type": "text", "text": ...}`, `{"type": "audio", "audio": events}` or
            `{"type": "audio", "id": clip_id}`.
        read_clip: Returns the events of a clip id.

    Raises:
        InputError: If `messages` is empty, or a role or a content is invalid.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(
            f"`messages` must be a non-empty list of dicts with a role and a content, not "
            f"{messages!r:.60}"
        )
    turns = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InputError(
                f"messages[{index}] must be a dict whose role is one of {', '.join(_ROLES)}, not "
                f"{message!r:.60}"
            )
        content = message.get("content")
        items = content if isinstance(content, list | tuple) else [content]
        parts = [_parse_part(item, index, read_clip) for item in items]
        if not any(map(len, parts)):
            raise InputError(f"messages[{index}] has no content")
        turns.append(Turn(message["role"], [part for part in parts if len(part)]))
    return turns


def _parse_part(item: object, index: int, read_clip: Callable[[str], Events] | None) -> Part:
    match item:
        case str() | Events():
            return item
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "audio", "audio": Events() as events}:
            return events
        case {"type": "audio", "id": str(clip_id)} if read_clip:
            return read_clip(clip_id)
    raise InputError(
        f"the content of messages[{index}] must be a text, the Events from "
        f"tokenizer.encode(audio), or a list of these; got {item!r:.60}"
    )


class ChatTemplate:
    """Surrounds the ids of each message's content with those of `tokenizer`'s chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._separator_cache: dict[tuple[str, ...], list[list[int]]] = {}
        self._control_ids: frozenset[int] = frozenset()

    def build_example(self, roles: Sequence[str], contents: Sequence[ArrayLike]) -> Example:
        """Return a dialogue whose targets are the assistant's contents and end-of-turn tokens.

        The last role must be `assistant`. Raises `InputError` if the template rejects `roles`.
        """
        separators = self._render_separators(roles)
        spans: list[tuple[ArrayLike, bool]] = [(separators[0], False)]
        for role, content, separator in zip(roles, contents, separators[1:], strict=True):
            target_length = self._count_end_of_turn_ids(separator) if role == ASSISTANT else 0
            spans += [
                (content, role == ASSISTANT),
                (separator[:target_length], True),
                (separator[target_length:], False),
            ]
        return Example.from_spans(spans)

    def build_prompt(
        self, roles: Sequence[str], contents: Sequence[ArrayLike]
    ) -> tuple[IntArray, int]:
        """Return the ids before the assistant's next content, and the id that ends its turn."""
        example = self.build_example([*roles, ASSISTANT], [*contents, []])
        end_ids = self._render_separators([*roles, ASSISTANT])[-1]
        return example.ids[: -len(end_ids)], end_ids[-1]

    def count_template_tokens(self, roles: Sequence[str]) -> int:
        """Return the length of `build_example`'s result without the contents."""
        return sum(map(len, self._render_separators(roles)))

    def _render_separators(self, roles: Sequence[str]) -> list[list[int]]:
        """Return the ids before each content, and the end-of-turn ids after the last one."""
        key = tuple(roles)
        if separators := self._separator_cache.get(key):
            return separators
        pieces = _PLACEHOLDER_PATTERN.split(self._render_text(roles))
        if pieces[1::2] != [str(index) for index in range(len(roles))]:
            raise InputError(
                f"the chat template omits, repeats or reorders messages with the roles {key}"
            )
        self._control_ids = self._control_ids or frozenset(
            token_id
            for token, token_id in self._tokenizer.get_added_vocab().items()
            if token.strip()
        )
        separators = self._tokenizer(
            pieces[::2], add_special_tokens=False, split_special_tokens=False
        )["input_ids"]
        separators[-1] = separators[-1][: self._count_end_of_turn_ids(separators[-1])]
        if not separators[-1]:  # the template ends a turn with plain text
            if self._tokenizer.eos_token_id is None:
                raise InputError("the tokenizer has no end-of-turn token and no eos_token")
            separators[-1] = [self._tokenizer.eos_token_id]
            self._control_ids |= {self._tokenizer.eos_token_id}
        if len(self._separator_cache) >= _MAX_CACHED_ROLE_SEQUENCES:
            self._separator_cache.clear()
        self._separator_cache[key] = separators
        return list(separators)

    def _render_text(self, roles: Sequence[str]) -> str:
        if is_sentencepiece(self._tokenizer) or not self._tokenizer.chat_template:
            raise InputError(
                "dialogue requires a chat template, and the tokenizer has none: use an "
                "instruction-tuned model, or set tokenizer.chat_template"
            )
        from jinja2 import TemplateError

        messages = [
            {"role": role, "content": f"@@content-{index}@@"} for index, role in enumerate(roles)
        ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except TemplateError as error:
            raise InputError(
                f"the chat template rejects the roles {tuple(roles)}: {get_first_line(error)}"
            ) from error

    def _count_end_of_turn_ids(self, separator: list[int]) -> int:
        """Return the length of `separator` through its first control token, or 0 if it has none."""
        is_control = [token_id in self._control_ids for token_id in separator]
        return is_control.index(True) + 1 if any(is_control) else 0
