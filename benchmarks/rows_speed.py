"""Measures the CPU time and the memory of `TrainingRows` on a large corpus of random events.

python benchmarks/rows_speed.py [--clips 1000000]
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
from common import Report
from transformers import AutoTokenizer

from rubato_sdk import Events, Vocabulary
from rubato_sdk.corpus.settings import CorpusSettings, ShardHeader
from rubato_sdk.corpus.store import CorpusStore
from rubato_sdk.lm import Prompter, TrainingRows, extend
from rubato_sdk.lm.prompt_format import KINDS

TEXT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIPS_PER_SHARD = 5000
CLIPS_PER_RECORDING = 50
SENTENCE = "some sounds hurry past while others take their time and the quiet ones last longest"


def write_corpus(directory: str, vocabulary: Vocabulary, clip_count: int) -> None:
    """Write diarized clips of 2 to 10 s. The shards differ only in their ids and speakers."""
    settings = CorpusSettings(vocabulary, "uniform", "float32", columns={"offset": "float"})
    store = CorpusStore.create(directory, settings)
    rng = np.random.default_rng(0)
    rows = []
    clips = []
    for index, event_count in enumerate(rng.integers(20, 100, CLIPS_PER_SHARD)):
        codes = rng.integers(0, vocabulary.codec.codebook_size, (event_count, vocabulary.depth))
        clips.append(Events(np.full(event_count, 10), codes, vocabulary.codec))
        text = " ".join(rng.choice(SENTENCE.split(), event_count // 4))
        rows.append({"id": str(index), "text": text, "offset": index % CLIPS_PER_RECORDING * 10.0})
    store.write_shard("0", 0, rows, clips)
    table = store.read_table(store.locate_shard("0"))
    for start in range(0, clip_count, CLIPS_PER_SHARD):
        names = [f"{(start + index) // CLIPS_PER_RECORDING}.wav" for index in range(len(rows))]
        columns = {
            "id": [f"{name}@{row['offset']}+9.0" for name, row in zip(names, rows, strict=True)],
            "speaker": [f"{name}:SPEAKER_0{index % 2}" for index, name in enumerate(names)],
        }
        for name, values in columns.items():
            table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
        header = ShardHeader(position=start, correct_audio=True)
        store.write_table(store.locate_shard(str(start)), header, table, replace=True)


def get_peak_megabytes() -> float:
    """Return this process's peak RSS."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1_000_000, help="a multiple of 5,000")
    clip_count = parser.parse_args().clips
    report = Report()
    tokenizer = AutoTokenizer.from_pretrained(TEXT_TOKENIZER)
    vocabulary = extend(tokenizer, None, Vocabulary.from_pretrained(depth=2))
    prompter = Prompter(tokenizer, vocabulary)
    with tempfile.TemporaryDirectory() as directory:
        write_corpus(directory, replace(vocabulary, offset=0), clip_count)
        initial_megabytes = get_peak_megabytes()
        start = time.process_time()
        rows = TrainingRows(
            directory, prompter, context=2048, prompt_seconds=3, length_share=0.5, kinds=KINDS
        )
        batches = rows.batches(16_384)
        job = f"index {clip_count:,} clips as {sum(rows.example_counts.values()):,} examples"
        report.check_below(job, time.process_time() - start, clip_count * 2e-4, "CPU s")
        added_megabytes = round(get_peak_megabytes() - initial_megabytes)
        report.check_below("its peak memory", added_megabytes, 200 + clip_count // 1000, "MB")
        start = time.process_time()
        token_count = sum(
            len(rows[index]["input_ids"]) for batch in batches[:50] for index in batch
        )
        speed = token_count / (time.process_time() - start) / 1e6
        report.check_at_least("read shuffled batches", speed, 0.5, "million tokens a CPU second")
    report.finish()


if __name__ == "__main__":
    main()
