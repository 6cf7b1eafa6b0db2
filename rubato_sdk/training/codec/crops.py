"""Reads random crops of a clip, aligned at the codec's input and output sample rates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import Samples
from rubato_sdk.audio.reader import AudioReader
from rubato_sdk.audio.resampling import SincResampler
from rubato_sdk.codecs.rubato.model import TRAINING_FILTER
from rubato_sdk.sources.clip import Clip
from rubato_sdk.sources.loader import ClipOpener, open_clip
from rubato_sdk.spec import CodecSpec
from rubato_sdk.training.codec.spectra import PASSBAND_FRACTION, detect_cutoff
from rubato_sdk.training.task import Batch

_MAX_WHOLE_CLIP_SECONDS = 60


class Crop(NamedTuple):
    """The same interval as `audio` at the input rate and `target` at the output rate.

    Both are zero after `frame_count` frames. `bandwidth_hz` is infinite if the recording covers the
    whole output band.
    """

    audio: Samples
    target: Samples
    frame_count: int
    bandwidth_hz: float


def read_crops(
    opener: ClipOpener,
    clip: Clip,
    spec: CodecSpec,
    frame_count: int,
    positions: Sequence[float],
) -> list[Crop]:
    """Return a crop of `frame_count` frames at each of `positions`, which are in `[0, 1)`.

    `clip` comes from a `ClipIndex`. Each signal is resampled directly from the clip's sample rate.
    Of a clip over 60 s, only the audio around the crops is decoded.

    Raises:
        InputError: The clip is unreadable.
    """
    with open_clip(clip, opener.fetch_clip(clip)) as reader:
        sample_rate = reader.sample_rate
        seconds = Fraction(reader.count_samples(), sample_rate)
        if seconds <= _MAX_WHOLE_CLIP_SECONDS:
            samples = _read_span(reader, 0, _MAX_WHOLE_CLIP_SECONDS)
            seconds = Fraction(len(samples), sample_rate)
            starts = _compute_starts(seconds, spec, frame_count, positions)
            return _extract_crops(samples, sample_rate, clip, spec, frame_count, starts)
        crops = []
        for start in _compute_starts(seconds, spec, frame_count, positions):
            first_second = max(math.floor(start) - 1, 0)
            samples = _read_span(reader, first_second, frame_count // spec.grid + 4)
            starts = [start - first_second]
            crops += _extract_crops(samples, sample_rate, clip, spec, frame_count, starts)
        return crops


def _read_span(reader: AudioReader, start_second: int, seconds: int) -> Samples:
    return np.concatenate(list(reader.select_span(start_second, seconds).read_blocks()))


def _compute_starts(
    seconds: Fraction, spec: CodecSpec, frame_count: int, positions: Sequence[float]
) -> list[Fraction]:
    """Return times in seconds that are whole samples at both rates, on a 10 ms grid if possible."""
    grid = math.gcd(spec.input_rate, spec.output_rate, 100)
    start_count = max(math.floor((seconds - Fraction(frame_count, spec.grid)) * grid), 0) + 1
    return [Fraction(int(position * start_count), grid) for position in positions]


def _extract_crops(
    samples: Samples,
    sample_rate: int,
    clip: Clip,
    spec: CodecSpec,
    frame_count: int,
    starts: Sequence[Fraction],
) -> list[Crop]:
    bandwidth_hz = min(clip.columns["bandwidth_hz"], detect_cutoff(samples, sample_rate))
    if sample_rate < spec.output_rate:
        bandwidth_hz = min(bandwidth_hz, PASSBAND_FRACTION * sample_rate / 2)
    if bandwidth_hz >= PASSBAND_FRACTION * spec.output_rate / 2:
        bandwidth_hz = math.inf
    crops = []
    for start in starts:
        audio, target = (
            _resample_interval(
                samples, sample_rate, rate, int(start * rate), frame_count * rate // spec.grid
            )
            for rate in (spec.input_rate, spec.output_rate)
        )
        remaining_count = math.ceil((Fraction(len(samples), sample_rate) - start) * spec.grid)
        crops.append(Crop(audio, target, min(max(remaining_count, 1), frame_count), bandwidth_hz))
    return crops


def _resample_interval(
    samples: Samples, source_rate: int, target_rate: int, start: int, length: int
) -> Samples:
    """Return `[start : start + length]` of the whole resampled signal, padded with zeros."""
    if source_rate != target_rate:
        # The filter's phase repeats `period_count` times a second.
        period_count = math.gcd(source_rate, target_rate)
        first_period = max(start * period_count // target_rate - ceil_div(period_count, 100), 0)
        end = ceil_div((start + length) * source_rate, target_rate) + source_rate // 100
        resampler = SincResampler(source_rate, target_rate, TRAINING_FILTER)
        first_index = first_period * source_rate // period_count
        samples = resampler.resample_final(samples[first_index:end])
        start -= first_period * target_rate // period_count
    interval = samples[start : start + length]
    return np.pad(interval, (0, length - len(interval)))


def collate_crops(crops: Sequence[Crop]) -> Batch:
    """Stack `crops` into `audio`, `target`, `frame_counts` and `bandwidths_hz`."""
    return {
        "audio": torch.from_numpy(np.stack([crop.audio for crop in crops])),
        "target": torch.from_numpy(np.stack([crop.target for crop in crops])),
        "frame_counts": torch.tensor([crop.frame_count for crop in crops]),
        "bandwidths_hz": torch.tensor([crop.bandwidth_hz for crop in crops]),
    }
