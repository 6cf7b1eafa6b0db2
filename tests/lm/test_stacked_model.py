"""`StackedModel`: its loss, storage and `generate`."""

import numpy as np
import pytest
import torch
from helpers.small_lm import generate_events
from helpers.stacked_lm import make_backbone, make_speech_model
from helpers.support import assert_close, make_random_events

from rubato_sdk import Budget, Detokenizer, InputError, ModelError, Vocabulary
from rubato_sdk.lm import generation_options, stream_speech
from rubato_sdk.lm.collation import collate_sequences
from rubato_sdk.lm.duration_constraints import compute_exact_frame_count
from rubato_sdk.lm.examples import Example
from rubato_sdk.lm.stacked_config import DEPTH_WEIGHTS_FILE, is_stacked_model
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.spec import BUILT_IN


def make_example(vocabulary, seed):
    """Return a text prompt with the targets: text, speech, and text."""
    events = make_random_events(vocabulary.codec, 3, seed=seed).with_depth(vocabulary.depth)
    targets = [*range(20, 22 + 2 * seed), *vocabulary.to_ids(events, markers=True), 30, 1]
    return Example.from_spans([([0, 10 + seed], False), (targets, True)])


def make_sequence(vocabulary, *examples):
    ids, labels = zip(
        *(example.to_arrays(vocabulary, "stacked") for example in examples), strict=True
    )
    arrays = {"input_ids": ids, "labels": labels, "position_ids": [np.arange(len(x)) for x in ids]}
    return {name: torch.from_numpy(np.concatenate(chunks)) for name, chunks in arrays.items()}


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["mimi", "mimi-fixed"])
def test_learns_text_and_speech_and_reloads(codec, tmp_path):
    model, prompter = make_speech_model("stacked", codec)
    vocabulary = prompter.vocabulary
    examples = [make_example(vocabulary, seed) for seed in range(2)]
    batch = collate_sequences([make_sequence(vocabulary, example) for example in examples])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    assert is_stacked_model(tmp_path)
    loaded = StackedModel.from_pretrained(tmp_path)
    assert loaded(**batch).loss == model(**batch).loss
    # The sequences begin to speak at different steps.
    output = loaded.generate(torch.tensor([[0, 10], [0, 11]]), max_new_tokens=50, eos_token_id=1)
    for actual, example in zip(output.tolist(), examples, strict=True):
        padding = [vocabulary.end_id] * (len(actual) - len(example.ids))
        assert actual == [*example.ids, *padding]


@pytest.mark.parametrize("codec", ["mimi", "mimi-fixed"])
@torch.no_grad()
def test_generation_scores_match_training_losses(codec):
    model, prompter = make_speech_model("stacked", codec, depth=3)
    vocabulary = prompter.vocabulary
    events = make_random_events(vocabulary.codec, 4).with_depth(3)
    prompt_ids = prompter("Hi", voice=events[:2])["input_ids"]
    speech_ids = vocabulary.to_ids(events, markers=True)[1:]
    generation_losses = []

    def force_speech_ids(ids, scores):
        expected_id = speech_ids[len(generation_losses)]
        generation_losses.append(-scores[0].log_softmax(0)[expected_id].item())
        return torch.where(torch.arange(scores.shape[1]) == expected_id, scores, -torch.inf)

    model.generate(prompt_ids, max_new_tokens=99, logits_processor=[force_speech_ids])
    example = Example.from_spans([(prompt_ids[0], False), (speech_ids, True)])
    batch = collate_sequences([make_sequence(vocabulary, example)])
    output = model(**batch)
    losses = output.token_losses[batch["labels"] != -100]
    assert losses.tolist() == pytest.approx(generation_losses, abs=1e-3)
    assert output.loss.item() == pytest.approx(np.mean(generation_losses), abs=1e-3)


@torch.no_grad()
def test_packed_examples_have_their_own_losses():
    model, prompter = make_speech_model("stacked")
    vocabulary = prompter.vocabulary
    examples = [make_example(vocabulary, seed) for seed in range(3)]
    sequences = [make_sequence(vocabulary, *examples[:2]), make_sequence(vocabulary, examples[2])]
    actual = model(**collate_sequences(sequences), num_items_in_batch=1).loss
    expected = sum(
        model(**collate_sequences([make_sequence(vocabulary, example)]), num_items_in_batch=1).loss
        for example in examples
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_transformers_trainer_reports_the_loss_and_saves_tied_weights(tmp_path):
    from transformers import Trainer, TrainingArguments

    model, prompter = make_speech_model("stacked", tie_word_embeddings=True)
    vocabulary = prompter.vocabulary
    rows = [make_sequence(vocabulary, make_example(vocabulary, seed)) for seed in range(2)]
    expected_loss = model(**collate_sequences(rows)).loss.item()
    arguments = TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
    )
    result = Trainer(model, arguments, collate_sequences, rows).train()
    assert result.training_loss == pytest.approx(expected_loss, rel=1e-4)
    assert (tmp_path / "checkpoint-1" / "model.safetensors").is_file()


