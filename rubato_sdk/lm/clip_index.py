"""`ClipIndex`: random access to the clips of several corpora by clip index."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arrays import IntArray
from rubato_sdk.corpus.reader import Corpus, EventBlock, MissingRowError, RowGroup
from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.lm.clip_labels import list_label_columns, parse_labels
from rubato_sdk.lm.corpus_view import CorpusView
from rubato_sdk.lm.prompts import Prompter, normalize_transcript
from rubato_sdk.lm.turns import TurnTable
from rubato_sdk.lm.voice_prompts import NO_SPEAKER, SpeakerTable

_MAX_CACHED_CODES = 100_000_000  # 200 MB


class ClipIndex:
    """Stores each clip's lengths, text ids and speaker, and reads its codes on demand.

    A clip that its view excludes keeps its index, with no text and no speaker.

    Args:
        views: The corpora.
        prompter: Provides the vocabulary and the text tokenizer.
        global_speakers: Whether a speaker label identifies one person in its whole corpus.
        turn_table: Receives every clip's labels, if conversations are needed.

    Attributes:
        event_counts, frame_counts, text_lengths: Each clip's sizes, `[clips]`.
        is_selected: Whether the clip's view includes it, `[clips]`.
        speaker_keys: The keys from `SpeakerTable`, `[clips]`.
        group_indices: Each clip's row group, `[clips]`.
        repeats: The `repeat` of each clip's view, `[clips]`.
        seconds_per_character: The mean pace of the transcribed clips, or 0 if there are none.

    Raises:
        InputError: If a view can't be opened, or selects no row.
    """

    def __init__(
        self,
        views: Sequence[CorpusView],
        prompter: Prompter,
        global_speakers: bool,
        turn_table: TurnTable | None = None,
    ) -> None:
        self._corpora = [view.open_corpus(prompter.vocabulary) for view in views]
        self._groups: list[tuple[Corpus, RowGroup]] = []
        self._block_cache: OrderedDict[int, EventBlock] = OrderedDict()
        self._cached_code_count = 0
        speaker_table = SpeakerTable(global_speakers)
        group_statistics = [np.empty((5, 0), np.int64)]
        text_chunks = [np.empty(0, np.int32)]
        character_count = 0
        for view_index, (view, corpus) in enumerate(zip(views, self._corpora, strict=True)):
            column_names = ["text", *list_label_columns(corpus)]
            for group, mask in zip(corpus.groups, view.select_rows(corpus), strict=True):
                self._groups.append((corpus, group))
                event_counts, frame_counts, table = corpus.read_row_sizes(group, column_names)
                texts = [
                    normalize_transcript(text) if is_selected and text else ""
                    for text, is_selected in zip(table["text"].to_pylist(), mask, strict=True)
                ]
                character_count += sum(map(len, texts))
                text_ids = prompter.encode_texts(texts)
                text_chunks.append(np.fromiter(chain.from_iterable(text_ids), np.int32))
                labels = parse_labels(corpus, table)
                source = (view_index, group.header.origin)
                speaker_indices = speaker_table.add_clips(
                    view_index if global_speakers else source, labels
                )
                if turn_table:
                    turn_table.add_clips(source, labels)
                text_lengths = list(map(len, text_ids))
                group_statistics.append(
                    np.stack([event_counts, frame_counts, text_lengths, mask, speaker_indices])
                )
        columns = np.concatenate(group_statistics, axis=1)
        self.event_counts: IntArray = columns[0]
        self.frame_counts: IntArray = columns[1]
        self.text_lengths: IntArray = columns[2]
        self.is_selected: NDArray[np.bool_] = columns[3] > 0
        self.speaker_keys: IntArray = np.where(
            self.is_selected, speaker_table.compute_keys()[columns[4]], NO_SPEAKER
        )
        self._text_ids = np.concatenate(text_chunks)
        self._text_ends = self.text_lengths.cumsum()
        group_sizes = [group.row_count for _, group in self._groups]
        self.group_indices: IntArray = np.arange(len(group_sizes)).repeat(group_sizes)
        self._group_starts = np.cumsum([0, *group_sizes])
        self.repeats = np.repeat([view.repeat for view in views], list(map(len, self._corpora)))
        seconds = self.frame_counts[self.text_lengths > 0].sum() / prompter.vocabulary.codec.grid
        self.seconds_per_character = float(seconds / max(character_count, 1))

    def __len__(self) -> int:
        return len(self.event_counts)

    def get_text_ids(self, clip_index: int) -> IntArray:
        """Return the ids of a clip's transcript."""
        end = self._text_ends[clip_index]
        return self._text_ids[end - self.text_lengths[clip_index] : end].astype(np.int64)

    def read_events(self, clip_index: int) -> Events:
        """Return a clip's events, through an LRU cache of row groups."""
        group_index = int(self.group_indices[clip_index])
        corpus, group = self._groups[group_index]
        if group_index not in self._block_cache:
            while self._cached_code_count > _MAX_CACHED_CODES:
                _, evicted_block = self._block_cache.popitem(last=False)
                self._cached_code_count -= evicted_block.codes.size
            block = corpus.read_block(group, [])
            self._block_cache[group_index] = block
            self._cached_code_count += block.codes.size
        self._block_cache.move_to_end(group_index)
        row_index = clip_index - int(self._group_starts[group_index])
        return self._block_cache[group_index].get_events(row_index, corpus.vocabulary)

    def read_events_by_id(self, clip_id: str) -> Events:
        """Return the events of the clip `clip_id`. Raises `InputError` unless one corpus has it."""
        corpora = {corpus.name: corpus for corpus in self._corpora if clip_id in corpus}
        if not corpora:
            raise MissingRowError(f"no corpus has a row with the id {clip_id!r}")
        if len(corpora) > 1:
            raise InputError(f"the id {clip_id!r} is ambiguous: it is in {' and '.join(corpora)}")
        return corpora.popitem()[1][clip_id]

    def read_clip_ids(self, clip_indices: IntArray) -> list[str]:
        """Return the `id` column at `clip_indices`, which must be in ascending order."""
        clip_ids: list[str] = []
        group_indices = self.group_indices[clip_indices]
        for group_index in np.unique(group_indices).tolist():
            corpus, group = self._groups[group_index]
            start, end = group_indices.searchsorted([group_index, group_index + 1])
            row_indices = clip_indices[start:end] - self._group_starts[group_index]
            clip_ids += corpus.read_table(group, ["id"])["id"].take(row_indices).to_pylist()
        return clip_ids
