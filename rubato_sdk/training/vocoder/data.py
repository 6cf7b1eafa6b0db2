"""Loads a vocoder's training recordings, and samples batches of random crops."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from rubato_sdk.arrays import EMPTY_SAMPLES, Samples
from rubato_sdk.audio.resampling import SincResampler, resample_audio
from rubato_sdk.detokenizer import Detokenizer
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.io.files import PathLike, open_atomic_path
from rubato_sdk.rfwave.config import VocoderConfig
from rubato_sdk.sources.clip import Clip
from rubato_sdk.sources.discovery import read_source
from rubato_sdk.sources.loader import ClipOpener, open_clip_with_libsndfile
from rubato_sdk.tokenizer import Tokenizer
from rubato_sdk.training.distributed import DistributedContext
from rubato_sdk.training.task import Batch
from rubato_sdk.validation import validate_positive

with require_extra("train"):
    import psutil

DATA_VERSION = 2
"""Version 1, of release 0.3.0, decodes with libsndfile and has a checksum of the samples."""
_CACHE_VERSION = 1
# Long files are segmented, or one held-out file could contain most of the audio.
_MAX_CLIP_SECONDS = 40
_SEGMENT_SECONDS = 10
_NARROWBAND_SAMPLE_RATE = 16_000
_NARROWBAND_INTERVAL = 6
_HELD_OUT_INTERVAL = 20
_MAX_HELD_OUT_COUNT = 32
_PEAK_RANGE_DB = (-6, -1)
_GAIN_RANGE_DB = (-15, 6)
_MIN_PEAK = 1e-3
_COPIES_WITH_CODEC = 3  # the original, the decoder's output, and that output resampled


@dataclass(frozen=True)
class Recording:
    """`audio` with content up to `bandwidth_hz`. `decoded` is its round trip through a codec."""

    audio: Samples
    bandwidth_hz: float
    decoded: Samples | None = None


@dataclass(frozen=True)
class VocoderData:
    """The training and held-out recordings. Unreadable and silent clips are skipped."""

    training: list[Recording]
    held_out: list[Recording]
    skipped_count: int
    checksum: int
    version: int


def load_vocoder_data(
    source: PathLike,
    config: VocoderConfig,
    codec: PathLike | None,
    cache_path: Path,
    context: DistributedContext,
    on_clip: Callable[[], object],
    version: int = DATA_VERSION,
) -> VocoderData:
    """Read all of `source` into memory, and hold out one clip in 20, up to 32.

    With a `codec`, the ranks divide the round trips between their devices, and the main rank
    caches them in `cache_path`. `on_clip` is called for each clip that is read or encoded.
    A resumed run passes the data `version` that it began with.

    Raises `InputError` if there are too few usable clips, or if the ranks on this machine would
    together need more than half of its memory.
    """
    max_bytes = psutil.virtual_memory().total / 2 / context.local_world_size
    if codec is not None:
        max_bytes /= _COPIES_WITH_CODEC
    recordings, skipped_count, checksum = _read_recordings(
        source, config.sample_rate, max_bytes, on_clip, version
    )
    if len(recordings) < 2:
        raise InputError(
            f"training and evaluation need at least two clips that are readable and not silent, "
            f"but {source} has {len(recordings)}"
        )
    interval = max(_HELD_OUT_INTERVAL, len(recordings) // _MAX_HELD_OUT_COUNT)
    held_out_indices = range(0, len(recordings), interval)[:_MAX_HELD_OUT_COUNT]
    training_indices = [index for index in range(len(recordings)) if index not in held_out_indices]
    if codec is not None:
        if not any(
            recordings[index].bandwidth_hz > config.crossover_hz and not _is_narrowband(index)
            for index in training_indices
        ):
            raise InputError(
                f"{source} has too few clips with a bandwidth above {config.crossover_hz:g} Hz"
            )
        cache_key = json.dumps([_CACHE_VERSION, checksum, str(codec), config.sample_rate])
        round_trips = _read_cache(cache_path, cache_key)
        if round_trips is None:
            round_trips = _run_round_trips(recordings, config.sample_rate, codec, context, on_clip)
            if context.is_main:
                _write_cache(cache_path, cache_key, round_trips)
        recordings = _attach_round_trips(recordings, config.sample_rate, round_trips)
    return VocoderData(
        training=[recordings[index] for index in training_indices],
        held_out=[recordings[index] for index in held_out_indices],
        skipped_count=skipped_count,
        checksum=checksum,
        version=version,
    )


def _read_recordings(
    source: PathLike,
    sample_rate: int,
    max_bytes: float,
    on_clip: Callable[[], object],
    version: int,
) -> tuple[list[Recording], int, int]:
    """Return the recordings at `sample_rate`, the number of skipped clips, and a checksum."""
    recordings: list[Recording] = []
    skipped_count = 0
    checksum = 0
    total_bytes = 0
    with ClipOpener() as opener:
        for clip in read_source(source):
            samples, clip_sample_rate = _read_samples(opener, clip, version)
            if not samples.any():
                skipped_count += 1
                continue
            audio = resample_audio(samples, clip_sample_rate, sample_rate)
            total_bytes += audio.nbytes
            if total_bytes > max_bytes:
                max_hours = max_bytes / audio.itemsize / sample_rate / 3600
                raise InputError(
                    f"{source} has more than {max_hours:.3g} hours of audio, so the ranks on this "
                    "machine would use over half of its memory: use less audio or fewer ranks"
                )
            bandwidth_hz = min(parse_bandwidth(clip), clip_sample_rate / 2, sample_rate / 2)
            checksum = zlib.crc32(f"{clip_sample_rate} {bandwidth_hz}".encode(), checksum)
            checksum = zlib.crc32(
                samples.data if version == 1 else _make_fingerprint(samples), checksum
            )
            seconds = len(samples) / clip_sample_rate
            segment_count = int(seconds // _SEGMENT_SECONDS) if seconds > _MAX_CLIP_SECONDS else 1
            for segment in np.array_split(audio, segment_count):
                recordings.append(Recording(segment, bandwidth_hz=bandwidth_hz))
            on_clip()
    return recordings, skipped_count, checksum


def _read_samples(opener: ClipOpener, clip: Clip, version: int) -> tuple[Samples, int]:
    """Return the samples and the sample rate of `clip`, or no samples if it is unreadable."""
    try:
        if version > 1:
            return opener.read(clip)
        with open_clip_with_libsndfile(clip) as reader:
            return np.concatenate(list(reader.read_blocks())), reader.sample_rate
    except InputError:
        return EMPTY_SAMPLES, 0


def _make_fingerprint(samples: Samples) -> bytes:
    """Return the sample count and the level, which do not depend on the decoder's rounding."""
    level_db = 10 * np.log10(np.square(samples, dtype=np.float64).mean())
    return f"{len(samples)} {level_db:.1f}".encode()


