"""Sampling with one random generator for each sequence."""

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rubato_sdk.lm.sampling import (
    SamplingSettings,
    draw_quantiles,
    sample_categorical,
    sample_tokens,
)

CPU = torch.device("cpu")


def test_sample_categorical_matches_probabilities():
    probabilities = torch.tensor([0, 0.2, 0, 0.7, 0.1, 0])
    quantiles = draw_quantiles([np.random.default_rng(0)], 20_000, CPU)[0]
    samples = sample_categorical(probabilities.log().expand(20_000, -1), quantiles)
    frequencies = samples.bincount(minlength=6) / 20_000
    assert frequencies.tolist() == pytest.approx(probabilities.tolist(), rel=0.05)


def test_quantiles_do_not_depend_on_the_batch():
    batched = draw_quantiles([np.random.default_rng(seed) for seed in range(3)], 5, CPU)
    assert torch.equal(batched[2:], draw_quantiles([np.random.default_rng(2)], 5, CPU))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.8), (4, 0.5), (1, 1.0)])
def test_sample_tokens_matches_transformers_warpers(top_k, top_p):
    logits = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.9, 1.6]])
    expected = TemperatureLogitsWarper(0.7)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 6)(None, expected))
    settings = SamplingSettings(temperature=0.7, top_k=top_k, top_p=top_p)
    samples = sample_tokens(logits.expand(2000, -1), torch.arange(1, 2001) / 2000, settings)
    frequencies = samples.bincount(minlength=6) / 2000
    assert frequencies.tolist() == pytest.approx(expected[0].softmax(0).tolist(), abs=1e-3)
