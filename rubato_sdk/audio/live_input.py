"""Converts a live stream's chunks to corrected mono blocks at a codec's sample rate."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import EMPTY_SAMPLES, Samples, to_numpy
from rubato_sdk.audio.corrections import Correction
from rubato_sdk.audio.live_corrections import LiveFaultDetector
from rubato_sdk.audio.reading import open_audio
from rubato_sdk.audio.resampling import resample_audio
from rubato_sdk.audio.windows import take_samples
from rubato_sdk.errors import InputError

# Half of soxr's filter, in samples at the lower rate. Beyond it the response is under -120 dB.
_FILTER_RADIUS = 112


class LiveInput:
    """Buffers chunks of any size, and yields blocks of `block_length` samples at `target_rate`.

    Every operation covers a range of samples that only the block's index determines, so the output
    is independent of the chunk sizes, bit for bit. Each block is resampled with enough context to
    equal the whole recording's result within rounding, in less delay than soxr's stream has.

    Attributes:
        delay: The seconds of input that a block needs after its end.
        corrections: The `CORRECTION_NAMES` that applied to the latest block.
    """

    def __init__(
        self,
        source_rate: int,
        target_rate: int,
        block_length: int,
        *,
        channel_axis: int | None = None,
        correct_audio: bool = True,
    ) -> None:
        self._margin = 0
        if source_rate != target_rate:
            self._margin = ceil_div(_FILTER_RADIUS * source_rate, min(source_rate, target_rate))
        self.delay = self._margin / source_rate
        self.corrections: tuple[str, ...] = ()
        self._source_rate = source_rate
        self._target_rate = target_rate
        self._block_length = block_length
        self._channel_axis = channel_axis
        self._channel_count: int | None = None
        self._should_correct = correct_audio
        self._detector: LiveFaultDetector | None = None
        self._chunks: deque[Samples] = deque()
        self._pushed_count = 0
        self._mono = EMPTY_SAMPLES
        self._mono_offset = 0
        self._output_count = 0

    def push(self, samples: ArrayLike) -> None:
        """Append a copy of `samples`, or raise `InputError` and change nothing."""
        if isinstance(samples, bytes | bytearray | memoryview):
            raise InputError(
                "samples must be an array, since bytes have no sample type: for 16-bit PCM, pass "
                'np.frombuffer(data, "<i2")'
            )
        array = to_numpy(samples, "samples")
        if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
            raise InputError(
                "samples must be numbers of shape [n], [channels, n] or [n, channels], not "
                f"{type(samples).__name__} of {array.dtype} {list(array.shape)}"
            )
        if not array.size:
            return
        channel_axis = self._select_channel_axis(array)
        with open_audio(array, self._source_rate, channel_axis) as reader:
            if self._channel_count not in (None, reader.channel_count):
                raise InputError(
                    f"samples of shape {list(array.shape)} have {reader.channel_count} channels, "
                    f"but the stream's earlier samples had {self._channel_count}"
                )
            chunks = [chunk.copy() for chunk in reader.read_multichannel_blocks()]
        if self._channel_count is None and self._should_correct:
            self._detector = LiveFaultDetector(
                self._source_rate, reader.channel_count, reader.silence_offset_db
            )
        self._channel_axis = channel_axis
        self._channel_count = reader.channel_count
        self._chunks += chunks
        self._pushed_count += sum(map(len, chunks))

    def read_blocks(self) -> Iterator[Samples]:
        """Yield each block whose input is complete."""
        while True:
            block_end = (self._output_count + self._block_length) * self._source_rate
            input_end = block_end // self._target_rate + self._margin
            if input_end > self._pushed_count:
                return
            yield self._resample_until(input_end)

    def read_last_blocks(self) -> Iterator[Samples]:
        """Yield the rest of the audio, of which the last block may be shorter."""
        yield from self.read_blocks()
        while self._output_count * self._source_rate < self._pushed_count * self._target_rate:
            yield self._resample_until(self._pushed_count)

    def _select_channel_axis(self, array: NDArray[Any]) -> int | None:
        """Infer the axis from the first chunk that has one, since a later chunk may be tiny."""
        if self._channel_axis is not None or array.ndim == 1 or array.size == 1:
            return self._channel_axis
        if min(array.shape) > 2 or max(array.shape) <= 2:
            raise InputError(
                f"the channel axis of samples of shape {list(array.shape)} is ambiguous: pass "
                "channel_axis to tokenizer.stream"
            )
        return int(np.argmin(array.shape))

    def _resample_until(self, input_end: int) -> Samples:
        """Consume the input before the index `input_end`, and return the next block."""
        if new_count := input_end - self._mono_offset - len(self._mono):
            mono = self._mix_to_mono(np.concatenate(take_samples(self._chunks, new_count)))
            self._mono = np.concatenate([self._mono, mono])
        resampled = resample_audio(self._mono, self._source_rate, self._target_rate)
        start = self._output_count - self._mono_offset * self._target_rate // self._source_rate
        block = resampled[start : start + self._block_length].copy()
        self._output_count += len(block)

        # The retained context must start at an input sample that coincides with an output sample.
        period = self._source_rate // math.gcd(self._source_rate, self._target_rate)
        context_start = self._output_count * self._source_rate // self._target_rate - self._margin
        offset = max(context_start, 0) // period * period
        self._mono = self._mono[offset - self._mono_offset :]
        self._mono_offset = offset
        return block

    def _mix_to_mono(self, block: Samples) -> Samples:
        correction = Correction()
        if self._detector:
            self._detector.add_block(block)
            correction = self._detector.compute_correction()
        self.corrections = correction.names
        return correction.mix_to_mono(block)
