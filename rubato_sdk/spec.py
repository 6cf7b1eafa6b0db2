"""A codec's sizes and identity, and conversions between sample, frame and event counts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rubato_sdk.arithmetic import ceil_div
from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError
from rubato_sdk.validation import validate_float, validate_int

DEFAULT_CODEC = "mimi-warp"
DEFAULT_DEPTH = 8
ENCODING_VERSION = 1
"""Increment this whenever the same audio and settings would give different events."""

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


def compute_resampled_length(
    sample_count: ArrayLike, source_rate: IntArray | int, target_rate: int
) -> IntArray:
    """Return `ceil(sample_count * target_rate / source_rate)`, without integer overflow."""
    seconds, remainder = np.divmod(np.asarray(sample_count, np.int64), source_rate)
    return np.asarray(seconds * target_rate + ceil_div(remainder * target_rate, source_rate))


def compute_event_count(frame_count: ArrayLike, ratio: float) -> IntArray:
    """Return `K = min(T, max(1, round(ratio * T)))` for `T` frames, rounding half to even."""
    frame_count = np.asarray(frame_count, np.int64)
    rounded = np.rint(ratio * frame_count).astype(np.int64)
    return np.asarray(np.minimum(frame_count, np.maximum(1, rounded)))


class CodecRecord(msgspec.Struct, frozen=True):
    """The fields of a `CodecSpec` that stored formats keep."""

    name: str
    identity: str | None
    input_rate: Size
    output_rate: Size
    grid: Size
    max_depth: Size
    codebook_size: Size
    max_duration: Size
    encoder_identity: str | None = None
    default_placement: str | msgspec.UnsetType = msgspec.UNSET
    """Stored only if it differs from the built-in codec's."""

    def __post_init__(self) -> None:
        if self.name not in BUILT_IN:
            raise InputError(f"the codec {self.name!r} is unknown to this Rubato SDK")