def parse_bandwidth(clip: Clip) -> float:
    """Return the `bandwidth_hz` column of `clip`, or infinity. Raises `InputError` if invalid."""
    value = clip.columns.get("bandwidth_hz")
    if value in (None, ""):
        return np.inf
    try:
        return validate_positive(float(value), "bandwidth_hz")
    except (TypeError, ValueError) as error:
        raise InputError(f"the bandwidth_hz of {clip.id} must be above 0, not {value!r}") from error


def _is_narrowband(index: int) -> bool:
    """Return whether clip `index` is encoded at 16 kHz, to train silent upper bands for it."""
    return index % _NARROWBAND_INTERVAL == 1


@dataclass(frozen=True)
class _RoundTrips:
    decoded: list[Samples]
    sample_rate: int


def _run_round_trips(
    recordings: list[Recording],
    sample_rate: int,
    codec: PathLike,
    context: DistributedContext,
    on_clip: Callable[[], object],
) -> _RoundTrips:
    tokenizer = Tokenizer.from_pretrained(codec, device=context.device)
    detokenizer = Detokenizer.from_pretrained(codec, device=context.device)
    decoded = []
    for indices in batched(range(len(recordings)), context.world_size):
        output = EMPTY_SAMPLES
        if context.rank < len(indices):
            index = indices[context.rank]
            input_sample_rate = _NARROWBAND_SAMPLE_RATE if _is_narrowband(index) else sample_rate
            audio = resample_audio(recordings[index].audio, sample_rate, input_sample_rate)
            output = detokenizer.decode(
                tokenizer.encode(audio, input_sample_rate, correct_audio=False)
            )
        for rank_output in context.gather_objects(output)[: len(indices)]:
            decoded.append(rank_output)
            on_clip()
    return _RoundTrips(decoded, detokenizer.sample_rate)


