"""Counts the operator launches and host reads that a GPU would wait for. It needs no GPU.

python benchmarks/launch_counts.py [--operators]

The full-size models run on the meta device in bfloat16, through the GPU's code paths.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import Report
from helpers.operator_counts import DeviceSimulator
from helpers.seeded_rubato import make_full_rubato
from load_generator import make_natural_events

from rubato_sdk import Detokenizer, Events, Tokenizer, Vocabulary
from rubato_sdk.runtime.device import Runtime

BATCH_SIZE = 16
CLIP_SECONDS = 10
RUNTIME = Runtime(torch.device("meta"), torch.bfloat16)


def count_work(job: Callable[[], object]) -> DeviceSimulator:
    for _ in range(2):  # the first call also uploads constants and allocates state
        with DeviceSimulator() as simulator:
            job()
    return simulator


def build_jobs(source: str, include_batches: bool) -> dict[str, Callable[[], object]]:
    vocabulary = Vocabulary.from_pretrained(source)
    detokenizer = Detokenizer(vocabulary, RUNTIME, graphs=True)
    codec = detokenizer.vocabulary.codec
    event = Events([round(codec.grid / vocabulary.rate)], [[0] * vocabulary.depth], codec)
    jobs = {"streamed event": partial(detokenizer.stream().push, event)}
    if include_batches:
        tokenizer = Tokenizer(vocabulary, codec.default_placement, RUNTIME)
        clips = [np.ones(CLIP_SECONDS * tokenizer.sample_rate, np.float32)] * BATCH_SIZE
        utterances = [make_natural_events(codec, CLIP_SECONDS, seed) for seed in range(BATCH_SIZE)]
        jobs["encode a batch"] = partial(
            tokenizer.encode_batch, clips, tokenizer.sample_rate, batch_size=BATCH_SIZE
        )
        jobs["decode a batch"] = partial(
            detokenizer.decode_batch, utterances, batch_size=BATCH_SIZE
        )
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", action="store_true", help="list each job's operators")
    parser.add_argument("--streams-only", action="store_true")
    parser.add_argument("--rubato", type=Path, help="a checkpoint (default: seeded weights)")
    options = parser.parse_args()
    report = Report()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        rubato_directory = options.rubato or make_full_rubato(Path(directory))
        for source in ("mimi-warp", "mimi", f"rubato:{rubato_directory}"):
            for name, job in build_jobs(source, not options.streams_only).items():
                simulator = count_work(job)
                rows.append(
                    {
                        "job": f"`{source.partition(':')[0]}`: {name}",
                        "launches": str(simulator.launches.total()),
                        "uploads": str(simulator.transfers.count("meta")),
                        "host reads": str(simulator.transfers.count("cpu")),
                    }
                )
                if options.operators:
                    print(rows[-1]["job"], dict(simulator.launches.most_common()))
    report.add_table("counts", rows)
    report.finish()


if __name__ == "__main__":
    main()
