"""The speed and memory of the codecs on Mimi's weights, on a CPU, beside their baselines.

pip install --no-deps moshi einops
python benchmarks/mimi_speed.py [SPEECH] [--hour]
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from common import (
    RUBATO_EXECUTABLE,
    SAMPLE,
    Report,
    benchmark_long_file,
    load_moshi_mimi,
    load_speech,
    measure_command,
    time_call,
    time_interleaved,
)
from transformers import MimiModel

from rubato_sdk import Detokenizer, Tokenizer, configure_process
from rubato_sdk.audio.writing import audio_file, write_audio

SAMPLE_RATE = 24_000
CODECS = ("mimi-warp", "mimi")
STREAM_SECONDS = 30
BASELINE_SCRIPT = """
import sys, soundfile, torch
from transformers import MimiModel, logging
logging.disable_progress_bar()
model = MimiModel.from_pretrained("kyutai/mimi").requires_grad_(False)
audio = torch.tensor(soundfile.read(sys.argv[1], dtype="float32")[0])[None, None]
torch.save(model.encode(audio, num_quantizers=8).audio_codes, sys.argv[2])
"""


class MimiBenchmark:
    """Times each of `CODECS`, and a baseline, with interleaved calls."""

    def __init__(self, report: Report, source: Path) -> None:
        self._report = report
        self._source = source
        self._tokenizers = [Tokenizer.from_pretrained(name, device="cpu") for name in CODECS]
        self._detokenizers = [Detokenizer.from_pretrained(name, device="cpu") for name in CODECS]
        self._detokenizers.append(
            Detokenizer.from_pretrained(CODECS[0], dtype="int8", device="cpu")
        )

    def run_whole_clip(self, seconds: int, runs: int) -> None:
        baseline = MimiModel.from_pretrained("kyutai/mimi")
        audio = load_speech(self._source, seconds, SAMPLE_RATE)
        encoders = [partial(tokenizer.encode, audio, SAMPLE_RATE) for tokenizer in self._tokenizers]
        baseline_encoder = partial(
            baseline.encode, torch.from_numpy(audio)[None, None], num_quantizers=8
        )
        times = time_interleaved(*encoders, baseline_encoder, runs=runs)
        self._add_speedups(f"encode {seconds} s", times, "transformers", (3, 3))
        decoders = [
            partial(detokenizer.decode, encode())
            for detokenizer, encode in zip(self._detokenizers, cycle(encoders))
        ]
        baseline_decoder = partial(baseline.decode, baseline_encoder().audio_codes)
        times = time_interleaved(*decoders, baseline_decoder, runs=runs)
        self._add_speedups(f"decode {seconds} s", times, "transformers", (3, 3, 5))

    def run_stream(self, round_count: int = 6) -> None:
        audio = load_speech(self._source, STREAM_SECONDS, SAMPLE_RATE)
        baseline = load_moshi_mimi()
        steps = [detokenizer.stream().push for detokenizer in self._detokenizers] + [
            baseline.decode
        ]
        inputs = [
            list(
                tokenizer.vocabulary.to_ids(tokenizer.encode(audio, SAMPLE_RATE), layout="stacked")
            )
            for tokenizer in self._tokenizers
        ]
        inputs.append(inputs[0])
        inputs.append(list(torch.randint(2048, (round(12.5 * STREAM_SECONDS), 1, 8, 1))))
        times: list[list[float]] = [[] for _ in steps]
        with baseline.streaming(1):
            for round_index in range(round_count):
                for step, step_inputs, step_times in zip(steps, inputs, times, strict=True):
                    indices = np.array_split(np.arange(len(step_inputs)), round_count)[round_index]
                    step_times += [time_call(step, step_inputs[index]) for index in indices]
        job = f"stream {STREAM_SECONDS} s event by event"
        self._add_speedups(job, list(map(sum, times)), "moshi", (4, 4, 8))
        p99_milliseconds = 1000 * np.percentile(times[0], 99)
        self._report.check_below(f"`{CODECS[0]}`: streamed event, p99", p99_milliseconds, 20, "ms")

    def _add_speedups(
        self, job: str, times: list[float], peer_name: str, targets: tuple[float, ...]
    ) -> None:
        labels = [*(f"`{name}`" for name in CODECS), f"`{CODECS[0]}`, int8"]
        for label, seconds, target in zip(labels, times, targets, strict=False):
            self._report.add_speedup(f"{label}: {job}", seconds, times[-1], peer_name, target)
        ratio_job = f"{job}: {CODECS[0]}'s time over {CODECS[1]}'s"
        self._report.check_at_most(ratio_job, times[0] / times[1], 1, "", in_docs=False)


def benchmark_commands(report: Report, source: Path, directory: Path) -> None:
    for arguments in (["--help"], ["budget", "--seconds", "10"]):
        times = [measure_command(RUBATO_EXECUTABLE, *arguments)[0] for _ in range(9)]
        report.check_below(f"`rubato {arguments[0]}`", statistics.median(times), 0.4, "s")
    audio_path = directory / "input.wav"
    for seconds in (3, 60):
        write_audio(audio_path, load_speech(source, seconds, SAMPLE_RATE), SAMPLE_RATE)
        times = time_interleaved(
            partial(
                measure_command, RUBATO_EXECUTABLE, "encode", audio_path, "-o", directory / "a"
            ),
            partial(
                measure_command, sys.executable, "-c", BASELINE_SCRIPT, audio_path, directory / "b"
            ),
            runs=1,
        )
        report.add_speedup(f"`rubato encode`, {seconds} s", *times, "a transformers script")


def benchmark_one_hour(report: Report, source: Path, directory: Path) -> None:
    ten_minutes = load_speech(source, 600, 16_000)
    with audio_file(directory / "hour.flac", 16_000) as write_samples:
        for _ in range(6):
            write_samples(ten_minutes)
    benchmark_long_file(report, directory / "hour.flac", 3600, 1.5)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--hour", action="store_true", help="also time an hour of audio")
    options = parser.parse_args()
    configure_process()  # the baselines in this process get the same allocator settings
    report = Report()
    benchmark = MimiBenchmark(report, options.speech)
    benchmark.run_whole_clip(3, runs=15)
    benchmark.run_whole_clip(17, runs=3)
    benchmark.run_whole_clip(60, runs=3)
    benchmark.run_stream()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_commands(report, options.speech, Path(directory))
        if options.hour:
            benchmark_one_hour(report, options.speech, Path(directory))
    report.finish()


if __name__ == "__main__":
    main()
