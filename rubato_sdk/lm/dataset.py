"""`TrainingRows`: corpora and conversations as packed sequences for a causal language model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from rubato_sdk.arithmetic import round_up, split_into_batches
from rubato_sdk.arrays import IntArray
from rubato_sdk.budget import Budget
from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.clip_index import ClipIndex
from rubato_sdk.lm.collation import collate_sequences
from rubato_sdk.lm.corpus_view import CorpusView
from rubato_sdk.lm.dialogue_pools import Conversation, CorpusDialoguePool, MessagePool
from rubato_sdk.lm.example_pools import (
    ContinuationPool,
    ExampleInputs,
    ExamplePool,
    TextToSpeechPool,
    TranscriptionPool,
    VoiceTranscriptPool,
)
from rubato_sdk.lm.examples import Example
from rubato_sdk.lm.mixing import Kinds, mix_examples, parse_kinds
from rubato_sdk.lm.prompt_format import (
    CONTINUATION,
    DIALOGUE,
    TRANSCRIPTION,
    TTS,
    VOICE_TRANSCRIPT,
    PromptFormat,
    record_prompt_format,
)
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.turns import TurnTable
from rubato_sdk.lm.voice_prompts import AMBIGUOUS_SPEAKER
from rubato_sdk.tokens.packing import pack_sequences
from rubato_sdk.validation import validate_float, validate_int, validate_positive

type Corpora = PathLike | Corpus | CorpusView | Iterable[PathLike | Corpus | CorpusView] | None

# Examples are packed within partitions of consecutive clips, so a sequence reads few row groups.
_EVENTS_PER_PARTITION = 160_000
_PARTITIONS_PER_SHUFFLE_BUFFER = 16
_LENGTH_BUCKET_SIZE = 32
_SFT_MAX_LENGTH = 1024  # the default of `trl.SFTConfig`
_REQUIREMENTS = {
    TTS: "a corpus, with text if continuation is also a kind",
    VOICE_TRANSCRIPT: "two clips of one speaker with text; see global_speakers",
    TRANSCRIPTION: "clips with text",
    CONTINUATION: "a corpus",
    DIALOGUE: "`conversations`, or clips of two speakers or channels that are spans of one "
    "recording or share a conversation_id",
}


class TrainingRows(Dataset[dict[str, Tensor]]):
    """A dataset of sequences, each with a few whole examples.

    An item has `input_ids`, `labels` and `position_ids`, which restart at each example. Use
    `collate` as the collator. The constructor records the examples' `PromptFormat` in
    `prompter.text_tokenizer`, so save the tokenizer after it.

    Args:
        corpus: A corpus's directory, a `Corpus`, a `CorpusView`, a list of these, or None.
        prompter: The prompter of the extended model.
        context: The maximum length of a sequence.
        prompt_seconds: The length of the voice prompt, from another clip of the same speaker.
        prompt_share: The fraction of the possible voice prompts that `tts` examples get, rounded
            down. Below 1, the model also learns to speak without one.
        length_share: The fraction of text-to-speech examples that have a length prefix.
        layout: `flat` for ids `[length]`, or `stacked` for `[length, tokens_per_event]`.
        pack: Whether a sequence may contain several examples.
        seed: The seed for the choice of examples, voice prompts and length prefixes.
        global_speakers: Whether a label such as `SPEAKER_00` is one person in its whole corpus.
        kinds: Each kind's weight, or a list of kinds to use every example once. The default is
            `tts` for the corpora and `dialogue` for `conversations`.
        conversations: Lists of messages, each of which is a `dialogue` example.

    Attributes:
        lengths: The length of each sequence.
        example_counts: The number of examples of each kind.
        format: What the examples contain.
        too_long: The ids of the clips whose example exceeds `context`, and the names of such
            conversations. They are skipped, never truncated.
        has_text: Whether any clip has a transcript.

    Raises:
        InputError: If an argument is invalid, a corpus is empty or differs from the vocabulary, or
            a kind has no example that fits.
    """

    def __init__(
        self,
        corpus: Corpora,
        prompter: Prompter,
        *,
        context: int,
        prompt_seconds: float = 0.0,
        prompt_share: float = 1.0,
        length_share: float = 0.0,
        layout: str = "flat",
        pack: bool = True,
        seed: int = 0,
        global_speakers: bool = False,
        kinds: Kinds | None = None,
        conversations: Iterable[Conversation] | None = None,
    ) -> None:
        budget = Budget(prompter.vocabulary, layout)
        context = validate_int(context, "context", 1, 1 << 30)
        length_share = validate_float(length_share, "length_share", 0, 1)
        prompt_share = validate_float(prompt_share, "prompt_share", 0, 1)
        if prompt_seconds != 0:
            validate_positive(prompt_seconds, "prompt_seconds")
        views = _to_views(corpus)
        weights = _choose_weights(kinds, views, conversations)
        turn_table = TurnTable() if DIALOGUE in weights and kinds is not None and views else None
        clips = ClipIndex(views, prompter, global_speakers, turn_table)
        self._inputs = inputs = ExampleInputs(
            clips=clips, prompter=prompter, budget=budget, context=context
        )
        self.has_text = bool(clips.text_lengths.any())

        rng = np.random.default_rng(seed)
        self._pools: list[ExamplePool] = []
        if views and TTS in weights:
            self._pools.append(
                TextToSpeechPool(
                    inputs,
                    rng,
                    length_share=length_share,
                    prompt_seconds=prompt_seconds,
                    prompt_share=prompt_share,
                    requires_text=CONTINUATION in weights,
                )
            )
        if views and VOICE_TRANSCRIPT in weights:
            self._pools.append(VoiceTranscriptPool(inputs, rng, length_share=length_share))
        if TRANSCRIPTION in weights:
            self._pools.append(TranscriptionPool(inputs))
        if CONTINUATION in weights:
            self._pools.append(ContinuationPool(inputs))
        if turn_table:
            seconds = clips.frame_counts / prompter.vocabulary.codec.grid
            turns = turn_table.find_turns(clips.is_selected, seconds)
            self._pools.append(CorpusDialoguePool(inputs, turns))
        if conversations is not None:
            self._pools.append(MessagePool(inputs, conversations))
        messages = self._check_pools(weights)

        self._mixture = mix_examples(self._pools, weights, rng)
        self._describe_mixture()
        for message in self._list_unused_data(weights, prompt_seconds) + messages:
            warnings.warn(message, stacklevel=2)
        partition_indices = self._mixture.event_counts.cumsum() // _EVENTS_PER_PARTITION
        self._example_order, self._sequence_offsets = _assign_to_sequences(
            self._mixture.lengths, partition_indices, context, pack
        )
        start_indices = self._sequence_offsets[:-1]
        self._sequence_partitions = partition_indices[self._example_order[start_indices]]
        self.lengths: IntArray = np.add.reduceat(
            self._mixture.lengths[self._example_order], start_indices
        )
        record_prompt_format(prompter.text_tokenizer, self.format)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]  # resolves a negative index, or raises IndexError
        start, end = self._sequence_offsets[index : index + 2]
        examples = list(map(self._build_example, self._example_order[start:end]))
        arrays = {
            "input_ids": [ids for ids, _ in examples],
            "labels": [labels for _, labels in examples],
            "position_ids": [np.arange(len(ids)) for ids, _ in examples],
        }
        return {name: torch.from_numpy(np.concatenate(chunks)) for name, chunks in arrays.items()}

    @staticmethod
    def collate(rows: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
        """Return the keyword arguments of a model's forward pass; see `collate_sequences`."""
        return collate_sequences(rows)

    def batches(
        self, tokens: int, *, epoch: int = 0, rank: int = 0, world_size: int = 1
    ) -> list[list[int]]:
        """Return a `batch_sampler`: shuffled batches of sequences of similar length.

        Sequences are shuffled within a few random partitions of the corpus at a time, so that
        each row group is read about once.

        Args:
            tokens: The maximum number of positions in a batch, padding included.
            epoch: The seed of the shuffle.
            rank: This process's index.
            world_size: The process count. Some batches repeat, for equal counts on all ranks.

        Raises:
            InputError: If `tokens` is less than the longest sequence, or `rank` is out of range.
        """
        tokens = validate_int(tokens, "tokens", int(self.lengths.max()), 1 << 40)
        world_size = validate_int(world_size, "world_size", 1, 1 << 30)
        rank = validate_int(rank, "rank", 0, world_size - 1)
        rng = np.random.default_rng(epoch)
        partition_order = rng.permutation(self._sequence_partitions.max() + 1)
        buffer_indices = (
            partition_order[self._sequence_partitions] // _PARTITIONS_PER_SHUFFLE_BUFFER
        )
        length_buckets = self.lengths // _LENGTH_BUCKET_SIZE
        order = np.lexsort((rng.random(len(self)), -length_buckets, buffer_indices))
        batches: list[list[int]] = [
            order[span].tolist()
            for span in split_into_batches(self.lengths[order], tokens, len(self))
        ]
        batch_buffer_indices = buffer_indices[[batch[0] for batch in batches]]
        batch_order = np.lexsort((rng.random(len(batches)), batch_buffer_indices))
        batch_order = np.resize(batch_order, round_up(len(batches), world_size))
        return [batches[index] for index in batch_order[rank::world_size]]

    def to_dataset(self, path: PathLike | None = None, *, max_length: int = _SFT_MAX_LENGTH) -> Any:
        """Return a `datasets.Dataset` with the `input_ids` and `labels` of one example a row.

        The examples are not packed, since a trainer that packs must know their boundaries.

        Args:
            path: An `.arrow` file to write and memory-map. By default the dataset is in memory.
            max_length: The length at which the trainer truncates. The default is `SFTConfig`'s.

        Raises:
            InputError: If an example exceeds `max_length`, or `path` has another suffix.
            ImportError: If `datasets` is not installed.
        """
        from rubato_sdk.lm.export import build_dataset

        longest_length = int(self._mixture.lengths.max())
        if longest_length > validate_int(max_length, "max_length", 1, 1 << 40):
            raise InputError(
                f"the longest example ({longest_length}) exceeds max_length ({max_length}), so "
                f"SFTTrainer would truncate its speech: pass max_length={self._inputs.context} "
                "to both to_dataset and SFTConfig"
            )
        return build_dataset(map(self._build_example, range(len(self._example_order))), path)

    def _build_example(self, index: int) -> tuple[IntArray, IntArray]:
        """Return the ids and the labels of the mixture's example at `index`."""
        pool = self._pools[self._mixture.pool_indices[index]]
        example: Example = pool.build_example(self._mixture.example_indices[index])
        return example.to_arrays(self._inputs.prompter.vocabulary, self._inputs.budget.layout)

    def _check_pools(self, kinds: Iterable[str]) -> list[str]:
        """Set `too_long`, and return its warnings. Raise `InputError` if a kind is empty."""
        too_long: list[str] = []
        messages = {}
        for pool in self._pools:
            names = self._inputs.clips.read_clip_ids(np.sort(pool.too_long_indices))
            total = f"{np.count_nonzero(self._inputs.clips.is_selected)} clips"
            if isinstance(pool, MessagePool):
                names = pool.too_long_names
                total = f"{len(names) + len(pool.lengths)} conversations"
            if names:
                too_long += names
                messages[pool] = (
                    f"{len(names)} of {total} exceed context={self._inputs.context} in {pool.kind} "
                    f"examples and are skipped, such as {names[0]!r}; the longest needs "
                    f"{pool.max_required_length}"
                )
        self.too_long = list(dict.fromkeys(too_long))
        for kind in kinds:
            pools = [pool for pool in self._pools if pool.kind == kind]
            if not any(len(pool.lengths) for pool in pools):
                reasons = [messages[pool] for pool in pools if pool in messages]
                raise InputError(
                    reasons[0]
                    if reasons
                    else f"there is no {kind} example, which requires {_REQUIREMENTS[kind]}"
                )
        return list(messages.values())

    def _describe_mixture(self) -> None:
        """Set `example_counts` and `format`."""
        self.example_counts: dict[str, int] = {}
        self.format = PromptFormat(seconds_per_character=self._inputs.clips.seconds_per_character)
        for pool_index, pool in enumerate(self._pools):
            indices = self._mixture.example_indices[self._mixture.pool_indices == pool_index]
            self.example_counts[pool.kind] = self.example_counts.get(pool.kind, 0) + len(indices)
            self.format = self.format.merge_with(pool.describe_examples(indices))

    def _list_unused_data(self, kinds: Iterable[str], prompt_seconds: float) -> list[str]:
        """Return warnings about the clips that lack what their examples need."""
        clips = self._inputs.clips
        clip_count = np.count_nonzero(clips.is_selected)
        messages = []
        count = clip_count - np.count_nonzero(clips.text_lengths)
        if count and CONTINUATION not in kinds:
            messages.append(f"{count} of {clip_count} clips have no text")
        count = np.count_nonzero(clips.speaker_keys == AMBIGUOUS_SPEAKER)
        if count and (prompt_seconds or VOICE_TRANSCRIPT in kinds):
            messages.append(
                f"{count} of {clip_count} clips have no voice prompt, because a speaker label "
                "such as SPEAKER_00 may be another person in each recording: add a "
                "recording_id column, or set global_speakers if each label is one person"
            )
        elif prompt_seconds and not self.format.prompt_seconds:
            messages.append(
                "no example has a voice prompt: prompt_seconds requires the kind tts, a speaker "
                "column, and clips that share a speaker and a source"
            )
        return messages


