"""`Voice`: streaming text to speech, with any kind of model."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rubato_sdk.arrays import EMPTY_SAMPLES, Samples
from rubato_sdk.config.hub import read_model_config
from rubato_sdk.config.records import CONFIG_KEY, VOCABULARY_FILE
from rubato_sdk.detokenizer import Detokenizer, choose_decoder_runtime
from rubato_sdk.errors import InputError, ModelError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.rfwave.vocoder import Vocoder
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.streaming.stream import Stream
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.tts.backend import SpeechBackend, VoicePrompt
from rubato_sdk.tts.engine import SpeechEngine
from rubato_sdk.tts.generation import Text, generate_events, plan_segments
from rubato_sdk.tts.planning import SegmentPlanner
from rubato_sdk.tts.time_stretch import TimeStretcher
from rubato_sdk.tts.upstream_config import Upstream
from rubato_sdk.tts.voice_directory import BUNDLED_VOICE, RECORD_FILE
from rubato_sdk.tts.voice_prompt import PromptEncoder, PromptSource

_BATCH_SIZE = 16
_OFFLINE_EVENTS_PER_CHUNK = 256


class Voice:
    """A model that generates events from text, and the detokenizer of those events.

    >>> voice = Voice.from_pretrained()
    >>> chunks = voice.stream("Hello there.", seconds=1.5, seed=3)
    """

    def __init__(self, backend: SpeechBackend[Any], detokenizer: Detokenizer) -> None:
        detokenizer.vocabulary.codec.check_same(backend.vocabulary.codec, "the model's events")
        self.backend = backend
        self.detokenizer = detokenizer
        self._prompt_encoder = PromptEncoder(detokenizer.vocabulary, detokenizer.runtime.device)

    @classmethod
    def from_pretrained(
        cls,
        folder: PathLike | None = None,
        *,
        vocoder: Vocoder | PathLike | None = None,
        device: str | None = None,
        dtype: str | None = None,
        upstream: str | Upstream | None = None,
    ) -> Voice:
        """Load a voice.

        Args:
            folder: The output directory of `rubato train tts` or `rubato train lm`, or None for
                the bundled voice.
            vocoder: The detokenizer's second stage: a `Vocoder`, "rfwave" or a directory.
            device: The torch device. The default is a GPU if one is available.
            dtype: The decoder's precision, as in `Detokenizer.from_pretrained`. Any value but
                "auto" also applies to a language model.
            upstream: A vLLM or llama.cpp server that runs the language model in `folder`.

        Raises:
            ModelError: If a file is missing, or the weights or the text tokenizer are corrupt.
            InputError: If an option or a stored record is invalid, or `vocoder` does not support
                the codec.
        """
        directory = BUNDLED_VOICE if folder is None else Path(folder)
        if (directory / RECORD_FILE).is_file():
            if upstream is not None:
                raise InputError("upstream requires the directory of a language model")
            from rubato_sdk.tts.event_backend import load_event_backend  # requires the tts extra

            return cls(*load_event_backend(directory, vocoder=vocoder, device=device, dtype=dtype))
        if not _has_speech_vocabulary(directory):
            raise ModelError(
                f"{directory} is not a voice directory: it has neither {RECORD_FILE} nor a "
                "language model with speech tokens"
            )
        runtime = choose_decoder_runtime(Vocabulary.from_pretrained(directory), device, dtype)
        backend = _load_language_model_backend(directory, runtime, dtype, upstream)
        return cls(backend, Detokenizer(backend.vocabulary, runtime, vocoder))

    def save(self, directory: PathLike) -> None:
        """Write a voice from `rubato train tts` to `directory`, with its parameters in float16.

        Raises `InputError` for a language model, whose own directory is its stored form.
        """
        self.backend.save(directory)

    @property
    def sample_rate(self) -> int:
        """The default output sample rate."""
        return self.detokenizer.sample_rate

    def encode_prompt(self, source: PromptSource, text: str | None = None) -> VoicePrompt:
        """Return a voice prompt that any number of requests can reuse.

        Args:
            source: The path or bytes of a recording, an event file, `Events` or a `VoicePrompt`.
            text: Its transcript, if known.

        Raises:
            InputError: If the model has only one voice, or `source` is unreadable, empty, longer
                than 60 s or from another codec.
        """
        if not self.backend.accepts_voice_prompt:
            raise InputError("this model has one voice, and takes no voice prompt")
        return self._prompt_encoder.encode_prompt(source, text)

    def events(
        self,
        text: Text,
        *,
        seconds: float | None = None,
        seed: int = 0,
        voice: PromptSource | None = None,
    ) -> Iterator[Events]:
        """Return an iterator that generates the events of `text`, one at a time.

        `stream` describes the arguments and the exceptions.
        """
        is_live_text = not isinstance(text, str)
        planner = self._create_planner(voice, seconds=seconds, seed=seed, is_live_text=is_live_text)
        return _split_events(
            generate_events(self.backend, plan_segments(planner, text), _BATCH_SIZE)
        )

    def stream(
        self,
        text: Text,
        *,
        seconds: float | None = None,
        seed: int = 0,
        sample_rate: int | None = None,
        live: bool = True,
        speed: float = 1.0,
        voice: PromptSource | None = None,
    ) -> Iterator[Samples]:
        """Return an iterator over float32 audio chunks, one for each event.

        Args:
            text: A string, or an iterable of its pieces, which is read as the speech needs it. The
                speech does not depend on how the pieces are divided.
            seconds: Fixes the frame count and the event count exactly. It needs the whole text.
            seed: Determines the sampling.
            sample_rate: By default `self.sample_rate`.
            live: If false, a chunk covers up to 256 events, and throughput is several times higher.
            speed: From 0.25 to 4. The pitch is preserved.
            voice: The voice prompt, as in `encode_prompt`.

        Raises:
            InputError: If an option is invalid, or `text` has no words, is too long or is in a
                language that the model lacks. For a string, this is raised before iteration.
            TruncationError: During iteration, if a limit and not the model ends a sentence.
        """
        planner = self._create_planner(
            voice,
            seconds=seconds,
            seed=seed,
            speed=speed,
            is_live_text=live and not isinstance(text, str),
        )
        events = generate_events(
            self.backend, plan_segments(planner, text), 1 if live else _BATCH_SIZE
        )
        stream = self.detokenizer.stream(sample_rate=sample_rate, seed=seed, live=live)
        events_per_chunk = 1 if live else _OFFLINE_EVENTS_PER_CHUNK
        return _decode_events(_split_events(events), stream, planner.tempo, events_per_chunk)

    def speak(self, text: Text, **options: Any) -> Samples:
        """Return the float32 audio of `text`, `[samples]`.

        `options` and the exceptions are those of `stream`, except that `live` defaults to False.
        """
        options = {"live": False} | options
        if isinstance(text, Iterable) and not isinstance(text, str | bytes):
            text = self._create_planner(None).join_pieces(text)
        return np.concatenate([EMPTY_SAMPLES, *self.stream(text, **options)])

    def natural_seconds(self, text: str) -> float:
        """Estimate the duration of `text` in seconds, when no duration is requested.

        Raises `InputError` as `stream` does for `text`.
        """
        plans = self._create_planner(None).plan_text(text)
        return sum(self.backend.estimate_seconds(plan.segment.text) for plan in plans)

    def create_engine(
        self,
        capacity: int = 32,
        *,
        buffer_seconds: float = 10,
        max_load: float | None = None,
        warm_up: bool = True,
    ) -> SpeechEngine:
        """Create an engine, in which a background thread runs many requests in shared batches.

        Args:
            capacity: The maximum number of open streams.
            buffer_seconds: The unread audio at which a stream's generation pauses.
            max_load: The `SpeechEngine.load` above which `open` refuses another stream. It does
                not apply to a model that is slower than real time with one stream.
            warm_up: Whether to allocate the state and calibrate the load before returning.

        Raises:
            InputError: If an option is out of range.
            PoolError: If the worker thread fails to start or to warm up.
        """
        return SpeechEngine(
            self.backend,
            self.detokenizer.pipeline,
            self.encode_prompt,
            capacity=capacity,
            buffer_seconds=buffer_seconds,
            max_load=max_load,
            warm_up=warm_up,
        )

    def _create_planner(self, voice: PromptSource | None, **options: Any) -> SegmentPlanner:
        prompt = None if voice is None else self.encode_prompt(voice)
        return SegmentPlanner(self.backend, voice=prompt, **options)


def _has_speech_vocabulary(directory: Path) -> bool:
    if (directory / VOCABULARY_FILE).is_file():
        return True
    has_config = (directory / "config.json").is_file()
    return has_config and CONFIG_KEY in read_model_config(str(directory), None)


def _load_language_model_backend(
    directory: Path, runtime: Runtime, dtype: str | None, upstream: str | Upstream | None
) -> SpeechBackend[Any]:
    if upstream is not None:
        from rubato_sdk.tts.upstream_backend import UpstreamBackend

        return UpstreamBackend(directory, upstream)
    from rubato_sdk.tts.lm_backend import LanguageModelBackend

    return LanguageModelBackend.from_pretrained(directory, device=runtime.device, dtype=dtype)


def _split_events(updates: Generator[Events]) -> Generator[Events]:
    with closing(updates):
        for events in updates:
            yield from [events] if len(events) == 1 else map(events.__getitem__, range(len(events)))


def _decode_events(
    events: Generator[Events], stream: Stream, tempo: float, events_per_chunk: int
) -> Iterator[Samples]:
    """Yield the audio of `events`. If they raise an error, it follows the audio before it."""
    stretcher = TimeStretcher(tempo, stream.sample_rate)
    pending_events: list[Events] = []
    is_last = False
    error = None
    with closing(events):
        while not is_last:
            try:
                pending_events.append(next(events))
            except StopIteration:
                is_last = True
            except Exception as cause:
                is_last = True
                error = cause
            chunks = []
            if pending_events and (is_last or len(pending_events) == events_per_chunk):
                chunks.append(stretcher.push(stream.push(Events.join(pending_events))))
                pending_events.clear()
            if is_last:
                chunks.append(stretcher.push(stream.finish(), is_last=True))
            yield from filter(len, chunks)
    if error:
        raise error
