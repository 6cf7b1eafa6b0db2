"""Measures the bundled voice on a CPU, against Piper, which is not autoregressive.

python benchmarks/voice_speed.py
"""

import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import RUBATO_EXECUTABLE, Report, measure_command, time_call, time_interleaved

from rubato_sdk import configure_process
from rubato_sdk.training.tts.piper import Piper
from rubato_sdk.tts import SpeechEngine, Voice

SENTENCE = "The ferry leaves at 10:30, and the last train to the harbour arrives 5 minutes later."
STREAM_COUNT = 12
REQUESTS_PER_STREAM = 3
RANDOM = random.Random(0)


def build_text(sentence_count: int) -> str:
    """Return copies of `SENTENCE` whose spacing differs, so that no phonemes are cached."""
    template = SENTENCE.replace(" ", "{}")
    return " ".join(
        template.format(*RANDOM.choices([" ", "\t", " \t", "\t "], k=SENTENCE.count(" ")))
        for _ in range(sentence_count)
    )


def generate_first_chunk(voice: Voice, sentence_count: int) -> None:
    next(voice.stream(build_text(sentence_count)))


def speak_sentences(voice: Voice, sentence_count: int) -> None:
    voice.speak(build_text(sentence_count))


def play_requests(engine: SpeechEngine, client_index: int) -> tuple[list[float], int]:
    """Play requests one after another. Return their first-audio latencies and the underruns."""
    latencies = []
    underrun_count = 0
    time.sleep(client_index / STREAM_COUNT)
    for request_index in range(REQUESTS_PER_STREAM):
        start_time = time.perf_counter()
        deadline = None
        seed = client_index * REQUESTS_PER_STREAM + request_index
        with engine.open(build_text(1), seed=seed) as stream:
            for chunk in stream:
                now = time.perf_counter()
                if deadline is None:
                    latencies.append(now - start_time)
                    deadline = now
                underrun_count += now > deadline
                deadline = max(deadline, now) + len(chunk) / stream.sample_rate
        time.sleep(max(deadline - time.perf_counter(), 0))
    return latencies, underrun_count


def benchmark_engine(report: Report, voice: Voice) -> None:
    configure_process()
    with voice.create_engine(STREAM_COUNT) as engine, ThreadPoolExecutor(STREAM_COUNT) as executor:
        results = list(executor.map(partial(play_requests, engine), range(STREAM_COUNT)))
        idle_streams = [engine.open() for _ in range(STREAM_COUNT)]
        load = engine.load
    latencies = [1000 * latency for latencies, _ in results for latency in latencies]
    label = f"{len(idle_streams)} real-time streams"
    report.check_below(f"{label}: first audio, p95", np.quantile(latencies, 0.95), 150, "ms")
    report.check_at_most(f"{label}: underruns", sum(count for _, count in results), 0, "")
    report.check_below(f"{label}: estimated load", load, 0.8, "")


def run_piper_in_parallel(piper: Piper, sentence_count: int) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        list(executor.map(piper.synthesize_speech, [SENTENCE] * sentence_count))


def main() -> None:
    report = Report()
    voice = Voice.from_pretrained(device="cpu", dtype="auto")
    configure_process()
    piper = Piper()
    for sentence_count, label in ((1, "1 sentence"), (10, "10 sentences")):
        text = " ".join([SENTENCE] * sentence_count)
        audio_seconds = len(voice.speak(text)) / voice.sample_rate
        (latency,) = time_interleaved(partial(generate_first_chunk, voice, sentence_count), runs=9)
        report.check_below(f"first audio, {label}", 1000 * latency, 30, "ms")
        speed = audio_seconds / time_call(list, voice.stream(text))
        report.check_at_least(f"streamed speech, {label}", speed, 2, "x real time")
        times = time_interleaved(
            partial(speak_sentences, voice, sentence_count),
            partial(run_piper_in_parallel, piper, sentence_count),
            runs=3,
        )
        target = 1 if sentence_count == 10 else None
        report.add_speedup(f"offline, {label}", *times, "Piper, one sentence on each core", target)
    times = time_interleaved(
        partial(generate_first_chunk, voice, 1),
        partial(piper.synthesize_speech, SENTENCE),
        runs=3,
    )
    report.add_speedup("first audio", *times, "Piper, on one core")
    benchmark_engine(report, voice)
    with tempfile.TemporaryDirectory() as directory:
        elapsed_seconds, peak_gigabytes = measure_command(
            RUBATO_EXECUTABLE, "speak", SENTENCE, "-o", Path(directory, "out.wav")
        )
    report.add_row(
        "`rubato speak`, one sentence", f"{elapsed_seconds:.1f} s, {peak_gigabytes:.2f} GB"
    )
    report.finish()


if __name__ == "__main__":
    main()
