"""Arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, TypedDict

from typer import Argument, Option

DEFAULT_CODEC = "mimi-warp"  # equals spec.DEFAULT_CODEC, whose import would slow --help down
STDIO_PATH = Path("-")
CODEC_HELP = "A built-in codec, a hub id, a model directory, a saved vocabulary or a corpus."
SOURCE_HELP = "A directory, glob, manifest (JSONL, CSV, TSV, Lhotse), tar, Parquet file or URL."
REPEATABLE_HELP = "Repeat to compare."
PLACEMENT_HELP = "least-distortion, adaptive-firing or uniform. [default: the codec's]"

AudioInput = Annotated[
    Path, Argument(metavar="AUDIO", help="An audio file, or - for standard input.")
]
Codec = Annotated[str, Option(help=CODEC_HELP)]
Depth = Annotated[int | None, Option(help="Codes in each event. [default: 8]")]
Rate = Annotated[float | None, Option(help="Events a second. [default: the codec's]")]
Depths = Annotated[list[int] | None, Option(help=f"Codes in each event. {REPEATABLE_HELP}")]
Rates = Annotated[list[float] | None, Option(help=f"Events a second. {REPEATABLE_HELP}")]
Placement = Annotated[str | None, Option(help=PLACEMENT_HELP)]
Offset = Annotated[int | None, Option(help="The first id of the speech vocabulary. [default: 0]")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: cuda if present]")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. [default: float32]")]
DecoderDtype = Annotated[
    str | None,
    Option(help="float32, bfloat16, float16, int8, or auto: int8 if its loss is negligible."),
]
Revision = Annotated[str | None, Option(help="The hub revision of the codec.")]
SampleRate = Annotated[int | None, Option(help="Resample the output. [default: the model's rate]")]
Vocoder = Annotated[str | None, Option(help="rfwave, or a vocoder's directory. [default: none]")]
Seed = Annotated[int, Option(help="The random seed. Equal seeds give equal audio.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


class ModelOptions(TypedDict):
    """The options that a tokenizer and its detokenizer share."""

    depth: int | None
    device: str | None
    dtype: str | None
    revision: str | None
