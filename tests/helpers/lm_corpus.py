"""The corpora that the language model tests share, and readers of their examples."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import soundfile

from helpers.corpora import make_source
from rubato_sdk import Events
from rubato_sdk.corpus import tokenize
from rubato_sdk.corpus.schema import ColumnTypeInferrer
from rubato_sdk.corpus.settings import CorpusSettings
from rubato_sdk.corpus.store import CorpusStore


def make_speaker_corpus(directory, codec):
    """Tokenize clips `c0` to `c17`: 8 of speaker a, 7 of b, 1 of a third, and 2 with no speaker."""
    source = directory / "source"
    for first_index, count, speaker in ((0, 8, "a"), (8, 7, "b"), (15, 1, "c"), (16, 2, None)):
        make_source(source, count, first_index, speaker=speaker)
    soundfile.write(source / "clip 4.é.wav", np.zeros(16_000), 8000)  # identical events
    tokenize(source, directory / "corpus", codec, unit_seconds=4)
    return directory / "corpus"


def make_numbered_events(vocabulary, number, event_count=2):
    """Return events at depth 2 whose first code is `number`, and whose second counts from 0."""
    codes = [[number, index] for index in range(event_count)]
    return Events([vocabulary.codec.fixed_duration or 8] * event_count, codes, vocabulary.codec)


def write_numbered_corpus(directory, vocabulary, records, first=0):
    """Write a corpus whose clip `n` has `make_numbered_events(n)`, the id `cn` and the text `tn`.

    A record has columns, and optionally `id`, `event_count` and its shard's `origin`.
    """
    all_columns = [
        {"text": f"t{number}"}
        | {
            key: value
            for key, value in record.items()
            if key not in ("id", "event_count", "origin")
        }
        for number, record in enumerate(records, first)
    ]
    inferrer = ColumnTypeInferrer()
    for columns in all_columns:
        inferrer.add_values(columns)
    settings = CorpusSettings(
        replace(vocabulary, offset=0), "uniform", "float32", columns=inferrer.get_types()
    )
    store = CorpusStore.create(str(directory), settings)
    for number, (record, columns) in enumerate(zip(records, all_columns, strict=True), first):
        cells = {"id": record.get("id", f"c{number}"), "num_samples": 8000, "sample_rate": 8000}
        store.write_shard(
            f"{number:06}",
            number,
            [store.column_mapper.to_cells(columns) | cells],
            [make_numbered_events(vocabulary, number, record.get("event_count", 2))],
            origin=record.get("origin"),
        )
    return directory


def iterate_examples(dataset):
    """Yield the ids and the labels of each example in `dataset`."""
    for sequence in dataset:
        starts = (sequence["position_ids"] == 0).nonzero()[:, 0].tolist()
        for start, end in pairwise([*starts, len(sequence["input_ids"])]):
            assert sequence["position_ids"][start:end].tolist() == list(range(end - start))
            yield sequence["input_ids"][start:end], sequence["labels"][start:end]


def format_ids(prompter, ids):
    """Decode flat `ids`, with `(3)` for the speech of clip 3 and `{` and `}` for the markers."""
    text = prompter.text_tokenizer.decode(ids)
    event_pattern = r"(?:<\|d\d+\|>)?<\|c0:%s\|><\|c1:%s\|>"
    clip_pattern = (
        event_pattern % (r"(\d+)", 0) + "(?:" + event_pattern % (r"\1", r"[1-9]\d*") + ")*"
    )
    text = re.sub(clip_pattern, r"(\1)", text)
    return text.replace("<|speech:start|>", "{").replace("<|speech:end|>", "}")


def format_examples(dataset, prompter):
    """Return each flat example, sorted, as the `format_ids` of its ids and of its labels."""
    return sorted(
        (format_ids(prompter, ids), format_ids(prompter, labels[labels != -100]))
        for ids, labels in iterate_examples(dataset)
    )
