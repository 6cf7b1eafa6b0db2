"""The training and validation batches of a language model."""

from __future__ import annotations

import copy
import heapq
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rubato_sdk.corpus.reader import Corpus
from rubato_sdk.corpus.store import compute_digest
from rubato_sdk.errors import InputError, get_first_line
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.corpus_view import CorpusView
from rubato_sdk.lm.dataset import TrainingRows
from rubato_sdk.lm.mixing import parse_kinds
from rubato_sdk.lm.prompt_format import (
    CONTINUATION,
    TRANSCRIPTION,
    TTS,
    VOICE_TRANSCRIPT,
    record_prompt_format,
)
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.voice_prompts import is_speaker_known
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.task import Batch

_CLIPS_PER_VALIDATION_CLIP = 20
_MAX_DEFAULT_VALIDATION_CLIPS = 64
_DEFAULT_BATCH_TOKENS = {"flat": 2048, "stacked": 512}
_SINGLE_CLIP_KINDS = (TTS, TRANSCRIPTION, CONTINUATION)
_MIN_SAMPLE_TEXT_LENGTH = 12
_PROMPT_SHARE = 0.8  # by default, an utterance's first sentence has no voice prompt
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSplit:
    """The training and validation clips of a run.

    Attributes:
        training_clip_count, validation_clip_count: The clips that meet the options' criteria.
        sample_text: A short transcript, of a validation clip if there is one.
    """

    training_views: list[CorpusView]
    validation_views: list[CorpusView]
    training_clip_count: int
    validation_clip_count: int
    has_several_speakers: bool
    sample_text: str | None


def split_corpora(
    locations: Sequence[PathLike],
    corpora: Sequence[Corpus],
    options: LanguageModelOptions,
    conversations: Sequence[Any] | None = None,
) -> DataSplit:
    """Hold out the clips whose ids have the smallest hashes: by default 1 in 20, up to 64.

    A clip that `conversations` names is trained on, so it is never held out.

    Raises:
        InputError: If the options' criteria are invalid, or leave no training clip.
    """
    if options.repeats and len(options.repeats) != len(corpora):
        raise InputError(
            f"`repeats` must have one value for each corpus; got {len(options.repeats)} for "
            f"{len(corpora)} corpora"
        )
    criteria: dict[str, Any] = {"where": options.where} if options.where else {}
    if options.speakers:
        criteria["speakers"] = options.speakers
    clip_counts = [0] * len(corpora)
    speakers: set[str] = set()
    dialogue_clip_ids = set(_find_clip_ids(conversations))

    def iterate_clips() -> Iterator[tuple[bool, int, int, str, str]]:
        for index, (location, corpus) in enumerate(zip(locations, corpora, strict=True)):
            masks = CorpusView(location, **criteria).select_rows(corpus)
            for group, mask in zip(corpus.groups, masks, strict=True):
                table = corpus.read_table(group, ["id", "text", "speaker"])
                for row in table.filter(mask).to_pylist():
                    if len(speakers) < 2 and is_speaker_known(row["speaker"] or ""):
                        speakers.add(row["speaker"])
                    clip_counts[index] += 1
                    text = row["text"] or ""
                    if row["id"] not in dialogue_clip_ids:
                        yield not text, compute_digest(row["id"]), index, row["id"], text

    requested_count = options.validation_clips
    candidates = heapq.nsmallest(
        max(requested_count or 0, _MAX_DEFAULT_VALIDATION_CLIPS), iterate_clips()
    )
    clip_count = sum(clip_counts)
    if requested_count is None:
        requested_count = min(
            clip_count // _CLIPS_PER_VALIDATION_CLIP, _MAX_DEFAULT_VALIDATION_CLIPS
        )
        if options.validation_corpus is not None or not _select_validation_kinds(options):
            requested_count = 0
    if requested_count and requested_count >= clip_count:
        raise InputError(
            f"validation_clips ({requested_count}) must be less than the clip count ({clip_count})"
        )
    held_out_clips = candidates[:requested_count]
    training_views = []
    validation_views = []
    for index, location in enumerate(locations):
        ids = [clip_id for *_, corpus_index, clip_id, _ in held_out_clips if corpus_index == index]
        if ids:
            validation_views.append(CorpusView(location, ids=ids))
        if not ids or len(ids) < clip_counts[index]:
            repeat = options.repeats[index] if options.repeats else 1.0
            view_criteria: dict[str, Any] = criteria | ({"exclude_ids": ids} if ids else {})
            training_views.append(CorpusView(location, repeat=repeat, **view_criteria))
    if options.validation_corpus is not None:
        validation_views = [CorpusView(options.validation_corpus)]
    texts = [text for *_, text in held_out_clips or candidates if text]
    return DataSplit(
        training_views=training_views,
        validation_views=validation_views,
        training_clip_count=clip_count - len(held_out_clips),
        validation_clip_count=len(held_out_clips),
        has_several_speakers=len(speakers) > 1,
        sample_text=min(
            texts, key=lambda text: (len(text) < _MIN_SAMPLE_TEXT_LENGTH, len(text)), default=None
        ),
    )


