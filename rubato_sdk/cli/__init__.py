"""The `rubato` command. Each subcommand imports its dependencies lazily, for a fast start."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
import warnings
from typing import Annotated

import typer

from rubato_sdk.cli.budget import run_budget
from rubato_sdk.cli.corpus import corpus_app
from rubato_sdk.cli.decode import run_decode
from rubato_sdk.cli.encode import run_encode
from rubato_sdk.cli.evaluate import run_eval
from rubato_sdk.cli.export_gguf import run_export_gguf
from rubato_sdk.cli.plot import run_plot
from rubato_sdk.cli.roundtrip import run_roundtrip
from rubato_sdk.cli.serve import run_serve
from rubato_sdk.cli.speak import run_speak
from rubato_sdk.cli.tokenize import run_tokenize
from rubato_sdk.cli.train import run_tts_training, run_vocoder_training
from rubato_sdk.cli.train_codec import run_codec_training
from rubato_sdk.cli.train_lm import run_lm_training, run_lora_merge
from rubato_sdk.cli.train_options import train_app
from rubato_sdk.errors import RubatoError
from rubato_sdk.runtime.process import configure_hub_client, configure_process

_GC_THRESHOLD = 200_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("roundtrip")(run_roundtrip)
app.command("encode")(run_encode)
app.command("decode")(run_decode)
app.command("budget")(run_budget)
app.command("plot")(run_plot)
app.command("tokenize")(run_tokenize)
app.command("speak")(run_speak)
app.command("serve")(run_serve)
app.command("eval")(run_eval)
app.command("merge-lora")(run_lora_merge)
app.command("export-gguf")(run_export_gguf)
app.add_typer(corpus_app, name="corpus")
train_app.command("lm")(run_lm_training)
train_app.command("tts")(run_tts_training)
train_app.command("vocoder")(run_vocoder_training)
train_app.command("codec")(run_codec_training)
app.add_typer(train_app, name="train")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("rubato-sdk"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speech to an exactly budgeted token stream for language models, and back."""


def _skip_final_collection() -> None:
    # Triton, which transformers imports, prints a leak report unless its objects are collected.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line, and print each `RubatoError` or `OSError` as one line."""
    # SystemExit unwinds the stack, which removes partially written files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    configure_hub_client()
    warnings.formatwarning = lambda message, *_, **__: f"rubato: warning: {message}\n"
    configure_process()
    # Garbage collection of torch's objects, on import and at exit, takes 25% of a short command.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        app()
    except (RubatoError, OSError) as error:
        print("rubato:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(1)
