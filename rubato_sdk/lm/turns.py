"""Orders a corpus's clips into the turns of conversations."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arrays import FloatArray, IntArray
from rubato_sdk.lm.chat import ASSISTANT, USER
from rubato_sdk.lm.clip_labels import ClipLabels
from rubato_sdk.lm.voice_prompts import is_speaker_known

_UNKNOWN = -1
_MAX_GAP_SECONDS = 10.0
"""A longer gap between two clips ends a conversation: a clip between them is probably missing."""
_CLIP_DTYPE = np.dtype(
    [
        ("conversation", "i8"),
        ("party", "i8"),
        ("turn", "f8"),
        ("offset", "f8"),
        ("start", "f8"),
        ("role", "i1"),
    ]
)
_ROLE_CODES = {USER: 0, ASSISTANT: 1}


class Turns(NamedTuple):
    """Runs of consecutive clips by one party. All arrays but the first two are `[turn_count]`."""

    clip_indices: IntArray
    """The clips, in conversation order."""
    offsets: IntArray
    """Turn `i` has `clip_indices[offsets[i] : offsets[i + 1]]`."""
    parties: IntArray
    follows_previous: NDArray[np.bool_]
    """Whether the turn comes directly after the previous one, in the same conversation."""
    can_be_user: NDArray[np.bool_]
    can_be_assistant: NDArray[np.bool_]


class TurnTable:
    """Collects each clip's position in its conversation."""

    def __init__(self) -> None:
        self._conversation_indices: dict[tuple[Hashable, str], int] = {}
        self._party_indices: dict[tuple[str, str], int] = {}
        self._chunks = [np.empty(0, _CLIP_DTYPE)]

    def add_clips(self, source: Hashable, clips: Sequence[ClipLabels]) -> None:
        """Append `clips`, which come from `source`."""
        records = [self._make_record(source, clip) for clip in clips]
        self._chunks.append(np.array(records, _CLIP_DTYPE))

    def find_turns(self, is_selected: NDArray[np.bool_], seconds: FloatArray) -> Turns:
        """Group the clips into turns, ordered by turn number, time and then corpus order.

        A clip that is not selected, or has no party, interrupts its conversation.

        Args:
            is_selected: Whether each clip may be used, `[clips]`.
            seconds: Each clip's length, `[clips]`.
        """
        records = np.concatenate(self._chunks)
        order = np.lexsort([records[name] for name in ("start", "offset", "turn", "conversation")])
        records = records[order]
        is_usable = is_selected[order] & (records["conversation"] != _UNKNOWN)
        is_usable &= records["party"] != _UNKNOWN
        follows_previous = np.zeros(len(order), bool)
        follows_previous[1:] = is_usable[:-1] & (np.diff(records["conversation"]) == 0)
        follows_previous &= ~_find_gaps(records, seconds[order])
        records = records[is_usable]
        follows_previous = follows_previous[is_usable]
        is_new_party = np.diff(records["party"], prepend=_UNKNOWN) != 0
        starts = np.flatnonzero(is_new_party | ~follows_previous)
        return Turns(
            clip_indices=order[is_usable],
            offsets=np.append(starts, len(records)),
            parties=records["party"][starts],
            follows_previous=follows_previous[starts],
            can_be_user=records["role"][starts] != _ROLE_CODES[ASSISTANT],
            can_be_assistant=records["role"][starts] != _ROLE_CODES[USER],
        )

    def _make_record(
        self, source: Hashable, clip: ClipLabels
    ) -> tuple[int, int, float, float, float, int]:
        role = clip.role if clip.role in _ROLE_CODES else clip.speaker.lower()
        if role in _ROLE_CODES:
            party = ("role", role)
        elif is_speaker_known(clip.speaker):
            party = ("speaker", clip.speaker)
        else:
            party = ("channel", clip.channel)
        conversation_index = party_index = _UNKNOWN
        if clip.conversation:
            conversation_index = self._conversation_indices.setdefault(
                (source, clip.conversation), len(self._conversation_indices)
            )
        if party[1]:
            party_index = self._party_indices.setdefault(party, len(self._party_indices))
        role_code = _ROLE_CODES.get(role, _UNKNOWN)
        return conversation_index, party_index, clip.turn, clip.offset, clip.start, role_code


def _find_gaps(records: NDArray[np.void], seconds: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the ordered clips that start long after all earlier ones have ended."""
    has_gap = []
    latest_end = np.nan
    previous_conversation = _UNKNOWN
    for conversation, start, length in zip(
        records["conversation"].tolist(), records["offset"].tolist(), seconds.tolist(), strict=True
    ):
        is_same_conversation = conversation == previous_conversation
        has_gap.append(is_same_conversation and start - latest_end > _MAX_GAP_SECONDS)
        latest_end = max(start + length, latest_end) if is_same_conversation else start + length
        previous_conversation = conversation
    return np.array(has_gap, bool)