def _find_clip_ids(value: Any) -> Iterator[str]:
    """Yield the id of every audio part in the parsed JSON `value`."""
    match value:
        case {"type": "audio", "id": str(clip_id)}:
            yield clip_id
        case dict() | list():
            for child in value.values() if isinstance(value, dict) else value:
                yield from _find_clip_ids(child)


def read_conversations(path: PathLike) -> list[Any]:
    """Return the JSON value on each line of `path`, or raise `InputError`."""
    conversations = []
    with Path(path).open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                try:
                    conversations.append(msgspec.json.decode(line))
                except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
                    raise InputError(
                        f"line {line_number} of {path} is not UTF-8 JSON: {get_first_line(error)}"
                    ) from error
    if not conversations:
        raise InputError(f"{path} has no conversations")
    return conversations


class LanguageModelData:
    """Batches of similar length, with one example in each sequence.

    Unpacked examples suit every architecture, and keep attention's cost low without a mask. Each
    epoch draws the voice prompts, the length prefixes and the mixture of kinds again.

    Attributes:
        prompter: Builds the prompts that the model is trained on.
        epoch_batch_count: The number of batches in an epoch, over all ranks.
        too_long_count: The number of training clips and conversations that exceed the context.

    Raises:
        InputError: As `TrainingRows` does, or if text-to-speech training has no text.
    """

    def __init__(
        self,
        split: DataSplit,
        conversations: list[Any] | None,
        prompter: Prompter,
        options: LanguageModelOptions,
    ) -> None:
        self._split = split
        self._conversations = conversations
        self._options = options
        # `TrainingRows` records one epoch's format in its tokenizer, so it gets a copy.
        tokenizer_copy = copy.copy(prompter.text_tokenizer)
        tokenizer_copy.init_kwargs = dict(tokenizer_copy.init_kwargs)
        self._scratch_prompter = Prompter(tokenizer_copy, prompter.vocabulary)
        self._load_epoch(0)
        if TTS in self._rows.example_counts and not self._rows.has_text and not conversations:
            raise InputError(
                "no clip has text, which text-to-speech training requires: put each transcript "
                "beside its recording, and tokenize with --update"
            )
        self._record_format(prompter)
        self.prompter = Prompter(prompter.text_tokenizer, prompter.vocabulary)
        self.epoch_batch_count = len(self._batches)
        self.too_long_count = len(self._rows.too_long)
        self._validation_rows = self._build_validation_rows()

    def load_batch(self, batch_index: int) -> Batch:
        """Return `input_ids` and `labels`, which depend only on `batch_index` and the seed."""
        epoch, index = divmod(batch_index, self.epoch_batch_count)
        if epoch != self._epoch:
            with warnings.catch_warnings(action="ignore"):  # the first epoch has issued them
                self._load_epoch(epoch)
        # The batch count varies slightly between epochs.
        return _collate_rows(self._rows, self._batches[index % len(self._batches)])

    def iterate_validation_batches(self) -> Iterator[Batch]:
        """Yield the same batches on every call."""
        if (rows := self._validation_rows) is not None:
            for indices in self._list_batches(rows, 0):
                yield _collate_rows(rows, indices)

    def _record_format(self, prompter: Prompter) -> None:
        """Record the format of all epochs, since a small epoch's length prefixes vary."""
        has_speech_prompts = not {TTS, VOICE_TRANSCRIPT}.isdisjoint(self._rows.format.kinds)
        length_share = self._options.length_share if has_speech_prompts else 0
        prompt_format = msgspec.structs.replace(
            self._rows.format,
            has_length_prefix=length_share > 0,
            requires_length_prefix=length_share == 1,
        )
        record_prompt_format(prompter.text_tokenizer, prompt_format)

    def _load_epoch(self, epoch: int) -> None:
        seed = compute_digest(f"{self._options.seed} {epoch}") % (1 << 63)
        self._rows = self._build_rows(
            self._split.training_views, self._options.kinds, self._conversations, seed
        )
        self._batches = self._list_batches(self._rows, seed)
        self._epoch = epoch

    def _build_validation_rows(self) -> TrainingRows | None:
        if not self._split.validation_views:
            return None
        kinds: Any = _select_validation_kinds(self._options) or [TTS]
        if self._options.validation_corpus is not None and self._conversations is None:
            kinds = list(list_kinds(self._options))
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._build_rows(self._split.validation_views, kinds, None, 0)
        except InputError as error:
            if self._options.validation_corpus is not None:
                raise
            logger.warning("there is no validation loss, since %s", error)
            return None

    def _build_rows(
        self, views: list[CorpusView], kinds: Any, conversations: Any, seed: int
    ) -> TrainingRows:
        options = self._options
        assert options.context is not None
        return TrainingRows(
            views,
            self._scratch_prompter,
            context=options.context,
            prompt_seconds=options.prompt_seconds or 0.0,
            prompt_share=_PROMPT_SHARE,
            length_share=options.length_share,
            layout=options.layout,
            pack=False,
            seed=seed,
            global_speakers=options.global_speakers,
            kinds=kinds,
            conversations=conversations,
        )

    def _list_batches(self, rows: TrainingRows, seed: int) -> list[list[int]]:
        batch_tokens = self._options.batch_tokens or _DEFAULT_BATCH_TOKENS[self._options.layout]
        return rows.batches(max(batch_tokens, int(rows.lengths.max())), epoch=seed)


def compute_corpus_digest(corpora: Sequence[Corpus]) -> int:
    """Hash the codec and the row groups. Runs store the result, so its input must not change."""
    descriptions = []
    for corpus in corpora:
        row_groups = sorted(
            (Path(group.shard).name, group.index, group.row_count) for group in corpus.groups
        )
        descriptions.append(f"{corpus.vocabulary.codec} {row_groups}")
    return compute_digest("\n".join(descriptions))


def list_kinds(options: LanguageModelOptions) -> Mapping[str, object]:
    """Return the kinds of example that the run takes from its corpora."""
    return parse_kinds(TTS if options.kinds is None else options.kinds)


def _select_validation_kinds(options: LanguageModelOptions) -> list[str]:
    """Return the run's kinds whose examples need one clip, since held-out clips are scattered."""
    kinds = {TTS if kind == VOICE_TRANSCRIPT else kind for kind in list_kinds(options)}
    return [kind for kind in _SINGLE_CLIP_KINDS if kind in kinds]


def _collate_rows(rows: TrainingRows, indices: list[int]) -> Batch:
    batch = rows.collate([rows[index] for index in indices])
    return {name: batch[name] for name in ("input_ids", "labels")}
