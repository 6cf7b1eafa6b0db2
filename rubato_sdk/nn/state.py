"""The state that streaming layers carry between steps, batched by slot."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import IntArray
from rubato_sdk.runtime.private_api import zero_tensors
from rubato_sdk.runtime.transfer import Lengths

DEFAULT_MAX_STEP_LENGTH = 128


class StreamState:
    """The buffers of `slot_count` independent streams. Layers are stateless.

    Each buffer has the slot as its first axis, starts as zeros and is updated in place.
    `max_step_length` bounds the steps of a model with attention, and sizes its KV cache.
    """

    def __init__(self, slot_count: int, max_step_length: int = DEFAULT_MAX_STEP_LENGTH) -> None:
        self.slot_count = slot_count
        self.max_step_length = max_step_length
        self.buffers: dict[Hashable, Tensor] = {}

    def get_buffer(self, key: Hashable, like: Tensor, *shape: int) -> Tensor:
        """Return the buffer `[slot_count, *shape]` under `key`, allocating it on first use."""
        if key not in self.buffers:
            self.buffers[key] = like.new_zeros(self.slot_count, *shape)
        return self.buffers[key]

    def add_slots(self, count: int) -> None:
        """Append `count` slots in the initial state. This reallocates every buffer."""
        for key, buffer in self.buffers.items():
            self.buffers[key] = torch.cat([buffer, buffer.new_zeros(count, *buffer.shape[1:])])
        self.slot_count += count

    def select_slots(self, slots: Lengths) -> StreamState:
        """Return a state with the given `slots` of this one, where -1 is the initial state."""
        if np.array_equal(slots.host, np.arange(self.slot_count)):
            return self
        selected_state = StreamState(len(slots.host), self.max_step_length)
        if slots.max >= 0:
            self.add_slots(1)
            selected_state.buffers = {
                key: buffer[slots.device] for key, buffer in self.buffers.items()
            }
        return selected_state

    def reset(self, slot: int) -> None:
        """Return one slot to the initial state."""
        zero_tensors([buffer[slot] for buffer in self.buffers.values()])

    def make_step(
        self, lengths: Lengths, step_length: int, slots: slice | Tensor | None = None
    ) -> Step:
        """Return a step of `step_length` time steps for `slots`, by default the first ones."""
        return Step(
            state=self,
            slots=slice(len(lengths.host)) if slots is None else slots,
            length=step_length,
            valid_lengths=lengths.get_if_ragged(step_length),
            host_lengths=lengths.host,
        )


@dataclass(kw_only=True)
class Step:
    """One forward pass of `length` time steps. Padding leaves the state unchanged.

    `valid_lengths` is `[batch]`, or None if there is no padding. A fixed-shape step has no host
    copies, so its control flow can't depend on the data.
    """

    state: StreamState
    slots: slice | Tensor
    length: int
    valid_lengths: Tensor | None = None
    host_lengths: IntArray | None = None
    host_inputs: IntArray | None = None
    selected_buffers: dict[Hashable, Tensor] = field(default_factory=dict)
    _scaled_lengths: dict[int, Tensor] = field(default_factory=dict)

    def get_state_buffer(self, key: Hashable, like: Tensor, *shape: int) -> Tensor:
        """Return this step's slots of the state's buffer under `key`."""
        if key not in self.selected_buffers:
            self.selected_buffers[key] = self.state.get_buffer(key, like, *shape)[self.slots]
        return self.selected_buffers[key]

    def allows_dynamic_shapes(self, x: Tensor) -> bool:
        """Return whether a layer may skip work on padding, which is faster only on a CPU."""
        return x.is_cpu and self.host_lengths is not None

    def find_active_ranges(self, x: Tensor) -> list[slice] | None:
        """Return the ranges of non-empty batch entries, if a layer can skip any empty ones."""
        if self.host_lengths is None or not x.is_cpu or self.host_lengths.all():
            return None
        edges = np.flatnonzero(np.diff(self.host_lengths > 0, prepend=False, append=False))
        return list(map(slice, edges[::2].tolist(), edges[1::2].tolist()))

    def get_valid_lengths(self, sequence_length: int) -> Tensor | None:
        """Scale `valid_lengths`, rounding up, for a layer that sees `sequence_length` steps."""
        if self.valid_lengths is None or sequence_length == self.length:
            return self.valid_lengths
        if sequence_length not in self._scaled_lengths:
            scaled = self.valid_lengths * sequence_length + self.length - 1
            self._scaled_lengths[sequence_length] = scaled // self.length
        return self._scaled_lengths[sequence_length]

    def factorize_valid_lengths(self, sequence_length: int) -> tuple[Tensor | None, int]:
        """Return two factors of `get_valid_lengths`, which takes no operator after upsampling."""
        if sequence_length % self.length:
            return self.get_valid_lengths(sequence_length), 1
        return self.valid_lengths, sequence_length // self.length

    def store_history(self, history: Tensor, extended: Tensor) -> None:
        """Fill `history` with the last valid steps of `extended`: the history, then the input."""
        history_length = history.shape[1]
        valid_lengths, factor = self.factorize_valid_lengths(extended.shape[1] - history_length)
        if valid_lengths is None:
            history.copy_(extended[:, -history_length:])
            return
        windows = extended.unfold(1, history_length, factor).transpose(2, 3)
        indices = valid_lengths[:, None, None, None].expand(-1, 1, *history.shape[1:])
        if extended.requires_grad:
            history.copy_(windows.gather(1, indices)[:, 0])
        else:
            torch.gather(windows, 1, indices, out=history[:, None])


class SequencePacker:
    """Removes a step's padding around position-wise layers, on a CPU, and restores it."""

    def __init__(self, x: Tensor, step: Step | None) -> None:
        self._indices = None
        if step is None or step.host_lengths is None or step.valid_lengths is None or not x.is_cpu:
            return
        lengths = ceil_div(step.host_lengths * x.shape[1], step.length)
        is_valid = np.arange(x.shape[1]) < lengths[:, None]
        if is_valid.any():
            unpack_index = (is_valid.cumsum() - 1).clip(min=0).reshape(is_valid.shape)
            pack_index = np.flatnonzero(is_valid)
            self._indices = torch.from_numpy(pack_index), torch.from_numpy(unpack_index)

    def pack(self, x: Tensor) -> Tensor:
        """Map `[batch, time, channels]` to `[1, valid steps, channels]`, if there is padding."""
        return x if self._indices is None else x.flatten(0, 1)[None, self._indices[0]]

    def unpack(self, x: Tensor) -> Tensor:
        """Invert `pack`. Padding repeats valid steps."""
        return x if self._indices is None else x[0, self._indices[1]]


