"""`AudioReader`: a recording, or a span or some channels of it, as validated float32 blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.corrections import Correction, FaultDetector
from rubato_sdk.audio.decoders.base import Blocks, Recording, convert_to_float32
from rubato_sdk.errors import InputError

# 30 dB over full scale. A higher peak means integer PCM that was cast without scaling.
_MAX_PEAK = 32.0
_MAX_CACHED_BYTES = 1 << 24
# Int32 samples may hold 16-bit values, which are this far below its full scale.
_INT16_IN_INT32_DB = -96.0


class AudioReader:
    """Open audio. Only its latest block iterator is valid, and it is not thread-safe.

    Attributes:
        name: The audio's name in error messages.
        sample_rate: The sample rate in Hz.
        channel_count: The number of channels before mixing.
        declared_sample_count: The sample count according to the header, or None.
        is_length_exact: Whether `declared_sample_count` is exact for an intact file.
        silence_offset_db: The offset of the silence threshold, for `FaultDetector`.
        read_sample_count: How many samples `read_blocks` has yielded.
        corrections: The `CORRECTION_NAMES` that `read_blocks` applies, set before its first block.
    """

    def __init__(self, name: str, recording: Recording, *, validate: bool = True) -> None:
        self.name = name
        self.sample_rate = recording.sample_rate
        self.channel_count = recording.channel_count
        self.declared_sample_count = recording.declared_sample_count
        self.is_length_exact = recording.is_length_exact
        self.silence_offset_db = _INT16_IN_INT32_DB if recording.is_int32 else 0.0
        self.read_sample_count = 0
        self.corrections: tuple[str, ...] = ()
        self._recording = recording
        self._should_validate = validate

    def read_blocks(self, *, correct: bool = False) -> Iterator[Samples]:
        """Yield the mean of the channels, as `[samples]` blocks.

        Args:
            correct: Whether to correct an inverted channel, a DC offset and an extreme level.
                This reads all the audio before the first block, and long audio twice.

        Raises:
            InputError: The audio is empty, corrupt or not finite.
        """
        blocks: Iterable[Samples] = self.read_multichannel_blocks()
        correction = Correction()
        if correct:
            correction, blocks = self._detect_faults(blocks)
        self.corrections = correction.names
        self.read_sample_count = 0
        for block in blocks:
            self.read_sample_count += len(block)
            yield correction.mix_to_mono(block)

    def read_multichannel_blocks(self) -> Iterator[Samples]:
        """Yield uncorrected `[samples, channels]` blocks. Raises as `read_blocks` does."""
        offset = 0
        for block in self._recording.decode(0, None):
            if self._should_validate and block.dtype.kind == "f":
                self._validate_floats(block, offset)
            offset += len(block)
            yield convert_to_float32(block)
        if not offset:
            raise InputError(f"{self.name} has no samples")

    def count_samples(self) -> int:
        """Return the declared sample count, or decode the audio to count if there is none."""
        return self.declared_sample_count or sum(map(len, self.read_multichannel_blocks()))

    def select_span(
        self, start: float, seconds: float | None = None, *, tolerance: float = math.inf
    ) -> AudioReader:
        """Return a reader of `seconds` from `start`, or of the rest if `seconds` is None.

        Raises:
            InputError: The audio ends before `start`, or more than `tolerance` seconds before the
                end of the span. If the header has no exact length, reading raises this instead.
        """
        first_index, span_sample_count = compute_span_samples(start, seconds, self.sample_rate)

        def check_sample_count(sample_count: int) -> None:
            if sample_count <= 0:
                raise InputError(f"{self.name} has no samples from {start:g} s on")
            if seconds and sample_count / self.sample_rate < seconds - tolerance:
                raise InputError(
                    f"{self.name} has only {sample_count / self.sample_rate:.2f} s "
                    f"of the {seconds:g} s from {start:g} s"
                )

        def decode(offset: int, stop: int | None) -> Blocks:
            limit = min(
                (value for value in (stop, span_sample_count) if value is not None), default=None
            )
            end = None if limit is None else first_index + limit
            is_whole_span = offset == 0 and stop is None
            for block in self._recording.decode(first_index + offset, end):
                offset += len(block)
                yield block
            if is_whole_span:
                check_sample_count(offset)

        declared_sample_count = None
        if self.declared_sample_count:
            available_sample_count = self.declared_sample_count - first_index
            declared_sample_count = (
                available_sample_count
                if span_sample_count is None
                else min(available_sample_count, span_sample_count)
            )
            if self.is_length_exact:
                check_sample_count(declared_sample_count)
            elif declared_sample_count < (span_sample_count or 1):
                declared_sample_count = None  # Only decoding can tell whether the span is complete.
        return self._derive_reader(decode=decode, declared_sample_count=declared_sample_count)

    def select_channels(self, channels: tuple[int, ...]) -> AudioReader:
        """Return a reader of the indices `channels`. Raises `InputError` if one is out of range."""
        if max(channels) >= self.channel_count:
            raise InputError(
                f"{self.name} has no channel {max(channels)}: channel_count is {self.channel_count}"
            )

        def decode(start: int, stop: int | None) -> Blocks:
            for block in self._recording.decode(start, stop):
                yield block[:, channels]

        return self._derive_reader(decode=decode, channel_count=len(channels))

    def _derive_reader(self, **changes: Any) -> AudioReader:
        return AudioReader(
            self.name, replace(self._recording, **changes), validate=self._should_validate
        )

    def _detect_faults(self, blocks: Iterable[Samples]) -> tuple[Correction, Iterable[Samples]]:
        """Consume `blocks`. Returns their correction, and the same blocks for a second pass."""
        detector = FaultDetector(self.sample_rate, self.channel_count, self.silence_offset_db)
        cache: list[Samples] = []
        byte_count = 0
        for block in blocks:
            detector.add_block(block)
            cache.append(block)
            byte_count += block.nbytes
            if byte_count > _MAX_CACHED_BYTES:
                cache.clear()
        return detector.compute_correction(), cache or self.read_multichannel_blocks()

    def _validate_floats(self, block: NDArray[Any], offset: int) -> None:
        peak = np.abs(block).max()
        if not np.isfinite(peak):
            index = offset + np.argwhere(~np.isfinite(block))[0, 0]
            raise InputError(f"{self.name} has a NaN or infinite value at sample {index}")
        if peak > _MAX_PEAK:
            raise InputError(
                f"{self.name} has a peak of {peak:g}, but float samples must lie in about -1 to 1: "
                "scale them, or pass them as integers"
            )


def compute_span_samples(
    start: float, seconds: float | None, sample_rate: int
) -> tuple[int, int | None]:
    """Return a span's first sample index and its sample count, which is None if `seconds` is."""
    if not 0 <= start < 1e9 or (seconds is not None and not 0 < seconds < 1e9):
        raise InputError(
            f"a span needs a start of 0 s or more and a positive duration; got {seconds} s from "
            f"{start} s"
        )
    sample_count = None if seconds is None else max(round(seconds * sample_rate), 1)
    return round(start * sample_rate), sample_count
