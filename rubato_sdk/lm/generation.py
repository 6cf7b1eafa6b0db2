"""Speech generation and audio streaming with transformers' `model.generate`."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.arrays import IntArray, Samples, to_int64
from rubato_sdk.detokenizer import Detokenizer
from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.lm.context_length import get_context_length
from rubato_sdk.lm.duration_constraints import NO_LIMIT, DurationLimits
from rubato_sdk.lm.extension import read_model_vocabulary
from rubato_sdk.lm.logits_processor import Grammar, Seconds
from rubato_sdk.lm.truncation import warn_truncated
from rubato_sdk.tokens.table import MARKER_COUNT
from rubato_sdk.tokens.vocabulary import Vocabulary

NO_PENALTY_OPTIONS = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
"""Disables the penalties of `generate`, which would bias durations towards rare, long ones."""


def generation_options(
    vocabulary: Vocabulary,
    *,
    seconds: Seconds = None,
    max_seconds: Seconds = None,
    max_event_seconds: Seconds = None,
    code_penalty: float = 1.0,
) -> dict[str, Any]:
    """Return arguments for `model.generate`: the `Grammar`, the end marker and `max_new_tokens`.

    The arguments are those of `Grammar`.

    Raises:
        InputError: If a prompt has neither `seconds` nor `max_seconds`, or they are infeasible.
    """
    grammar = Grammar(
        vocabulary,
        seconds=seconds,
        max_seconds=max_seconds,
        max_event_seconds=max_event_seconds,
        code_penalty=code_penalty,
    )
    token_count = max(count_max_speech_tokens(vocabulary, limits) for limits in grammar.limits)
    return {
        "logits_processor": [grammar],
        "max_new_tokens": token_count + MARKER_COUNT,
        "eos_token_id": vocabulary.end_id,
        "pad_token_id": vocabulary.end_id,
        **NO_PENALTY_OPTIONS,
    }


def count_max_speech_tokens(vocabulary: Vocabulary, limits: DurationLimits) -> int:
    """Return the most ids that the grammar allows between the markers under `limits`.

    Raises:
        InputError: If `limits` does not bound the event count.
    """
    event_count = limits.event_count or limits.max_event_count
    if event_count == NO_LIMIT:
        raise InputError(
            "the speech has no length limit: pass seconds or max_seconds (at most 1e8); "
            "Prompter.seconds_left returns the maximum for a context"
        )
    return event_count * vocabulary.tokens_per_event


class AudioStreamer:
    """A `streamer` for `model.generate` on one prompt. Iterating yields each event's audio.

    Decoding runs in the iterating thread, concurrently with generation. If generation ends with no
    end marker, iteration issues a `TruncationWarning`.

    Args:
        detokenizer: The detokenizer of the model's vocabulary.
        voice: A voice prompt that initializes the decoder's state.
        sample_rate: The output sample rate. The default is the detokenizer's.
        timeout: The seconds to wait for an id, after which iteration raises `TimeoutError`.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        *,
        voice: Events | None = None,
        sample_rate: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self.stream = detokenizer.stream(prompt=voice, sample_rate=sample_rate)
        self._vocabulary = detokenizer.vocabulary
        self._timeout = timeout
        self._queue: queue.SimpleQueue[IntArray | BaseException | None] = queue.SimpleQueue()
        self._has_prompt = False

    def put(self, value: Tensor) -> None:
        """Receive the prompt `[1, length]` on the first call, and then each step's ids.

        Raises:
            InputError: If the batch size is not 1.
        """
        ids = to_int64(value, "ids")
        if len(ids) != 1:
            raise InputError(f"AudioStreamer supports one prompt; got batch size {len(ids)}")
        ids = ids.ravel()
        if not self._has_prompt:
            ids = _get_unfinished_speech(ids, self._vocabulary)
            self._has_prompt = True
        self._queue.put(ids)

    def end(self) -> None:
        """Signal that generation has finished."""
        self._queue.put(None)

    def fail(self, error: BaseException) -> None:
        """Raise `error` in the iterating thread, which would otherwise block until the timeout."""
        self._queue.put(error)

    def __iter__(self) -> Iterator[Samples]:
        while (ids := self._receive_ids()) is not None:
            if len(audio := self.stream.push(ids)):
                yield audio
        if len(audio := self.stream.finish(drop_partial=True)):
            yield audio
        if not self.stream.ended:
            warn_truncated(
                f"the speech is truncated after {self.stream.seconds:g} s, with no end marker"
            )

    def _receive_ids(self) -> IntArray | None:
        try:
            message = self._queue.get(timeout=self._timeout)
        except queue.Empty:
            raise TimeoutError(
                f"generation produced no id within timeout={self._timeout:g} s"
            ) from None
        if isinstance(message, BaseException):
            raise message
        return message


