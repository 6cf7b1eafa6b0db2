"""One stage of `gpu.py`: python benchmarks/gpu_stages.py STAGE MODELS_DIRECTORY DEVICE [--tiny]"""

import argparse
import shutil
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import Report, load_moshi_mimi, time_call, time_interleaved
from helpers.seeded_rfwave import make_rfwave
from helpers.seeded_rubato import make_full_rubato, make_tiny_rubato
from helpers.support import make_speech, make_tiny_mimi
from load_generator import make_natural_events, run_load

from rubato_sdk import Detokenizer, Tokenizer, Vocoder, configure_process
from rubato_sdk.audio.writing import write_audio

CLIP_SECONDS = 10
REAL_TIME = "x real time"


class GpuStages:
    """Each `run_STAGE` method is one stage."""

    def __init__(self, models_directory: Path, device: str, is_tiny: bool) -> None:
        self.report = Report()
        self._directory = models_directory
        self._device = device
        self._is_tiny = is_tiny
        self._batch_size = 2 if is_tiny else 64
        self._sources = {
            "mimi-warp": f"mimi-warp:{models_directory / 'mimi'}",
            "mimi": f"mimi:{models_directory / 'mimi'}",
            "rubato": f"rubato:{models_directory / 'rubato'}",
        }

    def run_prepare(self) -> None:
        make_tiny_mimi(self._directory / "mimi", full_size=not self._is_tiny)
        make_rfwave(self._directory / "rfwave", "tiny_time" if self._is_tiny else "libritts-24k")
        if self._is_tiny:
            make_tiny_rubato(self._directory / "rubato")
        else:
            make_full_rubato(self._directory / "rubato", offline=True)
        if self._device != "cpu":
            self.report.add_row("device", torch.cuda.get_device_name())

    def run_mimi(self) -> None:
        """Batches of both event codecs, beside transformers' Mimi in the same dtype."""
        from transformers import MimiModel

        batch = torch.tensor(np.stack(self._make_clips(24_000)))[:, None]
        for dtype in ("bfloat16", "float32"):
            peer = MimiModel.from_pretrained(self._directory / "mimi", dtype=getattr(torch, dtype))
            peer.to(self._device)

            def encode_with_peer(peer: MimiModel = peer) -> torch.Tensor:
                audio = batch.to(self._device, peer.dtype)
                return peer.encode(audio, num_quantizers=8).audio_codes.cpu()

            def decode_with_peer(codes: torch.Tensor, peer: MimiModel = peer) -> torch.Tensor:
                return peer.decode(codes.to(self._device)).audio_values.float().cpu()

            peer_jobs = encode_with_peer, partial(decode_with_peer, encode_with_peer())
            peer_times = time_interleaved(*peer_jobs, runs=3)
            for codec in ("mimi-warp", "mimi"):
                times = time_interleaved(*self._make_batch_jobs(codec, dtype), runs=3)
                for name, seconds, peer_seconds in zip(
                    ("encode", "decode"), times, peer_times, strict=True
                ):
                    job = f"{codec} {name}, {dtype}"
                    self.report.add_speedup(job, seconds, peer_seconds, "transformers", 3)
                    self._check_speed(job, seconds, 10_000 if dtype == "bfloat16" else 0)

    def run_rubato(self) -> None:
        times = time_interleaved(*self._make_batch_jobs("rubato", "bfloat16"), runs=3)
        self._check_speed("rubato encode, bfloat16", times[0], 1500)
        self._check_speed("rubato decode, bfloat16", times[1], 4000)

    def run_stream(self) -> None:
        """The time of one streamed event, beside that of one of moshi's frames."""
        for codec in self._sources:
            for graphs in (True, False):
                detokenizer = self._load_detokenizer(codec, "bfloat16", graphs=graphs)
                events = make_natural_events(detokenizer.vocabulary.codec, self._batch_size / 4, 0)
                ids = detokenizer.vocabulary.to_ids(events, layout="stacked")
                for _ in range(2):  # the second stream reuses the first one's graphs
                    stream = detokenizer.stream()
                    times = 1000 * np.array([time_call(stream.push, event) for event in ids])
                    stream.finish()
                p99 = np.percentile(times, 99)
                job = f"{codec}: streamed event, graphs={graphs} (p99 {p99:.1f} ms)"
                self.report.check_below(job, times.mean(), 1.5 if graphs else np.inf, "ms")
        peer = load_moshi_mimi().to(self._device)
        codes = torch.randint(2048, (1, 8, 1))
        with peer.streaming(1):
            (seconds,) = time_interleaved(
                lambda: peer.decode(codes.to(self._device)).cpu(), runs=20
            )
        self.report.add_row("moshi: streamed frame", f"{1000 * seconds:.2f} ms")

    def run_pool(self) -> None:
        for codec, counts in (("mimi-warp", (256, 1000)), ("rubato", (32, 256))):
            counts = (2,) if self._is_tiny else counts
            detokenizer = self._load_detokenizer(codec, "bfloat16")
            vocabulary = detokenizer.vocabulary
            start = time.perf_counter()
            with detokenizer.pool(max(counts)) as pool:
                self.report.add_row(f"{codec}: warm-up", f"{time.perf_counter() - start:.1f} s")
                for count in counts:
                    clips = [
                        make_natural_events(vocabulary.codec, 7, seed) for seed in range(count)
                    ]
                    result = run_load(pool, vocabulary, clips)
                    job = f"{codec}: {count} streams (first audio {result.format_first_audio()})"
                    self.report.check_below(job, result.underrun_count, 1, "underruns")

    def run_vocoder(self) -> None:
        reduced, exact = (
            Vocoder.from_pretrained(self._directory / "rfwave", device=self._device, dtype=dtype)
            for dtype in ("bfloat16", "float32")
        )
        mel = exact.mel(make_speech(CLIP_SECONDS, exact.sample_rate), exact.sample_rate)
        expected = exact.decode_mel(mel)
        error = np.linalg.norm(reduced.decode_mel(mel) - expected) / np.linalg.norm(expected)
        self.report.add_row("RFWave: bfloat16's error", f"{20 * np.log10(error):.0f} dB")
        (seconds,) = time_interleaved(
            partial(reduced.decode_mel, np.stack([mel] * self._batch_size)), runs=2
        )
        self._check_speed("RFWave, 10 steps, bfloat16", seconds, 600)

    def run_corpus(self) -> None:
        from rubato_sdk.corpus import tokenize

        source = self._directory / "clips"
        source.mkdir()
        write_audio(source / "0.flac", make_speech(CLIP_SECONDS, 16_000), 16_000)
        clip_count = self._batch_size**2
        for index in range(1, clip_count):
            shutil.copy(source / "0.flac", source / f"{index}.flac")
        options = {"device": self._device, "dtype": "bfloat16"}
        run = partial(tokenize, source, self._directory / "corpus", self._sources["mimi-warp"])
        speed = clip_count * CLIP_SECONDS / time_call(partial(run, **options))
        self.report.check_at_least("tokenize, with model loading", speed, 3000, REAL_TIME)

    def run_compile(self) -> None:
        """Mimi's decoder with and without `compile=True`."""
        codec = self._load_detokenizer("mimi-warp", "bfloat16").vocabulary.codec
        clips = [make_natural_events(codec, CLIP_SECONDS, seed) for seed in range(self._batch_size)]
        jobs = [
            partial(
                self._load_detokenizer("mimi-warp", "bfloat16", compile=flag).decode_batch, clips
            )
            for flag in (True, False)
        ]
        self.report.add_row("compilation", f"{time_call(jobs[0]):.0f} s")
        self.report.add_speedup("compiled decode", *time_interleaved(*jobs, runs=3), "eager")

    def run_profile(self) -> None:
        for codec in ("mimi-warp", "rubato"):
            encode, decode = self._make_batch_jobs(codec, "bfloat16")
            self._print_profile(f"{codec} encode", encode)
            self._print_profile(f"{codec} decode", decode)

    def _print_profile(self, title: str, job: Callable[[], object]) -> None:
        job()
        with torch.profiler.profile() as profile:
            elapsed = time_call(job)
        operators = profile.key_averages()
        device_seconds = sum(
            operator.self_device_time_total for operator in operators if "::" in operator.key
        )
        print(f"{title}: {1000 * elapsed:.0f} ms, {device_seconds / 1000:.0f} ms in kernels")
        for operator in sorted(operators, key=lambda item: -item.self_device_time_total)[:12]:
            milliseconds = operator.self_device_time_total / 1000
            print(f"  {milliseconds:7.1f} ms {operator.count:6} calls  {operator.key[:70]}")

    def _make_clips(self, sample_rate: int) -> list[np.ndarray]:
        clip = make_speech(CLIP_SECONDS, sample_rate)
        return [np.roll(clip, 999 * index) for index in range(self._batch_size)]

    def _load_detokenizer(self, codec: str, dtype: str, **options: bool) -> Detokenizer:
        source = self._sources[codec]
        return Detokenizer.from_pretrained(source, device=self._device, dtype=dtype, **options)

    def _make_batch_jobs(self, codec: str, dtype: str) -> list[Callable[[], object]]:
        """Return functions that encode, and decode, one batch from host memory to host memory."""
        tokenizer = Tokenizer.from_pretrained(
            self._sources[codec], device=self._device, dtype=dtype
        )
        clips = self._make_clips(tokenizer.sample_rate)
        encode = partial(tokenizer.encode_batch, clips, tokenizer.sample_rate, batch_size=32)
        decode_batch = self._load_detokenizer(codec, dtype).decode_batch
        return [encode, partial(decode_batch, encode(), batch_size=32)]

    def _check_speed(self, job: str, seconds: float, target: float) -> None:
        self.report.check_at_least(
            job, self._batch_size * CLIP_SECONDS / seconds, target, REAL_TIME
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("models_directory", type=Path)
    parser.add_argument("device")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    configure_process()
    warnings.filterwarnings("error", "a CUDA graph")
    stages = GpuStages(options.models_directory, options.device, options.tiny)
    with torch.no_grad():
        getattr(stages, f"run_{options.stage}")()
    stages.report.finish()


if __name__ == "__main__":
    main()