@pytest.mark.parametrize("count", [12, pytest.param(1000, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("codec", BUILT_IN)
def test_generations_are_valid_and_exact(codec, count):
    model, prompter = make_speech_model("stacked", codec)
    vocabulary = prompter.vocabulary
    seconds = np.random.default_rng(0).uniform(0.05, 1.5, count).tolist()
    texts = ["a" * (index % 20) for index in range(count)]
    outputs = generate_events(model, prompter, texts, {"do_sample": True}, seconds=seconds)
    for events, length in zip(outputs, seconds, strict=True):
        assert events.frames == compute_exact_frame_count(vocabulary, length)
        assert len(events) == Budget(vocabulary).events(seconds=length)


def test_seeded_sequence_does_not_depend_on_its_batch():
    model, prompter = make_speech_model("stacked")

    def generate(texts, seconds, seed):
        return generate_events(
            model, prompter, texts, {"do_sample": True, "top_p": 0.9, "seed": seed}, seconds=seconds
        )

    expected = generate(["Hi."], 1, 7)[0]
    assert generate(["A longer text.", "Hi.", ""], [0.5, 1, 2], [1, 7, 2])[1] == expected
    assert generate(["Hi."], 1, 8)[0] != expected


def test_stream_speech_equals_decoding_the_generated_events(tiny_mimi):
    model, prompter = make_speech_model("stacked", tiny_mimi)
    vocabulary = prompter.vocabulary
    detokenizer = Detokenizer.from_pretrained(tiny_mimi, depth=2, offset=vocabulary.offset)
    voice = make_random_events(vocabulary.codec, 3, depth=2)
    inputs = prompter("Hi.", voice=voice)
    options = generation_options(vocabulary, seconds=0.6) | {"do_sample": True, "seed": 1}
    chunks = list(stream_speech(model, inputs, detokenizer, **options))
    events = prompter.events(model.generate(**inputs, **options)[0])
    assert len(chunks) > 1
    assert_close(np.concatenate(chunks), detokenizer.decode(events, prompt=voice))


def test_context_counts_events_and_not_tokens():
    model, prompter = make_speech_model("stacked", max_position_embeddings=15)
    assert len(generate_events(model, prompter, ["Hi"], {}, seconds=1)[0]) == 10
    with pytest.raises(InputError, match=r"\(4\) \+ new steps \(12\) exceeds .* \(15\)"):
        generate_events(model, prompter, ["Hi"], {}, seconds=1.1)
    with torch.no_grad():
        model.depth_transformer.head.duration.bias[:2] = torch.tensor([-99, 99])
    with pytest.raises(InputError, match="truncated"):
        generate_events(model, prompter, ["Hi"], {}, max_seconds=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "does not support num_beams=2"),
        ({"max_new_tokens": None}, "max_new_tokens must be"),
        ({"seed": [1, 2]}, "one value for each of 1 sequences"),
        ({"do_sample": True, "temperature": 0}, "temperature must be"),
    ],
)
def test_generate_rejects_invalid_options(options, message):
    model, prompter = make_speech_model("stacked")
    with pytest.raises(InputError, match=message):
        model.generate(
            **prompter("Hi"), **generation_options(prompter.vocabulary, seconds=1) | options
        )


def test_rejects_an_unextended_backbone_and_flat_batches():
    with pytest.raises(InputError, match="result of extend"):
        StackedModel(make_backbone(), Vocabulary.from_pretrained("mimi"))
    model, prompter = make_speech_model("stacked")
    ids = prompter("Hi")["input_ids"]
    with pytest.raises(InputError, match='layout="stacked"'):
        model(input_ids=ids, labels=ids)


def test_from_pretrained_rejects_flat_and_corrupt_directories(tmp_path):
    model, _ = make_speech_model("stacked")
    model.backbone.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="not a stacked model"):
        StackedModel.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / DEPTH_WEIGHTS_FILE).write_bytes(b"corrupt")
    with pytest.raises(ModelError, match="corrupt or truncated"):
        StackedModel.from_pretrained(tmp_path)
