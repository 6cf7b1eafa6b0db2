"""Audio streaming from `model.generate`."""

import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers.small_lm import make_small_model
from helpers.support import assert_close, make_random_events

from rubato_sdk import Detokenizer, Events, InputError
from rubato_sdk.errors import TruncationError
from rubato_sdk.lm import AudioStreamer, TruncationWarning, generation_options, stream_speech


@pytest.fixture(scope="module")
def lm_detokenizer(tiny_mimi):
    return Detokenizer.from_pretrained(f"mimi:{tiny_mimi}", depth=2, offset=258)


def test_stream_speech_yields_one_chunk_for_each_event(model, prompter, lm_detokenizer):
    voice = make_random_events(prompter.vocabulary.codec, 3, depth=2)
    options = generation_options(prompter.vocabulary, seconds=1)
    inputs = prompter("Hello", voice=voice)
    events = prompter.events(model.generate(**inputs, **options)[0])
    chunks = list(stream_speech(model, inputs.to("cpu"), lm_detokenizer, **options))
    assert list(map(len, chunks)) == (960 * events.durations).tolist()
    assert_close(np.concatenate(chunks), lm_detokenizer.decode(events, prompt=voice))


def test_saved_fixed_rate_model_streams_with_a_voice_prompt(fixed_rate_model, tmp_path):
    model, prompter = fixed_rate_model
    model.save_pretrained(tmp_path)
    detokenizer = Detokenizer.from_pretrained(tmp_path)
    voice = Events.from_mimi([[1, 2, 3], [4, 5, 6]], prompter.vocabulary.codec)
    options = generation_options(prompter.vocabulary, seconds=1)
    inputs = prompter("Hello", voice=voice)
    events = prompter.events(model.generate(**inputs, **options)[0])
    chunks = list(stream_speech(model, inputs, detokenizer, **options))
    assert list(map(len, chunks)) == [1920] * 13
    assert_close(np.concatenate(chunks), detokenizer.decode(events, prompt=voice))


def test_saved_warp_model_streams_the_exact_length(warp_model, tmp_path):
    model, prompter = warp_model
    model.save_pretrained(tmp_path)
    detokenizer = Detokenizer.from_pretrained(tmp_path)
    options = generation_options(prompter.vocabulary, seconds=1.23)
    inputs = prompter("Hello", length=1.23)
    events = prompter.events(model.generate(**inputs, **options)[0])
    audio = np.concatenate(list(stream_speech(model, inputs, detokenizer, **options)))
    assert len(audio) == 123 * 240
    assert_close(audio, detokenizer.decode(events))


def test_streamer_times_out_without_ids(lm_detokenizer):
    with pytest.raises(TimeoutError, match="no id"):
        list(AudioStreamer(lm_detokenizer, timeout=0.01))


def test_truncation_by_max_new_tokens_is_reported(model, prompter, lm_detokenizer):
    options = generation_options(prompter.vocabulary, seconds=1) | {"max_new_tokens": 7}
    with pytest.warns(TruncationWarning, match="no end marker"):
        assert len(list(stream_speech(model, prompter("a"), lm_detokenizer, **options))) == 2
    (sequence,) = model.generate(**prompter("a"), **options)
    with pytest.raises(InputError, match="no end marker"):
        prompter.events(sequence)
    assert len(prompter.events(sequence, allow_cut=True)) == 2


def test_truncation_by_max_seconds_is_reported(model, prompter, lm_detokenizer):
    options = generation_options(prompter.vocabulary, max_seconds=0.08)
    with pytest.warns(TruncationWarning, match="reached max_seconds"):
        assert len(list(stream_speech(model, prompter("a"), lm_detokenizer, **options))) == 1


def test_every_truncated_utterance_is_reported_under_the_default_filter(model, prompter):
    options = generation_options(prompter.vocabulary, max_seconds=0.08)
    with warnings.catch_warnings(record=True, action="default") as caught_warnings:
        sequences = [model.generate(**prompter("a"), **options)[0] for _ in range(3)]
    assert [warning.category for warning in caught_warnings].count(TruncationWarning) == 3
    with pytest.raises(TruncationError, match=r"max_seconds=0\.08"):
        prompter.events(sequences[0], max_seconds=0.08)
    assert len(prompter.events(sequences[0], max_seconds=0.08, allow_cut=True)) == 1


def test_voice_prompt_with_a_transcript_initializes_the_decoder(model, prompter, lm_detokenizer):
    voice = make_random_events(prompter.vocabulary.codec, 3, depth=2)
    options = generation_options(prompter.vocabulary, seconds=0.5)
    inputs = prompter("Hello", voice=voice, voice_text="Hi")
    events = prompter.events(model.generate(**inputs, **options)[0])
    audio = np.concatenate(list(stream_speech(model, inputs, lm_detokenizer, **options)))
    assert_close(audio, lm_detokenizer.decode(events, prompt=voice))


def test_model_without_speech_tokens_is_rejected(prompter, lm_detokenizer):
    with pytest.raises(InputError, match=r"vocab_size \(258\) is less than the 452"):
        next(stream_speech(make_small_model(), prompter("a"), lm_detokenizer))


@pytest.mark.parametrize(
    ("texts", "offset", "message"),
    [
        (["a", "b"], 258, "one prompt"),
        (["a" * 999], 258, r"\(1001\) \+ new tokens \(1801\) exceeds max_position_embeddings"),
        (["a"], 0, "the grammar has depth 2 and offset 0"),
    ],
)
def test_errors_are_raised_in_the_caller(model, prompter, lm_detokenizer, texts, offset, message):
    thread_count = threading.active_count()
    options = generation_options(replace(prompter.vocabulary, offset=offset), seconds=60)
    with pytest.raises(InputError, match=message):
        next(stream_speech(model, prompter(texts), lm_detokenizer, **options))
    assert threading.active_count() == thread_count


def test_closing_the_iterator_stops_generation(model, prompter, lm_detokenizer):
    thread_count = threading.active_count()
    options = generation_options(prompter.vocabulary, seconds=60)
    chunks = stream_speech(model, prompter("a"), lm_detokenizer, **options)
    next(chunks)
    chunks.close()
    assert threading.active_count() == thread_count
