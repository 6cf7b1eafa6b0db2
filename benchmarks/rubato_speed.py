"""The rubato codec's speed and memory on a CPU, at full size with seeded weights.

python benchmarks/rubato_speed.py [SPEECH] [--ten-minutes]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import SAMPLE, Report, benchmark_long_file, load_speech, time_call, time_interleaved
from helpers.seeded_rubato import make_full_rubato

from rubato_sdk import Detokenizer, Events, Tokenizer, configure_process
from rubato_sdk.audio.writing import write_audio
from rubato_sdk.runtime.checkpoint import WEIGHTS_FILE, Checkpoint

SAMPLE_RATE = 16_000
STREAMED_EVENT_COUNT = 250


def benchmark_encode(report: Report, model_directory: Path, source: Path) -> Events:
    """Report the encoding speed, and return the events of the longest clip."""
    tokenizer = Tokenizer.from_pretrained(model_directory, depth=16, device="cpu")
    for seconds, runs in ((3, 3), (30, 1)):
        encode = partial(tokenizer.encode, load_speech(source, seconds, SAMPLE_RATE), SAMPLE_RATE)
        (elapsed,) = time_interleaved(encode, runs=runs)
        report.check_at_least(f"encode {seconds} s", seconds / elapsed, 1, "x real time")
    return encode()


def measure_weight_read_seconds(model_directory: Path) -> float:
    """Return the time to sum as many float32 values as the decoder's networks have weights."""
    checkpoint = Checkpoint(model_directory / WEIGHTS_FILE)
    weight_count = sum(
        tensor.numel()
        for name in ("backbone", "upsampler", "head")
        for tensor in checkpoint.read_tensors(f"generator.{name}.").values()
    )
    return time_interleaved(torch.ones(weight_count).sum, runs=9)[0]


def benchmark_decode(report: Report, model_directory: Path, events: Events, dtype: str) -> float:
    """Report the decoding speed, and return the mean time of a streamed event."""
    detokenizer = Detokenizer.from_pretrained(model_directory, device="cpu", dtype=dtype)
    (elapsed,) = time_interleaved(lambda: detokenizer.decode(events), runs=1)
    report.check_at_least(f"{dtype}: decode 30 s", events.seconds / elapsed, 2, "x real time")
    stream = detokenizer.stream()
    times = np.array(
        [time_call(stream.push, events[index]) for index in range(STREAMED_EVENT_COUNT)]
    )
    figures = f"mean {1000 * times.mean():.1f} ms, p99 {1000 * np.percentile(times, 99):.1f} ms"
    report.add_row(f"{dtype}: streamed event", figures)
    speed = events[:STREAMED_EVENT_COUNT].seconds / times.sum()
    report.check_at_least(f"{dtype}: streaming", speed, 1, "x real time")
    return times.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--ten-minutes", action="store_true", help="also time the commands")
    options = parser.parse_args()
    configure_process()
    report = Report()
    with tempfile.TemporaryDirectory() as directory:
        model_directory = make_full_rubato(Path(directory))
        events = benchmark_encode(report, model_directory, options.speech)
        float32_seconds, int8_seconds = (
            benchmark_decode(report, model_directory, events, dtype)
            for dtype in ("float32", "int8")
        )
        read_ratio = float32_seconds / measure_weight_read_seconds(model_directory)
        report.check_at_most("float32 event over one read of its weights", read_ratio, 1.25, "x")
        report.check_at_least("float32 event over int8's", float32_seconds / int8_seconds, 2, "x")
        if options.ten_minutes:
            audio_path = model_directory / "input.flac"
            write_audio(audio_path, load_speech(options.speech, 600, SAMPLE_RATE), SAMPLE_RATE)
            benchmark_long_file(report, audio_path, 600, 4, "--codec", model_directory)
    report.finish()


if __name__ == "__main__":
    main()
