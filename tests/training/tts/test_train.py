"""`train_voice`, with small models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.corpora import make_source
from helpers.training import (
    SMALL_VOICE_CONFIG,
    SMALL_VOICE_OPTIONS,
    get_small_voice_directory,
    get_transcribed_corpus,
    needs_espeak,
    read_logged_losses,
)

from rubato_sdk import Events, InputError
from rubato_sdk.corpus import tokenize
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.trainer import Trainer
from rubato_sdk.training.tts.data import prepare_voice_data
from rubato_sdk.training.tts.train import VoiceTask, train_voice
from rubato_sdk.tts import Voice

pytestmark = needs_espeak


@pytest.fixture
def corpus(tiny_mimi):
    return get_transcribed_corpus(tiny_mimi)


@pytest.fixture
def voice_directory(tiny_mimi):
    return get_small_voice_directory(tiny_mimi)


def test_training_reduces_loss(voice_directory):
    losses = list(read_logged_losses(voice_directory).values())
    assert np.mean(losses[-5:]) < 0.7 * losses[0]


def test_run_resumes_exactly_after_time_limit(corpus, voice_directory, tmp_path):
    def train_small_voice(output_directory, config=SMALL_VOICE_CONFIG, **options):
        return train_voice(corpus, output_directory, config, **SMALL_VOICE_OPTIONS, **options)

    assert train_small_voice(tmp_path, minutes=0).step == 1
    with pytest.raises(InputError, match="seed 0, not 1"):
        train_small_voice(tmp_path, replace(SMALL_VOICE_CONFIG, seed=1))
    train_small_voice(tmp_path)
    assert read_logged_losses(tmp_path) == read_logged_losses(voice_directory)
    expected_weights = (voice_directory / "model.safetensors").read_bytes()
    assert (tmp_path / "model.safetensors").read_bytes() == expected_weights
    with pytest.raises(InputError, match="is not empty"):
        train_small_voice(corpus)


def test_finetuning_with_muon_resumes_exactly(corpus, voice_directory, tmp_path):
    def finetune_voice(name, start_from=voice_directory, **options):
        config = TrainingConfig(steps=12, learning_rate=0.01, warmup_steps=5, muon=True)
        train_voice(
            corpus, tmp_path / name, config, start_from=start_from, batch_events=40, **options
        )

    finetune_voice("uninterrupted")
    finetune_voice("resumed", minutes=0)
    finetune_voice("resumed")
    losses = read_logged_losses(tmp_path / "uninterrupted")
    assert losses == read_logged_losses(tmp_path / "resumed")
    assert max(losses.values()) < 0.7 * read_logged_losses(voice_directory)[1]

    finetune_voice("uninterrupted", stretch=1.25)
    base_voice = Voice.from_pretrained(voice_directory)
    voice = Voice.from_pretrained(tmp_path / "uninterrupted")
    assert not torch.allclose(
        voice.backend.model.reading.weight, base_voice.backend.model.reading.weight, atol=1e-3
    )
    expected_seconds = 1.25 * base_voice.natural_seconds("Text 3")
    assert voice.natural_seconds("Text 3") == pytest.approx(expected_seconds)
    with pytest.raises(InputError, match="determines the depth"):
        finetune_voice("other", depth=2)
    with pytest.raises(InputError, match="created with start"):
        finetune_voice("uninterrupted", start_from=tmp_path / "resumed")


def test_run_started_on_unnormalized_text_resumes_on_it(tmp_path, tiny_mimi):
    corpus = tmp_path / "corpus"
    tokenize(make_source(tmp_path / "source", 2, seconds=2, text="No. 5 is $5k"), corpus, tiny_mimi)
    config = TrainingConfig(steps=3)
    sizes = SMALL_VOICE_OPTIONS["sizes"]
    data = prepare_voice_data(corpus, normalize=False)
    for name, minutes in (("uninterrupted", 10), ("resumed", 0)):
        task = VoiceTask(data, batch_events=40, seed=0, sizes=sizes)
        task.settings.pop("text_normalization")  # release 0.3.0 did not store this key
        Trainer(task, config, tmp_path / name).run(minutes=minutes)
    for name in ("resumed", "new"):
        train_voice(corpus, tmp_path / name, config, batch_events=40, sizes=sizes)
    expected_losses = read_logged_losses(tmp_path / "uninterrupted")
    assert read_logged_losses(tmp_path / "resumed") == expected_losses
    assert read_logged_losses(tmp_path / "new") != expected_losses


def test_voice_trains_and_speaks_with_fixed_duration_codec(tmp_path, tiny_mimi):
    source = make_source(tmp_path / "source", 4, seconds=0.5)
    tokenize(source, tmp_path / "corpus", f"mimi-fixed:{tiny_mimi}")
    train_voice(tmp_path / "corpus", tmp_path / "voice", TrainingConfig(2), **SMALL_VOICE_OPTIONS)
    voice = Voice.from_pretrained(tmp_path / "voice")
    text = "Text 1. Text 2, and 3? Text 4."
    events = Events.join(voice.events(text))
    assert events.codec.name == "mimi-fixed"
    assert set(events.durations.tolist()) == {2}
    assert len(voice.speak(text)) == 1920 * len(events)
    for seconds, event_count in ((4, 50), (4.1, 52)):
        assert len(voice.speak(text, seconds=seconds)) == 1920 * event_count


def test_voice_trains_and_speaks_with_mimi_warp(tmp_path, tiny_mimi):
    source = make_source(tmp_path / "source", 4, seconds=0.5)
    tokenize(source, tmp_path / "corpus", f"mimi-warp:{tiny_mimi}")
    train_voice(tmp_path / "corpus", tmp_path / "voice", TrainingConfig(2), **SMALL_VOICE_OPTIONS)
    voice = Voice.from_pretrained(tmp_path / "voice")
    text = "Text 1. Text 2, and 3? Text 4."
    events = Events.join(voice.events(text))
    assert events.codec.name == "mimi-warp"
    assert len(voice.speak(text)) == 240 * events.frames
    for seconds, frame_count in ((3, 300), (4.01, 401), (4.567, 457)):
        events = Events.join(voice.events(text, seconds=seconds))
        assert events.frames == frame_count
        assert len(voice.speak(text, seconds=seconds)) == 240 * frame_count
