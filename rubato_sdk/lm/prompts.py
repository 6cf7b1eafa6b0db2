"""`Prompter`: the prompt format that training and generation share."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rubato_sdk.arrays import IntArray, to_int64
from rubato_sdk.budget import Budget
from rubato_sdk.errors import InputError, TruncationError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.io.records import Record
from rubato_sdk.lm.chat import ChatTemplate, Part
from rubato_sdk.lm.duration_constraints import compute_exact_frame_count
from rubato_sdk.lm.examples import convert_to_layout
from rubato_sdk.lm.prompt_format import TTS, VOICE_TRANSCRIPT, read_prompt_format
from rubato_sdk.lm.truncation import reaches_max_seconds
from rubato_sdk.tokens.reader import IdReader
from rubato_sdk.tokens.text_tokenizer import (
    TextEncoder,
    get_prefix_ids,
    is_sentencepiece,
    load_text_tokenizer,
)
from rubato_sdk.tokens.vocabulary import Vocabulary

_SENTENCEPIECE_FILE = "text.model"
_RUN_FILE = "rubato_run.json"


class _RunPrompts(Record, frozen=True, kw_only=True):
    """The prompt settings in a fine-tuning run's record."""

    FORMAT: ClassVar[str] = "rubato-finetune"

    prompt_seconds: float
    length_share: float


def normalize_transcript(text: str) -> str:
    """Strip `text` and replace its line breaks with spaces, as a voice does for each segment."""
    return text.strip().replace("\r", " ").replace("\n", " ")


class Prompt(dict[str, Tensor]):
    """A model's input tensors, by argument name."""

    def to(self, device: str | torch.device) -> Prompt:
        """Return the tensors on `device`."""
        return Prompt({name: tensor.to(device) for name, tensor in self.items()})


