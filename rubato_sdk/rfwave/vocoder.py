"""`Vocoder`: RFWave inference, standalone or as a detokenizer's second stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rubato_sdk.arithmetic import next_power_of_two
from rubato_sdk.arrays import EMPTY_SAMPLES, Samples, to_int64, to_numpy
from rubato_sdk.audio.reading import Audio, open_audio
from rubato_sdk.audio.resampling import SincResampler, resample_blocks
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.rfwave.checkpoint import BUNDLED_NAME, load_rfwave
from rubato_sdk.rfwave.config import ENCODEC_CODEBOOK_SIZE, ENCODEC_DEPTHS, MAX_STEPS
from rubato_sdk.rfwave.model import RFWave, generate_indexed_noise
from rubato_sdk.rfwave.windows import VocoderWindow, WindowConfig, WindowSplitter
from rubato_sdk.runtime.compilation import compile_blocks
from rubato_sdk.runtime.cuda_graphs import CudaGraphRunner
from rubato_sdk.runtime.device import Runtime, copy_to_device
from rubato_sdk.runtime.optimization import optimize_for_inference
from rubato_sdk.spec import BUILT_IN, CodecSpec, compute_resampled_length
from rubato_sdk.validation import validate_int, validate_positive, validate_seed

OFFLINE_WINDOWS = WindowConfig(
    context_frames=64, chunk_frames=2048, lookahead_frames=64, is_padded=False
)
"""Windows of about 20 s, which bound the peak memory."""
# 128 frames is the length of the authors' training crops.
_FULL_BAND_STREAM_WINDOWS = WindowConfig(
    context_frames=32, chunk_frames=64, lookahead_frames=32, is_padded=True
)
_UPPER_BAND_STREAM_WINDOWS = WindowConfig(
    context_frames=12, chunk_frames=12, lookahead_frames=10, is_padded=True
)
_TRAINING_PEAK = 10 ** (-3 / 20)
_MIN_PEAK = 1e-3
_DITHER_AMPLITUDE = 2**-15  # the least significant bit of 16-bit audio
_MAX_ABS_LOG_MEL = 20
_MAX_CPU_BATCH_FRAMES = 256
_MAX_GPU_BATCH_FRAMES = 1 << 14

_Synthesizer = Callable[[Tensor, Tensor], Tensor]
"""Maps window inputs, and `noise_keys` `[batch, 2]` (seed, start frame), to `[batch, samples]`."""


class Vocoder:
    """Synthesizes audio from a mel spectrogram, EnCodec codes or other audio. It is thread-safe.

    Use `from_pretrained`, which describes `steps` and `guidance`. The constructor copies `model` to
    the device of `runtime`.

    >>> vocoder = Vocoder.from_pretrained("rfwave-libritts-24k/")
    >>> audio = vocoder.decode_mel(vocoder.mel("speech.flac"), seed=0)
    """

    def __init__(
        self,
        model: RFWave,
        runtime: Runtime,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> None:
        self.config = config = model.config
        self.runtime = runtime
        self.steps = validate_int(config.steps if steps is None else steps, "steps", 1, MAX_STEPS)
        self.guidance = validate_positive(
            config.guidance if guidance is None else guidance, "guidance"
        )
        self.stream_window_config = (
            _UPPER_BAND_STREAM_WINDOWS if config.codec else _FULL_BAND_STREAM_WINDOWS
        )
        self._pretrained_name: PathLike | None = None
        self._model = copy_for_inference(model, runtime)

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike = BUNDLED_NAME,
        *,
        steps: int | None = None,
        guidance: float | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        compile: bool = False,
    ) -> Vocoder:
        """Load "rfwave", the output directory of `rubato train vocoder`, or an upstream release.

        Args:
            name: "rfwave" for the bundled model, or a directory.
            steps: The number of Euler steps. The default is the model's.
            guidance: The classifier-free guidance scale. The default is the model's.
            device: The torch device. The default is a GPU if one is available.
            dtype: The backbone's dtype. The ODE state and the transforms stay in float32.
            compile: Whether to run the hot blocks through `torch.compile`, on their first call.

        Raises:
            ModelError: If the files are missing, corrupt or of an unsupported architecture.
            InputError: If `steps`, `guidance`, `device` or `dtype` is invalid.
        """
        runtime = replace(Runtime.choose(device, dtype), is_compiled=compile)
        vocoder = cls(load_rfwave(name), runtime, steps, guidance)
        vocoder._pretrained_name = name
        return vocoder

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pretrained_name is None:
            raise TypeError("only a Vocoder created by from_pretrained can be pickled")
        load_vocoder = partial(
            type(self).from_pretrained,
            steps=self.steps,
            guidance=self.guidance,
            device=self.runtime.device,
            dtype=self.runtime.dtype,
            compile=self.runtime.is_compiled,
        )
        return load_vocoder, (self._pretrained_name,)

    def __repr__(self) -> str:
        return f"<Vocoder at {self.sample_rate} Hz, {self.steps} steps>"

    @property
    def sample_rate(self) -> int:
        """The output sample rate."""
        return self.config.sample_rate

    @property
    def delay(self) -> float:
        """The maximum algorithmic latency of a stream in seconds: a chunk plus its lookahead."""
        frame_count = (
            self.stream_window_config.chunk_frames + self.stream_window_config.lookahead_frames
        )
        return frame_count * self.config.hop / self.sample_rate

    def check_codec(self, codec: CodecSpec) -> None:
        """Raise `InputError` unless the vocoder can process the decoder output of `codec`."""
        self._check_is_mel_conditioned()
        if self.config.codec not in (None, codec.architecture):
            raise InputError(
                f"the vocoder generates the upper bands for {self.config.codec}, not "
                f"{codec.name}. A full-band mel model supports any codec: extract "
                "rfwave-jamendo-44.1k from github.com/bfs18/rfwave, and pass its directory as the "
                "vocoder"
            )

    def mel(self, audio: Audio, sample_rate: int | None = None) -> NDArray[np.float32]:
        """Return the log10 mel spectrogram `[features, frames]` of a file or an array.

        An array requires `sample_rate`. Raises `InputError` for invalid audio or an EnCodec model.
        """
        self._check_is_mel_conditioned()
        samples = torch.from_numpy(_read_resampled(audio, sample_rate, self.sample_rate))[None]
        min_sample_count = max(self._model.mel.stft.padding + 1, self.config.hop)
        with self.runtime.inference():
            samples = F.pad(samples, (0, max(min_sample_count - samples.shape[1], 0)))
            mel: Tensor = self._model.mel(samples.to(self.runtime.device))
            return mel[0].T.cpu().numpy()

    def decode_mel(self, mel: ArrayLike, *, seed: int = 0) -> Samples:
        """Synthesize `[samples]` from `mel` `[features, frames]`, with an optional batch axis.

        `seed` determines the noise. Raises `InputError` for an invalid `mel`, or unless the vocoder
        is a full-band mel model.
        """
        self._check_is_mel_conditioned()
        if self.config.codec:
            raise InputError("an upper-band vocoder takes audio, not a mel: use resynthesize")
        mel_array = to_numpy(mel, "mel")
        feature_count = self.config.features
        if (
            mel_array.dtype.kind != "f"
            or mel_array.ndim not in (2, 3)
            or mel_array.shape[-2] != feature_count
        ):
            raise InputError(
                f"mel must be floats of shape [{feature_count}, frames] or "
                f"[batch, {feature_count}, frames], not {mel_array.dtype} {list(mel_array.shape)}"
            )
        if not (np.abs(mel_array) < _MAX_ABS_LOG_MEL).all():
            raise InputError(
                f"mel must contain log10 magnitudes, as Vocoder.mel returns them (-7 or more), but "
                f"its elements range from {mel_array.min():g} to {mel_array.max():g}"
            )
        return self._decode_frames(
            mel_array.astype(np.float32), seed, self._synthesize_from_condition
        )

    def decode_tokens(self, codes: ArrayLike, *, seed: int = 0) -> Samples:
        """Synthesize `[samples]` from `codes` `[codebooks, frames]`, with an optional batch axis.

        `seed` determines the noise. Raises `InputError` for invalid `codes`, or unless the vocoder
        is an EnCodec model.
        """
        if not self.config.tokens:
            raise InputError(
                "decode_tokens requires an EnCodec model, but the vocoder is conditioned on a "
                "mel spectrogram"
            )
        code_array = to_int64(codes, "codes")
        if code_array.ndim not in (2, 3) or code_array.shape[-2] not in ENCODEC_DEPTHS:
            raise InputError(
                "codes must be [codebooks, frames] or [batch, codebooks, frames], with 2, 4, 8 or "
                f"16 codebooks, not {list(code_array.shape)}"
            )
        if not ((code_array >= 0) & (code_array < ENCODEC_CODEBOOK_SIZE)).all():
            raise InputError(
                f"codes must be from 0 to {ENCODEC_CODEBOOK_SIZE - 1}, but they range from "
                f"{code_array.min()} to {code_array.max()}"
            )
        return self._decode_frames(code_array, seed, self._synthesize_from_codes)

    def resynthesize(
        self, audio: Audio, sample_rate: int | None = None, *, seed: int = 0
    ) -> Samples:
        """Process a file or an array as a detokenizer processes its decoder's output.

        An array requires `sample_rate`, and `seed` determines the noise. Returns `[samples]` at
        `self.sample_rate`. Raises `InputError` for invalid audio or an EnCodec model.
        """
        self._check_is_mel_conditioned()
        if self.config.codec in BUILT_IN:  # band-limit the audio as the codec does
            codec_sample_rate = BUILT_IN[self.config.codec].output_rate
            with open_audio(audio, sample_rate) as reader:
                samples = _read_resampled(reader, None, codec_sample_rate)
            sample_count = compute_resampled_length(
                reader.read_sample_count, reader.sample_rate, self.sample_rate
            )
            resampler = SincResampler(codec_sample_rate, self.sample_rate)
            samples = resampler.resample_final(samples)[:sample_count]
        else:
            samples = _read_resampled(audio, sample_rate, self.sample_rate)
        return self._synthesize_clips([samples], seed, self._synthesize_from_audio)[0]

    def synthesize_windows(
        self, windows: Sequence[VocoderWindow], graphs: CudaGraphRunner | None = None
    ) -> list[Samples]:
        """Return the audio `[samples]` for each of `windows`, which may be from different streams.

        Each window's inputs are samples at `sample_rate`. `graphs` runs batches as CUDA graphs.
        """
        return self._run_batches(windows, self._synthesize_from_audio, self.config.hop, graphs)

    def _check_is_mel_conditioned(self) -> None:
        if self.config.tokens:
            raise InputError("the vocoder accepts only EnCodec tokens: use decode_tokens")

    def _decode_frames(self, inputs: NDArray[Any], seed: int, synthesize: _Synthesizer) -> Samples:
        config = self.config
        is_batched = inputs.ndim == 3
        clips = np.swapaxes(inputs if is_batched else inputs[None], 1, 2)
        min_frame_count = config.fft_size // (2 * config.hop) + 2 if config.centred else 1
        if not len(clips):
            raise InputError(f"the batch must have at least one clip; got {list(inputs.shape)}")
        if clips.shape[1] < min_frame_count:
            raise InputError(
                f"each clip must have at least {min_frame_count} frames, not {clips.shape[1]}"
            )
        outputs = self._synthesize_clips(list(clips), seed, synthesize)
        return np.stack(outputs) if is_batched else outputs[0]

    def _synthesize_clips(
        self, clips: list[NDArray[Any]], seed: int, synthesize: _Synthesizer
    ) -> list[Samples]:
        """Process clips of equal length, each `[samples]` or `[frames, channels]`, in windows."""
        is_audio = clips[0].ndim == 1
        inputs_per_frame = self.config.hop if is_audio else 1
        splitters = []
        for clip in clips:
            splitter = WindowSplitter(
                OFFLINE_WINDOWS,
                self.config.hop,
                inputs_per_frame,
                validate_seed(seed),
                extra_input_count=int(self.config.centred and not is_audio),
            )
            splitter.push(clip)
            splitter.close_input()
            splitters.append(splitter)
        chunks_by_clip = [[EMPTY_SAMPLES] for _ in clips]
        while splitters[0].has_window:
            windows = [splitter.pop_window() for splitter in splitters]
            outputs = self._run_batches(windows, synthesize, inputs_per_frame)
            for chunks, splitter, output in zip(chunks_by_clip, splitters, outputs, strict=True):
                chunks.append(splitter.merge_output(output))
        return [np.concatenate(chunks) for chunks in chunks_by_clip]

    def _run_batches(
        self,
        windows: Sequence[VocoderWindow],
        synthesize: _Synthesizer,
        inputs_per_frame: int,
        graphs: CudaGraphRunner | None = None,
    ) -> list[Samples]:
        device = self.runtime.device
        max_frame_count = _MAX_CPU_BATCH_FRAMES if device.type == "cpu" else _MAX_GPU_BATCH_FRAMES
        outputs: list[Samples] = []
        for input_count, equal_size_windows in groupby(windows, lambda window: len(window.inputs)):
            max_batch_size = max(max_frame_count * inputs_per_frame // input_count, 1)
            for batch in batched(equal_size_windows, max_batch_size):
                batch_size = len(batch)
                if graphs:  # padding limits the number of shapes to capture
                    padded_size = min(next_power_of_two(batch_size), max_batch_size)
                    batch += batch[:1] * (padded_size - batch_size)
                arrays = (
                    np.stack([window.inputs for window in batch]),
                    np.array([(window.seed, window.start_frame) for window in batch]),
                )
                with self.runtime.inference():
                    if graphs:
                        audio = graphs.run(synthesize, arrays)
                    else:
                        audio = synthesize(*(copy_to_device(array, device) for array in arrays))
                    outputs.extend(audio[:batch_size].cpu().numpy())
        return outputs

    def _synthesize_from_condition(
        self, condition: Tensor, noise_keys: Tensor, bandwidth_index: int | None = None
    ) -> Tensor:
        seeds, start_frame_indices = noise_keys.unbind(1)
        noise = self._model.generate_noise(seeds, start_frame_indices, condition.shape[1])
        times = self.config.get_times(self.steps)
        return self._model.sample_audio(condition, noise, times, self.guidance, bandwidth_index)

    def _synthesize_from_codes(self, codes: Tensor, noise_keys: Tensor) -> Tensor:
        bandwidth_index = ENCODEC_DEPTHS.index(codes.shape[-1])
        condition = self._model.embed_tokens(codes)
        return self._synthesize_from_condition(condition, noise_keys, bandwidth_index)

    def _synthesize_from_audio(self, samples: Tensor, noise_keys: Tensor) -> Tensor:
        sample_count = samples.shape[1]
        hop_length = self.config.hop
        padded_samples = F.pad(
            samples, (0, max(-sample_count % hop_length, self.config.fft_size - sample_count))
        )
        if self.config.codec:
            upper_bands = self._synthesize_from_condition(
                self._model.mel(padded_samples), noise_keys
            )
            return samples + upper_bands[:, :sample_count]
        # Mel models are trained on peak-normalized audio, so normalize and then restore the level.
        peak = padded_samples.abs().amax(1, keepdim=True).clamp_min(_MIN_PEAK)
        # Without dither, empty bands contain only rounding error, which the logarithm amplifies.
        seeds, start_frame_indices = noise_keys.unbind(1)
        dither = generate_indexed_noise(
            ~seeds, hop_length * start_frame_indices, padded_samples.shape[1]
        )
        mel = self._model.mel(padded_samples * (_TRAINING_PEAK / peak) + _DITHER_AMPLITUDE * dither)
        output = self._synthesize_from_condition(mel, noise_keys)[:, :sample_count]
        input_norm = samples.square().sum(1, keepdim=True).sqrt()
        output_norm = output.square().sum(1, keepdim=True).sqrt()
        return output * (input_norm / output_norm.clamp_min(1e-12))


def copy_for_inference(model: RFWave, runtime: Runtime) -> RFWave:
    """Return a copy of `model` on the device of `runtime`, with an optimized backbone."""
    model = deepcopy(model).to(runtime.device).eval()
    optimize_for_inference(model.backbone, runtime.dtype)
    if runtime.is_compiled:
        compile_blocks(model)
    return model


def _read_resampled(audio: Audio, sample_rate: int | None, target_sample_rate: int) -> Samples:
    with open_audio(audio, sample_rate) as reader:
        blocks = resample_blocks(reader.read_blocks(), reader.sample_rate, target_sample_rate)
        return np.concatenate(list(blocks))
