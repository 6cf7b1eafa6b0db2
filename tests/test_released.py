"""What release 0.3.0 wrote still opens, resumes and decodes. See `data/released/`."""

import json
import shutil
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import soundfile
import torch
from fixture_filesystem import register_fixture_filesystem
from helpers.support import DATA, SAMPLE, assert_close

from rubato_sdk import Detokenizer, Events, Tokenizer, Vocabulary, Vocoder
from rubato_sdk.corpus import Corpus, tokenize
from rubato_sdk.lm import Prompter
from rubato_sdk.rfwave.config import make_full_band_config
from rubato_sdk.spec import ENCODING_VERSION
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.train import prepare_training
from rubato_sdk.training.tts.train import train_voice
from rubato_sdk.training.vocoder.train import train_vocoder
from rubato_sdk.tts import Voice

RELEASED = DATA / "released"
GOLDENS = json.loads((RELEASED / "mimi_tokens.json").read_text())
TRAINING_OUTPUTS = np.load(RELEASED / "training_outputs.npz")
SPEECH, SAMPLE_RATE = soundfile.read(SAMPLE, dtype="float32")
CORPORA = ("manifest", "directory", "tar", "parquet")
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def copy_fixture(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / name)


def test_goldens_match_encoding_version():
    assert GOLDENS["encoding_version"] == ENCODING_VERSION


@pytest.mark.parametrize("name", GOLDENS["cases"])
def test_mimi_tokens_and_audio_match_goldens(name):
    case = GOLDENS["cases"][name]
    tokenizer = Tokenizer.from_pretrained("mimi", **case["options"])
    events = tokenizer.encode(np.tile(SPEECH, case["repeats"]), SAMPLE_RATE)
    assert events.durations.tolist() == case["durations"]
    # Another CPU may round a near-tie in the quantizer the other way.
    assert (events.codes != case["codes"]).any(axis=1).sum() <= 1 + len(events) // 200
    expected_events = Events(case["durations"], case["codes"], events.codec)
    audio = Detokenizer.from_pretrained("mimi").decode(expected_events)
    assert_close(audio[:: GOLDENS["audio_stride"]], np.load(RELEASED / "mimi_audio.npz")[name])


def test_event_file_opens():
    events, case = Events.load(RELEASED / "events.rubato"), GOLDENS["cases"]["default"]
    codec = Vocabulary.from_pretrained("mimi").codec
    assert events.codec.identity == codec.identity == "07c5e413096ea653"
    assert events == Events(case["durations"], case["codes"], codec)


def test_rubato_identity_and_tokens_are_unchanged(tiny_rubato):
    expected = Events.load(RELEASED / "tiny_rubato.rubato")
    events = Tokenizer.from_pretrained(tiny_rubato).encode(SPEECH[:SAMPLE_RATE], SAMPLE_RATE)
    assert events.codec.identity == expected.codec.identity
    assert events == expected


def test_vocabulary_opens():
    expected = Vocabulary.from_pretrained("mimi", depth=4, rate=8, offset=1000)
    assert Vocabulary.from_pretrained(RELEASED / "vocabulary") == expected


@pytest.mark.parametrize("name", CORPORA)
def test_corpus_rows_match_parquet(name):
    expected = pq.read_table(RELEASED / "corpora" / name).to_pylist()
    actual = [
        (row.id, row.text, row.events.durations.tolist(), row.events.codes.tolist())
        for row in Corpus(RELEASED / "corpora" / name)
    ]
    assert actual == [(row["id"], row["text"], row["durations"], row["codes"]) for row in expected]


@pytest.mark.parametrize("name", CORPORA)
def test_corpus_resumes_without_decoding_audio(name, tmp_path, monkeypatch):
    register_fixture_filesystem()
    corpus = copy_fixture(f"corpora/{name}", tmp_path)
    monkeypatch.setattr(
        "rubato_sdk.audio.reading.AudioReader.__init__",
        lambda *_, **__: pytest.fail("a clip was opened"),
    )
    summary = tokenize(f"fixture://sources/{name}", corpus, "mimi", depth=2)
    assert (summary.added, summary.failures) == (0, [])
    assert summary.already_done == len(Corpus(corpus))


