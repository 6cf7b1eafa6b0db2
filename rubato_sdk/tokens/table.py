"""`TokenTable`: the id range of each token position in an event, and each id's token."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arrays import IntArray
from rubato_sdk.spec import CodecSpec
from rubato_sdk.validation import validate_int

MARKER_COUNT = 2
SPEECH_TOKEN_PATTERN = re.compile(r"<\|(speech:start|speech:end|d\d+|c\d+:\d+)\|>")
"""Matches the tokens of every `TokenTable`."""


class TokenTable:
    """Ids from `offset`: start marker, end marker, durations, codebook 0, codebook 1 and so on.

    A fixed-rate codec has no duration ids. A subclass provides `codec`, `depth` and `offset`.
    """

    codec: CodecSpec
    depth: int
    offset: int

    def __len__(self) -> int:
        return self.size

    @property
    def size(self) -> int:
        """The number of ids, markers included."""
        return int(self.slot_edges[-1]) - self.offset

    @property
    def has_duration_token(self) -> bool:
        """Whether an event begins with a duration id. It is false for a fixed-rate codec."""
        return self.codec.fixed_duration is None

    @property
    def tokens_per_event(self) -> int:
        """The number of ids in an event: one for each codebook, and the duration id if any."""
        return self.depth + self.has_duration_token

    @property
    def start_id(self) -> int:
        """The id of the start marker, which is optional in a stream."""
        return self.offset

    @property
    def end_id(self) -> int:
        """The id of the end marker."""
        return self.offset + 1

    @cached_property
    def slot_edges(self) -> IntArray:
        """Range boundaries, `[tokens_per_event + 1]`.

        Token position `p` of an event takes the ids in `range(slot_edges[p], slot_edges[p + 1])`.
        """
        range_sizes = [self.codec.codebook_size] * self.depth
        if self.has_duration_token:
            range_sizes.insert(0, self.codec.max_duration)
        edges = self.offset + np.cumsum([MARKER_COUNT, *range_sizes], dtype=np.int64)
        edges.flags.writeable = False
        return edges

    @cached_property
    def tokens(self) -> list[str]:
        """The tokens in id order: `<|speech:start|>`, `<|speech:end|>`, `<|d1|>` … `<|c0:0|>` …"""
        names = ["speech:start", "speech:end"]
        if self.has_duration_token:
            names += (f"d{duration}" for duration in range(1, self.codec.max_duration + 1))
        for codebook in range(self.depth):
            names += (f"c{codebook}:{code}" for code in range(self.codec.codebook_size))
        return [f"<|{name}|>" for name in names]

    @cached_property
    def token_ids(self) -> dict[str, int]:
        """The id of each of `tokens`."""
        return {token: token_id for token_id, token in enumerate(self.tokens, self.offset)}

    def get_codebook(self, token_position: int) -> int | None:
        """Return the codebook at `token_position` of an event, or None for the duration."""
        codebook = token_position - self.has_duration_token
        return None if codebook < 0 else codebook

    def is_event_id(self, ids: IntArray) -> NDArray[np.bool_]:
        """Return a mask of the `ids` that are durations or codes, and not markers or text."""
        mask: NDArray[np.bool_] = (self.slot_edges[0] <= ids) & (ids < self.slot_edges[-1])
        return mask

    def describe(self, token_id: int) -> str:
        """Return `start`, `end`, `d3` (3 frames) or `c0:17` (codebook 0, code 17) for an id.

        Raises:
            InputError: If `token_id` is outside this vocabulary.
        """
        if token_id == self.start_id:
            return "start"
        if token_id == self.end_id:
            return "end"
        token_id = validate_int(token_id, "token_id", self.offset, self.offset + self.size - 1)
        token_position = int(np.searchsorted(self.slot_edges, token_id, side="right")) - 1
        range_index = token_id - self.slot_edges[token_position]
        codebook = self.get_codebook(token_position)
        return f"d{range_index + 1}" if codebook is None else f"c{codebook}:{range_index}"
