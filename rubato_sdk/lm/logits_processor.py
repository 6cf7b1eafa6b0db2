"""`Grammar`: constrains a language model to valid speech."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.errors import InputError
from rubato_sdk.lm.duration_constraints import (
    NO_LIMIT,
    build_duration_limits,
    compute_duration_bias,
    is_end_forced,
)
from rubato_sdk.lm.truncation import warn_truncated
from rubato_sdk.runtime.device import copy_to_device
from rubato_sdk.tokens.table import MARKER_COUNT
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_positive

Seconds = float | Sequence[float | None] | None
_MAX_ABS_LOGIT = 1e4  # replaces non-finite logits, so that an allowed id always stays possible
_START, _END = range(MARKER_COUNT)  # the markers' ids, relative to the vocabulary's offset


class GrammarState(NamedTuple):
    """The parse of a batch of sequences. Each tensor but `speech_ids` is `[batch]`."""

    speech_ids: Tensor
    """`[batch, length]`: the ids after the last start marker, less the offset; -1 elsewhere."""
    is_in_speech: Tensor
    """Whether the last marker is a start marker."""
    is_after_end: Tensor
    """Whether the last id is the end marker."""
    token_position: Tensor
    """The position of the next id in its event."""
    event_count: Tensor
    frame_count: Tensor


class Grammar:
    """A transformers logits processor. It is stateless, so it supports beams and left padding.

        >>> model.generate(**inputs, logits_processor=[Grammar(vocabulary, seconds=3)])

    Each timing control is one value, or one for each prompt, and applies to the ids after the last
    start marker.

    Args:
        vocabulary: The model's speech vocabulary.
        seconds: The exact length of the speech.
        max_seconds: The maximum length. Reaching it issues a `TruncationWarning`.
        max_event_seconds: The maximum length of an event.
        code_penalty: A repetition penalty that applies to codes and not to durations.

    Raises:
        InputError: If the controls are invalid or infeasible.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        seconds: Seconds = None,
        max_seconds: Seconds = None,
        max_event_seconds: Seconds = None,
        code_penalty: float = 1.0,
    ) -> None:
        self.vocabulary = vocabulary
        self._code_penalty = validate_positive(code_penalty, "code_penalty")
        controls: list[Any] = [
            np.array(control, object).ravel()
            for control in (seconds, max_seconds, max_event_seconds)
        ]
        value_counts = [len(control) for control in controls]
        if len(set(value_counts) - {1}) > 1 or 0 in value_counts:
            raise InputError(
                "seconds, max_seconds and max_event_seconds must each be one value, or one for "
                f"each prompt; got {value_counts} values"
            )
        self.limits = [
            build_duration_limits(vocabulary, *prompt_controls)
            for prompt_controls in zip(*np.broadcast_arrays(*controls), strict=True)
        ]
        self._is_max_limited = np.array(
            [limits.max_event_count < NO_LIMIT for limits in self.limits]
        )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return a copy of `scores` with -inf for the ids that can't follow `input_ids`.

        Args:
            input_ids: The ids so far, `[batch, sequence_length]`.
            scores: The next-token logits, `[batch, vocab_size]`.

        Raises:
            InputError: If the timing controls do not match the batch, or `scores` does not cover
                the speech ids.
        """
        sequences_per_prompt, remainder = divmod(len(scores), len(self.limits))
        is_grouped = sequences_per_prompt > 1 and len(self.limits) > 1
        if remainder or (is_grouped and not self._is_grouped_by_prompt(input_ids)):
            raise InputError(
                f"the timing controls have {len(self.limits)} values, which does not match a "
                f"batch of {len(scores)} sequences"
            )
        limits = copy_to_device(np.repeat(self.limits, sequences_per_prompt, 0), scores.device)
        state = parse_sequences(self.vocabulary, input_ids)
        scores = apply_grammar(self.vocabulary, state, scores, limits, self._code_penalty)
        if self._is_max_limited.any():
            self._warn_if_truncated(state, limits)
        return scores

    def _is_grouped_by_prompt(self, ids: Tensor) -> bool:
        """Return whether the sequences that share timing controls also share a prompt."""
        is_in_prompt = (ids == self.vocabulary.start_id).cumsum(1) == 0
        prompts = torch.where(is_in_prompt, ids, 0).view(len(self.limits), -1, ids.shape[1])
        return bool((prompts == prompts[:, :1]).all())

    def _warn_if_truncated(self, state: GrammarState, limits: Tensor) -> None:
        is_ending = state.is_in_speech & (state.token_position == 0)
        is_ending &= is_end_forced(limits, state.event_count, state.frame_count)
        sequences_per_prompt = len(limits) // len(self.limits)
        is_truncated = is_ending.cpu().numpy() & self._is_max_limited.repeat(sequences_per_prompt)
        if is_truncated.any():
            warn_truncated(
                "the speech reached max_seconds and may be truncated, at batch indices "
                f"{np.flatnonzero(is_truncated).tolist()}: increase max_seconds"
            )


def parse_sequences(
    vocabulary: Vocabulary, ids: Tensor, lengths: Tensor | None = None
) -> GrammarState:
    """Parse `ids` `[batch, length]`. If `lengths` `[batch]` is given, later ids are ignored."""
    codec = vocabulary.codec
    positions = torch.arange(1, ids.shape[1] + 1, device=ids.device)  # 0 means "not found"
    relative_ids = ids - vocabulary.offset
    if lengths is None:
        lengths = ids.new_full((len(ids),), ids.shape[1])
    else:
        relative_ids = relative_ids.masked_fill(positions > lengths[:, None], -1)
    last_start = ((relative_ids == _START) * positions).amax(1)
    last_end = ((relative_ids == _END) * positions).amax(1)
    is_in_speech = last_start > last_end
    speech_ids = relative_ids.masked_fill(positions <= last_start[:, None], -1)
    speech_length = lengths - last_start
    event_count = speech_length // vocabulary.tokens_per_event
    if codec.fixed_duration is None:
        durations = speech_ids - MARKER_COUNT + 1
        frame_count = (durations * ((durations >= 1) & (durations <= codec.max_duration))).sum(1)
    else:
        frame_count = event_count * codec.fixed_duration
    return GrammarState(
        speech_ids=speech_ids,
        is_in_speech=is_in_speech,
        is_after_end=last_end == lengths,
        token_position=torch.where(is_in_speech, speech_length % vocabulary.tokens_per_event, 0),
        event_count=event_count,
        frame_count=frame_count,
    )


def apply_grammar(
    vocabulary: Vocabulary,
    state: GrammarState,
    logits: Tensor,
    limits: Tensor,
    code_penalty: float = 1.0,
) -> Tensor:
    """Return a copy of `logits` `[batch, vocab_size]` with the grammar's bias added.

    Args:
        vocabulary: The model's speech vocabulary.
        state: The result of `parse_sequences`.
        logits: The model's next-token logits.
        limits: Each sequence's `DurationLimits`, `[batch, 6]`.
        code_penalty: The repetition penalty for codes.

    Raises:
        InputError: If `logits` does not cover the speech ids.
    """
    required_size = vocabulary.offset + vocabulary.size
    if logits.shape[1] < required_size:
        raise InputError(
            f"the logits have {logits.shape[1]} ids, but the vocabulary requires {required_size}: "
            "call extend on the model"
        )
    window_ids, bias = _compute_window_bias(vocabulary, state, limits)
    indices = window_ids + vocabulary.offset
    window_logits = logits.gather(1, indices).nan_to_num(
        -_MAX_ABS_LOGIT, _MAX_ABS_LOGIT, -_MAX_ABS_LOGIT
    )
    if code_penalty != 1:
        is_repeated = _find_repeated_codes(vocabulary, state, window_ids)
        penalized_logits = torch.where(
            window_logits > 0, window_logits / code_penalty, window_logits * code_penalty
        )
        window_logits = torch.where(is_repeated, penalized_logits, window_logits)
    output = torch.full_like(logits, -torch.inf)
    return output.scatter_(1, indices, (window_logits + bias).to(logits.dtype))


def _compute_window_bias(
    vocabulary: Vocabulary, state: GrammarState, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a window of consecutive relative ids with every allowed id, and their bias.

    Both are `[batch, window_size]`. The logits outside the window are never read.
    """
    codec = vocabulary.codec
    # An event's first position shares its window with the markers.
    first_range_end = int(vocabulary.slot_edges[1]) - vocabulary.offset
    window_size = max(codec.codebook_size, first_range_end)
    token_position = state.token_position[:, None]
    is_inside_event = token_position > 0
    range_start = first_range_end + (token_position - 1) * codec.codebook_size
    window_start = torch.where(is_inside_event, range_start, 0)
    window_start = window_start.clamp_max(vocabulary.size - window_size)
    window_ids = window_start + torch.arange(window_size, device=limits.device)

    timing_bias = compute_duration_bias(
        limits, state.event_count, state.frame_count, codec.max_duration
    )
    boundary_bias = timing_bias.new_full(window_ids.shape, -torch.inf)
    boundary_bias[:, _END] = timing_bias[:, 0]
    if codec.fixed_duration is None:
        boundary_bias[:, MARKER_COUNT:first_range_end] = timing_bias[:, 1:]
    else:  # any code of codebook 0 begins an event of the fixed duration
        boundary_bias[:, MARKER_COUNT:first_range_end] = timing_bias[:, codec.fixed_duration, None]

    is_in_range = (window_ids >= range_start) & (window_ids < range_start + codec.codebook_size)
    bias = torch.where(is_inside_event, torch.where(is_in_range, 0, -torch.inf), boundary_bias)
    # Outside speech, only the start marker is allowed, or the end marker as padding after itself.
    allowed_marker = torch.where(state.is_after_end, _END, _START)[:, None]
    marker_bias = torch.where(window_ids == allowed_marker, 0, -torch.inf)
    return window_ids, torch.where(state.is_in_speech[:, None], bias, marker_bias)


def _find_repeated_codes(vocabulary: Vocabulary, state: GrammarState, window_ids: Tensor) -> Tensor:
    """Return a mask of the `window_ids` that are codes and already occur in the speech."""
    batch_size, window_size = window_ids.shape
    first_code_id = int(vocabulary.slot_edges[-1 - vocabulary.depth]) - vocabulary.offset
    indices = state.speech_ids - window_ids[:, :1]
    is_in_window = (state.speech_ids >= first_code_id) & (indices >= 0) & (indices < window_size)
    indices = torch.where(is_in_window, indices, window_size)  # an extra column, which is dropped
    mask = is_in_window.new_zeros(batch_size, window_size + 1)
    return mask.scatter_(1, indices, True)[:, :window_size]
