"""A batch's device-to-host reads do not grow with its size."""

import numpy as np
import pytest
import torch
from helpers.operator_counts import DeviceSimulator, HostReadCounter
from helpers.support import make_speech

from rubato_sdk import Detokenizer, Tokenizer, Vocabulary
from rubato_sdk.placement import PLACEMENTS
from rubato_sdk.runtime.device import Runtime

BATCH_SIZES = (2, 5, 16)


def make_clips(count):
    """Clips of different lengths, of which the first is the longest, each with a pause."""
    clips = [make_speech(3 - 0.13 * seed, seed=seed) for seed in range(count)]
    for clip in clips:
        clip[4000:16_000] *= 0.001
    return clips


def count_reads(function, *arguments, **options):
    with HostReadCounter() as counter:
        function(*arguments, **options)
    return counter.counts.total()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_encode_batch_reads_are_constant_in_batch_size(codec_source, placement):
    tokenizer = Tokenizer.from_pretrained(codec_source, placement=placement)
    tokenizer.encode(make_speech(1), 24_000)  # fills the caches of constants
    counts = [
        count_reads(tokenizer.encode_batch, make_clips(batch_size), 24_000, batch_size=batch_size)
        for batch_size in BATCH_SIZES
    ]
    assert 1 <= counts[0] <= 4
    assert counts == [counts[0]] * len(BATCH_SIZES)


def test_decode_batch_reads_are_constant_in_batch_size(codec_source):
    utterances = Tokenizer.from_pretrained(codec_source).encode_batch(make_clips(16), 24_000)
    detokenizer = Detokenizer.from_pretrained(codec_source)
    counts = [
        count_reads(detokenizer.decode_batch, utterances[:batch_size]) for batch_size in BATCH_SIZES
    ]
    assert 1 <= counts[0] <= 10
    assert counts == [counts[0]] * len(BATCH_SIZES)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_encode_batch_makes_one_upload_and_one_download(codec_source, placement):
    # Meta tensors have no data, so any other read, or a tensor left on the host, would raise.
    runtime = Runtime(torch.device("meta"), torch.bfloat16)
    tokenizer = Tokenizer(Vocabulary.from_pretrained(codec_source), placement, runtime)
    clips = [np.ones(sample_count, np.float32) for sample_count in (9000, 700, 4000)]
    for _ in range(2):  # the first batch also uploads constants
        with DeviceSimulator() as simulator:
            tokenizer.encode_batch(clips, 24_000, batch_size=3)
    assert simulator.transfers == ["meta", "cpu"]
