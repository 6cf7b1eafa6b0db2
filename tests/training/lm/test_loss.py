"""`FlatLoss`, checked against the loss that transformers computes from all the logits."""

import pytest
import torch
import transformers
from helpers.small_lm import TEXT_VOCAB_SIZE, make_byte_tokenizer

from rubato_sdk import Vocabulary
from rubato_sdk.lm import extend
from rubato_sdk.training.lm.loss import FlatLoss


def make_case(codec, length, model_type="phi", **options):
    """Return a model, its loss function, and a batch of text, tags, markers and speech."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=TEXT_VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.3,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokenizer = make_byte_tokenizer()
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(codec, depth=2))
    extend(tokenizer, model, vocabulary, ["<late>"])
    ids = torch.randint(200, len(tokenizer), (2, length))
    ids[0, 1:5] = torch.tensor([0, 1, 2, vocabulary.size]) + vocabulary.offset
    labels = ids.clone()
    labels[1, :3] = labels[1, -2:] = -100
    return model, FlatLoss(model, vocabulary), {"input_ids": ids, "labels": labels}


def compute_gradient(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("codec", "model_type", "options"),
    [
        ("mimi", "phi", {}),
        ("mimi-fixed", "llama", {"tie_word_embeddings": True}),
        ("mimi", "gemma2", {"final_logit_softcapping": 2.0}),
        ("mimi", "granite", {"logits_scaling": 8.0}),
    ],
)
def test_small_batch_has_the_exact_loss_and_gradient(
    tiny_mimi, codec, model_type, options, is_training
):
    model, compute_loss, batch = make_case(f"{codec}:{tiny_mimi}", 16, model_type, **options)
    model.train(is_training)
    actual = compute_loss(**batch)
    expected = model(**batch).loss
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradient(model, actual), compute_gradient(model, expected))


def test_large_batch_has_an_exact_validation_loss_and_an_unbiased_training_loss(tiny_mimi):
    model, compute_loss, batch = make_case(tiny_mimi, 150)
    expected = model.eval()(**batch).loss
    torch.testing.assert_close(compute_loss(**batch), expected)
    model.train()
    estimates = torch.stack([compute_loss(**batch) for _ in range(64)])
    assert 0 < estimates.std() < 0.02 * expected
    assert abs(estimates.mean() - expected) < 4 * estimates.std() / 64**0.5
    expected_gradient = compute_gradient(model, expected)
    error = compute_gradient(model, estimates.mean()) - expected_gradient
    assert error.norm() < 0.15 * expected_gradient.norm()
