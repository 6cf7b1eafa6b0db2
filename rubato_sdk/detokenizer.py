"""`Detokenizer`: events or ids to audio, all at once or as they arrive."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rubato_sdk.arrays import Samples
from rubato_sdk.codecs.registry import load_decoder
from rubato_sdk.errors import InputError
from rubato_sdk.events import Events
from rubato_sdk.io.files import PathLike
from rubato_sdk.rfwave.vocoder import Vocoder
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.spec import DEFAULT_CODEC, MIMI
from rubato_sdk.streaming.decode_engine import DecodeEngine, DecodePipeline, StreamOptions
from rubato_sdk.streaming.input_validator import Speech, convert_to_events
from rubato_sdk.streaming.pool import Pool
from rubato_sdk.streaming.stream import Stream
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.validation import validate_batch_size

_MAX_IDLE_ENGINES = 4


def choose_decoder_runtime(
    vocabulary: Vocabulary, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> Runtime:
    """Validate a user's options for the decoder of `vocabulary`, as `from_pretrained` does."""
    # The loss in int8 is measured only for Mimi's published weights.
    tolerates_int8 = vocabulary.codec.source == MIMI.source
    return Runtime.choose_for_decoding(device, dtype, tolerates_int8=tolerates_int8)


class Detokenizer:
    """Decodes events of any depth, or the ids of its `vocabulary`. It is thread-safe.

    >>> detokenizer = Detokenizer.from_pretrained("mimi", depth=8, vocoder="rfwave")
    >>> audio = detokenizer.decode(events)
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        runtime: Runtime,
        vocoder: Vocoder | PathLike | None = None,
        graphs: bool | None = None,
    ) -> None:
        if not isinstance(vocoder, Vocoder | None):
            vocoder_dtype = None if runtime.is_quantized else runtime.dtype
            vocoder = Vocoder.from_pretrained(
                vocoder, device=runtime.device, dtype=vocoder_dtype, compile=runtime.is_compiled
            )
        if vocoder:
            vocoder.check_codec(vocabulary.codec)
            if vocoder.runtime.device != runtime.device:
                raise InputError(
                    f"the vocoder's device ({vocoder.runtime.device}) must equal the codec's "
                    f"device ({runtime.device})"
                )
        decoder = load_decoder(vocabulary.codec, runtime)
        self.runtime = runtime
        self.vocoder = vocoder
        self.vocabulary = replace(vocabulary, codec=decoder.spec)
        use_graphs = runtime.device.type == "cuda" if graphs is None else graphs
        self.pipeline = DecodePipeline(
            vocabulary=self.vocabulary, decoder=decoder, vocoder=vocoder, use_graphs=use_graphs
        )
        # A graph addresses one engine's state, so the engines of finished streams are reused.
        self._idle_engines: deque[DecodeEngine] = deque(maxlen=_MAX_IDLE_ENGINES)

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike = DEFAULT_CODEC,
        *,
        depth: int | None = None,
        rate: float | None = None,
        offset: int | None = None,
        vocoder: Vocoder | PathLike | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        graphs: bool | None = None,
        compile: bool = False,
    ) -> Detokenizer:
        """Load a built-in codec, a hub id, a model directory, a saved vocabulary or a corpus.

        Args:
            vocoder: "rfwave", a vocoder's directory or a `Vocoder`, to run after the decoder.
            dtype: "float32" (the default), "bfloat16", "float16", "int8" on a CPU, or "auto",
                which is "int8" where its loss of quality is known to be negligible.
            graphs: Whether streams use CUDA graphs. They do by default on CUDA.

        The other arguments are as in `Tokenizer.from_pretrained`.

        Raises:
            InputError: If an option is invalid, or `vocoder` is for another codec or device.
            ModelError: If a model can't be found, downloaded or read.
        """
        vocabulary = Vocabulary.from_pretrained(
            name, depth=depth, rate=rate, offset=offset, revision=revision
        )
        runtime = replace(choose_decoder_runtime(vocabulary, device, dtype), is_compiled=compile)
        return cls(vocabulary, runtime, vocoder, graphs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary, self.runtime, self.vocoder, self.pipeline.use_graphs)

    def __repr__(self) -> str:
        suffix = ", with a vocoder" if self.vocoder else ""
        return f"<Detokenizer {self.vocabulary.codec}, depth {self.vocabulary.depth}{suffix}>"

    @property
    def sample_rate(self) -> int:
        """The default output sample rate: the vocoder's if there is one, or else the codec's."""
        return self.pipeline.sample_rate

    def code_vectors(self) -> NDArray[np.float32]:
        """Return what each code adds to its event's latent, `[depth, codebook_size, channels]`."""
        with self.runtime.inference():
            return self.pipeline.decoder.compute_code_vectors(self.vocabulary.depth).cpu().numpy()

    def decode(
        self,
        speech: Speech,
        *,
        prompt: Speech | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
    ) -> Samples:
        """Return float32 `[samples]`, as a `stream` with these arguments and `live=False` would.

        Args:
            speech: One complete utterance, as `Events` or as ids of `self.vocabulary`.

        Raises:
            InputError: If an option is invalid, or `speech` has invalid ids or another codec.
        """
        events = convert_to_events(speech, self.vocabulary)
        options = self.pipeline.validate_options(prompt, sample_rate, seed, live=False)
        return self._decode_as_batch([events], options)[0]

    def decode_batch(
        self,
        speeches: Iterable[Speech],
        *,
        sample_rate: int | None = None,
        seed: int = 0,
        batch_size: int = 16,
    ) -> list[Samples]:
        """Return `decode` of each of `speeches`, in order.

        Utterances of similar length share the model's steps, `batch_size` at a time.
        `sample_rate` and `seed` are as in `stream`, and apply to every utterance.

        Raises:
            InputError: If an option or an utterance is invalid, before any decoding. The message
                has the utterance's index.
        """
        if isinstance(speeches, Events | str):
            raise InputError(
                f"speeches must be a list of utterances, not {type(speeches).__name__}: "
                "use decode for a single utterance"
            )
        batch_size = validate_batch_size(batch_size)
        options = self.pipeline.validate_options(None, sample_rate, seed, live=False)
        utterances = []
        for index, speech in enumerate(speeches):
            try:
                utterances.append(convert_to_events(speech, self.vocabulary))
            except InputError as error:
                raise InputError(f"utterance {index}: {error}") from error
        order = sorted(range(len(utterances)), key=lambda index: -utterances[index].frames)
        outputs: dict[int, Samples] = {}
        for indices in batched(order, batch_size):
            batch = [utterances[index] for index in indices]
            outputs.update(zip(indices, self._decode_as_batch(batch, options), strict=True))
        return [outputs[index] for index in range(len(utterances))]

    def stream(
        self,
        *,
        prompt: Speech | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
        live: bool = True,
    ) -> Stream:
        """Open a stream that decodes in the calling thread.

        Args:
            prompt: Speech that the stream continues. Its own audio is omitted.
            sample_rate: The output's sample rate, by default `self.sample_rate`.
            seed: The seed of the vocoder's noise.
            live: If false, the vocoder buffers 20 s at a time, which is faster.

        Raises:
            InputError: If `prompt`, `sample_rate` or `seed` is invalid.
        """
        options = self.pipeline.validate_options(prompt, sample_rate, seed, live)
        if not (live and self.pipeline.use_graphs):
            return Stream(self.vocabulary, self._create_eager_engine(1), options)
        try:
            engine = self._idle_engines.pop()
        except IndexError:
            engine = DecodeEngine(self.pipeline, 1, self.pipeline.decoder.solo_limits)
        return Stream(self.vocabulary, engine, options, self._release_engine)

    def pool(self, capacity: int = 32, *, buffer_seconds: float = 30, warm_up: bool = True) -> Pool:
        """Create a pool, in which a background thread decodes live streams in shared batches.

        Args:
            capacity: The maximum number of open streams.
            buffer_seconds: The limit on each stream's undecoded input, and on its unread audio.
            warm_up: Whether to allocate the state and capture CUDA graphs before returning.

        Raises:
            InputError: If `capacity` or `buffer_seconds` is out of range.
            PoolError: If the worker thread fails to start or to warm up.
        """
        return Pool(self.pipeline, capacity, buffer_seconds, warm_up)

    def _create_eager_engine(self, slot_count: int) -> DecodeEngine:
        decoder = self.pipeline.decoder
        limits = decoder.solo_limits if slot_count == 1 else decoder.batch_limits
        return DecodeEngine(replace(self.pipeline, use_graphs=False), slot_count, limits)

    def _decode_as_batch(self, batch: Sequence[Events], options: StreamOptions) -> list[Samples]:
        engine = self._create_eager_engine(len(batch))  # too few steps to amortize a capture
        for slot, events in enumerate(batch):
            engine.open(slot, options)
            engine.push(slot, events)
            engine.close(slot)
        return engine.drain(range(len(batch)))

    def _release_engine(self, engine: DecodeEngine) -> None:
        if self.runtime.device.type == "cuda":  # the next caller may use another CUDA stream
            torch.cuda.current_stream(self.runtime.device).synchronize()
        self._idle_engines.append(engine)
