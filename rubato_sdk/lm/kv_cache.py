"""`BatchCache`: a preallocated KV cache whose sequences join and leave between steps.

The sequences are aligned on their last position. A model therefore sees a left-padded batch, as in
transformers' `generate`, and builds its own masks for sliding windows.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.errors import require_extra
from rubato_sdk.runtime.device import copy_to_device

with require_extra("lm"):
    from transformers.cache_utils import Cache, DynamicLayer

_MIN_FREE_COLUMNS = 64

SequenceState = list[Tensor]
"""One sequence's keys and values, alternating by layer. Each is `[heads, length, head_size]`."""


@dataclass
class _Window:
    """The part of the buffers that a step reads. The step writes column `end`."""

    row_count: int = 0
    start: int = 0
    end: int = 0


class _BufferLayer(DynamicLayer):
    """One layer's view of the buffers, which `update` writes in place."""

    def __init__(self, key_buffer: Tensor, value_buffer: Tensor, window: _Window) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self._buffers = (key_buffer, value_buffer)
        self._window = window

    def update(
        self, key_states: Tensor, value_states: Tensor, *arguments: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        window = self._window
        keys, values = (
            buffer[: window.row_count, :, window.start : window.end + 1] for buffer in self._buffers
        )
        keys[:, :, -1:] = key_states
        values[:, :, -1:] = value_states
        self.keys = keys
        self.values = values
        return keys, values

    def get_seq_length(self) -> int:
        return self._window.end - self._window.start


class BatchCache:
    """The keys and values of concurrent sequences, by key.

    A step copies no earlier position. A sequence's state is copied when it joins or leaves the set
    that steps together, and when the buffers grow, which takes amortized constant time.
    """

    def __init__(self) -> None:
        self._lengths: dict[Hashable, int] = {}
        self._paused_states: dict[Hashable, SequenceState] = {}
        self._rows: dict[Hashable, int] = {}
        self._buffers: list[Tensor] = []  # each is [rows, heads, columns, head_size]
        self._window = _Window()
        self._cache: Cache | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._lengths

    def add_sequence(self, key: Hashable, state: SequenceState) -> None:
        """Add a sequence with the `state` of its prefill."""
        self._lengths[key] = state[0].shape[1]
        self._paused_states[key] = state

    def remove_sequence(self, key: Hashable) -> None:
        """Free a sequence's state, if it has any. The last sequence frees the buffers."""
        for table in (self._lengths, self._paused_states, self._rows):
            table.pop(key, None)
        if not self._lengths:
            self._buffers = []
            self._cache = None

    def begin_step(self, keys: Sequence[Hashable]) -> tuple[list[Hashable], dict[str, Any]]:
        """Return `keys` in batch order, and the model's arguments for their next position."""
        self._pause_sequences(list(self._rows.keys() - set(keys)))
        max_length = max(self._lengths[key] for key in keys)
        if not self._has_room(len(keys), max_length):
            self._pause_sequences(list(self._rows))
            self._allocate_buffers(self._paused_states[keys[0]], len(keys), max_length)
        self._assign_rows(keys)
        self._window.row_count = len(keys)
        self._window.start = self._window.end - max_length

        ordered_keys = sorted(keys, key=self._rows.__getitem__)
        lengths = np.array([[self._lengths[key]] for key in ordered_keys])
        device = self._buffers[0].device
        # transformers reads a mask from the device to find out whether it has any padding.
        attention_mask = None
        if lengths.min() < max_length:
            attention_mask = copy_to_device(np.arange(max_length, -1, -1) <= lengths, device)
        return ordered_keys, {
            "cache": self._cache,
            "attention_mask": attention_mask,
            "position_ids": copy_to_device(lengths, device),
        }

    def end_step(self) -> None:
        """Keep the position that the model wrote since `begin_step`."""
        self._window.end += 1
        for key in self._rows:
            self._lengths[key] += 1

    def _has_room(self, row_count: int, max_length: int) -> bool:
        if not self._buffers:
            return False
        row_capacity, _, column_count, _ = self._buffers[0].shape
        return row_count <= row_capacity and max_length <= self._window.end < column_count

    def _allocate_buffers(self, state: SequenceState, row_count: int, max_length: int) -> None:
        """Allocate buffers for tensors like `state`, with room for longer and more sequences."""
        free_column_count = max(max_length // 4, _MIN_FREE_COLUMNS)
        self._window.end = max_length + free_column_count
        column_count = self._window.end + free_column_count
        row_capacity = row_count + row_count // 4
        self._cache = None
        self._buffers.clear()
        self._buffers += (
            tensor.new_empty(row_capacity, tensor.shape[0], column_count, tensor.shape[2])
            for tensor in state
        )
        layer_buffers = zip(self._buffers[::2], self._buffers[1::2], strict=True)
        self._cache = Cache([_BufferLayer(*pair, self._window) for pair in layer_buffers])

    def _assign_rows(self, keys: Sequence[Hashable]) -> None:
        """Copy the sequences of `keys` that are not in the first `len(keys)` rows into them."""
        row_count = len(keys)
        free_rows = sorted(set(range(row_count)) - set(self._rows.values()))
        moved_keys = [key for key in keys if self._rows.get(key, row_count) >= row_count]
        for key, row in zip(moved_keys, free_rows, strict=True):
            state = self._view_state(key) if key in self._rows else self._paused_states.pop(key)
            start = self._window.end - self._lengths[key]
            for buffer, tensor in zip(self._buffers, state, strict=True):
                buffer[row, :, :start] = 0  # attention would propagate a masked NaN
                buffer[row, :, start : self._window.end] = tensor
            self._rows[key] = row

    def _pause_sequences(self, keys: list[Hashable]) -> None:
        for key in keys:
            self._paused_states[key] = [torch.clone(tensor) for tensor in self._view_state(key)]
            del self._rows[key]

    def _view_state(self, key: Hashable) -> SequenceState:
        end = self._window.end
        columns = slice(end - self._lengths[key], end)
        return [buffer[self._rows[key], :, columns] for buffer in self._buffers]
