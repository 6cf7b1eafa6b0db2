"""The speed of the live encoder in 20 ms chunks, beside moshi's streaming Mimi.

python benchmarks/live_speed.py SPEECH [--seconds N] [--runs N]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Report, load_moshi_mimi, load_speech, time_call, time_interleaved

from rubato_sdk import Tokenizer, configure_process
from rubato_sdk.arrays import Samples

SAMPLE_RATE = 16_000
CHUNK_SAMPLE_COUNT = SAMPLE_RATE // 50
MOSHI_SAMPLE_RATE = 24_000
MOSHI_FRAME_LENGTH = 1920
MIN_REAL_TIME_FACTOR = 5
# Only the default latency has a target. `mimi-fixed` reads its weights for every frame.
TARGETS = {"mimi-warp": MIN_REAL_TIME_FACTOR, "mimi": MIN_REAL_TIME_FACTOR, "mimi-fixed": None}


def encode_live(tokenizer: Tokenizer, audio: Samples, push_times: list[float]) -> None:
    stream = tokenizer.stream(SAMPLE_RATE)
    push_times[:] = [
        time_call(stream.push, chunk) for chunk in audio.reshape(-1, CHUNK_SAMPLE_COUNT)
    ]
    stream.finish()


def encode_with_moshi(model: Any, audio: Samples) -> None:
    with torch.no_grad(), model.streaming(1):
        for frame in torch.from_numpy(audio).unfold(0, MOSHI_FRAME_LENGTH, MOSHI_FRAME_LENGTH):
            model.encode(frame[None, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--seconds", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    report = Report()
    audio = load_speech(options.speech, options.seconds, SAMPLE_RATE)
    push_times: dict[str, list[float]] = {name: [] for name in TARGETS}
    encoders = [
        partial(encode_live, Tokenizer.from_pretrained(name, device="cpu"), audio, push_times[name])
        for name in TARGETS
    ]
    moshi_audio = load_speech(options.speech, options.seconds, MOSHI_SAMPLE_RATE)
    moshi_encoder = partial(encode_with_moshi, load_moshi_mimi(), moshi_audio)
    configure_process()
    *times, moshi_seconds = time_interleaved(*encoders, moshi_encoder, runs=options.runs)
    for (name, target), seconds in zip(TARGETS.items(), times, strict=True):
        report.add_speedup(f"`{name}`: {options.seconds} s", seconds, moshi_seconds, "moshi")
        job = f"`{name}`: speed"
        if target is None:
            report.add_row(job, f"{options.seconds / seconds:.2f} times real time")
        else:
            report.check_at_least(job, options.seconds / seconds, target, "times real time")
        report.add_row(
            f"`{name}`: push, p99", f"{1000 * np.percentile(push_times[name], 99):.1f} ms"
        )
    report.finish()


if __name__ == "__main__":
    main()
