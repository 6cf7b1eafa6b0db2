"""Checks and compares the two runs of `sh tokenizers/train_small.sh SOURCE OUT`.

python benchmarks/codec_training_quality.py SOURCE OUT [--write-docs]

The curves come from the runs' logs. The final scores are of the exported codecs, through
`Tokenizer` and `Detokenizer`, on the whole clips of the speakers that the runs held out.
"""

import argparse
import json
import os
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from all import write_tables
from common import REPOSITORY_ROOT, RESULTS_PATH_VARIABLE, RUBATO_EXECUTABLE, SAMPLE, Report
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rubato_sdk import Detokenizer, Tokenizer
from rubato_sdk.arrays import Samples
from rubato_sdk.audio.resampling import resample_audio
from rubato_sdk.evaluation.audio_metrics import SAMPLE_RATE, compute_pesq, compute_stoi
from rubato_sdk.sources.loader import read_clip
from rubato_sdk.sources.source import resolve_source
from rubato_sdk.training.codec.clip_index import ClipIndex
from rubato_sdk.training.codec.presets import build_recipe, flatten_settings
from rubato_sdk.training.trainer import read_run_settings

RUNS = {"adaptive": {}, "uniform": {"model.firing.mode": "stride"}}
DEPTHS = (16, 8, 1)
MIN_STOI = 0.70
CURVE_INTERVAL = 1000

Curves = dict[str, dict[int, float]]


def read_curves(directory: Path) -> Curves:
    """Return the held-out mel loss and STOI by step."""
    logs = EventAccumulator(str(directory / "curves")).Reload()
    return {
        name: {point.step: point.value for point in logs.Scalars(f"held_out_{name}")}
        for name in ("mel", "stoi")
    }


def check_run(report: Report, name: str, directory: Path, curves: Curves, checksum: str) -> None:
    """Check that the run is the preset's, and is complete."""
    recipe = build_recipe("small", RUNS[name])
    expected = flatten_settings(msgspec.to_builtins(recipe)) | {"source": checksum}
    stored = read_run_settings(directory) or {}
    differences = [key for key in expected if stored.get(key) != expected[key]]
    job = f"{name}: settings that differ from the preset {differences}"
    report.check_at_most(job, len(differences), 0, "", in_docs=False)
    report.check_at_least(f"{name}: steps", max(curves["mel"]), recipe.steps, "", in_docs=False)


def check_progress(report: Report, curves: Curves, steps: list[int]) -> None:
    """Check the final STOI, and that both scores improve from each of `steps` to the next."""
    report.check_at_least("held-out STOI", curves["stoi"][steps[-1]], MIN_STOI, "", in_docs=False)
    for name, sign in (("mel", -1), ("stoi", 1)):
        changes = [
            sign * (curves[name][end] - curves[name][start]) for start, end in pairwise(steps)
        ]
        job = f"intervals in which held-out {name} does not improve"
        report.check_at_most(job, sum(change <= 0 for change in changes), 0, "", in_docs=False)


def check_round_trips(report: Report, directory: Path, clips: list[Samples]) -> None:
    """Check the budget in `rubato roundtrip`, and in a pool that decodes `clips` together."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [RUBATO_EXECUTABLE, "roundtrip", SAMPLE, "--codec", directory, "--json"]
        result = json.loads(subprocess.check_output([*command, "-o", f"{output_directory}/a.wav"]))
    token_error = abs(result["tokens"] - result["predicted_tokens"])
    report.check_at_most(
        "`rubato roundtrip`: budget error", token_error, 0, "tokens", in_docs=False
    )

    tokenizer = Tokenizer.from_pretrained(directory)
    detokenizer = Detokenizer.from_pretrained(directory, dtype="float32")
    error_count = 0
    with detokenizer.pool(len(clips)) as pool:
        streams = [pool.open() for _ in clips]
        encoded = [tokenizer.encode(clip, SAMPLE_RATE) for clip in clips]
        for stream, events in zip(streams, encoded, strict=True):
            stream.push(tokenizer.vocabulary.to_ids(events))
            stream.finish()
        for stream, events, clip in zip(streams, encoded, clips, strict=True):
            size = {"samples": len(clip), "sample_rate": SAMPLE_RATE}
            audio = np.concatenate(list(stream))
            error_count += not (
                len(events) == tokenizer.budget.events(**size)
                and len(audio) == tokenizer.budget.frames(**size) * events.codec.output_hop
                and np.allclose(audio, detokenizer.decode(events), atol=1e-4)
            )
    job = "pool: streams that differ from the budget or from one-shot decoding"
    report.check_at_most(job, error_count, 0, "", in_docs=False)


def score_codec(directory: Path, depth: int, clips: list[Samples]) -> dict[str, str]:
    """Return the mean STOI and PESQ of the round trips of `clips`."""
    tokenizer = Tokenizer.from_pretrained(directory, depth=depth)
    detokenizer = Detokenizer.from_pretrained(directory, depth=depth, dtype="float32")
    decoded = [
        detokenizer.decode(tokenizer.encode(clip, SAMPLE_RATE))[: len(clip)] for clip in clips
    ]
    cells = {}
    for name, metric, precision in (("STOI", compute_stoi, 3), ("PESQ", compute_pesq, 2)):
        scores = [score for score in map(metric, clips, decoded) if score is not None]
        cells[name] = f"{np.mean(scores):.{precision}f}"
    return cells


def compare_runs(report: Report, source: Path, runs_directory: Path) -> None:
    with ClipIndex(resolve_source(source), build_recipe("small").data.held_out_clips) as index:
        held_out_clips = index.read_clips(index.held_out_indices)
    clips = [resample_audio(*read_clip(clip), SAMPLE_RATE) for clip in held_out_clips]
    curves = {name: read_curves(runs_directory / name) for name in RUNS}
    for name in RUNS:
        check_run(report, name, runs_directory / name, curves[name], index.checksum)
    *steps, last_step = sorted(curves["adaptive"]["mel"])
    steps = [*(step for step in steps if step % CURVE_INTERVAL == 0), last_step]
    check_progress(report, curves["adaptive"], steps)
    check_round_trips(report, runs_directory / "adaptive", clips[:4])

    rows = [{"step": f"{step:,}"} for step in steps]
    for metric, title in (("mel", "mel loss"), ("stoi", "STOI")):
        for name in RUNS:
            for row, step in zip(rows, steps, strict=True):
                if step in curves[name][metric]:
                    row[f"{title}, {name}"] = f"{curves[name][metric][step]:.3f}"
    report.add_table("curves", rows)
    rows = [
        {"depth": str(depth), "placement": name} | score_codec(runs_directory / name, depth, clips)
        for depth in DEPTHS
        for name in RUNS
    ]
    report.add_table("scores", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("runs_directory", type=Path, metavar="out")
    parser.add_argument("--write-docs", action="store_true", help="replace the docs' tables")
    options = parser.parse_args()
    report = Report()
    with tempfile.TemporaryDirectory() as directory:
        results_path = os.environ.setdefault(RESULTS_PATH_VARIABLE, f"{directory}/results.jsonl")
        compare_runs(report, options.source, options.runs_directory)
        if options.write_docs:
            write_tables(Path(__file__).stem, Path(results_path), REPOSITORY_ROOT / "docs")
    report.finish()


if __name__ == "__main__":
    main()