@dataclass(frozen=True, kw_only=True)
class CodecSpec:
    """A codec's sizes and identity. Durations count frames, of which there are `grid` a second."""

    name: str
    architecture: str
    """The model whose checkpoint the codec loads, which is a package in `codecs`."""
    identity: str | None
    """A hash of the quantizer, the grid and the scheme; None until the weights have been read."""
    encoder_identity: str | None = field(default=None, compare=False)
    """A hash of the encoder's weights; None if they were not read, or not recorded."""
    input_rate: int
    output_rate: int
    grid: int
    max_depth: int
    codebook_size: int
    max_duration: int
    """The longest duration that has an id. Placement never exceeds it."""
    native_duration: int
    """The duration of each event at the highest event rate. The frame count is a multiple of it."""
    min_event_rate: float
    default_event_rate: float
    default_placement: str
    fixed_duration: int | None = None
    """The duration of every event of a fixed-rate codec, whose streams have no duration ids."""
    source: str = field(compare=False)
    """The hub id or directory of the weights."""
    revision: str | None = field(default=None, compare=False)
    max_imported_duration: int = field(default=0, compare=False)
    """The longest duration accepted from another encoder, where that exceeds `max_duration`."""
    omits_codes: bool = field(default=False, compare=False)
    """Whether an event may omit any codebook but the first."""

    def __str__(self) -> str:
        return self.name if self.identity is None else f"{self.name} ({self.identity})"

    @property
    def max_event_rate(self) -> float:
        """The highest event rate, in events per second."""
        return self.grid / self.native_duration

    @property
    def input_hop(self) -> int:
        """The number of input samples in a frame."""
        return self.input_rate // self.grid

    @property
    def output_hop(self) -> int:
        """The number of output samples in a frame."""
        return self.output_rate // self.grid

    def count_frames(self, sample_count: ArrayLike, sample_rate: IntArray | int) -> IntArray:
        """Return the frame count of `sample_count` samples at `sample_rate`."""
        resampled_count = compute_resampled_length(sample_count, sample_rate, self.input_rate)
        group_count = ceil_div(resampled_count, self.native_duration * self.input_hop)
        return np.asarray(group_count * self.native_duration)

    def count_events(self, frame_count: ArrayLike, event_rate: float) -> IntArray:
        """Return the event count of `frame_count` frames at `event_rate` events per second."""
        return compute_event_count(frame_count, event_rate / self.grid)

    def validate_depth(self, depth: object) -> int:
        """Return `depth` as an int that this codec supports, or raise `InputError`."""
        return validate_int(depth, f"the depth of {self.name}", 1, self.max_depth)

    def validate_event_rate(self, event_rate: object) -> float:
        """Return `event_rate` as a float that this codec supports, or raise `InputError`."""
        name = f"the event rate of {self.name}"
        return validate_float(event_rate, name, self.min_event_rate, self.max_event_rate)

    def matches(self, other: CodecSpec) -> bool:
        """Return whether `other` is this codec. An unknown identity matches any."""
        return self._describe_mismatch(other) is None

    def check_same(self, other: CodecSpec, subject: str = "these events") -> None:
        """Raise `InputError` unless `other`, the codec of `subject`, is this codec."""
        if mismatch := self._describe_mismatch(other):
            raise InputError(f"{subject} come from {mismatch}: load the codec that produced them")

    def _describe_mismatch(self, other: CodecSpec) -> str | None:
        if other is self:
            return None
        if self.name != other.name or _are_known_and_different(self.identity, other.identity):
            return f"the codec {other}, not {self}"
        if _are_known_and_different(self.encoder_identity, other.encoder_identity):
            return f"{self} with the encoder {other.encoder_identity}, not {self.encoder_identity}"
        for name in ("grid", "codebook_size"):
            if getattr(self, name) != getattr(other, name):
                return f"a codec with {name} {getattr(other, name)}, not {getattr(self, name)}"
        return None

    def to_record(self) -> CodecRecord:
        """Return the fields that stored formats keep."""
        record = msgspec.convert(self, CodecRecord, from_attributes=True)
        if self.default_placement == BUILT_IN[self.name].default_placement:
            return msgspec.structs.replace(record, default_placement=msgspec.UNSET)
        return record

    @staticmethod
    def from_record(record: CodecRecord) -> CodecSpec:
        """Invert `to_record`. The other fields are those of the built-in codec."""
        return replace(BUILT_IN[record.name], **msgspec.to_builtins(record))


def _are_known_and_different(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and first != second


MIMI = CodecSpec(
    name="mimi",
    architecture="mimi",
    identity="07c5e413096ea653",
    encoder_identity="f2d0c45912074938",
    input_rate=24_000,
    output_rate=24_000,
    grid=25,
    max_depth=32,
    codebook_size=2048,
    max_duration=64,
    native_duration=2,
    min_event_rate=3.0,
    default_event_rate=10.0,
    default_placement="least-distortion",
    source="kyutai/mimi",
    revision="89091b3e466eb6a9d11e537bf26b144f194978f7",
)
MIMI_FIXED = replace(
    MIMI,
    name="mimi-fixed",
    max_duration=2,
    fixed_duration=2,
    min_event_rate=12.5,
    default_event_rate=12.5,
    default_placement="uniform",
)
MIMI_WARP = replace(
    MIMI,
    name="mimi-warp",
    identity="3b15e9be0d304de0",
    grid=100,
    max_duration=256,
    native_duration=8,
)
RUBATO = CodecSpec(
    name="rubato",
    architecture="rubato",
    identity=None,
    input_rate=16_000,
    output_rate=44_100,
    grid=50,
    max_depth=16,
    codebook_size=4096,
    max_duration=256,
    native_duration=1,
    min_event_rate=1.0,
    default_event_rate=12.5,
    default_placement="adaptive-firing",
    source="third-intelligence/RubatoCodec",
    max_imported_duration=15_000,
    omits_codes=True,
)
BUILT_IN = {spec.name: spec for spec in (MIMI_WARP, MIMI, MIMI_FIXED, RUBATO)}
