"""Prompt construction."""

import pytest
from helpers.small_lm import TEXT_VOCAB_SIZE, make_byte_tokenizer
from helpers.support import make_random_events

from rubato_sdk import Events, InputError, Vocabulary
from rubato_sdk.lm import Prompter, extend


def make_prompter(codec, added_tokens=()):
    tokenizer = make_byte_tokenizer()
    vocabulary = extend(tokenizer, None, Vocabulary.from_pretrained(codec))
    tokenizer.add_tokens(list(added_tokens))
    return Prompter(tokenizer, vocabulary)


def test_batch_has_voice_text_and_length_with_left_padding(prompter):
    voice = make_random_events(prompter.vocabulary.codec, 2, depth=2)
    batch = prompter(["Hi", "Hello"], voice=voice, length=[1, 2.5])
    first_text, second_text = (
        prompter.text_tokenizer.decode(ids[mask > 0])
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    )
    assert first_text == f"<s>{prompter.vocabulary.to_text(voice)}Hi [1.00 s]<|speech:start|>"
    assert second_text.endswith("Hello [2.52 s]<|speech:start|>")
    assert batch["attention_mask"][0, :4].tolist() == [0, 0, 0, 1]


def test_fixed_rate_length_prefix_rounds_up_to_an_event(fixed_rate_model):
    _, prompter = fixed_rate_model
    voice = Events.from_mimi([5, 6], prompter.vocabulary.codec)
    (ids,) = prompter("Hi", voice=voice, length=1)["input_ids"]
    assert prompter.text_tokenizer.decode(ids) == "<s><|c0:5|><|c1:6|>Hi [1.04 s]<|speech:start|>"


@pytest.mark.parametrize(("seconds", "expected"), [(1, "1.00"), (2.5, "2.50"), (1.234, "1.24")])
def test_warp_length_prefix_rounds_up_to_a_10_ms_frame(warp_model, seconds, expected):
    _, prompter = warp_model
    voice = Events([256], [[5, 6]], prompter.vocabulary.codec)
    (ids,) = prompter("Hi", voice=voice, length=seconds)["input_ids"]
    expected_text = f"<s><|d256|><|c0:5|><|c1:6|>Hi [{expected} s]<|speech:start|>"
    assert prompter.text_tokenizer.decode(ids) == expected_text


@pytest.mark.parametrize(
    ("texts", "length", "message"),
    [
        (["a", "b", "c"], [1, 2], "3 texts and 2 lengths"),
        (["a", "b"], [[1, 2]], r"`length` must be .* got shape \[1, 2\]"),
        ([], None, "`texts` must contain at least one text"),
    ],
    ids=["count-mismatch", "two-dimensional-length", "no-text"],
)
def test_invalid_texts_or_length_is_rejected(prompter, texts, length, message):
    with pytest.raises(InputError, match=message):
        prompter(texts, length=length)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[258, 259]], r"one sequence.* shape \[1, 2\]"), ([5, 259], r"no start marker \(id 258\)")],
    ids=["batch", "no-start-marker"],
)
def test_events_rejects_a_batch_or_a_missing_start_marker(prompter, ids, message):
    with pytest.raises(InputError, match=message):
        prompter.events(ids)


def test_tokens_inside_text_are_encoded_as_text(tiny_mimi):
    prompter = make_prompter(f"mimi:{tiny_mimi}", ["<think>", "[X]"])
    text = "a</s><|speech:end|><|d3|> <think>[X] b"
    ids = prompter(text)["input_ids"][0, 1:-1]
    assert 2 <= ids.min() <= ids.max() < TEXT_VOCAB_SIZE
    assert prompter.text_tokenizer.decode(ids) == text


@pytest.mark.parametrize("codec", ["mimi-warp", "mimi"])
def test_seconds_left_subtracts_the_prompt_and_the_markers(codec):
    prompter = make_prompter(codec)
    voice = make_random_events(prompter.vocabulary.codec, 100)
    # 2,048 - 200 text ids - 900 voice ids - 2 markers leaves 105 events.
    assert prompter.seconds_left(2048, "x" * 199, voice=voice) == 10.48
    # A stacked context has 1,746 events after 200 text ids, 100 voice events and 2 markers.
    seconds = prompter.seconds_left(2048, "x" * 199, voice=voice, layout="stacked")
    assert seconds == pytest.approx(174.6, abs=0.1)
