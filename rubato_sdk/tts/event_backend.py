"""The backend of the bundled voice, and of every voice from `rubato train tts`."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any, ClassVar

import msgspec
import torch

from rubato_sdk.config.records import VocabularyRecord
from rubato_sdk.detokenizer import Detokenizer, choose_decoder_runtime
from rubato_sdk.errors import InputError, ModelError, get_first_line, require_extra
from rubato_sdk.io.files import PathLike
from rubato_sdk.lm.duration_constraints import DurationLimits, build_duration_limits
from rubato_sdk.rfwave.vocoder import Vocoder
from rubato_sdk.runtime.model_directory import read_model_directory, read_model_file, save_model
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.tts.backend import Segment, SpeechBackend
from rubato_sdk.tts.event_batch import EventBatch, Phrase, PreparedSegment
from rubato_sdk.tts.event_step import EventStep
from rubato_sdk.tts.model import EventModel, EventModelConfig
from rubato_sdk.tts.normalization import check_latin_script
from rubato_sdk.tts.phonemes import align_phonemes, convert_to_phonemes, split_phrases
from rubato_sdk.tts.planning import divide_length
from rubato_sdk.tts.voice_directory import RECORD_FILE

with require_extra("tts"):
    import sentencepiece

TEXT_MODEL_FILE = "text.model"
_MIN_STRETCH = 0.5  # relative to the natural duration
_MAX_STRETCH = 3.0
_EXTRA_SECONDS = 1  # added to the maximum duration, for very short texts
_MAX_EVENT_SECONDS = 0.6
_CACHED_SEGMENT_COUNT = 256
_WORD_SEPARATOR = "\u2581"  # SentencePiece's symbol for a space


class VoiceRecord(VocabularyRecord, frozen=True, kw_only=True):
    """The contents of `voice.json`."""

    FORMAT: ClassVar[str] = "rubato-voice"

    sizes: EventModelConfig
    pace: Annotated[float, msgspec.Meta(gt=0)]
    """The speaking rate, in text tokens per event."""


class EventBackend(SpeechBackend[PreparedSegment]):
    """An `EventModel` and its text tokenizer, which speak English in one voice.

    `text_model` is a serialized SentencePiece model, and `speaking_rate` is in text tokens per
    event.
    """

    accepts_voice_prompt = False
    has_alignment = True
    splits_first_clause = True
    speed_range = (0.8, 1.0)  # faster speech has too few events for each word

    def __init__(
        self, model: EventModel, text_model: bytes, speaking_rate: float, vocabulary: Vocabulary
    ) -> None:
        self.model = model
        self.text_model = text_model
        self.speaking_rate = speaking_rate
        self.vocabulary = vocabulary
        self._text_tokenizer = sentencepiece.SentencePieceProcessor(model_proto=text_model)
        self._limits = build_duration_limits(vocabulary, max_event_seconds=_MAX_EVENT_SECONDS)
        self._step = EventStep(model, vocabulary.codec.fixed_duration)
        # Validation, the length estimate and generation each need a segment's phonemes.
        self._split_phrases = lru_cache(_CACHED_SEGMENT_COUNT)(_convert_to_phrases)

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed weights can't be pickled, so unpickling packs them again.
        return type(self), (self.model, self.text_model, self.speaking_rate, self.vocabulary)

    def validate_text(self, text: str) -> None:
        check_latin_script(text)

    def estimate_seconds(self, text: str) -> float:
        token_count = sum(map(len, self._text_tokenizer.encode(self._split_phrases(text))))
        return self._convert_to_seconds(token_count)

    def compute_seconds_range(self, natural_seconds: float) -> tuple[float, float]:
        return _MIN_STRETCH * natural_seconds, _MAX_STRETCH * natural_seconds + _EXTRA_SECONDS

    def prepare_segment(self, segment: Segment) -> PreparedSegment:
        phoneme_phrases = self._split_phrases(segment.text)
        text_ids: list[list[int]] = self._text_tokenizer.encode(phoneme_phrases)
        limits = self._build_phrase_limits(segment, list(map(len, text_ids)))
        text_offsets = None
        if segment.needs_alignment:
            pieces = self._text_tokenizer.encode(phoneme_phrases, out_type=str)
            tokens = [piece.replace(_WORD_SEPARATOR, " ") for phrase in pieces for piece in phrase]
            text_offsets = align_phonemes(segment.text, tokens)
        phrases = [Phrase(*fields) for fields in zip(text_ids, limits, strict=True)]
        return PreparedSegment(phrases, segment.seed, text_offsets)

    def create_batch(self, capacity: int) -> EventBatch:
        return EventBatch(self._step, self.vocabulary.codec, self.speaking_rate)

    def save(self, directory: PathLike) -> None:
        save_voice(directory, self.model, self.text_model, self.speaking_rate, self.vocabulary)

    def _convert_to_seconds(self, token_count: int) -> float:
        return token_count / self.speaking_rate / self.vocabulary.rate

    def _build_phrase_limits(
        self, segment: Segment, token_counts: list[int]
    ) -> list[DurationLimits]:
        """Divide the segment's length among its phrases, in proportion to `token_counts`."""
        codec = self.vocabulary.codec
        frame_count = segment.frame_count
        event_count = segment.event_count
        if segment.speed != 1:
            seconds = self._convert_to_seconds(sum(token_counts)) / segment.speed
            frame_count, event_count, *_ = build_duration_limits(self.vocabulary, seconds)
        if frame_count is None or event_count is None:
            max_durations = (
                self.compute_seconds_range(self._convert_to_seconds(token_count))[1]
                for token_count in token_counts
            )
            return [
                self._limits._replace(frame_count=int(codec.grid * seconds))
                for seconds in max_durations
            ]
        if event_count < len(token_counts):
            raise InputError(
                f"seconds is too short: {event_count} events must cover {len(token_counts)} phrases"
            )
        reserved_duration = min(codec.native_duration, frame_count // event_count)
        limits = self._limits._replace(
            reserved_duration=max(self._limits.min_duration, reserved_duration)
        )
        return [
            limits._replace(frame_count=phrase_frame_count, event_count=phrase_event_count)
            for phrase_frame_count, phrase_event_count in divide_length(
                frame_count, event_count, token_counts
            )
        ]


def _convert_to_phrases(text: str) -> list[str]:
    """Return the phrases of `text`, or one pause if espeak pronounces none of its characters."""
    return split_phrases(convert_to_phonemes(text)) or [","]


def load_event_backend(
    directory: PathLike,
    *,
    vocoder: Vocoder | PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> tuple[EventBackend, Detokenizer]:
    """Load the voice in `directory`, and the detokenizer whose code vectors the model uses.

    The options are those of `Voice.from_pretrained`.

    Raises:
        ModelError: If a file is missing, or the weights or the text tokenizer are corrupt.
        InputError: If `voice.json` is invalid, or `vocoder` does not support the codec.
    """
    record, weights = read_model_directory(directory, RECORD_FILE, VoiceRecord)
    text_model = read_model_file(directory, TEXT_MODEL_FILE)
    # Check this before building the model, since corrupt sizes could exhaust memory.
    if record.sizes.min_parameter_count > weights.element_count:
        raise ModelError(
            f"the sizes in {RECORD_FILE} imply at least {record.sizes.min_parameter_count:,} "
            f"parameters, but {weights.path} has {weights.element_count:,}"
        )
    try:
        sentencepiece.SentencePieceProcessor().load_from_serialized_proto(text_model)
    except RuntimeError as error:
        raise ModelError(
            f"{TEXT_MODEL_FILE} in {directory} is corrupt: {get_first_line(error)}"
        ) from error
    vocabulary = Vocabulary.from_record(record)
    runtime = choose_decoder_runtime(vocabulary, device, dtype)
    detokenizer = Detokenizer(vocabulary, runtime, vocoder)
    model = EventModel(record.sizes, torch.from_numpy(detokenizer.code_vectors()))
    weights.load_into(model)
    model.to(runtime.device).eval()
    return EventBackend(model, text_model, record.pace, detokenizer.vocabulary), detokenizer


def save_voice(
    directory: PathLike,
    model: EventModel,
    text_model: bytes,
    speaking_rate: float,
    vocabulary: Vocabulary,
) -> None:
    """Write the files that `Voice.save` writes, without loading the codec."""
    record = VoiceRecord.extend(vocabulary.to_record(), sizes=model.sizes, pace=speaking_rate)
    save_model(model, directory, RECORD_FILE, record, {TEXT_MODEL_FILE: text_model})
