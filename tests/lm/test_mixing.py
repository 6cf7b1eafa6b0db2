"""Mixing kinds by weight."""

from collections import Counter

import numpy as np
import pytest
from helpers.lm_corpus import format_examples, write_numbered_corpus

from rubato_sdk.lm import TrainingRows
from rubato_sdk.lm.mixing import round_counts


def test_counts_follow_the_weights_and_the_largest_kind_is_complete(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{}] * 12)
    conversations = [[{"role": "assistant", "content": text}] for text in "ab"]
    kinds = {"tts": 4, "transcription": 1, "dialogue": 2}
    datasets = [
        TrainingRows(
            tmp_path, chat_prompter, context=99, kinds=kinds, conversations=conversations, seed=seed
        )
        for seed in (0, 0, 1)
    ]
    first, repeated, other = (format_examples(dataset, chat_prompter) for dataset in datasets)
    assert datasets[0].example_counts == {"tts": 12, "transcription": 3, "dialogue": 6}
    label_counts = Counter(label for _, label in first)
    assert [label_counts[f"({number})}}"] for number in range(12)] == [1] * 12
    assert label_counts["a</turn>"] == label_counts["b</turn>"] == 3
    assert first == repeated != other


@pytest.mark.parametrize("seed", range(20))
def test_rounded_counts_keep_their_sum_and_are_within_one(seed):
    rng = np.random.default_rng(seed)
    expected = rng.choice([0.001, 0.1, 1 / 3, 1, 2.5, 7], rng.integers(1, 200))
    counts = round_counts(expected, rng)
    assert np.abs(counts - expected).max() < 1
    assert -1e-5 < counts.sum() - expected.sum() < 1