def _to_views(corpora: Corpora) -> list[CorpusView]:
    if isinstance(corpora, str | os.PathLike | Corpus | CorpusView):
        corpora = [corpora]
    return [item if isinstance(item, CorpusView) else CorpusView(item) for item in corpora or ()]


def _choose_weights(
    kinds: Kinds | None, views: Sequence[CorpusView], conversations: object
) -> dict[str, float | None]:
    if not views and conversations is None:
        raise InputError("`corpus` is empty and `conversations` is None: pass at least one")
    if kinds is None:
        kinds = [TTS] if views else []
        if conversations is not None:
            kinds = [*kinds, DIALOGUE]
    weights = parse_kinds(kinds)
    if conversations is not None and DIALOGUE not in weights:
        raise InputError("`conversations` would be unused: add dialogue to `kinds`")
    return weights


def _assign_to_sequences(
    lengths: IntArray, partition_indices: IntArray, context: int, pack: bool
) -> tuple[IntArray, IntArray]:
    """Return the example indices in sequence order, and each sequence's offset into them."""
    example_indices = np.arange(len(lengths))
    if not pack:
        return example_indices, np.arange(len(lengths) + 1)
    ordered_partitions = []
    example_counts: list[int] = []
    for partition in np.split(example_indices, np.flatnonzero(np.diff(partition_indices)) + 1):
        sequences = pack_sequences(lengths[partition].tolist(), context)
        ordered_partitions.append(partition[list(chain.from_iterable(sequences))])
        example_counts += map(len, sequences)
    return np.concatenate(ordered_partitions), np.cumsum([0, *example_counts])