def _attach_round_trips(
    recordings: list[Recording], sample_rate: int, round_trips: _RoundTrips
) -> list[Recording]:
    paired_recordings = []
    for index, (recording, decoded) in enumerate(zip(recordings, round_trips.decoded, strict=True)):
        bandwidth_hz = recording.bandwidth_hz
        if _is_narrowband(index):
            bandwidth_hz = min(bandwidth_hz, _NARROWBAND_SAMPLE_RATE / 2)
        resampled_audio = SincResampler(round_trips.sample_rate, sample_rate).resample_final(
            decoded
        )
        paired_recordings.append(
            Recording(
                audio=recording.audio,
                bandwidth_hz=bandwidth_hz,
                decoded=resampled_audio[: len(recording.audio)],
            )
        )
    return paired_recordings


def _read_cache(path: Path, key: str) -> _RoundTrips | None:
    if not path.is_file():
        return None
    with np.load(path) as arrays:
        if str(arrays["key"]) != key:
            return None
        clip_count = sum(name.startswith("arr_") for name in arrays)
        decoded = [arrays[f"arr_{index}"] for index in range(clip_count)]
        return _RoundTrips(decoded, int(arrays["rate"]))


def _write_cache(path: Path, key: str, round_trips: _RoundTrips) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, *round_trips.decoded, key=key, rate=round_trips.sample_rate)


class CropSampler:
    """Samples `batch_size` random crops of `crop_sample_count` samples, tiling short clips."""

    def __init__(
        self, recordings: list[Recording], batch_size: int, crop_sample_count: int, seed: int
    ) -> None:
        self._recordings = recordings
        self._batch_size = batch_size
        self._crop_sample_count = crop_sample_count
        self._seed = seed
        # Recordings with the maximum bandwidth have double weight: only they cover the top bins.
        max_bandwidth_hz = max(recording.bandwidth_hz for recording in recordings)
        self._cumulative_weights = np.cumsum(
            [
                len(recording.audio) * (2 if recording.bandwidth_hz == max_bandwidth_hz else 1)
                for recording in recordings
            ]
        )

    def sample_batch(self, batch_index: int) -> Batch:
        """Return the batch for `VocoderLoss` that the seed and `batch_index` determine.

        The keys are `audio` `[batch, samples]`, `bandwidth_hz` `[batch]` and, if the recordings
        have round trips, `decoded` `[batch, samples]`.
        """
        rng = np.random.default_rng([self._seed, batch_index])
        random_offsets = rng.integers(self._cumulative_weights[-1], size=self._batch_size)
        indices = self._cumulative_weights.searchsorted(random_offsets, "right")
        recordings = [self._recordings[index] for index in indices]
        start_indices = [
            int(rng.integers(max(len(recording.audio) - self._crop_sample_count, 0) + 1))
            for recording in recordings
        ]
        crops = {
            "audio": self._extract_crops(
                [recording.audio for recording in recordings], start_indices
            )
        }
        decoded = [recording.decoded for recording in recordings if recording.decoded is not None]
        if decoded:
            crops["decoded"] = self._extract_crops(decoded, start_indices)
            gains = 10 ** (rng.uniform(*_GAIN_RANGE_DB, (self._batch_size, 1)) / 20)
        else:
            peaks = np.abs(crops["audio"]).max(1, keepdims=True).clip(min=_MIN_PEAK)
            gains = 10 ** (rng.uniform(*_PEAK_RANGE_DB, (self._batch_size, 1)) / 20) / peaks
        batch = {
            name: torch.from_numpy(samples * gains.astype(np.float32))
            for name, samples in crops.items()
        }
        batch["bandwidth_hz"] = torch.tensor([recording.bandwidth_hz for recording in recordings])
        return batch

    def _extract_crops(self, signals: list[Samples], start_indices: list[int]) -> Samples:
        sample_count = self._crop_sample_count
        return np.stack(
            [
                np.resize(signal[start_index : start_index + sample_count], sample_count)
                for signal, start_index in zip(signals, start_indices, strict=True)
            ]
        )
