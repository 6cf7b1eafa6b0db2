"""The `rubato decode` command."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Exit, Option

from rubato_sdk.cli import options
from rubato_sdk.cli.console import print_json, show_progress
from rubato_sdk.cli.options import DEFAULT_CODEC, STDIO_PATH
from rubato_sdk.cli.streams import resolve_output_path
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import validate_output_path

if TYPE_CHECKING:
    from rubato_sdk.events import Events
    from rubato_sdk.tokens.vocabulary import Vocabulary

EXIT_TRUNCATED = 3
_CHUNK_SECONDS = 30
_MAX_FILE_STEM_LENGTH = 100


def run_decode(
    input_name: Annotated[
        str,
        Argument(metavar="INPUT", help="An event file, a corpus, or ids as text; - for a pipe."),
    ] = "-",
    clip_id: Annotated[
        str | None, Option("--id", help="The row of a corpus. [default: its first]")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The audio file; - for standard output. "
            "[default: NAME.decoded.wav; - for piped ids]",
        ),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Write 16-bit PCM with no WAV header to standard output.")
    ] = False,
    prompt: Annotated[Path | None, Option(help="An event file to continue from.")] = None,
    codec: Annotated[
        str | None,
        Option(
            help=f"{options.CODEC_HELP} [default: that of INPUT or --prompt, or {DEFAULT_CODEC}]"
        ),
    ] = None,
    depth: Annotated[
        int | None, Option(help="Codes in each event. [default: the event file's, or 8]")
    ] = None,
    offset: options.Offset = None,
    vocoder: options.Vocoder = None,
    seed: options.Seed = 0,
    sample_rate: options.SampleRate = None,
    device: options.Device = None,
    dtype: options.DecoderDtype = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Decode an event file, a corpus row, or a stream of ids to audio.

    Exits with status 3 if the ids have a start marker and no end marker.
    """
    from rubato_sdk.audio.writing import audio_file, open_audio_pipe
    from rubato_sdk.events import Events, is_event_file
    from rubato_sdk.io.storage import is_url

    source = Path(input_name)
    events = None
    if clip_id is not None or is_url(input_name) or source.is_dir():
        clip_id, events = _read_corpus_row(input_name, clip_id, depth)
        source = Path(re.sub(r"[^\w@+-]", "_", clip_id)[-_MAX_FILE_STEM_LENGTH:] or "row")
        codec = codec or input_name
    elif source != STDIO_PATH and is_event_file(source):
        events = Events.load(source)
        if depth is not None:
            events = events.with_depth(depth)
        codec = codec or events.codec.name
    if output is None and (input_name == "-" or raw):
        output = STDIO_PATH
    output = resolve_output_path(output, source, ".decoded.wav")
    _check_output(output, prompt, raw=raw, as_json=as_json)
    prompt_events = Events.load(prompt) if prompt else None
    is_codec_assumed = not codec
    if not codec:
        codec = DEFAULT_CODEC if prompt_events is None else prompt_events.codec.name

    with ExitStack() as stack:
        chunks = _open_id_chunks(source, stack) if events is None else _split_events(events)

        from rubato_sdk.detokenizer import Detokenizer  # imports torch, so validate input first

        detokenizer = Detokenizer.from_pretrained(
            codec,
            depth=depth,
            offset=offset,
            vocoder=vocoder,
            device=device,
            dtype=dtype,
            revision=revision,
        )
        if is_codec_assumed and codec == DEFAULT_CODEC:
            chunks = _validate_default_codec_ids(chunks, detokenizer.vocabulary)
        stream = detokenizer.stream(
            prompt=prompt_events, sample_rate=sample_rate, seed=seed, live=events is None
        )
        if output == STDIO_PATH:
            write_audio = open_audio_pipe(sys.stdout.buffer, stream.sample_rate, header=not raw)
        else:
            write_audio = stack.enter_context(audio_file(output, stream.sample_rate))
        total_seconds = events.seconds if events else None
        advance_progress = stack.enter_context(show_progress("decoding", total_seconds, "s"))
        has_start_marker = False
        for index, chunk in enumerate(chunks):
            if index == 0 and isinstance(chunk, list):
                has_start_marker = chunk[0] == detokenizer.vocabulary.start_id
            audio = stream.push(chunk)
            write_audio(audio)
            advance_progress(len(audio) / stream.sample_rate)
        write_audio(stream.finish())

    is_truncated = has_start_marker and not stream.ended
    if as_json:
        print_json(
            {
                "seconds": stream.seconds,
                "sample_rate": stream.sample_rate,
                "end_marker": stream.ended,
                "truncated": is_truncated,
                "output": str(output),
            }
        )
    elif output != STDIO_PATH:
        print(f"{output}: {stream.seconds:.2f} s at {stream.sample_rate} Hz")
    if is_truncated:
        print(
            f"rubato: the speech is truncated after {stream.seconds:g} s: the ids have a start "
            "marker and no end marker",
            file=sys.stderr,
        )
        raise Exit(EXIT_TRUNCATED)


