"""`Voice` over a scripted backend: live text, one voice throughout, prompts and errors."""

import numpy as np
import pytest
from helpers.support import SAMPLE, make_random_events
from hypothesis import given
from hypothesis import strategies as st

from rubato_sdk import Events, InputError
from rubato_sdk.errors import TruncationError
from rubato_sdk.spec import MIMI_FIXED
from rubato_sdk.tts import VoicePrompt
from rubato_sdk.tts.planning import divide_length

SAMPLES_PER_CHARACTER = 1920
TEXT = "The first clause, and the rest of its sentence. A second one. Third. Fourth."


def test_speech_starts_before_the_text_after_the_first_clause_is_read(fake_voice):
    pieces = iter(["The first", " clause,", " and", " more."])
    next(fake_voice.stream(pieces))
    assert list(pieces) == [" more."]


def test_language_model_gets_whole_sentences_unless_the_text_is_live(fake_voice, backend):
    backend.splits_first_clause = False
    text = "The first clause, and more."
    with fake_voice.create_engine(1, warm_up=False) as engine:
        list(engine.open(text))
        list(fake_voice.stream(text))
        list(fake_voice.stream([text], live=False))
        stream = engine.open()
        stream.feed_text(text)
        list(stream)
        list(fake_voice.stream([text]))
    expected = [text] * 3 + ["The first clause,", "and more."] * 2
    assert [segment.text for segment in backend.added_segments] == expected


def test_later_segments_imitate_the_first_seconds_in_one_batch(fake_voice, backend):
    events = Events.join(fake_voice.events(TEXT))
    first, second, *others = backend.added_segments
    assert first.previous is None
    assert second.previous == (events[:17], "The first clause,")
    expected = (events[:46], "The first clause, and the rest of its sentence.")
    assert [segment.previous for segment in others] == [expected] * 3
    assert max(backend.batch_sizes) == 3
    assert len({segment.seed for segment in backend.added_segments}) == 5
    assert Events.join(fake_voice.events(iter(TEXT))) == events
    assert all(batch.is_closed for batch in backend.batches)


def test_voice_prompt_applies_to_every_segment(fake_voice, backend, tokenizer, tmp_path):
    expected = tokenizer.encode(SAMPLE)
    expected.save(tmp_path / "prompt.rubato")
    for source in (SAMPLE, SAMPLE.read_bytes(), tmp_path / "prompt.rubato", VoicePrompt(expected)):
        assert fake_voice.encode_prompt(source, "Hi") == (expected, "Hi")
    list(fake_voice.events(TEXT, voice=expected))
    for segment in backend.added_segments:
        assert (segment.voice, segment.previous) == ((expected, None), None)


def test_invalid_voice_prompt_is_rejected(fake_voice):
    codec = fake_voice.detokenizer.vocabulary.codec
    for source, message in [
        (make_random_events(codec, 0), "one event"),
        (make_random_events(codec, 400), "60 s"),
        (make_random_events(codec, 5, depth=2), "depth 2"),
        (make_random_events(MIMI_FIXED, 5), "mimi-fixed"),
        ("missing.wav", "no such file"),
        (np.zeros(9), "not ndarray"),
    ]:
        with pytest.raises(InputError, match=message):
            fake_voice.stream("Hello", voice=source)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("word", "error_type", "event_count"),
    [("TRUNCATE", TruncationError, 3), ("REFUSE", InputError, 0)],
)
def test_error_follows_the_audio_before_it(fake_voice, live, word, error_type, event_count):
    text = f"A sentence that is longer than three seconds. Two. {word} this. Never spoken."
    chunks = []
    with pytest.raises(error_type):
        chunks.extend(fake_voice.stream(text, live=live))
    assert sum(map(len, chunks)) == (45 + 4 + event_count) * SAMPLES_PER_CHARACTER
    with pytest.raises(error_type):
        fake_voice.speak(text)


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_divides_the_duration(fake_voice, speed):
    assert len(fake_voice.speak("Hello.", speed=speed)) == 6 * SAMPLES_PER_CHARACTER / speed


def test_seconds_is_exact_for_pieces(fake_voice):
    assert Events.join(fake_voice.events(iter(TEXT), seconds=4.2)).seconds == 4.2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Hello", {"speed": 4.1}, "speed must be"),
        ("Hello", {"speed": 2, "seconds": 1}, "not both"),
        (TEXT, {"seconds": 0.2}, "at least one event"),
        (b"Hello", {}, "not bytes"),
        (None, {}, "not NoneType"),
        (["Hello", 3], {}, "not int"),
        (["?", " "], {}, "no words"),
    ],
)
def test_invalid_request_is_rejected(fake_voice, text, options, message):
    with pytest.raises(InputError, match=message):
        list(fake_voice.stream(text, **options))


@given(st.lists(st.floats(0.01, 50), min_size=1), st.integers(0, 500), st.integers(0, 900))
def test_divided_length_has_exact_sums(weights, extra_event_count, extra_frame_count):
    event_count = len(weights) + extra_event_count
    lengths = divide_length(event_count + extra_frame_count, event_count, weights)
    assert np.sum(lengths, 0).tolist() == [event_count + extra_frame_count, event_count]
    assert all(frame_count >= count >= 1 for frame_count, count in lengths)
