"""Pairs each clip with another clip of the same person, to serve as its voice prompt."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from rubato_sdk.arrays import IntArray
from rubato_sdk.lm.clip_labels import ClipLabels
from rubato_sdk.sources.speakers import is_local_cue_label

NO_SPEAKER = 0
"""The speaker key of a clip without a speaker label."""
AMBIGUOUS_SPEAKER = 1
"""The speaker key of a clip with a recording-local label and no recording."""

_UNKNOWN_LABEL = re.compile(
    r"(?i)((speaker|spk)[ _-]?)?(|unknown|unk|uu|anonymous|none|null|nan|n/a|-1|-|\?)"
    r"([ _-]speaker)?"
)
_ROLE_LABEL = re.compile(
    r"S\d{1,2}|\d{1,2}\.0|(?i:(agent|assistant|caller|ch|channel|client|customer|doctor|f|female|"
    r"guest|host|interviewee|interviewer|left|m|male|man|moderator|narrator|operator|other|"
    r"participant|patient|person|right|speaker|student|teacher|user|voice|woman)"
    r"([ _#:-]{1,2}(\d{1,2}|[a-z]))?)"
)


def is_speaker_known(label: str) -> bool:
    """Return whether `label` names a speaker, unlike an empty label or `unknown`."""
    return _classify_label(label) != "unknown"


class SpeakerTable:
    """Assigns keys that are equal only for the clips of one person.

    A label identifies a person only within its source. One such as `SPEAKER_00`, `A`, `0` or
    `host` does so only within its recording.

    Args:
        global_speakers: Whether every label identifies one person in all recordings.
    """

    def __init__(self, global_speakers: bool) -> None:
        self._global_speakers = global_speakers
        self._entry_indices: dict[tuple[Hashable, str, str], int] = {}

    def add_clips(self, source: Hashable, clips: Sequence[ClipLabels]) -> IntArray:
        """Return the index into `compute_keys()` of each of `clips`, which come from `source`."""
        entries = self._entry_indices
        indices = [
            entries.setdefault(
                (source, clip.speaker, clip.recording if self._is_local(clip.speaker) else ""),
                len(entries),
            )
            for clip in clips
        ]
        return np.array(indices, np.int64)

    def compute_keys(self) -> IntArray:
        """Return the speaker key of each index that `add_clips` returned."""
        # A source with speaker 1089 numbers its speakers globally, so its speaker 19 is one person.
        numbered_sources = {
            source for source, label, _ in self._entry_indices if _classify_label(label) == "number"
        }
        person_keys: dict[tuple[Hashable, str, str], int] = {}
        keys = []
        for source, label, recording in self._entry_indices:
            is_numbered = source in numbered_sources and _strip_corpus_name(label).isdecimal()
            is_local = self._is_local(label) and not is_numbered
            if not is_speaker_known(label):
                keys.append(NO_SPEAKER)
            elif is_local and not recording:
                keys.append(AMBIGUOUS_SPEAKER)
            else:
                person = (source, label, recording if is_local else "")
                keys.append(person_keys.setdefault(person, AMBIGUOUS_SPEAKER + 1 + len(keys)))
        return np.array(keys, np.int64)

    def _is_local(self, label: str) -> bool:
        return not self._global_speakers and _classify_label(label) == "local"


def _strip_corpus_name(label: str) -> str:
    """Remove the prefix that `rubato corpus merge --prefix-ids` adds."""
    return label.rpartition("/")[2]


@lru_cache(maxsize=1 << 14)
def _classify_label(label: str) -> str:
    """Return `unknown`, `local`, `number` or `name`."""
    name = _strip_corpus_name(label)
    if is_local_cue_label(name) or _ROLE_LABEL.fullmatch(name):
        return "unknown" if label.upper() == "N/A" else "local"
    if _UNKNOWN_LABEL.fullmatch(label) or _UNKNOWN_LABEL.fullmatch(re.split("[/:]", label)[-1]):
        return "unknown"
    return "number" if name.isdecimal() else "name"


def choose_voice_clips(
    speaker_keys: IntArray, group_indices: IntArray, rng: np.random.Generator
) -> IntArray:
    """Return, for each clip, the index of another clip of its speaker, or else its own index.

    Each speaker's clips form a cycle that is sorted by row group, so that most pairs are read
    together.

    Args:
        speaker_keys: The keys from `SpeakerTable`, `[clips]`.
        group_indices: Each clip's row group, `[clips]`.
        rng: Shuffles the clips within a row group.
    """
    order = np.lexsort((rng.random(len(speaker_keys)), group_indices, speaker_keys))
    sorted_keys = speaker_keys[order]
    speaker_starts = np.flatnonzero(np.append(True, sorted_keys[1:] != sorted_keys[:-1]))
    speaker_ends = np.append(speaker_starts[1:], len(order))
    successors = np.roll(order, -1)
    successors[speaker_ends - 1] = order[speaker_starts]
    voice_clip_indices = np.empty_like(order)
    voice_clip_indices[order] = successors
    is_unidentified = np.isin(speaker_keys, (NO_SPEAKER, AMBIGUOUS_SPEAKER))
    return np.where(is_unidentified, np.arange(len(speaker_keys)), voice_clip_indices)
