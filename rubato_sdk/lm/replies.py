"""Dialogue, transcription and speech continuation, with a flat or a stacked model."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError, TruncationError
from rubato_sdk.events import Events
from rubato_sdk.lm.chat import ASSISTANT, Message, Part, parse_messages
from rubato_sdk.lm.generation import (
    NO_PENALTY_OPTIONS,
    check_vocabularies,
    clamp_to_context,
    run_in_background,
)
from rubato_sdk.lm.prompt_format import CONTINUATION, DIALOGUE, TRANSCRIPTION
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.reply_decoding import ReplyGrammar, ReplyReader
from rubato_sdk.tokens.text_tokenizer import get_eos_id
from rubato_sdk.validation import validate_float

_MODALITIES = ("any", "text", "speech")
_DEFAULT_MAX_SECONDS = 60.0
_DEFAULT_MAX_TEXT_TOKENS = 512
_DEFAULT_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Reply:
    """An assistant's turn.

    Attributes:
        parts: Its texts and spans of speech, in order.
        is_truncated: Whether a limit ended it, which requires `allow_cut`.
    """

    parts: tuple[Part, ...]
    is_truncated: bool = False

    @property
    def text(self) -> str:
        """All its texts, separated by spaces."""
        texts = (part.strip() for part in self.parts if isinstance(part, str))
        return " ".join(filter(None, texts))

    @property
    def speech(self) -> Events | None:
        """All its speech, or None if it has none."""
        spans = [part for part in self.parts if isinstance(part, Events)]
        return Events.join(spans) if spans else None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        return {"role": ASSISTANT, "content": list(self.parts)}


def generate_reply(
    model: Any,
    prompter: Prompter,
    messages: Sequence[Message],
    *,
    modality: str = "any",
    max_seconds: float = _DEFAULT_MAX_SECONDS,
    max_text_tokens: int = _DEFAULT_MAX_TEXT_TOKENS,
    temperature: float = _DEFAULT_TEMPERATURE,
    allow_cut: bool = False,
    on_piece: Callable[[Part], object] = lambda _: None,
    **options: Any,
) -> Reply:
    """Generate the assistant's next turn, in which the model alternates text and speech.

    Args:
        model: An extended causal language model or a `StackedModel`.
        prompter: The model's prompter.
        messages: Dicts with a `role`, and as `content` a text, `Events`, or a list of these.
        modality: `any`, or `text` or `speech` to allow only that.
        max_seconds: The maximum total length of the reply's speech.
        max_text_tokens: The maximum total length of its text.
        temperature: The sampling temperature. 0 is greedy.
        allow_cut: Whether to return a reply that a limit ended.
        on_piece: Receives each new piece of text, and each event, as it is generated.
        options: Other arguments of `model.generate`, such as `top_k` and `top_p`.

    Raises:
        InputError: If an argument is invalid, the model was not trained on dialogue, or `messages`
            exceed its context.
        TruncationError: If a limit or the context ends the reply, and `allow_cut` is false.
    """
    prompter.format.check_kind(DIALOGUE)
    if modality not in _MODALITIES:
        raise InputError(f"modality must be one of {', '.join(_MODALITIES)}, not {modality!r}")
    turns = parse_messages(messages)
    prompt_ids, stop_id = prompter.chat_template.build_prompt(
        [turn.role for turn in turns], [prompter.encode_parts(turn.parts) for turn in turns]
    )
    grammar = ReplyGrammar(
        prompter,
        stop_id,
        min_length=len(prompt_ids) + 1,
        allows_text=modality != "speech",
        allows_speech=modality != "text",
    )
    reader = ReplyReader(
        prompter,
        stop_id,
        max_seconds=max_seconds,
        max_text_tokens=max_text_tokens,
        emit_piece=on_piece,
    )
    _run_generation(model, prompter, prompt_ids, grammar, reader, temperature, options)
    _check_complete(reader, "reply", allow_cut)
    return Reply(tuple(reader.parts), is_truncated=not reader.is_complete)


def stream_reply(
    model: Any, prompter: Prompter, messages: Sequence[Message], **options: Any
) -> Iterator[Part | Reply]:
    """Run `generate_reply` on a thread. Yield each piece of text and each event, then the `Reply`.

    The arguments and the exceptions are those of `generate_reply`. Closing the iterator stops
    generation.
    """
    items: queue.SimpleQueue[Part | Reply | BaseException] = queue.SimpleQueue()

    def generate(is_cancelled: Callable[..., Any]) -> None:
        criteria = [*options.pop("stopping_criteria", ()), is_cancelled]
        items.put(
            generate_reply(
                model, prompter, messages, on_piece=items.put, stopping_criteria=criteria, **options
            )
        )

    with run_in_background(generate, items.put):
        while not isinstance(item := items.get(), Reply | BaseException):
            yield item
    if isinstance(item, BaseException):
        raise item
    yield item


def transcribe(
    model: Any,
    prompter: Prompter,
    speech: Events,
    *,
    max_text_tokens: int = _DEFAULT_MAX_TEXT_TOKENS,
    temperature: float = 0.0,
    **options: Any,
) -> str:
    """Return the transcript of `speech`. The other arguments are those of `generate_reply`.

    Raises:
        InputError: If an argument is invalid, the model was not trained on transcription, or
            `speech` exceeds its context.
        TruncationError: If `max_text_tokens` or the context ends the transcript.
    """
    prompter.format.check_kind(TRANSCRIPTION)
    stop_id = get_eos_id(prompter.text_tokenizer)
    grammar = ReplyGrammar(prompter, stop_id, allows_speech=False)
    reader = ReplyReader(prompter, stop_id, max_seconds=1, max_text_tokens=max_text_tokens)
    prompt_ids = _encode_speech_prompt(prompter, speech)
    _run_generation(model, prompter, prompt_ids, grammar, reader, temperature, options)
    _check_complete(reader, "transcript", None)
    return Reply(tuple(reader.parts)).text


def continue_speech(
    model: Any,
    prompter: Prompter,
    speech: Events,
    *,
    max_seconds: float = _DEFAULT_MAX_SECONDS,
    temperature: float = _DEFAULT_TEMPERATURE,
    allow_cut: bool = False,
    **options: Any,
) -> Events:
    """Return the events that follow `speech`, which are none if the model ends it at once.

    `max_seconds` limits the new events. The other arguments are those of `generate_reply`.

    Raises:
        InputError: If an argument is invalid, the model was not trained on continuation, or
            `speech` exceeds its context.
        TruncationError: If a limit or the context ends the speech, and `allow_cut` is false.
    """
    prompter.format.check_kind(CONTINUATION)
    stop_id = prompter.vocabulary.end_id
    grammar = ReplyGrammar(prompter, stop_id)
    reader = ReplyReader(prompter, stop_id, max_seconds=max_seconds, max_text_tokens=1)
    prompt_ids = _encode_speech_prompt(prompter, speech)[:-1]  # without the end marker
    _run_generation(model, prompter, prompt_ids, grammar, reader, temperature, options)
    _check_complete(reader, "speech", allow_cut)
    return Reply(tuple(reader.parts)).speech or speech[:0].with_depth(prompter.vocabulary.depth)


def _encode_speech_prompt(prompter: Prompter, speech: Events) -> IntArray:
    if not isinstance(speech, Events) or not speech:
        raise InputError(
            f"`speech` must be non-empty Events from tokenizer.encode(audio), not {speech!r:.60}"
        )
    return np.concatenate([np.array(prompter.bos_ids, np.int64), prompter.encode_parts([speech])])


def _run_generation(
    model: Any,
    prompter: Prompter,
    prompt_ids: IntArray,
    grammar: ReplyGrammar,
    reader: ReplyReader,
    temperature: float,
    options: dict[str, Any],
) -> None:
    check_vocabularies(model, prompter.vocabulary, "prompter")
    input_ids = torch.from_numpy(prompt_ids)[None].to(model.device)
    arguments: dict[str, Any] = {"do_sample": False}
    if validate_float(temperature, "temperature", 0, 100):
        arguments = {"do_sample": True, "temperature": float(temperature)}
    arguments |= NO_PENALTY_OPTIONS | options
    if arguments.get("num_beams", 1) != 1 or arguments.get("num_return_sequences", 1) != 1:
        raise InputError("num_beams and num_return_sequences must be 1")
    arguments["logits_processor"] = [*options.get("logits_processor", ()), grammar]
    arguments["stopping_criteria"] = [*options.get("stopping_criteria", ()), reader]
    model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=clamp_to_context(model, len(prompt_ids), reader.max_new_tokens),
        eos_token_id=reader.stop_id,
        pad_token_id=reader.stop_id,
        streamer=reader,
        **arguments,
    )


def _check_complete(reader: ReplyReader, name: str, allow_cut: bool | None) -> None:
    """Raise `TruncationError` for an incomplete sequence. None means that there is no option."""
    if not (reader.is_complete or allow_cut):
        advice = "" if allow_cut is None else ": pass allow_cut=True to get what was generated"
        raise TruncationError(f"the {name} reached {reader.reached_limit}{advice}")
