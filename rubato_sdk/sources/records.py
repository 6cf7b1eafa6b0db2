"""Turns records into clips. Every format goes through `ClipBuilder`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from rubato_sdk.audio.suffixes import AUDIO_SUFFIXES, get_suffix
from rubato_sdk.errors import InputError
from rubato_sdk.io import storage
from rubato_sdk.sources.channels import ChannelResolver
from rubato_sdk.sources.clip import Clip, Part
from rubato_sdk.sources.columns import ColumnMap, detect_roles, find_column, map_columns
from rubato_sdk.sources.context import InputFile, ReadContext
from rubato_sdk.sources.description import InputDescription
from rubato_sdk.sources.errors import AmbiguousSourceError, NotAManifestError, format_preview
from rubato_sdk.sources.options import NO_COLUMN
from rubato_sdk.sources.search_paths import AudioLocator
from rubato_sdk.sources.spans import SpanResolver
from rubato_sdk.sources.speakers import is_diarizer_label

_INSPECTED_RECORD_COUNT = 1000


@dataclass(slots=True)
class Record:
    """One entry of a manifest or an archive. The other fields supplement `values`."""

    values: dict[str, Any]
    line_number: int = 0
    name: str | None = None
    """The audio's path as the manifest writes it, if that is not in a column."""
    path: str | None = None
    """The location of the audio or of its archive, if it needs no search."""
    part: Part | None = None
    id: str | None = None
    """The id, which overrides any id column."""
    default_id: str | None = None
    """The id if no column gives one. Without it, the id is made from the name and the span."""
    channels: tuple[int, ...] | None = None
    derived: dict[str, Any] | None = None
    """Values for `Clip.set_derived_column`."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class RecordStyle:
    """How a format's records are read.

    Attributes:
        format: The format's name, for the description.
        detect_columns: Whether to find roles by name. If False, the format has named them.
        is_audio_embedded: Whether a path in a column is only metadata.
        embedded_column: The column that holds embedded audio, for the description.
        column_positions: The names given to a headerless table's columns, which the description
            shows by position.
        is_id_a_file_stem: Whether the id column also names the audio, as in LJSpeech.
        is_offset_a_start: Whether `offset` may give the origin of pre-segmented audio.
        has_decimal_comma: Whether numbers are known to have decimal commas.
        has_global_speakers: Whether a speaker label means one person in all recordings.
        is_validated: Whether the file is known to be a manifest, even with an invalid first record.
        is_described: Whether the builder adds the file's description to the context.
    """

    format: str
    detect_columns: bool = True
    is_audio_embedded: bool = False
    embedded_column: str | None = None
    column_positions: tuple[str, ...] = ()
    is_id_a_file_stem: bool = False
    is_offset_a_start: bool = False
    has_decimal_comma: bool = False
    has_global_speakers: bool = False
    is_validated: bool = True
    is_described: bool = True


def make_locator(file: InputFile, context: ReadContext) -> AudioLocator:
    """Return a locator for the audio that `file` lists."""
    return AudioLocator(file.directory, context.options, context.get_directory_summary)


def make_span_id(name: str, offset: float, duration: float | None) -> str:
    """Return the id of a span of the recording `name`."""
    return f"{name}@{offset}" if duration is None else f"{name}@{offset}+{duration}"


class ClipBuilder:
    """Builds the clips of one input file, and adds its description to the context."""

    def __init__(
        self,
        file: InputFile,
        context: ReadContext,
        style: RecordStyle,
        columns: Mapping[str, str | int] | None = None,
    ) -> None:
        """`columns` replaces the stated columns of the context's options."""
        self._file = file
        self._id_prefix = file.id_prefix
        self._context = context
        self._style = style
        options = context.options
        self._stated_columns = dict(options.columns if columns is None else columns)
        self._locator = make_locator(file, context)
        self._locate_audio = (
            self._locator.locate_stem if style.is_id_a_file_stem else self._locator.locate_audio
        )
        stated_unit = options.time_unit if style.detect_columns else None
        self._span_resolver = SpanResolver(
            prober=context.prober,
            stated_unit=stated_unit,
            has_decimal_comma=style.has_decimal_comma,
            is_offset_a_start=style.is_offset_a_start,
        )
        self._channel_resolver = ChannelResolver((), options.first_channel)
        self._scopes_speakers = not (style.has_global_speakers or options.global_speakers)
        self._get_column_map = lru_cache(maxsize=256)(self._map_columns)
        self._is_validated = style.is_validated
        self._previous_path = ""

    def build_clips(self, records: Iterable[Record]) -> Iterator[Clip]:
        """Yield a clip for each record. An invalid record produces a clip with an `error`.

        Raises:
            NotAManifestError: The first record names no audio.
            AmbiguousSourceError: The records have two plausible readings.
            InputError: A stated column does not exist.
        """
        records = iter(records)
        first_records = list(islice(records, _INSPECTED_RECORD_COUNT))
        if not first_records:
            return
        roles = self._resolve_columns([record.values for record in first_records if record.values])
        record = first_records[0]
        for next_record in chain(islice(first_records, 1, None), records, [Record({})]):
            yield self._build_clip(record, next_record)
            record = next_record
        if not self._style.is_described:
            return
        self._context.add_description(
            InputDescription(
                format=self._style.format,
                location=self._file.location,
                columns=roles,
                time_unit=self._span_resolver.used_unit,
                audio_root=self._locator.root if self._locator.is_root_used else None,
            )
        )

    def _map_columns(self, names: tuple[str, ...]) -> ColumnMap:
        return map_columns(
            names,
            self._stated_columns,
            detect=self._style.detect_columns,
            keep_audio_column=self._style.is_audio_embedded,
        )

    def _resolve_columns(self, first_records: list[dict[str, Any]]) -> dict[str, str]:
        """Infer settings from the first records' values, and return each role's column."""
        name_sets = list(dict.fromkeys(tuple(values) for values in first_records))
        for role, column in self._stated_columns.items():
            is_missing = all(find_column(names, column) is None for names in name_sets)
            if column != NO_COLUMN and first_records and is_missing:
                raise InputError(
                    f"{self._file.location} has no column {column!r} for --column {role}: its "
                    f"columns are {', '.join(name_sets[0])}"
                )
        if not self._is_validated and first_records and "audio" not in self._stated_columns:
            self._detect_audio_column(first_records)
        roles: dict[str, str] = {}
        for names in reversed(name_sets):
            roles |= self._get_column_map(names).sources
        if self._style.is_audio_embedded:
            roles.pop("audio", None)
        if self._style.embedded_column:
            roles = {"audio": self._style.embedded_column} | roles
        if not self._style.detect_columns:
            roles.pop("offset", None)
        if "channel" in roles:
            cells = (values.get(roles["channel"]) for values in first_records)
            self._channel_resolver = ChannelResolver(cells, self._context.options.first_channel)
        if positions := self._style.column_positions:
            return {role: str(positions.index(name) + 1) for role, name in roles.items()}
        return roles

    def _detect_audio_column(self, first_records: list[dict[str, Any]]) -> None:
        """If no column is named like audio, use the one that contains audio file names."""
        if "audio" in detect_roles(tuple(first_records[0])):
            return
        names = [
            name
            for name, value in first_records[0].items()
            if isinstance(value, str) and get_suffix(value.strip()) in AUDIO_SUFFIXES
        ]
        if len(names) > 1:
            raise AmbiguousSourceError(
                f"{self._file.location} has audio paths under {' and '.join(names)}: choose with "
                f"--column audio={names[0]}. It begins {format_preview(first_records)}"
            )
        if names:
            self._stated_columns["audio"] = names[0]

    def _build_clip(self, record: Record, next_record: Record) -> Clip:
        style = self._style
        columns = self._get_column_map(tuple(record.values))
        if columns.is_renamed:
            values = dict(zip(columns.names, record.values.values(), strict=False))
        else:
            values = record.values
        stated_id = record.id or values.pop("id", None)
        name: Any = record.name
        if name is None and not style.is_audio_embedded:
            name = stated_id if style.is_id_a_file_stem else values.pop("audio", None)
        stated_name = name
        if type(name) is dict:
            name = name.get("path")
        if record.path is None:
            name = name.strip().replace("\\", "/") if type(name) is str else ""
            if record.error or not name or "\0" in name:
                return self._make_failed_clip(
                    record, record.error or self._describe_invalid_name(name)
                )
            path = self._locate_audio(name)
        elif record.error:
            return self._make_failed_clip(record, record.error)
        else:
            path = record.path
        self._is_validated = True

        whole_id = record.default_id if stated_id is None or stated_id == "" else str(stated_id)
        clip_id = whole_id or f"{self._id_prefix}{name}"
        clip = Clip(
            id=clip_id,
            path=path,
            columns=values,
            trim=columns.is_nemo,
            part=record.part,
            channels=record.channels,
        )
        previous_path = self._previous_path
        self._previous_path = path
        is_file_shared = False
        if columns.has_start or columns.possible_start:
            if record.part:
                is_file_shared = record.part == next_record.part
            else:
                next_name = next_record.name or next_record.values.get(columns.audio_source)
                is_file_shared = path == previous_path or stated_name == next_name
        try:
            if columns.has_times and self._span_resolver.apply_span(clip, columns, is_file_shared):
                clip.whole_id = clip_id
            if columns.channel:
                self._select_channels(clip, values[columns.channel])
            if is_file_shared and clip.offset is None and columns.possible_start:
                self._reject_unused_start(clip, columns.possible_start, columns)
        except AmbiguousSourceError as error:
            raise AmbiguousSourceError(f"{self._describe_position(record)}: {error}") from error
        except InputError as error:
            return self._make_failed_clip(record, str(error), clip_id)
        if not whole_id:
            if clip.offset is not None:
                clip.id = make_span_id(clip_id, clip.offset, clip.duration)
            if clip.channels:
                clip.id += f"#channel={','.join(map(str, clip.channels))}"
        if columns.copies or record.derived:
            _derive_columns(clip, record, columns)
        if (
            whole_id
            and clip.offset is not None
            and name
            and not values.keys() & {"recording", "recording_id"}
        ):
            clip.set_derived_column("recording_id", f"{self._id_prefix}{name}")
        if clip.offset is not None and self._scopes_speakers and name:
            speaker = values.get("speaker")
            if type(speaker) is str and is_diarizer_label(speaker, is_file_shared):
                clip.set_derived_column("speaker", f"{self._id_prefix}{name}:{speaker}")
        return clip

    def _describe_invalid_name(self, name: str) -> str:
        if name:
            self._is_validated = True
            return f"the audio path {name!r} contains a NUL character"
        return (
            "expected a path under 'audio', 'audio_filepath' or 'file_name', or under the column "
            "that --column audio=NAME gives"
        )

    def _select_channels(self, clip: Clip, cell: object) -> None:
        if self._channel_resolver.is_selector(cell):
            info = self._context.prober.get_info(clip.path, clip.part)
            if info is None:
                clip.whole_id = clip.id
            clip.channels = self._channel_resolver.resolve_channels(
                cell, info.channel_count if info else None
            )

    def _reject_unused_start(self, clip: Clip, start_column: str, columns: ColumnMap) -> None:
        has_whole_span = columns.start and (columns.end or columns.span_duration or clip.duration)
        if not has_whole_span:
            raise AmbiguousSourceError(
                f"several records share {clip.path} and have the column {start_column!r}: give "
                "each a start and an end, name them with --column start=NAME --column end=NAME, "
                "or pass --column start=none"
            )

    def _describe_position(self, record: Record) -> str:
        if record.line_number:
            return f"{self._file.location}, line {record.line_number}"
        if record.path and not record.part:
            return record.path
        return f"{self._file.location}, {record.id or record.default_id or record.name}"

    def _make_failed_clip(self, record: Record, message: str, whole_id: str | None = None) -> Clip:
        """Return a clip whose `error` is set. A stored row with the id `whole_id` is kept."""
        message = f"{self._describe_position(record)}: {message}"
        if not self._is_validated:
            raise NotAManifestError(message)
        clip_id = record.id or (whole_id if record.default_id else None) or record.default_id
        if clip_id is None:
            file_name = storage.split(self._file.location)[1]
            clip_id = f"{self._id_prefix}{file_name}, line {record.line_number}"
            return Clip(id=clip_id, path=self._file.location, error=message, whole_id=whole_id)
        return Clip(id=clip_id, path=record.path or self._file.location, error=message)


def _derive_columns(clip: Clip, record: Record, columns: ColumnMap) -> None:
    for role, column in columns.copies:
        clip.set_derived_column(role, clip.columns[column])
    for column, value in (record.derived or {}).items():
        if column not in clip.columns:
            clip.set_derived_column(column, value)
