"""`prepare_training`, `rubato train lm` and the recipe `lm/finetune.py`, on a small model."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers.corpora import make_source
from helpers.lm_corpus import make_speaker_corpus
from helpers.small_lm import TEXT_VOCAB_SIZE, make_byte_tokenizer, make_small_model
from helpers.support import ROOT, TWO_RANK_COMMAND
from helpers.training import read_logged_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from rubato_sdk import InputError
from rubato_sdk.cli import app
from rubato_sdk.corpus import Corpus, tokenize
from rubato_sdk.lm import (
    CorpusView,
    Prompter,
    TrainingRows,
    extend,
    load_language_model,
    merge_lora,
)
from rubato_sdk.training.lm.data import LanguageModelData, read_conversations, split_corpora
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.train import prepare_training

OPTIONS = LanguageModelOptions(
    depth=2,
    steps=6,
    learning_rate=0.01,
    batch_tokens=300,
    length_share=0,
    prompt_seconds=0,
    validation_clips=2,
    sample_seconds=0,
    bfloat16=False,
)


@pytest.fixture(scope="module")
def corpus(tiny_mimi, tmp_path_factory):
    return make_speaker_corpus(tmp_path_factory.mktemp("train-lm"), f"mimi:{tiny_mimi}")


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    tokenizer = make_byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(directory)
    make_small_model(attention_dropout=0.1).save_pretrained(directory)
    return directory


@pytest.fixture
def train_model(base_model, corpus):
    def train(directory, minutes=1000, base_model=base_model, corpus=corpus, **changes):
        run = prepare_training(base_model, corpus, directory, replace(OPTIONS, **changes))
        return run.train(minutes=minutes)

    return train


def read_weights(directory):
    paths = directory.glob("*.safetensors")
    return {path.name: safetensors.torch.load_file(path) for path in paths}


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("layout", ["flat", "stacked"])
def test_run_resumes_exactly_and_reloads_with_its_validation_loss(
    train_model, corpus, tmp_path, layout, lora_rank
):
    changes = {"layout": layout, "lora_rank": lora_rank, "tags": ["<laugh>"]}
    result = train_model(tmp_path / "whole", **changes)
    assert (result.step, result.clips, result.left_out) == (6, 16, 0)
    initial_result = train_model(tmp_path / "resumed", minutes=0, **changes)
    assert train_model(tmp_path / "resumed", **changes) == result
    assert result.scores["held_out_loss"] != initial_result.scores["held_out_loss"]
    assert read_logged_losses(tmp_path / "resumed") == read_logged_losses(tmp_path / "whole")
    torch.testing.assert_close(
        read_weights(tmp_path / "resumed"), read_weights(tmp_path / "whole"), rtol=0, atol=0
    )

    directory = tmp_path / "whole" / "checkpoint-6"
    if lora_rank:
        merge_lora(directory, tmp_path / "merged")
        directory = tmp_path / "merged"
    views = split_corpora([corpus], [Corpus(corpus)], OPTIONS).validation_views
    rows = TrainingRows(views, Prompter.from_pretrained(directory), context=999, layout=layout)
    loss = load_language_model(directory, device="cpu")(**rows.collate(list(rows))).loss
    assert loss.item() == pytest.approx(result.scores["held_out_loss"], abs=1e-4)


def test_lora_changes_only_the_speech_rows_of_the_tables(train_model, base_model, tmp_path):
    train_model(tmp_path, minutes=0, lora_rank=2, bfloat16=True)
    initial_weights = load_language_model(tmp_path).state_dict()
    train_model(tmp_path, lora_rank=2, bfloat16=True)
    weights = load_language_model(tmp_path).state_dict()
    base_weights = read_weights(base_model)["model.safetensors"]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(weights[name][:TEXT_VOCAB_SIZE].cpu(), base_weights[name])
        assert not torch.equal(weights[name], initial_weights[name])
    assert not any("base_layer" in key for key in torch.load(tmp_path / "training.pt")["model"])
    with pytest.raises(InputError, match="merge-lora"):
        train_model(tmp_path / "second", base_model=tmp_path, lora_rank=2)


def test_memory_options_do_not_change_the_losses(train_model, tmp_path):
    for part in (make_byte_tokenizer(), make_small_model()):  # without dropout
        part.save_pretrained(tmp_path / "base")
    changes = {"base_model": tmp_path / "base", "layout": "stacked", "lora_rank": 2, "steps": 3}
    train_model(tmp_path / "whole", **changes)
    train_model(tmp_path / "split", micro_batches=3, gradient_checkpointing=True, **changes)
    expected = read_logged_losses(tmp_path / "whole")
    assert read_logged_losses(tmp_path / "split") == pytest.approx(expected, abs=1e-3)


def test_trained_stacked_model_is_a_base_model(train_model, tmp_path):
    first_result = train_model(tmp_path / "first", layout="stacked")
    changes = {"base_model": tmp_path / "first", "lora_rank": 2, "learning_rate": 1e-9, "steps": 1}
    result = train_model(tmp_path / "second", layout="stacked", **changes)
    assert result.scores == pytest.approx(first_result.scores, abs=1e-4)
    with pytest.raises(InputError, match="layout must be stacked"):
        train_model(tmp_path / "third", **changes)


@pytest.mark.parametrize("layout", ["flat", "stacked"])
def test_lora_keeps_the_depth_and_the_trained_weights_of_its_base(train_model, tmp_path, layout):
    train_model(tmp_path / "base", layout=layout, steps=1)
    changes = {"base_model": tmp_path / "base", "layout": layout, "lora_rank": 2, "steps": 1}
    train_model(tmp_path / "adapter", depth=None, **changes)
    base, adapted = (load_language_model(tmp_path / name) for name in ("base", "adapter"))
    assert Prompter.from_pretrained(tmp_path / "adapter").vocabulary.depth == OPTIONS.depth
    name = "lm_head.weight" if layout == "flat" else "depth_transformer.head.code_bias"
    weight = adapted.get_parameter(name)
    # Adam's first step changes a weight by the learning rate.
    max_change = (weight - base.get_parameter(name)[: len(weight)]).abs().max().item()
    assert max_change == pytest.approx(OPTIONS.learning_rate / 4, rel=0.01)
    if layout == "stacked":
        with pytest.raises(InputError, match=r"depth \(3\) must equal"):
            train_model(tmp_path / "deeper", depth=3, **changes)


@pytest.mark.parametrize(
    ("length_share", "expected"),
    [(0, (False, False)), (1e-9, (True, False)), (1 - 1e-9, (True, False)), (1, (True, True))],
)
def test_saved_prompt_format_describes_all_epochs(train_model, tmp_path, length_share, expected):
    train_model(tmp_path, steps=1, length_share=length_share)
    prompt_format = Prompter.from_pretrained(tmp_path).format
    assert (prompt_format.has_length_prefix, prompt_format.requires_length_prefix) == expected


def test_training_has_examples_with_and_without_a_voice_prompt(corpus):
    tokenizer = make_byte_tokenizer()
    vocabulary = extend(tokenizer, None, Corpus(corpus, 2).vocabulary)
    options = replace(
        OPTIONS,
        speakers=["a"],
        validation_clips=0,
        prompt_seconds=1,
        context=999,
        batch_tokens=9999,
    )
    split = split_corpora([corpus], [Corpus(corpus)], options)
    data = LanguageModelData(split, None, Prompter(tokenizer, vocabulary), options)
    first_ids = data.load_batch(0)["input_ids"][:, 1].numpy()  # after BOS
    assert sorted(vocabulary.is_event_id(first_ids)) == [False] * 2 + [True] * 6


def test_finished_run_continues_only_with_more_steps(train_model, base_model, corpus, tmp_path):
    train_model(tmp_path, save_every=2)
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert train_model(tmp_path, steps=None, learning_rate=None, validation_clips=None).steps == 6
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    with pytest.raises(InputError, match=r"learning rate 0.01, not 0.5; lora_rank None, not 2"):
        train_model(tmp_path, learning_rate=0.5, lora_rank=2)
    assert train_model(tmp_path, steps=7, batch_tokens=100).step == 7
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-6", "checkpoint-7"}
    (tmp_path / "training.pt").unlink()
    for directory, message in (
        (tmp_path, "finished model"),
        (base_model, "already contains a model"),
        (corpus, "is a corpus"),
    ):
        with pytest.raises(InputError, match=message):
            train_model(directory)


@pytest.mark.parametrize(("speakers", "expected_seconds"), [(["a"], 0), (["a", "b"], 3)])
def test_several_speakers_enable_voice_prompts(train_model, tmp_path, speakers, expected_seconds):
    for _ in range(2):  # the second call resumes
        train_model(tmp_path, steps=1, speakers=speakers, prompt_seconds=None)
    assert Prompter.from_pretrained(tmp_path).format.prompt_seconds == expected_seconds


def test_run_without_text_to_speech_has_no_default_voice_prompt(train_model, tmp_path):
    train_model(tmp_path, steps=1, kinds=["transcription"], prompt_seconds=None)
    assert json.loads((tmp_path / "rubato_run.json").read_text())["prompt_seconds"] == 0


def test_split_is_disjoint_and_follows_the_criteria(corpus, tmp_path):
    locations = [corpus, shutil.copytree(corpus, tmp_path / "copy")]
    corpora = list(map(Corpus, locations))

    def list_clips(views: list[CorpusView]):
        return {
            (view.directory, row.id)
            for view in views
            for row, is_selected in zip(
                corpora[0], [*np.concatenate(view.select_rows(corpora[0]))], strict=True
            )
            if is_selected
        }

    split = split_corpora(locations, corpora, replace(OPTIONS, speakers=["a"], validation_clips=4))
    training_clips = list_clips(split.training_views)
    validation_clips = list_clips(split.validation_views)
    assert (len(training_clips), len(validation_clips)) == (12, 4)
    assert training_clips | validation_clips == {
        (location, f"c{index}") for location in locations for index in range(8)
    }
    assert split_corpora(locations, corpora, LanguageModelOptions()).validation_clip_count == 1
    with pytest.raises(InputError, match=r"validation_clips \(36\) must be less"):
        split_corpora(locations, corpora, replace(OPTIONS, validation_clips=36))


def test_command_mixes_kinds_and_logs_curves_with_audio(base_model, corpus, tmp_path):
    messages = [
        {"role": "user", "content": [{"type": "audio", "id": "c0"}]},
        {"role": "assistant", "content": ["<laugh>", {"type": "audio", "id": "c5"}]},
    ]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    flags = "--lora --steps=2 --depth=1 --kind=tts=2 --kind=transcription --kind=dialogue=0.2"
    flags += " --tag=<laugh> --sample-seconds=0.5 --validation-clips=3 --json"
    arguments = ["train", "lm", base_model, corpus, tmp_path / "lm", *flags.split()]
    arguments += ["--conversations", tmp_path / "chat.jsonl"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert json.loads(output)["clips"] == 15
    curves = EventAccumulator(str(tmp_path / "lm" / "curves")).Reload()
    assert set(curves.Tags()["scalars"]) == {"loss", "held_out_loss"}
    (sample,) = curves.Audio("sample")
    assert 0 < sample.length_frames <= 0.5 * sample.sample_rate
    CliRunner().invoke(app, ["merge-lora", str(tmp_path / "lm"), str(tmp_path / "merged")])
    prompt_format = Prompter.from_pretrained(tmp_path / "merged").format
    assert set(prompt_format.kinds) == {"tts", "transcription", "dialogue"}
    assert prompt_format.tags == ("<laugh>",)


def test_manual_examples_run(train_model, base_model, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens").symlink_to(corpus)
    train_model("my-voice", lora_rank=2, steps=1)
    page = (ROOT / "docs" / "lm-training.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(base_model)), {})
    assert (tmp_path / "merged" / "model.safetensors").exists()
    assert (tmp_path / "my-run" / "checkpoint-2" / "adapter_config.json").exists()


def test_unusable_data_is_reported(train_model, tiny_mimi, tmp_path):
    tokenize(make_source(tmp_path / "source", 2, text=None), tmp_path / "corpus", tiny_mimi)
    with pytest.warns(UserWarning, match="no text"), pytest.raises(InputError, match="no clip has"):
        train_model(tmp_path / "lm", corpus=tmp_path / "corpus", validation_clips=0)
    with pytest.raises(InputError, match="exceeds max_position_embeddings"):
        train_model(tmp_path / "lm", context=9999)
    assert not (tmp_path / "lm").exists()
    (tmp_path / "chat.jsonl").write_bytes(b'\xef\xbb\xbf[]\r\n\n{"messages": \xff}')
    with pytest.raises(InputError, match="line 3 of"):
        read_conversations(tmp_path / "chat.jsonl")


@pytest.mark.parametrize(
    "changes", [{"layout": "x"}, {"epochs": 1}, {"lora_rank": 0}, {"tags": "<laugh>"}]
)
def test_invalid_option_is_rejected(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        replace(OPTIONS, **changes)


@pytest.mark.slow
def test_recipe_splits_an_epoch_across_two_ranks(corpus, base_model, tmp_path):
    flags = ["--context=99", "--rows=1", "--epochs=1", "--depth=2", "--length-share=0"]
    recipe = ROOT / "lm" / "finetune.py"
    subprocess.run(
        [*TWO_RANK_COMMAND, recipe, base_model, corpus, tmp_path, *flags], check=True, timeout=600
    )
    rows = TrainingRows(corpus, Prompter.from_pretrained(tmp_path), context=99, pack=False)
    step_count = len(read_logged_losses(tmp_path))
    assert abs(step_count - len(rows.batches(99)) / 2) <= 1
    assert (tmp_path / f"checkpoint-{step_count}").is_dir()


def test_clips_of_conversations_are_not_held_out(corpus):
    first_id, *other_ids = [row.id for row in Corpus(corpus)]
    content = [{"type": "audio", "id": clip_id} for clip_id in other_ids]
    conversations = [{"messages": [{"role": "user", "content": content}]}]
    options = replace(OPTIONS, validation_clips=2)
    split = split_corpora([corpus], [Corpus(corpus)], options, conversations)
    (view,) = split.validation_views
    mask = np.concatenate(view.select_rows(Corpus(corpus)))
    assert list(compress([first_id, *other_ids], mask)) == [first_id]
    assert split.training_clip_count == len(other_ids)
