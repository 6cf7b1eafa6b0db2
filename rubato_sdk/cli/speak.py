"""`rubato speak`."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rubato_sdk.cli import options
from rubato_sdk.cli.console import show_progress, silence_transformers
from rubato_sdk.cli.options import STDIO_PATH
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import validate_output_path

_READ_BYTES = 1 << 16


def run_speak(
    text: Annotated[
        str, Argument(metavar="TEXT", help="The text, or - to speak stdin as it arrives.")
    ],
    voice_directory: Annotated[
        Path | None,
        Option("--voice", help="A directory from `train tts` or `train lm`. [default: bundled]"),
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", help="The audio file, or - for stdout.")
    ] = Path("speech.wav"),
    seconds: Annotated[float | None, Option(help="The exact duration. [default: natural]")] = None,
    speed: Annotated[float, Option(help="From 0.25 to 4. The pitch is preserved.")] = 1.0,
    prompt: Annotated[
        Path | None, Option(help="A recording or an event file whose voice a language model uses.")
    ] = None,
    prompt_text: Annotated[str | None, Option(help="The transcript of --prompt.")] = None,
    upstream: Annotated[
        str | None, Option(help="The URL of a vLLM or llama.cpp server that runs --voice.")
    ] = None,
    seed: options.Seed = 0,
    vocoder: options.Vocoder = None,
    sample_rate: options.SampleRate = None,
    device: options.Device = None,
    dtype: options.DecoderDtype = "auto",
) -> None:
    """Synthesize speech from text. Output to a pipe is streamed one event at a time."""
    from rubato_sdk.audio.writing import audio_file, get_audio_format, open_audio_pipe

    if output != STDIO_PATH:
        get_audio_format(output)
        validate_output_path(output, [] if prompt is None else [prompt])
    elif sys.stdout.isatty():
        raise InputError("standard output is a terminal: redirect it, or pass a file to --output")
    if prompt is None and prompt_text is not None:
        raise InputError("--prompt-text requires --prompt")
    from rubato_sdk.tts.voice import Voice
    from rubato_sdk.tts.voice_directory import RECORD_FILE

    if (
        voice_directory
        and voice_directory.is_dir()
        and not (voice_directory / RECORD_FILE).exists()
    ):
        silence_transformers("lm")
    voice = Voice.from_pretrained(
        voice_directory, vocoder=vocoder, device=device, dtype=dtype, upstream=upstream
    )
    chunks = voice.stream(
        _read_stdin_pieces() if text == "-" else text,
        seconds=seconds,
        seed=seed,
        sample_rate=sample_rate,
        live=output == STDIO_PATH,
        speed=speed,
        voice=None if prompt is None else voice.encode_prompt(prompt, prompt_text),
    )
    output_sample_rate = sample_rate or voice.sample_rate
    sample_count = 0
    with ExitStack() as stack:
        if output == STDIO_PATH:
            write_chunk = open_audio_pipe(sys.stdout.buffer, output_sample_rate)
        else:
            write_chunk = stack.enter_context(audio_file(output, output_sample_rate))
        advance_progress = stack.enter_context(show_progress("synthesizing", seconds, "s"))
        for chunk in chunks:
            write_chunk(chunk)
            sample_count += len(chunk)
            advance_progress(len(chunk) / output_sample_rate)
    if output != STDIO_PATH:
        print(f"{output}: {sample_count / output_sample_rate:.2f} s at {output_sample_rate} Hz")


def _read_stdin_pieces() -> Iterator[str]:
    """Yield standard input as it arrives, as strict UTF-8. `sys.stdin` may escape invalid bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    byte_count = 0
    is_at_start = True
    while True:
        data = sys.stdin.buffer.read1(_READ_BYTES)  # type: ignore[union-attr]
        byte_count += len(data)
        try:
            piece = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            offset = byte_count - len(error.object) + error.start
            raise InputError(
                f"standard input is not UTF-8 text: {error.reason} at offset {offset}"
            ) from error
        if not data:
            return
        yield piece.removeprefix("\ufeff") if is_at_start else piece
        is_at_start = is_at_start and not piece
