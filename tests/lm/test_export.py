"""`TrainingRows.to_dataset`, through TRL's `SFTTrainer`."""

import pytest
import torch
from helpers.attention import ATTENTION_IMPLEMENTATIONS, select_attention
from helpers.lm_corpus import iterate_examples, write_numbered_corpus
from helpers.small_lm import make_chat_model

from rubato_sdk import InputError
from rubato_sdk.lm import Prompter, TrainingRows
from rubato_sdk.lm.prompt_format import KINDS


@pytest.fixture
def corpus(chat_prompter, tmp_path):
    records = [
        {"speaker": "AB"[index % 2], "call_id": 1, "event_count": index + 1} for index in range(4)
    ]
    return write_numbered_corpus(tmp_path / "corpus", chat_prompter.vocabulary, records)


@pytest.mark.parametrize(("layout", "file_name"), [("flat", None), ("stacked", "rows.arrow")])
def test_dataset_has_one_example_a_row(corpus, chat_prompter, tmp_path, layout, file_name):
    rows = TrainingRows(corpus, chat_prompter, context=200, kinds=KINDS, layout=layout)
    dataset = rows.to_dataset(file_name and tmp_path / file_name)
    assert len(rows) < len(dataset)
    assert sorted((row["input_ids"], row["labels"]) for row in dataset) == sorted(
        (ids.tolist(), labels.tolist()) for ids, labels in iterate_examples(rows)
    )


def test_example_that_the_trainer_would_truncate_is_rejected(chat_prompter):
    conversations = [[{"role": "assistant", "content": "a" * 1024}]]
    rows = TrainingRows(None, chat_prompter, context=2048, conversations=conversations)
    with pytest.raises(InputError, match="pass max_length=2048"):
        rows.to_dataset()
    assert len(rows.to_dataset(max_length=2048)) == 1


def compute_token_losses(logits, labels):
    losses = torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="none")
    return losses[labels[1:] != -100]


@pytest.mark.slow
@pytest.mark.parametrize("attention", ATTENTION_IMPLEMENTATIONS)
@pytest.mark.parametrize("options", [{"packing": True}, {"padding_free": True, "max_length": None}])
def test_packed_loss_in_trl_equals_the_loss_alone(
    tiny_mimi, corpus, tmp_path, monkeypatch, attention, options
):
    import trl

    model, prompter = make_chat_model(f"mimi:{tiny_mimi}")
    dataset = TrainingRows(corpus, prompter, context=200, kinds=KINDS).to_dataset(max_length=200)
    with torch.no_grad():
        expected = {
            tuple(row["input_ids"].tolist()): compute_token_losses(
                model(row["input_ids"][None]).logits[0], row["labels"]
            )
            for row in dataset.with_format("torch")
        }
    config = trl.SFTConfig(
        tmp_path / "model",
        **{"max_length": 200} | options,
        max_steps=1,
        per_device_train_batch_size=99,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        model, config, train_dataset=dataset, processing_class=prompter.text_tokenizer
    )
    select_attention(monkeypatch, model, attention)

    (batch,) = trainer.get_train_dataloader()
    assert (batch["position_ids"] == 0).sum() > 2 * len(batch["input_ids"])
    with torch.no_grad():
        logits = model(**batch, use_cache=False).logits
    starts = (batch["position_ids"].flatten() == 0).nonzero()[1:, 0]
    tensors = (batch["input_ids"], batch["labels"], logits)
    actual = {
        tuple(ids.tolist()): compute_token_losses(example_logits, labels)
        for ids, labels, example_logits in zip(
            *(tensor.flatten(0, 1).tensor_split(starts) for tensor in tensors), strict=True
        )
        if (labels != -100).any()
    }
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    expected_loss = torch.cat(list(expected.values())).mean().item()
    assert trainer.train().training_loss == pytest.approx(expected_loss, rel=1e-5)
    assert Prompter.from_pretrained(tmp_path / "model/checkpoint-1").format.kinds == KINDS
