"""A source's clips on disk, for random access, with a held-out split by speaker."""

from __future__ import annotations

import hashlib
import json
import pickle
import tempfile
from array import array
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError
from rubato_sdk.sources.clip import Clip
from rubato_sdk.training.vocoder.data import parse_bandwidth

_MAX_HELD_OUT_FRACTION = 0.05


class ClipIndex(ExitStack):
    """Lists `clips` into a temporary file, and reads no audio. Use it as a context manager.

    Attributes:
        training_indices: The clips to train on, in the source's order.
        held_out_indices: At most `held_out_count` clips. Their speakers have no training clips,
            unless every speaker has over 5% of the clips.
        skipped_count: The number of clips that the source reports as invalid.
        checksum: A hash of the clips' ids and spans, which does not depend on their directory.

    Raises:
        InputError: There are fewer than two clips, or a `bandwidth_hz` column is invalid.
    """

    def __init__(self, clips: Iterable[Clip], held_out_count: int) -> None:
        super().__init__()
        self.skipped_count = 0
        self._offsets = array("q")
        speaker_hashes = array("Q")
        digest = hashlib.sha256()
        with ExitStack() as stack:
            self._file = stack.enter_context(tempfile.TemporaryFile())
            for clip in clips:
                if clip.error:
                    self.skipped_count += 1
                    continue
                speaker = clip.columns.get("speaker")
                speaker_hashes.append(_hash_name(clip.id if speaker in (None, "") else speaker))
                columns = {"bandwidth_hz": parse_bandwidth(clip)}
                digest.update(json.dumps([clip.id, clip.offset, clip.duration, columns]).encode())
                self._offsets.append(self._file.tell())
                pickle.dump(replace(clip, columns=columns, stated_columns=None), self._file)
            if len(self._offsets) < 2:
                raise InputError(
                    "training and validation need at least two clips, but the source has "
                    f"{len(self._offsets)}: split a long recording with --split-at-pauses"
                )
            self.push(stack.pop_all())
        digest.update(speaker_hashes)
        self.checksum = digest.hexdigest()[:16]
        self.training_indices, self.held_out_indices = _split_by_speaker(
            np.asarray(speaker_hashes), held_out_count
        )

    def read_clips(self, indices: Iterable[int]) -> list[Clip]:
        """Return the clips at `indices`. It is not thread-safe."""
        clips = []
        for index in indices:
            self._file.seek(self._offsets[index])
            clips.append(pickle.load(self._file))
        return clips


def _hash_name(name: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(str(name)).encode()).digest()[:8])


def _split_by_speaker(
    speaker_hashes: NDArray[np.uint64], held_out_count: int
) -> tuple[IntArray, IntArray]:
    """Hold out the speakers with the lowest hashes, up to 5% of the clips."""
    clip_count = len(speaker_hashes)
    remaining_count = max_count = max(int(clip_count * _MAX_HELD_OUT_FRACTION), 1)
    speaker_clips = []
    for speaker, count in zip(*np.unique(speaker_hashes, return_counts=True), strict=True):
        if count <= remaining_count:
            speaker_clips.append(np.flatnonzero(speaker_hashes == speaker))
            remaining_count -= int(count)
        if len(speaker_clips) == held_out_count or not remaining_count:
            break
    if not speaker_clips:
        speaker_clips = [np.linspace(0, clip_count - 1, min(held_out_count, max_count), dtype=int)]
    excluded_indices = np.concatenate(speaker_clips)
    # Validation takes every speaker's first clip before any speaker's second.
    ranks = np.concatenate([np.arange(len(indices)) for indices in speaker_clips])
    held_out_indices = excluded_indices[np.argsort(ranks, kind="stable")[:held_out_count]]
    return np.delete(np.arange(clip_count), excluded_indices), np.sort(held_out_indices)
