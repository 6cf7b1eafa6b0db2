"""Measures a codec's decoded pauses, and the effects of batching and reduced precision.

python benchmarks/mimi_behaviour.py SPEECH [--codec NAME]
"""

import argparse
from itertools import islice, product
from pathlib import Path

import numpy as np
from common import Report
from pesq import pesq

from rubato_sdk import Detokenizer, Events, Tokenizer, configure_process
from rubato_sdk.audio.resampling import resample_audio
from rubato_sdk.evaluation.audio_metrics import SAMPLE_RATE
from rubato_sdk.evaluation.comparison import bootstrap_ratio
from rubato_sdk.sources.clip import Clip
from rubato_sdk.sources.discovery import read_source
from rubato_sdk.sources.loader import read_clip
from rubato_sdk.spec import DEFAULT_CODEC

MAX_CLIP_COUNT = 100
STABILITY_CLIP_COUNT = 32
LONG_PAUSE_SECONDS = 0.4
QUIET_THRESHOLD_DB = 15


def report_pauses(report: Report, codec: str, clips: list[Clip], clip_events: list[Events]) -> None:
    detokenizer = Detokenizer.from_pretrained(codec)
    hop_length = detokenizer.vocabulary.codec.output_hop
    autocorrelations = []
    relative_levels = []
    for clip, events in zip(clips, clip_events, strict=True):
        original, sample_rate = read_clip(clip)
        for start, end in (events.timestamps[events.pauses()] * sample_rate).astype(int):
            relative_levels.append(original[start:end].std() / original.std())
        long_pauses = events.timestamps[events.pauses(LONG_PAUSE_SECONDS)]
        if not len(long_pauses):
            continue
        decoded = detokenizer.decode(events)
        for start, end in np.rint(long_pauses * detokenizer.sample_rate).astype(int):
            pause = decoded[start + hop_length : end - hop_length]
            autocorrelations.append(np.corrcoef(pause[hop_length:], pause[:-hop_length])[0, 1])
    quiet_fraction = np.mean(np.array(relative_levels) < 10 ** (-QUIET_THRESHOLD_DB / 20))
    report.add_row(
        f"autocorrelation at a lag of one frame, in {len(autocorrelations)} decoded pauses of "
        f"{LONG_PAUSE_SECONDS} s or more",
        f"mean {np.mean(autocorrelations):.2f}, "
        f"90th percentile {np.percentile(autocorrelations, 90):.2f}",
    )
    report.add_row(
        f"events in `events.pauses()` that are {QUIET_THRESHOLD_DB} dB or more below their clip",
        f"{quiet_fraction:.0%} of {len(relative_levels)}",
    )


def report_stability(report: Report, codec: str, clips: list[Clip], expected: list[Events]) -> None:
    paths = [clip.path for clip in clips]
    rows = []
    for dtype, batch_size in product(("float32", "bfloat16"), (1, 2, 16)):
        tokenizer = Tokenizer.from_pretrained(codec, dtype=dtype)
        moved_masks = []
        changed_masks = []
        for actual, reference in zip(
            tokenizer.encode_batch(paths, batch_size=batch_size), expected, strict=True
        ):
            moved_masks.append(~np.isin(actual.durations.cumsum(), reference.durations.cumsum()))
            changed_masks.append(actual.codes != reference.codes)
        rows.append(
            {
                "dtype": dtype,
                "batch": str(batch_size),
                "boundaries moved %": f"{100 * np.concatenate(moved_masks).mean():.2f}",
                "codes changed %": f"{100 * np.concatenate(changed_masks).mean():.2f}",
            }
        )
    report.add_table("stability", rows)


def report_decoding(
    report: Report, codec: str, clips: list[Clip], clip_events: list[Events]
) -> None:
    originals = [resample_audio(*read_clip(clip), SAMPLE_RATE) for clip in clips]

    def decode_and_score(dtype: str) -> tuple[np.ndarray, np.ndarray]:
        detokenizer = Detokenizer.from_pretrained(codec, dtype=dtype, device="cpu")
        audios = [detokenizer.decode(events, sample_rate=SAMPLE_RATE) for events in clip_events]
        scores = [
            pesq(SAMPLE_RATE, original, audio[: len(original)], "wb")
            for original, audio in zip(originals, audios, strict=True)
        ]
        return np.concatenate(audios), np.array(scores)

    expected, expected_scores = decode_and_score("float32")
    rows = []
    for dtype in ("bfloat16", "int8"):
        actual, scores = decode_and_score(dtype)
        difference = bootstrap_ratio([(change, 1) for change in scores - expected_scores])
        snr = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))
        rows.append(
            {"dtype": dtype, "PESQ minus float32's": f"{difference:.3f}", "SNR, dB": f"{snr:.0f}"}
        )
        report.check_below(f"{dtype}: PESQ lost", -difference.mean, 0.02, "", in_docs=False)
    report.add_table("decoding", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--codec", default=DEFAULT_CODEC)
    parser.add_argument("--decoding-only", action="store_true")
    options = parser.parse_args()
    configure_process()
    report = Report()
    clips = list(islice(read_source(options.speech), MAX_CLIP_COUNT))
    tokenizer = Tokenizer.from_pretrained(options.codec)
    clip_events = tokenizer.encode_batch([clip.path for clip in clips], batch_size=1)
    report_decoding(report, options.codec, clips, clip_events)
    if options.decoding_only:
        report.finish()
    report_pauses(report, options.codec, clips, clip_events)
    report_stability(
        report, options.codec, clips[:STABILITY_CLIP_COUNT], clip_events[:STABILITY_CLIP_COUNT]
    )
    report.finish()


if __name__ == "__main__":
    main()
