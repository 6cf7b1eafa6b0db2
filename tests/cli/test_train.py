"""`rubato train`, including under `torchrun` and after SIGKILL."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers.support import ROOT, RUBATO_COMMAND, TWO_RANK_COMMAND, make_speech, wait_until
from helpers.training import get_transcribed_corpus, needs_espeak, read_logged_losses

from rubato_sdk import Vocoder
from rubato_sdk.tts import Voice

VOICE_OPTIONS = ["--depth=3", "--batch-events=40", "--width=32", "--layers=1"]


def train_on_two_ranks(*arguments):
    command = [*TWO_RANK_COMMAND, "--no-python", *RUBATO_COMMAND, "train", *arguments, "--json"]
    return json.loads(subprocess.check_output(command, timeout=600))


@needs_espeak
def test_json_result_has_documented_keys(run_cli, tiny_mimi):
    options = " ".join(VOICE_OPTIONS)
    output = run_cli(
        f"train tts {get_transcribed_corpus(tiny_mimi)} voice {options} --minutes=0 --json"
    )
    assert json.loads(output) == {
        "step": 1,
        "steps": 5000,
        "clips": 12,
        "left_out": 1,
        "scores": {},
    }


@pytest.mark.slow
@needs_espeak
def test_killed_run_resumes_with_same_losses(tiny_mimi, tmp_path):
    corpus = get_transcribed_corpus(tiny_mimi)

    def build_command(name):
        options = ["--steps=150", "--save-every=20", *VOICE_OPTIONS]
        return [*RUBATO_COMMAND, "train", "tts", corpus, tmp_path / name, *options]

    subprocess.run(build_command("uninterrupted"), check=True)
    with subprocess.Popen(build_command("killed")) as process:
        try:
            wait_until((tmp_path / "killed" / "voice.json").exists, 300)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run(build_command("killed"), check=True)
    assert read_logged_losses(tmp_path / "killed") == read_logged_losses(tmp_path / "uninterrupted")


@pytest.mark.slow
@needs_espeak
def test_voice_trains_on_two_ranks_with_bpe_tokenizer(tiny_mimi, tmp_path):
    sentences_path = tmp_path / "sentences.txt"
    sentences_path.write_text("\n".join(f"text {index}" for index in range(40)))
    text_model_path = tmp_path / "text.model"
    script = ROOT / "tokenizers" / "train_text.py"
    subprocess.run(
        [sys.executable, script, sentences_path, text_model_path, "--size=45"], check=True
    )
    directory = tmp_path / "voice"
    options = ["--steps=80", "--learning-rate=0.02", "--text-tokenizer", text_model_path]
    corpus = get_transcribed_corpus(tiny_mimi)
    assert train_on_two_ranks("tts", corpus, directory, *options, *VOICE_OPTIONS)["step"] == 80
    assert torch.load(directory / "training.pt")["identity"]["ranks"] == 2
    losses = read_logged_losses(directory)
    assert losses[80] < 0.8 * losses[1]
    assert Voice.from_pretrained(directory).backend.model.sizes.text_tokens == 45


@pytest.mark.slow
def test_vocoder_trains_on_two_ranks_with_single_rank_round_trips(run_cli, tiny_mimi, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for index in range(5):
        soundfile.write(source / f"{index}.wav", make_speech(1, 48_000, index), 48_000)
    options = [f"--above={tiny_mimi}", "--width=8", "--layers=1", "--steps=3", "--batch-clips=2"]
    assert train_on_two_ranks("vocoder", source, tmp_path / "two", *options)["step"] == 3
    assert Vocoder.from_pretrained(tmp_path / "two").sample_rate == 44_100
    run_cli(f"train vocoder source one {' '.join(options)}")
    with np.load("one/prepared.npz") as expected, np.load("two/prepared.npz") as actual:
        assert set(actual) == set(expected)
        for index in range(5):
            np.testing.assert_allclose(actual[f"arr_{index}"], expected[f"arr_{index}"], atol=1e-4)
