"""`Tokenizer`: audio to events."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.reading import Audio, AudioReader, open_audio
from rubato_sdk.budget import Budget
from rubato_sdk.codecs.registry import load_encoder
from rubato_sdk.config.pretrained import PretrainedSettings, resolve_pretrained
from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.placement import parse_placement_name
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.spec import DEFAULT_CODEC
from rubato_sdk.streaming.encode_engine import EncodeEngine, PendingEvents
from rubato_sdk.streaming.encode_stream import DEFAULT_LATENCY, EncodeStream
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_batch_size

_CUDA_BATCH_SIZE = 16


class Tokenizer:
    """Encodes audio as exactly as many events as its `budget` predicts. It is thread-safe.

    >>> tokenizer = Tokenizer.from_pretrained("mimi", depth=8)
    >>> events = tokenizer.encode("speech.flac")
    >>> ids = tokenizer.vocabulary.to_ids(events)
    """

    def __init__(self, vocabulary: Vocabulary, placement: str, runtime: Runtime) -> None:
        self._model = load_encoder(vocabulary.codec, vocabulary.depth, runtime)
        self.runtime = runtime
        self.vocabulary = replace(vocabulary, codec=self._model.spec)
        self.budget = Budget(self.vocabulary)
        self.placement = placement

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike = DEFAULT_CODEC,
        *,
        depth: int | None = None,
        rate: float | None = None,
        placement: str | None = None,
        offset: int | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        compile: bool = False,
    ) -> Tokenizer:
        """Load a built-in codec, a hub id, a model directory, a saved vocabulary or a corpus.

        Args:
            name: A codec's name, a hub id or a directory. It provides the defaults of the options.
            depth: The number of codes in each event.
            rate: The event rate, in events per second.
            placement: "least-distortion", "adaptive-firing" or "uniform".
            offset: The first id of the speech vocabulary.
            device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is available.
            dtype: "float32", "bfloat16" or "float16".
            revision: The hub revision of the weights.
            compile: Whether to run the hot blocks through `torch.compile`, on their first call.

        Raises:
            InputError: If an option is invalid.
            ModelError: If the model can't be found, downloaded or read.
        """
        settings = resolve_pretrained(name, revision)
        vocabulary = Vocabulary.from_settings(settings, depth, rate, offset)
        runtime = replace(Runtime.choose(device, dtype or settings.dtype), is_compiled=compile)
        return cls(vocabulary, select_placement(settings, placement), runtime)

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed weights can't be pickled, so unpickling reloads them from the checkpoint.
        return type(self), (self.vocabulary, self.placement, self.runtime)

    def __repr__(self) -> str:
        return f"<Tokenizer {self.settings}>"

    @property
    def settings(self) -> str:
        """A description of the codec, depth, event rate and placement."""
        vocabulary = self.vocabulary
        return (
            f"{vocabulary.codec.name}, depth {vocabulary.depth}, {vocabulary.rate:g} events/s, "
            f"{self.placement}"
        )

    @property
    def sample_rate(self) -> int:
        """The sample rate to which input is resampled."""
        return self.vocabulary.codec.input_rate

    def encode(
        self,
        audio: Audio,
        sample_rate: int | None = None,
        *,
        channel_axis: int | None = None,
        correct_audio: bool = True,
    ) -> Events:
        """Encode a path, bytes, a binary file, or an array at `sample_rate`.

        Args:
            audio: The clip. An array is `[samples]`, or has one more axis of channels.
            sample_rate: The sample rate of an array, in Hz.
            channel_axis: The axis of an array's channels, required if there are more than two.
                Channels are averaged.
            correct_audio: Whether to correct an inverted channel, a DC offset or an extreme level.

        Raises:
            InputError: If the audio is empty, corrupt or unreadable.
        """
        with open_audio(audio, sample_rate, channel_axis) as reader:
            return Events.join(self.encode_windows(reader, correct_audio=correct_audio))

    def encode_windows(
        self, reader: AudioReader, *, correct_audio: bool = True
    ) -> Iterator[Events]:
        """Yield the events of each window, of about 30 s, as soon as it is encoded.

        Args:
            reader: The audio, from `open_audio`.
            correct_audio: As in `encode`.

        Raises:
            InputError: If the audio is empty or corrupt.
        """
        blocks = self.resample(reader.read_blocks(correct=correct_audio), reader.sample_rate)
        for pending_events in self._run_engine([blocks], 1):
            yield from pending_events.wait().values()

    def encode_batch(
        self,
        audios: Iterable[Audio],
        sample_rate: int | None = None,
        *,
        channel_axis: int | None = None,
        correct_audio: bool = True,
        batch_size: int | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> list[Events]:
        """Return `encode` of each of `audios`, in order.

        `sample_rate`, `channel_axis` and `correct_audio` are as in `encode`, and apply to all.

        Args:
            batch_size: The number of clips in each step. The default is 16 on CUDA, and 1 on
                a CPU, where padding costs more than batching saves.
            on_progress: Called with the number of clips completed so far.

        Raises:
            InputError: If `batch_size` or a clip is invalid. The message has the clip's index.
        """
        if isinstance(audios, str | bytes | os.PathLike) or hasattr(audios, "read"):
            raise InputError(
                f"audios must be a list of clips, not {type(audios).__name__}: "
                "use encode for a single clip"
            )
        if batch_size is None:
            batch_size = _CUDA_BATCH_SIZE if self.runtime.device.type == "cuda" else 1

        def read_blocks(index: int, audio: Audio) -> Iterator[Samples]:
            try:
                with open_audio(audio, sample_rate, channel_axis) as reader:
                    blocks = reader.read_blocks(correct=correct_audio)
                    yield from self.resample(blocks, reader.sample_rate)
            except InputError as error:
                raise InputError(f"clip {index}: {error}") from error

        clips = (read_blocks(index, audio) for index, audio in enumerate(audios))
        steps = self._run_engine(clips, validate_batch_size(batch_size))
        return _collect_events(steps, on_progress)

    def stream(
        self,
        sample_rate: int,
        *,
        latency: float = DEFAULT_LATENCY,
        channel_axis: int | None = None,
        correct_audio: bool = True,
    ) -> EncodeStream:
        """Start to encode live audio. Any number of streams can share this tokenizer.

        Args:
            sample_rate: The sample rate of the audio, in Hz.
            latency: The most seconds of pushed audio that may be waiting for their events, up to
                5. At the codec's highest event rate, the stream's latency is always one frame.
            channel_axis: The axis of each chunk's channels. By default it is the first chunk's
                axis of 1 or 2 channels.
            correct_audio: As in `encode`, but each decision uses only the audio so far.

        Raises:
            InputError: If the codec's encoder is not causal, an option is invalid, or `latency` is
                too short for the event rate.
        """
        return EncodeStream(
            self._model,
            self.runtime,
            self.vocabulary,
            self.placement,
            sample_rate=sample_rate,
            latency=latency,
            channel_axis=channel_axis,
            correct_audio=correct_audio,
        )

    def with_rate(self, rate: float) -> Tokenizer:
        """Return a tokenizer for `rate` events per second, which shares this one's weights.

        Raises:
            InputError: If the codec does not support `rate`.
        """
        tokenizer = object.__new__(type(self))  # `copy.copy` would reload the weights
        vars(tokenizer).update(vars(self))
        tokenizer.vocabulary = replace(self.vocabulary, rate=rate)
        tokenizer.budget = Budget(tokenizer.vocabulary)
        return tokenizer

    def encode_resampled(self, clips: Sequence[Iterable[Samples]]) -> list[Events]:
        """Encode, as one batch, clips of validated mono blocks that `resample` returned."""
        return _collect_events(self._run_engine(clips, len(clips)))

    def resample(self, blocks: Iterable[Samples], sample_rate: int) -> Iterable[Samples]:
        """Resample mono `blocks` from `sample_rate` to `self.sample_rate`, as `encode` does."""
        return self._model.resample(blocks, sample_rate)

    def _run_engine(
        self, clips: Iterable[Iterable[Samples]], batch_size: int
    ) -> Iterator[PendingEvents]:
        """Keep up to `batch_size` clips in an engine, and yield the result of each step.

        On CUDA each result is yielded one step late, so the host reads audio while the device runs.
        """
        engine = EncodeEngine(self._model, self.runtime, self.vocabulary, self.placement)
        queued_clips = enumerate(clips)
        active_clips: dict[int, Iterator[Samples]] = {}
        pending_steps: deque[PendingEvents] = deque()
        while True:
            for index, clip in islice(queued_clips, batch_size - len(active_clips)):
                engine.open(index)
                active_clips[index] = iter(clip)
            if not active_clips:
                break
            for index, blocks in active_clips.items():
                while not engine.is_ready(index):
                    if (block := next(blocks, None)) is None:
                        engine.close(index)
                    else:
                        engine.push(index, block)
            pending_steps.append(engine.step())
            for index in pending_steps[-1].finished_streams:
                del active_clips[index]
            if len(pending_steps) > 1 or self.runtime.device.type != "cuda":
                yield pending_steps.popleft()
        yield from pending_steps


def select_placement(settings: PretrainedSettings, placement: str | None) -> str:
    """Return `placement` if given, or else that of the corpus, or else the codec's default."""
    return parse_placement_name(placement or settings.placement or settings.codec.default_placement)


def _collect_events(
    steps: Iterable[PendingEvents], on_progress: Callable[[int], object] | None = None
) -> list[Events]:
    windows: dict[int, list[Events]] = {}
    finished_count = 0
    for pending_events in steps:
        for index, events in pending_events.wait().items():
            windows.setdefault(index, []).append(events)
        finished_count += len(pending_events.finished_streams)
        if on_progress:
            on_progress(finished_count)
    return [Events.join(windows[index]) for index in range(len(windows))]
