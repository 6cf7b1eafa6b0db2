"""`rubato speak`."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers.fake_backend import FakeBackend
from helpers.lm_corpus import make_speaker_corpus
from helpers.small_lm import make_byte_tokenizer, make_small_model
from helpers.support import assert_close, run_python
from helpers.training import get_small_voice_directory, needs_espeak

from rubato_sdk.cli import speak
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.train import prepare_training
from rubato_sdk.tts import Voice

pytestmark = needs_espeak


@pytest.fixture
def backend(detokenizer, monkeypatch):
    """The model that the command loads. Standard input arrives one byte at a time."""
    backend = FakeBackend(detokenizer.vocabulary)
    monkeypatch.setattr(Voice, "from_pretrained", lambda *_, **__: Voice(backend, detokenizer))
    monkeypatch.setattr(speak, "_READ_BYTES", 1)
    return backend


def test_stdin_is_spoken_before_it_ends(run_cli, backend):
    data = "\ufeffÇa marche déjà, et ".encode() + b"\xff"
    assert "not UTF-8" in run_cli("speak - -o -", stdin=data, status=1)
    assert [segment.text for segment in backend.added_segments] == ["Ça marche déjà,"]


def test_prompt_and_speed_reach_the_voice(run_cli, backend, tokenizer):
    run_cli("speak Hello --prompt in.flac --prompt-text Hi --speed 2 -o out.wav")
    assert backend.added_segments[0].voice == (tokenizer.encode("in.flac"), "Hi")
    assert soundfile.info("out.wav").duration == pytest.approx(0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "lora_rank"), [("flat", None), ("flat", 2), ("stacked", None)])
def test_language_model_speaks_for_exact_seconds(run_cli, tiny_mimi, tmp_path, layout, lora_rank):
    for part in (make_byte_tokenizer(), make_small_model(max_position_embeddings=512)):
        part.save_pretrained("base")
    options = LanguageModelOptions(
        depth=2, steps=1, layout=layout, lora_rank=lora_rank, prompt_seconds=1, sample_seconds=0
    )
    corpus = make_speaker_corpus(tmp_path, f"mimi:{tiny_mimi}")
    prepare_training("base", corpus, "lm", options).train()
    text = "Привет, мир. 你好。Bye."
    run_cli("speak - --voice lm --seconds 2 --prompt in.flac -o out.wav", stdin=text.encode())
    assert soundfile.info("out.wav").duration == 2
    voice = Voice.from_pretrained("lm", device="cpu")
    with voice.create_engine(2, warm_up=False) as engine:
        streams = [engine.open(text, seconds=2, seed=seed) for seed in range(2)]
        for seed, stream in enumerate(streams):
            assert_close(np.concatenate(list(stream)), voice.speak(text, seconds=2, seed=seed))


@pytest.mark.slow
def test_language_model_trains_and_speaks_without_the_tts_extra(tiny_mimi, tmp_path):
    for part in (make_byte_tokenizer(), make_small_model()):
        part.save_pretrained(tmp_path / "base")
    corpus = make_speaker_corpus(tmp_path, f"mimi:{tiny_mimi}")
    program = """
import sys
sys.modules.update(dict.fromkeys(["phonemizer", "x_transformers", "pystoi", "onnxruntime"]))
from rubato_sdk.cli import app

base, corpus, voice, output = sys.argv[1:]
app(["train", "lm", base, corpus, voice, "--lora", "--steps=1"], standalone_mode=False)
app(["speak", "Hi.", "--voice", voice, "--seconds=1", "-o", output], standalone_mode=False)
"""
    run_python(program, tmp_path / "base", corpus, tmp_path / "lm", tmp_path / "out.wav")
    assert soundfile.info(tmp_path / "out.wav").duration == 1


def test_truncated_speech_is_not_written(run_cli, backend):
    assert "limit" in run_cli("speak TRUNCATE -o out.wav", status=1)
    assert not Path("out.wav").exists()


def test_text_from_stdin_matches_library_output(run_cli, tiny_mimi):
    directory = get_small_voice_directory(tiny_mimi)
    run_cli(
        f"speak - --voice {directory} --seconds=1.2 --seed=4 --dtype=float32 -o out.wav",
        stdin=b"Text 7",
    )
    expected = Voice.from_pretrained(directory).speak("Text 7", seconds=1.2, seed=4)
    assert_close(soundfile.read("out.wav")[0], expected.clip(-1, 1))


@pytest.mark.parametrize("data", [b"caf\xe9 noir", b"caf\xc3"], ids=["latin-1", "truncated"])
def test_invalid_utf8_on_stdin_is_rejected(run_cli, backend, data):
    message = run_cli("speak - -o out.wav", stdin=data, status=1)
    assert "not UTF-8" in message
    assert "at offset 3" in message


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("speak Hello --voice missing", "not a voice directory"),
        ("speak Hello --voice tiny", "not a voice directory"),
        ("speak Hello -o no/a.wav", "no/a.wav"),
        ("speak Hello --prompt in.flac -o in.flac", "in.flac"),
        ("speak Hello --prompt-text Hi", "requires --prompt"),
    ],
)
def test_invalid_arguments_are_rejected(assert_rejected, command_line, message):
    assert_rejected(command_line, message)
