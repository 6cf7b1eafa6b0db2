"""`Voice`, with a small trained model."""

import json
import pickle

import numpy as np
import pytest
from helpers.support import assert_close, run_python
from helpers.training import needs_espeak

from rubato_sdk import Budget, Events, InputError, ModelError
from rubato_sdk.tts import Voice
from rubato_sdk.tts.model import EventModelConfig

pytestmark = needs_espeak
TEXT = "Text 3. And text 12!"


def test_stream_yields_one_chunk_per_event_and_depends_on_seed(voice):
    events = Events.join(voice.events(TEXT, seed=1))
    chunks = list(voice.stream(TEXT, seed=1))
    assert list(map(len, chunks)) == (24_000 // events.codec.grid * events.durations).tolist()
    assert_close(np.concatenate(chunks), voice.detokenizer.decode(events))
    assert Events.join(voice.events(TEXT, seed=2)) != events


@pytest.mark.parametrize("seconds", [3, 4.52, 7.01])
def test_seconds_is_exact_across_sentences(voice, seconds):
    events = Events.join(voice.events("Text 1. Text 2, and 3? Text 4.", seconds=seconds))
    assert len(events) == Budget.from_pretrained(events.codec.name).events(seconds)
    assert events.frames == np.ceil(events.codec.grid * seconds - 1e-6)


@pytest.mark.parametrize(
    ("text", "seconds", "message"),
    [
        ("你好世界", None, "Latin script"),
        ("caf\udce9", None, "UTF-8"),
        ("?! ", None, "no words"),
        ("Hi", 60, "seconds must be from"),
        ("x" * 1_000_001, None, "limit"),
    ],
    ids=["non_latin", "surrogate", "no_words", "seconds_out_of_range", "too_long"],
)
def test_invalid_request_is_rejected_before_iteration(voice, text, seconds, message):
    with pytest.raises(InputError, match=message):
        voice.stream(text, seconds=seconds)


def test_pieces_give_the_same_speech_as_the_whole_text(voice):
    text = "Text 3 and text 4, then text 1.5. And text 12!"
    expected = list(voice.stream(text, seed=2))
    actual = list(voice.stream(iter(text), seed=2))
    assert np.array_equal(np.concatenate(actual), np.concatenate(expected))
    assert_close(voice.speak(iter(text), seed=2), np.concatenate(expected))


@pytest.mark.parametrize("speed", [0.8, 0.9])
def test_low_speed_scales_the_estimated_duration(voice, speed):
    text = "Text 3 and text 12"
    seconds = len(voice.speak(text, speed=speed)) / voice.sample_rate
    assert seconds == pytest.approx(voice.natural_seconds(text) / speed, abs=0.04 / speed)


def test_live_text_in_another_script_is_rejected(voice):
    with pytest.raises(InputError, match="Latin script"):
        list(voice.stream(["Text 3 and text 4. ", "Это предложение написано по-русски."]))


def test_live_text_may_begin_with_a_foreign_word(voice):
    pieces = ["Да! ", "Text 3 and text 4."]
    assert Events.join(voice.events(pieces)) == Events.join(voice.events("".join(pieces)))


def test_long_live_text_in_another_script_is_rejected_before_its_end(voice):
    pieces = iter(["Это предложение написано по-русски. "] * 10)
    with pytest.raises(InputError, match="Latin script"):
        next(voice.stream(pieces))
    assert len(list(pieces)) == 7


def test_single_speaker_voice_rejects_a_prompt_and_an_upstream(voice, tmp_path):
    with pytest.raises(InputError, match="no voice prompt"):
        voice.stream(TEXT, voice=Events.join(voice.events(TEXT)))
    with pytest.raises(InputError, match="language model"):
        Voice.from_pretrained(upstream="http://127.0.0.1:1")


def test_pickled_voice_generates_same_events(voice):
    copied_voice = pickle.loads(pickle.dumps(voice))
    assert Events.join(copied_voice.events(TEXT)) == Events.join(voice.events(TEXT))


def test_saved_voice_generates_same_events(voice, tmp_path):
    voice.save(tmp_path)
    loaded_voice = Voice.from_pretrained(folder=tmp_path, device="cpu")
    assert Events.join(loaded_voice.events(TEXT)) == Events.join(voice.events(TEXT))


@pytest.mark.parametrize("file_name", ["model.safetensors", "text.model"])
def test_corrupt_or_missing_file_error_contains_file_name(voice, tmp_path, file_name):
    voice.save(tmp_path)
    (tmp_path / file_name).write_bytes(b"truncated")
    with pytest.raises(ModelError, match=file_name):
        Voice.from_pretrained(tmp_path)
    (tmp_path / file_name).unlink()
    with pytest.raises(ModelError, match=file_name):
        Voice.from_pretrained(tmp_path)


def test_missing_or_inconsistent_record_is_rejected(voice, tmp_path):
    with pytest.raises(ModelError, match="not a voice directory"):
        Voice.from_pretrained(tmp_path)
    voice.save(tmp_path)
    record = json.loads((tmp_path / "voice.json").read_text())
    record["sizes"]["width"] = 1 << 20
    (tmp_path / "voice.json").write_text(json.dumps(record))
    with pytest.raises(ModelError, match="imply at least"):
        Voice.from_pretrained(tmp_path)


@pytest.mark.parametrize("dropout", ["0.1", None, -0.1, 1])
def test_invalid_dropout_raises_input_error(voice, tmp_path, dropout):
    with pytest.raises(InputError, match="dropout"):
        EventModelConfig(text_tokens=10, max_duration=10, dropout=dropout)
    voice.save(tmp_path)
    record = json.loads((tmp_path / "voice.json").read_text())
    record["sizes"]["dropout"] = dropout
    (tmp_path / "voice.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="dropout"):
        Voice.from_pretrained(tmp_path)


@pytest.mark.slow
def test_import_requires_only_tts_extra():
    code = "import sys, rubato_sdk.tts; print({'pyarrow', 'accelerate'} & set(sys.modules))"
    assert run_python(code) == "set()\n"
