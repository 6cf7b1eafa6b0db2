"""Changes the speed of streamed audio and preserves its pitch, with FFmpeg's `atempo` filter."""

from __future__ import annotations

import math
from fractions import Fraction

import av
import numpy as np
from av.filter.graph import Graph

from rubato_sdk.arrays import EMPTY_SAMPLES, Samples

_MAX_FILTER_TEMPO = 2.0  # above this `atempo` skips samples, and it refuses less than the inverse
_FRAMES_PER_SECOND = 100  # each filter withholds the output of one whole input frame
_FLUSH_SECONDS = 0.5  # of silence, which pushes the last windows out of the filters


class TimeStretcher:
    """Plays audio `tempo` times as fast: `n` samples in total produce `round(n / tempo)`.

    `tempo` is from 0.25 to 4. With a `tempo` of 1 the audio is unchanged.
    """

    def __init__(self, tempo: float, sample_rate: int) -> None:
        self._tempo = tempo
        self._sample_rate = sample_rate
        self._graph = None if tempo == 1 else _build_filter_graph(tempo, sample_rate)
        self._pending_samples = EMPTY_SAMPLES
        self._input_count = 0
        self._output_count = 0

    def push(self, samples: Samples, is_last: bool = False) -> Samples:
        """Add `[samples]` of input, and return the output that is complete."""
        if self._graph is None:
            return samples
        padding_length = int(_FLUSH_SECONDS * self._sample_rate) if is_last else 0
        chunks = self._filter_samples(self._graph, np.pad(samples, (0, padding_length)))
        self._input_count += len(samples)
        output = np.concatenate([self._pending_samples, *chunks])
        end = round(self._input_count / self._tempo) - self._output_count
        if is_last:
            output = np.pad(output, (0, max(end - len(output), 0)))
        self._pending_samples = output[end:]
        self._output_count += len(output[:end])
        return output[:end]

    def _filter_samples(self, graph: Graph, samples: Samples) -> list[Samples]:
        frame_length = self._sample_rate // _FRAMES_PER_SECOND
        for start in range(0, len(samples), frame_length):
            frame_samples = samples[None, start : start + frame_length]
            frame = av.AudioFrame.from_ndarray(frame_samples, format="flt", layout="mono")
            frame.sample_rate = self._sample_rate
            graph.push(frame)
        chunks: list[Samples] = []
        while True:
            try:
                chunks.append(np.asarray(graph.pull().to_ndarray()[0], np.float32))
            except av.BlockingIOError:
                return chunks


def _build_filter_graph(tempo: float, sample_rate: int) -> Graph:
    filter_count = math.ceil(abs(math.log(tempo, _MAX_FILTER_TEMPO)))
    graph = Graph()
    graph.threads = 1
    source = graph.add_abuffer(
        sample_rate=sample_rate, format="flt", layout="mono", time_base=Fraction(1, sample_rate)
    )
    filters = [graph.add("atempo", repr(tempo ** (1 / filter_count))) for _ in range(filter_count)]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    return graph