def _validate_default_codec_ids(
    chunks: Iterator[Events | list[int]], vocabulary: Vocabulary
) -> Iterator[Events | list[int]]:
    """Yield each of `chunks` after checking that its ids are plausible for the default codec.

    Bare ids do not name their codec, and the id ranges of `mimi`, the default of release 0.3.0,
    overlap those of `vocabulary`. Raises `InputError` for an invalid id or a too short duration.
    """
    from rubato_sdk.tokens.reader import IdReader

    codec = vocabulary.codec
    hint = "ids from mimi, the default codec of release 0.3.0, need --codec mimi"
    reader = IdReader(vocabulary)
    for chunk in chunks:
        try:
            durations = reader.read(cast(list[int], chunk)).durations
        except InputError as error:
            raise InputError(f"{error}; {hint}") from error
        if (durations < codec.native_duration).any():
            raise InputError(
                f"the ids contain the duration {durations.min()}, below the minimum of "
                f"{codec.native_duration} for the default codec {codec.name}: pass an explicit "
                f"--codec; {hint}"
            )
        yield chunk


def _check_output(output: Path, prompt: Path | None, *, raw: bool, as_json: bool) -> None:
    from rubato_sdk.audio.writing import get_audio_format

    if output == STDIO_PATH:
        if as_json:
            raise InputError("--json and the audio both use standard output: pass -o FILE")
        if sys.stdout.isatty():
            raise InputError("standard output is a terminal: redirect it, or pass -o FILE")
        return
    if raw:
        raise InputError(f"--raw writes to standard output, and conflicts with -o {output}")
    get_audio_format(output)  # raises for an unsupported suffix
    validate_output_path(output, [prompt] if prompt else [])


def _read_corpus_row(location: str, clip_id: str | None, depth: int | None) -> tuple[str, Events]:
    """Return the id and the events of the row `clip_id`, or of the first row."""
    from rubato_sdk.corpus import Corpus

    corpus = Corpus(location, depth)
    row = next(iter(corpus), None) if clip_id is None else corpus.row(clip_id)
    if row is None:
        raise InputError(f"the corpus {location} contains no rows")
    return row.id, row.events


def _split_events(events: Events) -> Iterator[Events | list[int]]:
    """Yield `events` in chunks of about `_CHUNK_SECONDS`, which bounds the audio in memory."""
    start = 0
    for _, chunk_indices in groupby(events.timestamps[:, 0] // _CHUNK_SECONDS):
        end = start + len(list(chunk_indices))
        yield events[start:end]
        start = end


def _open_id_chunks(source: Path, stack: ExitStack) -> Iterator[Events | list[int]]:
    from rubato_sdk.tokens.text import parse_ids

    if source != STDIO_PATH:
        return parse_ids(stack.enter_context(source.open("rb")), str(source))
    if sys.stdin.isatty():
        raise InputError("standard input is a terminal: pass an event file or a file of ids")
    return parse_ids(cast(BufferedReader, sys.stdin.buffer), "standard input")
