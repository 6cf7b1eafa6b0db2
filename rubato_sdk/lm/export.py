"""Writes examples as a Hugging Face `datasets.Dataset`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.io.files import PathLike, open_atomic_path

with require_extra("trl"):
    import datasets
    import pyarrow as pa

_IDS_PER_RECORD_BATCH = 1 << 20
_COLUMN_NAMES = ("input_ids", "labels")


def build_dataset(examples: Iterable[tuple[IntArray, IntArray]], path: PathLike | None) -> Any:
    """Return a dataset with a row for each of `examples`, which are its ids and its labels.

    Args:
        examples: At least one. The arrays are `[length]` or `[length, tokens_per_event]`.
        path: The Arrow file that the dataset is written to and mapped from, or None for memory.

    Raises:
        InputError: If `path` does not end in `.arrow`.
    """
    record_batches = _iterate_record_batches(examples)
    if path is None:
        return datasets.Dataset(pa.Table.from_batches(list(record_batches)))
    if Path(path).suffix != ".arrow":
        raise InputError(f"`path` must end in .arrow; got {path}")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    first_batch = next(record_batches)
    with (
        open_atomic_path(Path(path)) as temporary_path,
        pa.OSFile(os.fspath(temporary_path), "wb") as file,
        pa.ipc.new_stream(file, first_batch.schema) as writer,
    ):
        writer.write_batch(first_batch)
        for record_batch in record_batches:
            writer.write_batch(record_batch)
    return datasets.Dataset.from_file(os.fspath(path))


def _iterate_record_batches(examples: Iterable[tuple[IntArray, IntArray]]) -> Iterator[Any]:
    pending_examples = []
    id_count = 0
    for example in examples:
        pending_examples.append(example)
        id_count += example[0].size
        if id_count >= _IDS_PER_RECORD_BATCH:
            yield _make_record_batch(pending_examples)
            pending_examples = []
            id_count = 0
    if pending_examples:
        yield _make_record_batch(pending_examples)


def _make_record_batch(examples: list[tuple[IntArray, IntArray]]) -> Any:
    offsets = pa.array(np.cumsum([0, *(len(ids) for ids, _ in examples)]), pa.int32())
    columns = []
    for arrays in zip(*examples, strict=True):
        array = np.concatenate(arrays).astype(np.int32)
        values = pa.array(array.ravel())
        if array.ndim == 2:
            values = pa.FixedSizeListArray.from_arrays(values, array.shape[1])
        columns.append(pa.ListArray.from_arrays(offsets, values))
    return pa.record_batch(columns, names=_COLUMN_NAMES)
