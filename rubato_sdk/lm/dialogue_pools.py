"""Dialogue examples, from a corpus's conversations and from lists of messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError
from rubato_sdk.lm.chat import ASSISTANT, USER, Message, parse_messages
from rubato_sdk.lm.example_pools import ExampleInputs, ExamplePool
from rubato_sdk.lm.examples import Example, convert_to_layout
from rubato_sdk.lm.prompt_format import DIALOGUE
from rubato_sdk.lm.turns import Turns

type Conversation = Sequence[Message] | Mapping[str, Any]
"""A list of messages, or a dict with such a list under `messages`."""


class CorpusDialoguePool(ExamplePool):
    """Each example is a run of exchanges between two parties, as long as fits the context.

    The user's turn is speech. The assistant's turn is each clip's transcript and then its speech.
    """

    kind = DIALOGUE

    def __init__(self, inputs: ExampleInputs, turns: Turns) -> None:
        self._inputs = inputs
        self._turns = turns
        too_long_indices: list[int] = []
        self.max_required_length = 0
        spans = []
        for start, end, length in self._split_into_examples():
            if length <= inputs.context:
                spans.append((start, end, length))
            else:
                too_long_indices.extend(
                    turns.clip_indices[turns.offsets[start] : turns.offsets[end]]
                )
                self.max_required_length = max(self.max_required_length, length)
        self.too_long_indices = np.array(too_long_indices, np.int64)
        self._starts, self._ends, self.lengths = np.array(spans, np.int64).reshape(-1, 3).T
        self.clip_indices = turns.clip_indices[turns.offsets[self._starts]]
        self.event_counts = self.lengths // inputs.budget.tokens_per_event
        self.repeats = inputs.clips.repeats[self.clip_indices]

    def build_example(self, index: int) -> Example:
        offsets = self._turns.offsets[self._starts[index] : self._ends[index] + 1]
        roles = [USER, ASSISTANT] * (len(offsets) // 2)
        contents = []
        for role, (start, end) in zip(roles, pairwise(offsets), strict=True):
            spans = []
            for clip_index in self._turns.clip_indices[start:end]:
                if role == ASSISTANT:
                    spans.append(self._inputs.clips.get_text_ids(clip_index))
                spans.append(self._inputs.read_speech_ids(clip_index))
            contents.append(np.concatenate(spans))
        return self._inputs.prompter.chat_template.build_example(roles, contents)

    def _split_into_examples(self) -> Iterable[tuple[int, int, int]]:
        """Yield each example's first turn, end turn and length. One exchange may be too long."""
        turns = self._turns
        speech_lengths = self._sum_by_turn(self._inputs.count_speech_positions())
        text_lengths = self._sum_by_turn(self._inputs.clips.text_lengths)
        exchange_lengths = (speech_lengths[:-1] + speech_lengths[1:] + text_lengths[1:]).tolist()
        begins_exchange = (
            turns.can_be_user[:-1] & turns.can_be_assistant[1:] & turns.follows_previous[1:]
        ).tolist()
        parties = turns.parties.tolist()

        @cache
        def count_template_tokens(turn_count: int) -> int:
            roles = [USER, ASSISTANT] * (turn_count // 2)
            return self._inputs.prompter.chat_template.count_template_tokens(roles)

        start = 0
        while start < len(begins_exchange):
            if not begins_exchange[start]:
                start += 1
                continue
            end = start + 2
            content_length = exchange_lengths[start]
            while (
                end < len(begins_exchange)
                and begins_exchange[end]
                and turns.follows_previous[end]
                and parties[end : end + 2] == parties[start : start + 2]
                and content_length + exchange_lengths[end] + count_template_tokens(end + 2 - start)
                <= self._inputs.context
            ):
                content_length += exchange_lengths[end]
                end += 2
            yield start, end, content_length + count_template_tokens(end - start)
            start = end

    def _sum_by_turn(self, clip_values: IntArray) -> IntArray:
        totals = np.append(0, clip_values[self._turns.clip_indices].cumsum())
        sums: IntArray = np.diff(totals[self._turns.offsets])
        return sums


class MessagePool(ExamplePool):
    """Each example is one list of messages, through its last assistant message.

    Attributes:
        too_long_names: The conversations that exceed the context, as `conversations[3]`.

    Raises:
        InputError: If a conversation is invalid, or has no assistant message.
    """

    kind = DIALOGUE

    def __init__(self, inputs: ExampleInputs, conversations: Iterable[Conversation]) -> None:
        self._examples = []
        self.too_long_names: list[str] = []
        self.max_required_length = 0
        lengths = []
        for index, conversation in enumerate(conversations):
            try:
                example = _encode_conversation(inputs, conversation)
            except InputError as error:
                raise InputError(f"conversations[{index}]: {error}") from error
            vocabulary = inputs.prompter.vocabulary
            length = len(convert_to_layout(example.ids, vocabulary, inputs.budget.layout))
            if length <= inputs.context:
                self._examples.append((example.ids.astype(np.int32), example.is_target))
                lengths.append(length)
            else:
                self.too_long_names.append(f"conversations[{index}]")
                self.max_required_length = max(self.max_required_length, length)
        self.lengths = np.array(lengths, np.int64)
        self.clip_indices = len(inputs.clips) + np.arange(len(lengths))  # after every clip
        self.event_counts = self.lengths // inputs.budget.tokens_per_event
        self.repeats = np.ones(len(lengths))
        self.too_long_indices = np.empty(0, np.int64)

    def build_example(self, index: int) -> Example:
        ids, is_target = self._examples[index]
        return Example(ids.astype(np.int64), is_target)


def _encode_conversation(inputs: ExampleInputs, conversation: Conversation) -> Example:
    messages: Any = conversation
    if isinstance(conversation, Mapping):
        messages = conversation.get("messages", conversation)
    turns = parse_messages(messages, inputs.clips.read_events_by_id)
    while turns and turns[-1].role != ASSISTANT:
        turns.pop()
    if not turns:
        raise InputError("no message has the role assistant, so nothing would be learnt")
    return inputs.prompter.chat_template.build_example(
        [turn.role for turn in turns], [inputs.prompter.encode_parts(turn.parts) for turn in turns]
    )