def stream_speech(
    model: Any,
    inputs: Mapping[str, Tensor],
    detokenizer: Detokenizer,
    *,
    voice: Events | None = None,
    sample_rate: int | None = None,
    **options: Any,
) -> Iterator[Samples]:
    """Run `model.generate(**inputs, **options)` on a thread, and yield each event's audio.

    An error in generation is re-raised here, and closing the iterator stops generation. If a limit
    ends the speech, a `TruncationWarning` is issued.

    Args:
        model: An extended causal language model.
        inputs: One prompt, from `Prompter`.
        detokenizer: The detokenizer of the model's vocabulary.
        voice: Initializes the decoder's state. The default is the voice prompt in `inputs`.
        sample_rate: The output sample rate. The default is the detokenizer's.
        options: The result of `generation_options`, and any sampling arguments.

    Raises:
        InputError: If the vocabularies differ, or the speech can't fit the model's context.
    """
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"`inputs` must be the result of prompter(text), not {type(inputs).__name__}"
        )
    processors = options.get("logits_processor", ())
    grammars = [processor for processor in processors if isinstance(processor, Grammar)]
    check_vocabularies(model, detokenizer.vocabulary, "detokenizer", grammars)
    if max_new_tokens := options.get("max_new_tokens"):
        is_exact = any(grammar.limits[0].event_count for grammar in grammars)
        required_length = max_new_tokens - 1 if is_exact else 1  # the prompt has the start marker
        options["max_new_tokens"] = clamp_to_context(
            model, inputs["input_ids"].shape[1], max_new_tokens, required_length
        )
    if voice is None and "input_ids" in inputs:
        prompt_ids = to_int64(inputs["input_ids"], "input_ids").ravel()
        voice = _find_voice_prompt(prompt_ids, detokenizer.vocabulary)
    streamer = AudioStreamer(detokenizer, voice=voice, sample_rate=sample_rate)

    def generate(is_cancelled: Callable[..., Tensor]) -> None:
        criteria = [*options.pop("stopping_criteria", ()), is_cancelled]
        tensors = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        model.generate(**tensors, **options, streamer=streamer, stopping_criteria=criteria)

    with run_in_background(generate, streamer.fail):
        yield from streamer


@contextmanager
def run_in_background(
    generate: Callable[[Callable[..., Tensor]], None],
    report_error: Callable[[BaseException], object],
) -> Iterator[None]:
    """Run `generate` on a thread. Its argument is a stopping criterion that the exit triggers."""
    cancel_event = threading.Event()

    def is_cancelled(input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), cancel_event.is_set(), dtype=torch.bool)

    def run_generation() -> None:
        try:
            generate(is_cancelled)
        except BaseException as error:
            report_error(error)

    thread = threading.Thread(target=run_generation, daemon=True)
    thread.start()
    try:
        yield
    finally:
        cancel_event.set()
        thread.join()


def clamp_to_context(
    model: Any, prompt_length: int, max_new_tokens: int, required_length: int = 1
) -> int:
    """Return `max_new_tokens`, reduced to fit the context of `model`.

    Raises:
        InputError: If fewer than `required_length` new tokens fit.
    """
    # A stacked model has one position for each event, and applies its context itself.
    if hasattr(model, "depth_transformer"):
        return max_new_tokens
    context_length = get_context_length(model.config)
    if prompt_length + required_length > context_length:
        raise InputError(
            f"prompt length ({prompt_length}) + new tokens ({required_length}) exceeds "
            f"max_position_embeddings ({context_length})"
        )
    return min(max_new_tokens, context_length - prompt_length)


def _get_unfinished_speech(prompt_ids: IntArray, vocabulary: Vocabulary) -> IntArray:
    """Return the ids from the last start marker on, or no ids if an end marker follows that."""
    is_marker = (prompt_ids == vocabulary.start_id) | (prompt_ids == vocabulary.end_id)
    marker_indices = np.flatnonzero(is_marker)
    if len(marker_indices) and prompt_ids[marker_indices[-1]] == vocabulary.start_id:
        return prompt_ids[marker_indices[-1] :]
    return prompt_ids[:0]


def _find_voice_prompt(prompt_ids: IntArray, vocabulary: Vocabulary) -> Events | None:
    """Return the voice prompt, with or without a transcript, or None if there is no valid one."""
    start_counts = (prompt_ids == vocabulary.start_id).cumsum()
    has_transcript = start_counts.max(initial=0) == 2  # that voice prompt has its own markers
    ids = prompt_ids[start_counts == int(has_transcript)]
    with suppress(InputError):  # a custom prompt may use speech ids in another way
        return vocabulary.to_events(ids[vocabulary.is_event_id(ids)]) or None
    return None


def check_vocabularies(
    model: Any, expected: Vocabulary, owner: str, grammars: Sequence[Grammar] = ()
) -> None:
    """Raise `InputError` unless the model and the grammars use `expected`, that of `owner`."""
    vocabularies = [("grammar", grammar.vocabulary) for grammar in grammars]
    if (model_vocabulary := read_model_vocabulary(model.config)) is not None:
        vocabularies.append(("model", model_vocabulary))
    for name, actual in vocabularies:
        expected.codec.check_same(actual.codec, f"the {name}'s ids")
        if (actual.offset, actual.depth) != (expected.offset, expected.depth):
            raise InputError(
                f"the {name} has depth {actual.depth} and offset {actual.offset}, but the "
                f"{owner} has depth {expected.depth} and offset {expected.offset}: load both "
                "from the model's directory"
            )
    required_size = expected.offset + expected.size
    if getattr(model.config, "vocab_size", math.inf) < required_size:
        raise InputError(
            f"the model's vocab_size ({model.config.vocab_size}) is less than the {required_size} "
            "ids that the vocabulary requires: load the extended model"
        )
