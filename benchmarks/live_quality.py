"""The quality of the live encoder at its default latency, beside offline encoding.

python benchmarks/live_quality.py ENGLISH [--codec NAME] [--latency SECONDS] [--trim] [--cache FILE]

A run resumes from its cache, so delete that after a change to the encoder.
"""

import argparse
import shelve
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

from common import Report

from rubato_sdk import Detokenizer, Events, Tokenizer, configure_process
from rubato_sdk.arrays import Samples
from rubato_sdk.cli.console import show_progress, silence_transformers
from rubato_sdk.evaluation import Evaluator, compare_scores, summarize
from rubato_sdk.sources.discovery import read_source
from rubato_sdk.spec import DEFAULT_CODEC
from rubato_sdk.streaming.encode_stream import DEFAULT_LATENCY

MAX_PESQ_LOSS = 0.1
MAX_ERROR_INCREASE = 1


class LiveTokenizer:
    """The part of `Tokenizer` that `Evaluator` uses, with a live stream behind `encode`."""

    def __init__(self, tokenizer: Tokenizer, latency: float) -> None:
        self.vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self._latency = latency

    def encode(self, samples: Samples, sample_rate: int) -> Events:
        stream = self._tokenizer.stream(sample_rate, latency=self._latency)
        return stream.push(samples) + stream.finish()  # any chunk sizes give these events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path)
    parser.add_argument("--codec", default=DEFAULT_CODEC)
    parser.add_argument("--latency", type=float, default=DEFAULT_LATENCY)
    parser.add_argument("--trim", action="store_true", help="remove leading and trailing silence")
    parser.add_argument("--limit", type=int, help="use only the first clips")
    parser.add_argument("--cache", type=Path, help="a file that keeps scores between runs")
    options = parser.parse_args()
    configure_process()
    silence_transformers("eval")
    report = Report()
    clips = list(islice(read_source(options.english), options.limit))
    tokenizer = Tokenizer.from_pretrained(options.codec)
    detokenizer = Detokenizer.from_pretrained(options.codec, dtype="float32")
    evaluator = Evaluator(trim=options.trim)
    encoders = {"offline": tokenizer, "live": LiveTokenizer(tokenizer, options.latency)}
    scores = {name: [] for name in encoders}
    with (
        shelve.open(options.cache) if options.cache else nullcontext({}) as cache,
        show_progress("scoring", len(clips), "clips") as advance_progress,
    ):
        for clip in clips:
            for name, encoder in encoders.items():
                key = repr((name, options.codec, options.latency, options.trim, clip.path, clip.id))
                if key not in cache:
                    (cache[key],) = evaluator.score([clip], encoder, detokenizer)
                scores[name].append(cache[key])
            advance_progress(1)

    rows = []
    comparison = compare_scores(scores["live"], scores["offline"])
    results = {name: summarize(scores[name], tokenizer.budget)[0] for name in encoders}
    for name, result in (results | {"live minus offline": comparison}).items():
        rows.append(
            {
                "encoding": name,
                "PESQ": f"{result.pesq:.2f}",
                "STOI": f"{result.stoi:.3f}",
                "dWER %": f"{result.error_percent:.1f}",
            }
        )
    report.add_table("scores", rows)
    report.check_at_most("PESQ loss", -comparison.pesq.mean, MAX_PESQ_LOSS, "", in_docs=False)
    report.check_at_most(
        "dWER increase", comparison.error_percent.mean, MAX_ERROR_INCREASE, "points", in_docs=False
    )
    report.finish()


if __name__ == "__main__":
    main()
