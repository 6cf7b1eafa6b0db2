"""Batched steps equal a forward pass over each whole sequence, as sequences join and leave."""

import numpy as np
import pytest
import torch
from helpers.stacked_lm import make_backbone

from rubato_sdk import InputError
from rubato_sdk.lm import kv_cache
from rubato_sdk.lm.context_length import get_context_length
from rubato_sdk.lm.duration_constraints import NO_LIMIT
from rubato_sdk.lm.step_batch import can_share_steps, create_step_batch


@pytest.mark.parametrize(
    ("model_type", "options", "is_shared"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"sliding_window": 4, "head_dim": 8}, True),
        ("gpt2", {}, True),
        ("bloom", {}, False),
        ("mamba", {"state_size": 4}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
@torch.no_grad()
def test_steps_match_whole_sequences(monkeypatch, model_type, options, is_shared):
    monkeypatch.setattr(kv_cache, "_MIN_FREE_COLUMNS", 2)
    model = make_backbone(model_type, **options)
    assert can_share_steps(model) == is_shared
    batch = create_step_batch(model)
    rng = np.random.default_rng(0)
    sequences = {}
    step_logits = {}

    def run_model(ids, **arguments):
        return model(ids, use_cache=True, **arguments).logits[:, -1]

    def remove_and_check(key):
        batch.remove_sequence(key)
        actual = torch.stack(step_logits.pop(key))
        expected = model(sequences.pop(key)[None], use_cache=False).logits[0, -len(actual) :]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

    for _ in range(40):
        keys = rng.permutation(6)[: rng.integers(1, 7)].tolist()
        inputs = {
            key: torch.from_numpy(
                rng.integers(2, 200, 1 if key in sequences else rng.integers(1, 20))
            )
            for key in keys
        }
        for key, logits in zip(keys, batch.run_step(inputs, run_model), strict=True):
            sequences[key] = torch.cat([sequences.get(key, inputs[key][:0]), inputs[key]])
            step_logits.setdefault(key, []).append(logits)
        if rng.random() < 0.3:
            remove_and_check(keys[0])
    for key in list(sequences):
        remove_and_check(key)


@torch.no_grad()
def test_non_finite_state_does_not_reach_a_later_sequence():
    model = make_backbone()
    model.get_input_embeddings().weight[9] = torch.nan
    batch = create_step_batch(model)

    def run_step(**inputs):
        tensors = {key: torch.tensor(ids) for key, ids in inputs.items()}
        return batch.run_step(tensors, lambda ids, **options: model(ids, **options).logits[:, -1])

    run_step(long=[3] * 8, corrupt=[9] * 8)
    assert run_step(long=[3], corrupt=[9]).isfinite().all(1).tolist() == [True, False]
    batch.remove_sequence("corrupt")
    run_step(short=[4])
    assert run_step(long=[3], short=[4]).isfinite().all()


def test_model_without_a_transformers_cache_is_refused():
    with pytest.raises(InputError, match="RwkvForCausalLM does not use"):
        create_step_batch(make_backbone("rwkv"))


def test_gradient_checkpointing_is_refused_in_training_mode():
    model = make_backbone().train()
    model.activation_checkpointing_enable()
    with pytest.raises(InputError, match=r"model\.eval"):
        create_step_batch(model)


def test_context_length():
    assert get_context_length(make_backbone("gpt2", n_positions=77).config) == 77
    assert get_context_length(make_backbone("bloom").config) == NO_LIMIT
