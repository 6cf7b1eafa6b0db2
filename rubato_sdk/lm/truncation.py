"""Reports generated speech that a limit ended."""

from __future__ import annotations

import warnings

from rubato_sdk.events import Events
from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.tokens.vocabulary import Vocabulary


class TruncationWarning(UserWarning):
    """`max_seconds` or a token limit, and not the model, ended the speech."""


def warn_truncated(message: str) -> None:
    """Issue a `TruncationWarning`. Unlike `warnings.warn`, this reports every repetition."""
    warnings.warn_explicit(message, TruncationWarning, __file__, 0, module=__name__)


def reaches_max_seconds(events: Events, vocabulary: Vocabulary, max_seconds: float) -> bool:
    """Return whether the grammar forced the end marker after `events`, which may be truncated.

    Args:
        events: One generated utterance.
        vocabulary: The vocabulary of the grammar.
        max_seconds: The limit that the utterance was generated with.

    Raises:
        InputError: If `events` come from another codec, or `max_seconds` is invalid.
    """
    vocabulary.codec.check_same(events.codec)
    limits = build_duration_limits(vocabulary, max_seconds=max_seconds)
    remaining_frame_count = limits.frame_count - events.frames
    return remaining_frame_count < limits.min_duration or len(events) >= limits.max_event_count