def run_in_chunks(
    layer: Callable[[Tensor, Step], Tensor],
    x: Tensor,
    lengths: Lengths,
    chunk_length: int,
    state: StreamState,
) -> Tensor:
    """Stream `x` `[batch, time, channels]` through `layer`, `chunk_length` steps at a time."""
    outputs = []
    for chunk in torch.split(x, chunk_length, 1):
        step_length = chunk.shape[1]
        step_lengths = lengths.map(methodcaller("clip", 0, step_length))
        outputs.append(layer(chunk, state.make_step(step_lengths, step_length)))
        lengths = lengths.map(lambda counts: counts - chunk_length)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def mask_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Zero `x` `[batch, time, channels]` from each entry's length on."""
    if lengths is None:
        return x
    return x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]


def gather_steps(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[b, indices[b]]` for `x` `[batch, time, ...]` and `indices` `[batch, n]`."""
    return x[torch.arange(len(x), device=x.device)[:, None], indices]


def prepend_history(
    x: Tensor, history_length: int, step: Step | None, key: Hashable, replicate: bool = False
) -> Tensor:
    """Prepend the `history_length` steps that precede `x` `[batch, time, channels]`.

    A stream is preceded by zeros, or by copies of its first step if `replicate` is true.
    """
    shape = (len(x), history_length, x.shape[2])
    if step is None:
        return torch.cat([x[:, :1].expand(shape) if replicate else x.new_zeros(shape), x], 1)
    history = preceding_steps = step.get_state_buffer(key, x, *shape[1:])
    if replicate:
        valid_lengths = step.get_valid_lengths(x.shape[1])
        has_started = step.get_state_buffer((key, "started"), x.new_empty(0, dtype=torch.bool))
        preceding_steps = torch.where(has_started[:, None, None], history, x[:, :1])
        has_started |= True if valid_lengths is None else valid_lengths > 0
    extended = torch.cat([preceding_steps, x], 1)
    step.store_history(history, extended)
    return extended
