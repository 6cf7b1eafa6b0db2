"""Splits audio of any length into the windows within which events are placed."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from rubato_sdk.arrays import Samples
from rubato_sdk.spec import CodecSpec

WINDOW_SECONDS = 30
MIN_TAIL_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class EncodeWindow:
    """`frame_count` frames that get `event_count` events.

    `blocks` contain `sample_count` samples: `context_before` frames of left context, the window,
    and any right context. The last window's blocks may end inside a frame.
    """

    blocks: list[Samples]
    sample_count: int
    context_before: int
    frame_count: int
    event_count: int
    is_last: bool


class WindowSplitter:
    """Buffers one recording, at the codec's input sample rate, and splits it into windows.

    The events up to each window's end equal the budget for audio of that length. The total is
    therefore exact, although the length is not known in advance.
    """

    def __init__(self, spec: CodecSpec, event_rate: float, context_frames: int = 0) -> None:
        self._spec = spec
        self._event_rate = event_rate
        self._context_frame_count = context_frames
        self._window_frame_count = WINDOW_SECONDS * spec.grid
        self._lookahead_frame_count = max(MIN_TAIL_SECONDS * spec.grid, context_frames)
        self._blocks: deque[Samples] = deque()
        self._buffered_sample_count = 0
        self._first_frame_index = 0
        self._is_closed = False

    def push(self, samples: Samples) -> None:
        """Append `samples`, which must not be modified afterwards."""
        self._blocks.append(samples)
        self._buffered_sample_count += len(samples)

    def close(self) -> None:
        """Mark the end of the recording."""
        self._is_closed = True

    @property
    def has_window(self) -> bool:
        """Whether `pop_window` may be called."""
        return self._is_closed or self._has_full_window

    def pop_window(self) -> EncodeWindow:
        """Remove and return the next window."""
        spec = self._spec
        left_context_count = self._context_before
        is_last = not self._has_full_window
        if is_last:
            sample_count = self._buffered_sample_count
            own_sample_count = sample_count - left_context_count * spec.input_hop
            frame_count = int(spec.count_frames(own_sample_count, spec.input_rate))
        else:
            frame_count = self._window_frame_count
            sample_count = (
                left_context_count + frame_count + self._context_frame_count
            ) * spec.input_hop
        blocks = self._take_samples(sample_count)
        if not is_last:  # the context on both sides of the boundary belongs to the next window too
            self._restore_tail(blocks, 2 * self._context_frame_count * spec.input_hop)
        boundaries = self._first_frame_index, self._first_frame_index + frame_count
        first_event_index, end_event_index = spec.count_events(
            boundaries, self._event_rate
        ).tolist()
        self._first_frame_index += frame_count
        return EncodeWindow(
            blocks=blocks,
            sample_count=sample_count,
            context_before=left_context_count,
            frame_count=frame_count,
            event_count=end_event_index - first_event_index,
            is_last=is_last,
        )

    @property
    def _context_before(self) -> int:
        return min(self._first_frame_index, self._context_frame_count)

    @property
    def _has_full_window(self) -> bool:
        frame_count = self._context_before + self._window_frame_count + self._lookahead_frame_count
        return self._buffered_sample_count >= frame_count * self._spec.input_hop

    def _take_samples(self, sample_count: int) -> list[Samples]:
        self._buffered_sample_count -= sample_count
        return take_samples(self._blocks, sample_count)

    def _restore_tail(self, blocks: list[Samples], sample_count: int) -> None:
        self._buffered_sample_count += sample_count
        for block in reversed(blocks):
            if sample_count > 0:
                self._blocks.appendleft(block[-sample_count:])
            sample_count -= len(block)


def take_samples(queue: deque[Samples], sample_count: int) -> list[Samples]:
    """Remove the first `sample_count` samples from the blocks in `queue`, and return them."""
    blocks = []
    while sample_count:
        block = queue.popleft()
        if len(block) > sample_count:
            queue.appendleft(block[sample_count:])
        blocks.append(block[:sample_count])
        sample_count -= len(blocks[-1])
    return blocks
