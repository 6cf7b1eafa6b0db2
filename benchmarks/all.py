"""Runs every CPU benchmark, and writes each one's tables into the docs. It takes a few hours.

pip install --no-deps moshi einops distillmos
python benchmarks/all.py SPEECH [NAME ...] [--results DIRECTORY] [-- OPTIONS FOR THE SCRIPTS]

SPEECH contains eval, eval-multilingual, eval-fullband, train-fullband and text/test-sentences.txt.
A script's main table replaces the one after the marker `<!-- benchmarks/NAME.py -->`, and a named
table the one after `<!-- benchmarks/NAME.py TABLE -->`. Targets are only printed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import EXIT_TARGET_NOT_MET, REPOSITORY_ROOT, RESULTS_PATH_VARIABLE, format_table

ARGUMENTS = {
    "mimi_speed": "{speech}/eval --hour",
    "rubato_speed": "{speech}/eval --ten-minutes",
    "corpus_speed": "{speech}/eval",
    "lm_speed": "",
    "lm_training_speed": "",
    "rows_speed": "",
    "voice_speed": "",
    "vocoder_speed": "{speech}/eval",
    "live_speed": "{speech}/eval",
    "pool_speed": "{speech}/eval",
    "server_speed": "",
    "launch_counts": "",
    "growth": "{speech}/eval",
    "mimi_quality": "{speech}/eval {speech}/eval-multilingual",
    "mimi_behaviour": "{speech}/eval",
    "live_quality": "{speech}/eval",
    "voice_quality": "{speech}/text/test-sentences.txt",
    "tts_comparison": "{speech}/text/sentences.txt {speech}/text/test-sentences.txt",
    "vocoder_quality": "{speech}/eval-fullband {speech}/train-fullband {speech}/eval "
    "--plot docs/vocoder.png",
}


def write_tables(script_name: str, results_path: Path, docs_directory: Path) -> None:
    """Replace the tables of `script_name` in `docs_directory` with those in `results_path`."""
    tables: dict[str, list[dict[str, str]]] = {}
    for line in results_path.read_text(encoding="utf-8").splitlines():
        result = json.loads(line)
        if result["cells"]:
            tables.setdefault(result["table"], []).append(result["cells"])
    pages = sorted(docs_directory.glob("*.md"))
    for table_name, rows in tables.items():
        marker = f"<!-- benchmarks/{script_name}.py {table_name}".rstrip() + " -->\n"
        is_written = False
        for page in pages:
            before, found, after = page.read_text(encoding="utf-8").partition(marker)
            if found:
                after = re.sub(r"\A\n(?:\|.*\n)+", "", after)
                page.write_text(f"{before}{marker}\n{format_table(rows)}{after}", encoding="utf-8")
                is_written = True
        if not is_written:
            print(f"no page has the marker {marker.strip()}", file=sys.stderr)


def run_benchmark(script_name: str, arguments: list[str], results_path: Path) -> int:
    """Run one script, update the docs unless it crashed, and return its exit status."""
    print(f"\n## {script_name}\n", flush=True)
    results_path.write_bytes(b"")
    status = subprocess.call(
        [sys.executable, f"benchmarks/{script_name}.py", *arguments],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {RESULTS_PATH_VARIABLE: str(results_path)},
    )
    if status in (0, EXIT_TARGET_NOT_MET):
        write_tables(script_name, results_path, REPOSITORY_ROOT / "docs")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("names", nargs="*", choices=ARGUMENTS, help="run only these scripts")
    parser.add_argument("--results", type=Path, help="keep each script's JSON lines here")
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:separator_index])
    failed_names = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        results_directory = (options.results or Path(temporary_directory)).resolve()
        results_directory.mkdir(parents=True, exist_ok=True)
        for name in options.names or ARGUMENTS:
            arguments = [
                argument.format(speech=options.speech.resolve())
                for argument in ARGUMENTS[name].split()
            ]
            arguments += sys.argv[separator_index + 1 :]
            if run_benchmark(name, arguments, results_directory / f"{name}.jsonl"):
                failed_names.append(name)
    if failed_names:
        sys.exit(f"failed, or did not meet a target: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
