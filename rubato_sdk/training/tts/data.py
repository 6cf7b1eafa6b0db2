"""Converts a corpus to aligned training examples for a voice, and batches them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import IntArray
from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.detokenizer import Detokenizer
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.training.task import Batch
from rubato_sdk.training.tts.alignment import align_events, can_align
from rubato_sdk.training.tts.text_tokenizer import train_text_tokenizer
from rubato_sdk.tts.normalization import check_latin_script
from rubato_sdk.tts.phonemes import convert_to_phonemes

with require_extra("train"):
    import sentencepiece

_MAX_CLIP_SECONDS = 35
_LONG_DURATION_RATIO = 1.5  # relative to the mean duration
_TARGET_LENGTH_PROBABILITY = 0.5


@dataclass(frozen=True, kw_only=True)
class VoiceData:
    """An aligned corpus. Training on it requires neither the codec nor espeak."""

    vocabulary: Vocabulary
    code_vectors: Tensor
    text_model: bytes
    """The serialized SentencePiece model."""
    text_ids: list[Tensor]
    """Each clip's text token ids."""
    targets: list[Tensor]
    """Each clip's `[events, depth + 2]`: the duration minus 1, the codes and the advance."""
    skipped_count: int
    is_text_normalized: bool


def prepare_voice_data(
    corpus: PathLike,
    depth: int | None = None,
    text_model: bytes | None = None,
    *,
    normalize: bool = True,
) -> VoiceData:
    """Read and align `corpus`, with the text processing that inference applies.

    `depth` defaults to the corpus's. `text_model` is a serialized SentencePiece model of phonemes;
    the default is one token for each character. `normalize=False` omits text normalization. Clips
    are skipped if they exceed 35 s, have no text in the Latin script, or have too much text to
    align. Raises `InputError` if no clip remains.
    """
    reader = Corpus(corpus, depth)
    transcribed_clips: list[tuple[str, Events]] = []
    for row in reader:
        if row.text and row.events.seconds <= _MAX_CLIP_SECONDS:
            with suppress(InputError):  # the text is in another script
                if normalize:
                    check_latin_script(row.text)
                transcribed_clips.append(
                    (convert_to_phonemes(row.text, normalize=normalize), row.events)
                )
    if not any(phonemes for phonemes, _ in transcribed_clips):
        raise InputError(f"{corpus} has no clip of up to {_MAX_CLIP_SECONDS} s with English text")
    text_model = text_model or train_text_tokenizer(phonemes for phonemes, _ in transcribed_clips)
    text_tokenizer = sentencepiece.SentencePieceProcessor(model_proto=text_model)

    text_ids = []
    event_tensors = []
    for phonemes, events in transcribed_clips:
        token_ids = text_tokenizer.encode(phonemes)
        if can_align(len(token_ids), len(events)):
            text_ids.append(torch.tensor(token_ids))
            columns = np.column_stack([events.durations - 1, events.codes])
            event_tensors.append(torch.tensor(columns, dtype=torch.int16))
    if not text_ids:
        raise InputError(f"every clip in {corpus} has too many text tokens for its event count")

    vocabulary = reader.vocabulary
    long_duration = _LONG_DURATION_RATIO * vocabulary.codec.grid / vocabulary.rate
    # An event's alignment symbol combines its first code and whether it is long.
    symbols = [2 * clip[:, 1].long() + (clip[:, 0] + 1 > long_duration) for clip in event_tensors]
    targets = [
        torch.cat([clip, advances[:, None].short()], 1)
        for clip, advances in zip(event_tensors, align_events(text_ids, symbols), strict=True)
    ]
    detokenizer = Detokenizer.from_pretrained(corpus, depth=vocabulary.depth, device="cpu")
    return VoiceData(
        vocabulary=detokenizer.vocabulary,
        code_vectors=torch.from_numpy(detokenizer.code_vectors()),
        text_model=text_model,
        text_ids=text_ids,
        targets=targets,
        skipped_count=len(reader) - len(text_ids),
        is_text_normalized=normalize,
    )


def collate_examples(
    text_ids: list[Tensor], targets: list[Tensor], has_target_length: Tensor
) -> Batch:
    """Pad the examples into the batch that `EventModel.forward` takes.

    Each clip has `text_ids` `[tokens]` and `targets` `[events, depth + 2]`. `has_target_length` is
    a boolean `[batch]`.
    """
    return {
        "text_ids": pad_sequence(text_ids, batch_first=True).long(),
        "text_mask": _make_padding_mask(text_ids),
        "targets": pad_sequence(targets, batch_first=True).long(),
        "event_mask": _make_padding_mask(targets),
        "has_target_length": has_target_length,
    }


def _make_padding_mask(sequences: Sequence[Tensor]) -> Tensor:
    sequence_lengths = [len(sequence) for sequence in sequences]
    return torch.arange(max(sequence_lengths)) < torch.tensor(sequence_lengths)[:, None]


class BucketSampler:
    """Forms batches of about `events_per_batch` events from clips of similar length."""

    def __init__(
        self, text_ids: list[Tensor], targets: list[Tensor], events_per_batch: int, seed: int
    ) -> None:
        self._text_ids = text_ids
        self._targets = targets
        self._seed = seed
        self._event_counts = np.array([len(clip) for clip in targets])
        batch_count = ceil_div(int(self._event_counts.sum()), events_per_batch)
        self._batches_per_epoch: int = min(batch_count, len(targets))
        self._get_epoch_batches = lru_cache(maxsize=1)(self._build_epoch_batches)

    def sample_batch(self, batch_index: int) -> Batch:
        """Return the clips that the seed and `batch_index` determine."""
        epoch, index_in_epoch = divmod(batch_index, self._batches_per_epoch)
        clip_indices = self._get_epoch_batches(epoch)[index_in_epoch]
        return collate_examples(
            [self._text_ids[index] for index in clip_indices],
            [self._targets[index] for index in clip_indices],
            has_target_length=torch.rand(len(clip_indices)) < _TARGET_LENGTH_PROBABILITY,
        )

    def _build_epoch_batches(self, epoch: int) -> list[IntArray]:
        batch_count = self._batches_per_epoch
        rng = np.random.default_rng([self._seed, epoch])
        sorted_indices = np.argsort(
            self._event_counts * rng.uniform(0.9, 1.1, len(self._event_counts))
        )
        cumulative_event_counts = self._event_counts[sorted_indices].cumsum()
        # Split at equal event counts, then shift the splits so that no batch is empty.
        min_splits = np.arange(1, batch_count)
        splits = cumulative_event_counts.searchsorted(
            min_splits * cumulative_event_counts[-1] / batch_count
        )
        split_offsets = np.maximum.accumulate(splits - min_splits).clip(
            0, len(sorted_indices) - batch_count
        )
        batches = np.split(sorted_indices, min_splits + split_offsets)
        return [batches[index] for index in rng.permutation(batch_count)]
