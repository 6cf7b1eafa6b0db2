"""Reads who speaks in each clip, and the recording and conversation that the clip is part of."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rubato_sdk.corpus.reader import Corpus

_RECORDING_COLUMNS = ("recording_id", "recording")
CONVERSATION_COLUMNS = (
    "conversation_id",
    "conversation",
    "dialogue_id",
    "dialog_id",
    "call_id",
    "meeting_id",
    "episode_id",
    "session_id",
)
_COLUMNS_BY_FIELD = {
    "recording": _RECORDING_COLUMNS,
    "conversation": CONVERSATION_COLUMNS,
    "turn": ("turn", "turn_id", "turn_index", "utterance_index"),
    "offset": ("offset",),
    "start": ("start", "start_time", "begin_time"),
    "role": ("role",),
    "channel": ("channel",),
}
_FIELD_COLUMNS = {name for names in _COLUMNS_BY_FIELD.values() for name in names}
# The id of a span is `RECORDING@START+DURATION`, and that of a channel ends in `#channel=N`.
_SPAN_ID_PATTERN = re.compile(r"(.+?)(?:@\d[\d.e-]*(?:\+\d[\d.e-]*)?){1,2}(?:#channel=([\d,]+))?")
_SCOPED_SPEAKER_PATTERN = re.compile(r"(.+\.\w{2,5}):[^:]+")  # such as `talk.wav:SPEAKER_00`


class ClipLabels(NamedTuple):
    """One clip's labels. An unknown text is empty, and an unknown number is NaN."""

    speaker: str
    recording: str
    """The recording, or else the conversation: the scope of a diarizer's label."""
    conversation: str
    """The conversation, or else the recording."""
    turn: float
    offset: float
    """The seconds at which a span begins in its recording."""
    start: float
    """The start time that the source states, in any unit."""
    role: str
    channel: str


def list_label_columns(corpus: Corpus) -> list[str]:
    """Return the shard columns that `parse_labels` reads."""
    return ["id", "speaker", "extra", *_find_stored_names(corpus).values()]


def parse_labels(corpus: Corpus, table: Any) -> list[ClipLabels]:
    """Return the labels of each row of `table`, which has the columns of `list_label_columns`."""
    columns = {
        name: table[stored_name].to_pylist()
        for name, stored_name in _find_stored_names(corpus).items()
    }
    if table["extra"].null_count < len(table):  # columns that a later run added to the corpus
        for row_index, extra in enumerate(table["extra"].to_pylist()):
            for name, value in json.loads(extra or "{}").items():
                if name.lower() in _FIELD_COLUMNS:
                    columns.setdefault(name.lower(), [None] * len(table))[row_index] = value
    fields = [
        _coalesce_columns([columns[name] for name in names if name in columns], len(table))
        for names in _COLUMNS_BY_FIELD.values()
    ]
    return list(map(_make_labels, table["id"].to_pylist(), table["speaker"].to_pylist(), *fields))


def _find_stored_names(corpus: Corpus) -> dict[str, str]:
    return {
        name.lower(): stored_name
        for name, stored_name in corpus.store.column_mapper.stored_names.items()
        if name.lower() in _FIELD_COLUMNS
    }


def _coalesce_columns(columns: Sequence[list[Any]], row_count: int) -> list[str]:
    """Return each row's first value that is not null or empty, as text."""
    texts = [""] * row_count
    for column in columns:
        texts = [
            text or ("" if value is None or value != value else str(value))
            for text, value in zip(texts, column, strict=True)
        ]
    return texts


def _make_labels(
    clip_id: str,
    speaker: str | None,
    recording: str,
    conversation: str,
    turn: str,
    offset: str,
    start: str,
    role: str,
    channel: str,
) -> ClipLabels:
    speaker = (speaker or "").strip()
    if "@" in clip_id and (match := _SPAN_ID_PATTERN.fullmatch(clip_id)):
        recording = recording or match[1]
        channel = match[2] or channel
    elif ":" in speaker and (match := _SCOPED_SPEAKER_PATTERN.fullmatch(speaker)):
        recording = recording or match[1]
    return ClipLabels(
        speaker=speaker,
        recording=recording or conversation,
        conversation=conversation or recording,
        turn=_parse_number(turn),
        offset=_parse_number(offset),
        start=_parse_number(start),
        role=role.strip().lower(),
        channel=channel,
    )


def _parse_number(text: str) -> float:
    try:
        return float(text) if text else math.nan
    except ValueError:
        return math.nan
