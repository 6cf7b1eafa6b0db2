"""`rubato export-gguf`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rubato_sdk.io.files import validate_output_path


def run_export_gguf(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A flat Llama-architecture model, or its adapter.")
    ],
    output: Annotated[Path, Argument(metavar="OUTPUT", help="The GGUF file to write.")],
    dtype: Annotated[str, Option(help="float16 or float32.")] = "float16",
) -> None:
    """Convert a language model for llama.cpp. A LoRA adapter is merged."""
    validate_output_path(output, (path for path in model.glob("*") if path.suffix != ".gguf"))

    from rubato_sdk.lm.gguf_export import export_gguf

    export_gguf(model, output, dtype)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")
