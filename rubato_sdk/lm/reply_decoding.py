"""Constrains and parses one generated sequence that alternates text and speech."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rubato_sdk.events import Events
from rubato_sdk.lm.chat import Part
from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.lm.logits_processor import Grammar, parse_sequences
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.tokens.reader import IdReader
from rubato_sdk.tokens.table import MARKER_COUNT
from rubato_sdk.tokens.text_tokenizer import decode_text, list_control_ids
from rubato_sdk.validation import validate_int

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class ReplyGrammar:
    """A logits processor for one sequence: valid events inside speech, and no control tokens.

    Args:
        prompter: The model's prompter.
        stop_id: The id that ends the sequence.
        min_length: The sequence length, prompt included, from which `stop_id` may follow.
        allows_text, allows_speech: Whether text and tags, or a start marker, may occur.
    """

    def __init__(
        self,
        prompter: Prompter,
        stop_id: int,
        *,
        min_length: int = 0,
        allows_text: bool = True,
        allows_speech: bool = True,
    ) -> None:
        vocabulary = prompter.vocabulary
        self._speech_grammar = Grammar(vocabulary)
        self._stop_id = stop_id
        self._min_length = min_length
        is_text = torch.full((vocabulary.offset,), allows_text)
        control_ids = list_control_ids(prompter.text_tokenizer)
        is_text[[token_id for token_id in control_ids if token_id < vocabulary.offset]] = False
        other_ids = [stop_id]
        if allows_text:
            other_ids += prompter.text_encoder.tag_ids.values()
        if allows_speech:
            other_ids.append(vocabulary.start_id)
        self._allowed_ids = torch.cat([is_text.nonzero()[:, 0], torch.tensor(other_ids)])

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return a copy of `scores` `[1, vocab_size]` with -inf for the ids that can't follow."""
        if parse_sequences(self._speech_grammar.vocabulary, input_ids).is_in_speech.item():
            return self._speech_grammar(input_ids, scores)
        allowed_ids = self._allowed_ids = self._allowed_ids.to(scores.device)
        output = torch.full_like(scores, -torch.inf)
        output[:, allowed_ids] = scores[:, allowed_ids]
        if input_ids.shape[1] < self._min_length:
            output[:, self._stop_id] = -torch.inf
        return output


class ReplyReader:
    """A `streamer` and stopping criterion of `model.generate` that parses one sequence's new ids.

    A limit never forces an end marker here, so a sequence is complete only if the model ended it.

    Args:
        prompter: The model's prompter.
        stop_id: The id that ends the sequence. If it is the end marker, the prompt ends in speech.
        max_seconds: The maximum total length of the new speech.
        max_text_tokens: The maximum total number of new text ids.
        emit_piece: Receives each new piece of text, and each event.

    Attributes:
        parts: The texts and the spans of speech, after `end`.
        is_complete: Whether `stop_id` has been read.
        reached_limit: The limit that ended the sequence, for an error message.
        max_new_tokens: A token count that only a sequence beyond a limit reaches.

    Raises:
        InputError: If a limit is invalid.
    """

    def __init__(
        self,
        prompter: Prompter,
        stop_id: int,
        *,
        max_seconds: float,
        max_text_tokens: int,
        emit_piece: Callable[[Part], object] = lambda _: None,
    ) -> None:
        self._tokenizer = prompter.text_tokenizer
        self._vocabulary = vocabulary = prompter.vocabulary
        self.stop_id = stop_id
        self._max_seconds = max_seconds
        self._max_text_tokens = validate_int(max_text_tokens, "max_text_tokens", 1, 1 << 30)
        self._emit_piece = emit_piece
        limits = build_duration_limits(vocabulary, max_seconds=max_seconds)
        self._remaining_frame_count = limits.frame_count
        self._remaining_event_count = limits.max_event_count
        self._text_token_count = 0
        self._speech_reader = IdReader(vocabulary) if stop_id == vocabulary.end_id else None
        self._events: list[Events] = []
        self._text_ids: list[int] = []
        self._emitted_length = 0
        self._has_prompt = False
        self._is_stopped = False
        self.parts: list[Part] = []
        self.is_complete = False
        self.reached_limit = "the model's context"
        max_event_length = vocabulary.tokens_per_event + MARKER_COUNT
        self.max_new_tokens = max_text_tokens + (limits.max_event_count + 1) * max_event_length

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        """Return whether generation must stop, `[1]`."""
        return input_ids.new_full((len(input_ids),), self._is_stopped, dtype=torch.bool)

    def put(self, value: Tensor) -> None:
        """Receive the prompt on the first call, and then each step's ids."""
        if self._has_prompt:
            for token_id in value.flatten().tolist():
                if not self._is_stopped:
                    self._read_id(token_id)
        self._has_prompt = True

    def end(self) -> None:
        """Complete `parts`."""
        self._finish_part()

    def _read_id(self, token_id: int) -> None:
        if token_id == self.stop_id:
            self.is_complete = self._is_stopped = True
        elif token_id in (self._vocabulary.start_id, self._vocabulary.end_id):
            self._finish_part()
            is_start = token_id == self._vocabulary.start_id
            self._speech_reader = IdReader(self._vocabulary) if is_start else None
        elif self._speech_reader is None:
            self._read_text_id(token_id)
        elif event := self._speech_reader.read([token_id]):
            self._read_event(event)

    def _read_text_id(self, token_id: int) -> None:
        self._text_token_count += 1
        if self._text_token_count > self._max_text_tokens:
            self._stop_at_limit(f"max_text_tokens={self._max_text_tokens}")
            return
        self._text_ids.append(token_id)
        self._emit_text(decode_text(self._tokenizer, self._text_ids).rstrip(_INCOMPLETE_CHARACTER))

    def _read_event(self, event: Events) -> None:
        self._remaining_frame_count -= event.frames
        self._remaining_event_count -= 1
        if min(self._remaining_frame_count, self._remaining_event_count) < 0:
            self._stop_at_limit(f"max_seconds={self._max_seconds:g}")
            return
        self._events.append(event)
        self._emit_piece(event)

    def _emit_text(self, text: str) -> None:
        if len(text) > self._emitted_length:
            self._emit_piece(text[self._emitted_length :])
            self._emitted_length = len(text)

    def _finish_part(self) -> None:
        if self._events:
            self.parts.append(Events.join(self._events))
        if text := decode_text(self._tokenizer, self._text_ids):
            self._emit_text(text)
            self.parts.append(text)
        self._events = []
        self._text_ids = []
        self._emitted_length = 0

    def _stop_at_limit(self, limit: str) -> None:
        self.reached_limit = limit
        self._is_stopped = True
