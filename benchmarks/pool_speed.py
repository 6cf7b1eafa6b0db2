"""How many live streams a pool sustains on a CPU, beside moshi, and their time to first audio.

pip install --no-deps moshi einops
python benchmarks/pool_speed.py [SPEECH]
"""

import argparse
import multiprocessing
import statistics
import tempfile
from pathlib import Path

import torch
from common import SAMPLE, Report, load_moshi_mimi, load_speech, time_call
from helpers.seeded_rubato import make_full_rubato
from load_generator import LoadResult, make_natural_events, run_load

from rubato_sdk import Detokenizer, Events, Tokenizer, configure_process

SAMPLE_RATE = 24_000
CLIP_SECONDS = 10
MOSHI_FRAME_SECONDS = 0.08
STREAM_COUNTS = (1, 16, 24, 32, 40, 48, 56, 64, 72, 80, 96)
CAPACITY = max(STREAM_COUNTS)


@torch.inference_mode()
def find_moshi_capacity() -> int:
    """Return the largest batch whose median step takes no longer than one frame lasts."""
    baseline = load_moshi_mimi()
    for batch_size in range(1, CAPACITY + 1):
        with baseline.streaming(batch_size):
            codes = torch.randint(2048, (batch_size, 8, 1))
            times = [time_call(baseline.decode, codes) for _ in range(9)]
        if statistics.median(times[2:]) > MOSHI_FRAME_SECONDS:
            return batch_size - 1
    return CAPACITY


def run_cold_load(clips: list[Events]) -> LoadResult:
    """Run a load with no warm-up. Call it in a new process."""
    detokenizer = Detokenizer.from_pretrained(device="cpu")
    configure_process()
    with detokenizer.pool(CAPACITY, warm_up=False) as pool:
        return run_load(pool, detokenizer.vocabulary, clips)


def find_pool_capacity(report: Report, clips: list[Events], dtype: str) -> int:
    """Return the largest of `STREAM_COUNTS` that plays with no underrun."""
    detokenizer = Detokenizer.from_pretrained(device="cpu", dtype=dtype)
    results = {}
    configure_process()
    with detokenizer.pool(CAPACITY) as pool:
        for stream_count in STREAM_COUNTS:
            result = run_load(pool, detokenizer.vocabulary, clips[:stream_count])
            if result.underrun_count:
                break
            results[stream_count] = result
    for stream_count in sorted({1, max(results)}) if results else ():
        job = f"{dtype}, {stream_count} at once, warm: first audio"
        report.add_row(job, results[stream_count].format_first_audio())
    return max(results, default=0)


def benchmark_default_codec(report: Report, source: Path) -> None:
    audio = load_speech(source, CAPACITY + CLIP_SECONDS, SAMPLE_RATE)
    events = Tokenizer.from_pretrained().encode(audio, SAMPLE_RATE)
    clips = [events.slice(index, index + CLIP_SECONDS) for index in range(CAPACITY)]
    capacities = {dtype: find_pool_capacity(report, clips, dtype) for dtype in ("float32", "int8")}
    for stream_count in (1, 8, 32):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            result = process.apply(
                run_cold_load, ([clip.slice(0, 2) for clip in clips[:stream_count]],)
            )
        job = f"float32, {stream_count} at once, cold: first audio"
        report.add_row(job, result.format_first_audio())
    baseline_stream_count = find_moshi_capacity()
    for dtype, capacity in capacities.items():
        ratio = capacity / max(baseline_stream_count, 1)
        job = f"{dtype}, streams with no underrun"
        report.add_row(job, str(capacity), f"moshi: {baseline_stream_count}", f"{ratio:.1f}x")
        report.check_at_least(f"{job}, over moshi's", ratio, 4, "x", in_docs=False)


def benchmark_rubato(report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory:
        detokenizer = Detokenizer.from_pretrained(make_full_rubato(Path(directory)), device="cpu")
    clips = [make_natural_events(detokenizer.vocabulary.codec, 15, seed) for seed in (0, 1)]
    configure_process()
    with detokenizer.pool(2) as pool:
        result = run_load(pool, detokenizer.vocabulary, clips)
    job = "full-size `rubato`, 2 streams, warm"
    figures = f"{result.format_first_audio()}; {result.underrun_count} underruns"
    report.add_row(f"{job}: first audio", figures)
    report.check_below(job, result.underrun_count, 1, "underruns", in_docs=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="?", type=Path, default=SAMPLE)
    options = parser.parse_args()
    report = Report()
    benchmark_default_codec(report, options.speech)
    benchmark_rubato(report)
    report.finish()


if __name__ == "__main__":
    main()