@pytest.mark.parametrize("name", CORPORA)
def test_corpus_recognizes_a_copied_source(name, tmp_path):
    corpus = copy_fixture(f"corpora/{name}", tmp_path)
    summary = tokenize(copy_fixture(f"sources/{name}", tmp_path), corpus, "mimi", depth=2)
    assert (summary.added, summary.failures) == (0, [])
    assert summary.already_done == len(Corpus(corpus))


def test_corpus_grows(tmp_path):
    corpus = copy_fixture("corpora/directory", tmp_path)
    source = copy_fixture("sources/directory", tmp_path)
    shutil.copy(SAMPLE, source)
    assert tokenize(source, corpus, "mimi", depth=2).added == 1
    assert sorted(row.id for row in Corpus(corpus)) == ["d.flac", "sample.flac"]


@needs_espeak
def test_voice_speaks():
    audio = Voice.from_pretrained(RELEASED / "voice").speak("Some sounds.", seconds=1)
    assert_close(audio[:: GOLDENS["audio_stride"]], TRAINING_OUTPUTS["voice_audio"])


def test_vocoder_resynthesizes():
    vocoder = Vocoder.from_pretrained(RELEASED / "vocoder")
    audio = vocoder.resynthesize(SPEECH[:SAMPLE_RATE], SAMPLE_RATE)
    assert_close(audio, TRAINING_OUTPUTS["vocoder_audio"], 1e-3)


@needs_espeak
def test_voice_training_resumes_with_the_same_losses(tmp_path):
    losses = []
    train_voice(
        RELEASED / "corpora" / "manifest",
        copy_fixture("voice", tmp_path),
        TrainingConfig(3),
        depth=1,
        sizes={"width": 8, "layers": 1},
        on_step=lambda _, values: losses.append(values["loss"]),
    )
    assert losses == pytest.approx(TRAINING_OUTPUTS["voice_losses"][1:], rel=1e-4)


def test_vocoder_training_resumes_with_the_same_losses(tmp_path):
    losses = []
    train_vocoder(
        RELEASED / "sources" / "manifest",
        copy_fixture("vocoder", tmp_path),
        TrainingConfig(3),
        make_full_band_config(8000, 4, 1),
        batch_clips=2,
        on_step=lambda _, values: losses.append(values["loss"]),
    )
    assert losses == pytest.approx(TRAINING_OUTPUTS["vocoder_losses"][1:], rel=1e-3)


def test_finetuning_run_loads_and_resumes(tmp_path):
    with tarfile.open(RELEASED / "finetune.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, corpus = tmp_path / "finetune", RELEASED / "corpora" / "manifest"
    assert Prompter.from_pretrained(run).vocabulary.depth == 1
    weights = safetensors.torch.load_file(run / "model.safetensors")
    options = {"depth": 1, "length_share": 0, "sample_seconds": 0}
    finished_run = prepare_training(tmp_path / "base", corpus, run, LanguageModelOptions(**options))
    assert finished_run.train().step == 2
    torch.testing.assert_close(safetensors.torch.load_file(run / "model.safetensors"), weights)
    for steps in (3, 3):  # the second call resumes from the new format
        run_options = LanguageModelOptions(steps=steps, **options)
        assert prepare_training(tmp_path / "base", corpus, run, run_options).train().step == 3
    # AdamW's second moments decay from the stored ones, whose order differs.
    old_state = torch.load(run / "checkpoint-2" / "optimizer.pt")["state"]
    new_state = torch.load(run / "training.pt")["optimizer"]["state"]
    assert {int(state["step"]) for state in new_state.values()} == {3}
    assert (new_state[0]["exp_avg_sq"] >= 0.97 * old_state[0]["exp_avg_sq"]).all()
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [
        "checkpoint-2",
        "checkpoint-3",
    ]