class Prompter:
    """Builds prompts: `[BOS] [voice prompt] text [length prefix] start marker`.

        >>> prompter = Prompter.from_pretrained("my-lm/")
        >>> output = model.generate(**prompter(["Hello there."]), **options)
        >>> events = prompter.events(output[0])

    Args:
        text_tokenizer: The extended tokenizer, or its path.
        vocabulary: The result of `extend`.

    Attributes:
        format: What the model was trained on, as `text_tokenizer` recorded it at construction.
        chat_template: The template of `text_tokenizer`.

    Raises:
        InputError: If `text_tokenizer` does not have the speech tokens at their ids.
        ModelError: If `text_tokenizer` is a path that can't be loaded.
    """

    def __init__(self, text_tokenizer: Any, vocabulary: Vocabulary) -> None:
        tokenizer = load_text_tokenizer(text_tokenizer)
        _check_speech_ids(tokenizer, vocabulary)
        self.text_tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.format = read_prompt_format(tokenizer)
        self.chat_template = ChatTemplate(tokenizer)
        self.bos_ids = get_prefix_ids(tokenizer)
        self.text_encoder = TextEncoder(tokenizer, self.format.tags)
        self._length_prefix_cache: dict[int, list[int]] = {}

    @classmethod
    def from_pretrained(cls, name: PathLike) -> Prompter:
        """Load the prompter of the extended model `name`, with its tokenizer or `text.model`.

        Raises:
            InputError: If the tokenizer does not have the model's speech tokens.
            ModelError: If the tokenizer can't be loaded.
        """
        sentencepiece_path = Path(name, _SENTENCEPIECE_FILE)
        tokenizer_name = sentencepiece_path if sentencepiece_path.is_file() else name
        prompter = cls(tokenizer_name, Vocabulary.from_pretrained(name))
        if not prompter.format.kinds and Path(name, _RUN_FILE).is_file():
            run = _RunPrompts.read(Path(name, _RUN_FILE))
            prompter.format = msgspec.structs.replace(
                prompter.format,
                kinds=(TTS,),
                has_length_prefix=run.length_share > 0,
                prompt_seconds=run.prompt_seconds,
            )
        return prompter

    def __call__(
        self,
        texts: str | Sequence[str],
        *,
        voice: Events | None = None,
        voice_text: str | None = None,
        length: float | Sequence[float] | None = None,
    ) -> Prompt:
        """Return `input_ids` and `attention_mask`, both `[batch, prompt_length]`, left-padded.

        The prompts are those of `build_speech_prompt`, but a model that was trained without voice
        prompts gets none, with a warning.

        Args:
            texts: One text, or a batch.
            voice: A voice prompt for every text.
            voice_text: The transcript of `voice`.
            length: The seconds for the length prefix: one value, or one for each text.

        Raises:
            InputError: If `texts` is empty, or `voice` or `length` is invalid.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        target_seconds = np.array(length, object)
        if not texts:
            raise InputError("`texts` must contain at least one text; got an empty sequence")
        if target_seconds.ndim > 1:
            raise InputError(
                f"`length` must be a scalar or one-dimensional; got shape "
                f"{list(target_seconds.shape)}"
            )
        if target_seconds.ndim == 1 and len(target_seconds) != len(texts):
            raise InputError(
                f"`length` must be a scalar or match `texts`; got {len(texts)} texts and "
                f"{len(target_seconds)} lengths"
            )
        if isinstance(voice, Events) and self.format.kinds and not self.format.accepts_voice_prompt:
            warnings.warn(
                "`voice` is ignored: the model was trained without voice prompts", stacklevel=2
            )
            voice = voice_text = None
        prompts = []
        for text, seconds in zip(texts, np.broadcast_to(target_seconds, len(texts)), strict=True):
            frame_count = None
            if seconds is not None:
                frame_count = compute_exact_frame_count(self.vocabulary, seconds, "length")
            ids = self.build_speech_prompt(
                text, voice=voice, voice_text=voice_text, frame_count=frame_count
            )
            prompts.append(torch.from_numpy(ids))
        masks = [torch.ones_like(prompt) for prompt in prompts]
        return Prompt(
            input_ids=pad_sequence(prompts, batch_first=True, padding_side="left"),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
        )

    def build_speech_prompt(
        self,
        text: str,
        *,
        voice: Events | None = None,
        voice_text: str | None = None,
        frame_count: int | None = None,
        layout: str = "flat",
    ) -> IntArray:
        """Return a text-to-speech prompt in a form that the model was trained on.

        The length prefix and the transcript are omitted if training had none, and a voice prompt
        without a transcript is shortened to `format.prompt_seconds`. If `format` is unknown, the
        prompt has everything that is passed.

        Args:
            text: The text to speak.
            voice: A voice prompt, at the vocabulary's depth or a greater one.
            voice_text: The transcript of `voice`.
            frame_count: The speech's length. It is estimated if the model requires a prefix.
            layout: `flat` for `[length]`, or `stacked` for `[length, tokens_per_event]`.

        Raises:
            InputError: If an argument is invalid, the model was not trained for text-to-speech or
                on voice prompts, or it requires `voice_text`.
        """
        trained = self.format
        trained.check_kind(TTS, VOICE_TRANSCRIPT)
        if not isinstance(text, str) or not isinstance(voice_text, str | None):
            raise InputError(
                f"`text` and `voice_text` must be strings; got {text!r:.40} and {voice_text!r:.40}"
            )
        if trained.kinds and not trained.has_length_prefix:
            frame_count = None
        elif frame_count is None and trained.requires_length_prefix:
            seconds = len(text) * trained.seconds_per_character
            frame_count = max(round(seconds * self.vocabulary.codec.grid), 1)
        voice_ids = self._encode_voice(voice, normalize_transcript(voice_text or ""))
        (text_ids,) = self.encode_texts([normalize_transcript(text)])
        ids = self.build_prompt(voice_ids, text_ids, frame_count)
        return convert_to_layout(ids, self.vocabulary, layout)

    def seconds_left(
        self,
        context: int,
        text: str,
        *,
        voice: Events | None = None,
        voice_text: str | None = None,
        length: float | None = None,
        layout: str = "flat",
    ) -> float:
        """Return the seconds of speech that fit after a prompt, or 0 if no event fits.

        Args:
            context: The model's context length, in tokens.
            text, voice, voice_text, length: The prompt, as in `__call__`.
            layout: The model's layout, `flat` or `stacked`.

        Raises:
            InputError: If `context`, `voice` or `length` is invalid.
        """
        prompt = self(text, voice=voice, voice_text=voice_text, length=length)
        prompt_length = len(
            convert_to_layout(prompt["input_ids"][0].numpy(), self.vocabulary, layout)
        )
        # `Budget.seconds` counts the start marker itself.
        return float(
            Budget(self.vocabulary, layout).seconds(context, text_tokens=prompt_length - 1)
        )

    def events(
        self, ids: ArrayLike, *, allow_cut: bool = False, max_seconds: float | None = None
    ) -> Events:
        """Return the speech after the last start marker in one generated sequence.

        Args:
            ids: The prompt and the generated ids, `[sequence_length]`.
            allow_cut: Whether to return the complete events of speech that a limit ended.
            max_seconds: The limit that `ids` were generated with, which forces an end marker.

        Raises:
            InputError: If `ids` is not one-dimensional, has no start marker or an invalid id, or
                has no end marker and `allow_cut` is false.
            TruncationError: If the speech reaches `max_seconds` and `allow_cut` is false.
        """
        sequence = to_int64(ids, "ids")
        if sequence.ndim != 1:
            raise InputError(
                f"`ids` must be one sequence, such as output[0]; got shape {list(sequence.shape)}"
            )
        start_indices = np.flatnonzero(sequence == self.vocabulary.start_id)
        if not len(start_indices):
            raise InputError(
                f"`ids` has no start marker (id {self.vocabulary.start_id}) among its "
                f"{len(sequence)} ids: pass the sequence with its prompt"
            )
        reader = IdReader(self.vocabulary)
        events = reader.read(sequence[start_indices[-1] :])
        if not (reader.ended or allow_cut):
            raise InputError(
                f"`ids` is truncated after {events.seconds:g} s, with no end marker: "
                "increase max_new_tokens, or pass allow_cut=True"
            )
        if (
            not allow_cut
            and max_seconds is not None
            and reaches_max_seconds(events, self.vocabulary, max_seconds)
        ):
            raise TruncationError(
                f"the speech reached max_seconds={max_seconds:g}: increase it, or pass "
                "allow_cut=True"
            )
        return events

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each of `texts`. Only declared tags become added tokens."""
        return self.text_encoder(texts)

    def encode_parts(self, parts: Sequence[Part]) -> IntArray:
        """Return the flat ids of texts and speech. Speech is between its markers.

        Raises:
            InputError: If speech has another codec, or fewer codebooks than the vocabulary.
        """
        spans = [
            self.encode_texts([part])[0]
            if isinstance(part, str)
            else self.vocabulary.to_ids(self._reduce_depth(part), markers=True)
            for part in parts
        ]
        return np.concatenate([np.asarray(ids, np.int64) for ids in spans])

    def build_prompt(
        self, voice_ids: ArrayLike, text_ids: ArrayLike, frame_count: int | None
    ) -> IntArray:
        """Return the flat ids of one text-to-speech prompt, regardless of `format`.

        Args:
            voice_ids: The voice prompt's flat ids, which may be empty.
            text_ids: The text's ids, `[text_length]`.
            frame_count: The speech's length for the length prefix, or None for no prefix.
        """
        length_ids = self._encode_length_prefix(frame_count)
        spans = (self.bos_ids, voice_ids, text_ids, length_ids, [self.vocabulary.start_id])
        return np.concatenate([np.asarray(ids, np.int64) for ids in spans])

    def count_template_tokens(self, frame_count: int | None) -> int:
        """Return the length of `build_prompt`'s result without its voice prompt and text."""
        return len(self.bos_ids) + len(self._encode_length_prefix(frame_count)) + 1

    def _encode_voice(self, voice: Events | None, voice_text: str) -> ArrayLike:
        trained = self.format
        if not isinstance(voice, Events | None):
            raise InputError(
                "`voice` must be the Events from tokenizer.encode(audio), not "
                f"{type(voice).__name__}"
            )
        if voice is None and voice_text:
            raise InputError("`voice_text` is the transcript of `voice`, which is None")
        if not (voice and voice_text) and trained.kinds and TTS not in trained.kinds:
            raise InputError(
                "the model was trained only on voice prompts with a transcript: pass a voice "
                "and its transcript"
            )
        if not voice:
            return []
        if voice_text and (not trained.kinds or VOICE_TRANSCRIPT in trained.kinds):
            return self.encode_parts([voice_text, voice])
        if trained.prompt_seconds:
            voice = voice[: max(Budget(self.vocabulary).events(seconds=trained.prompt_seconds), 1)]
        elif VOICE_TRANSCRIPT in trained.kinds:
            raise InputError(
                "the model's voice prompts had a transcript in training: pass that of `voice`"
            )
        elif trained.kinds:
            raise InputError("`voice` must be None: the model was trained without voice prompts")
        return self.vocabulary.to_ids(self._reduce_depth(voice))

    def _reduce_depth(self, events: Events) -> Events:
        return events.with_depth(min(events.depth, self.vocabulary.depth))

    def _encode_length_prefix(self, frame_count: int | None) -> list[int]:
        if frame_count is None:
            return []
        if frame_count not in self._length_prefix_cache:
            text = f" [{frame_count / self.vocabulary.codec.grid:.2f} s]"
            self._length_prefix_cache[frame_count] = self.encode_texts([text])[0]
        return self._length_prefix_cache[frame_count]


def _check_speech_ids(tokenizer: Any, vocabulary: Vocabulary) -> None:
    """Raise `InputError` unless `tokenizer` reserves the ids from `vocabulary.offset`."""
    if is_sentencepiece(tokenizer):
        if vocabulary.offset < tokenizer.get_piece_size():
            raise InputError(
                f"vocabulary.offset ({vocabulary.offset}) is less than the piece count of "
                f"`text_tokenizer` ({tokenizer.get_piece_size()}), so speech ids would collide "
                "with text ids: use the vocabulary that extend returns"
            )
        return
    start_token = vocabulary.tokens[0]
    start_id = tokenizer.get_added_vocab().get(start_token)
    if start_id is None:
        raise InputError(
            f"`text_tokenizer` has no token {start_token}, so speech ids from offset "
            f"{vocabulary.offset} may collide with text ids: call extend on it first"
        )
    if start_id != vocabulary.start_id:
        raise InputError(
            f"vocabulary.offset is {vocabulary.offset}, but {start_token} has the id {start_id} in "
            "`text_tokenizer`, so speech ids may collide with text ids: use the vocabulary that "
            "extend returns"
        )
