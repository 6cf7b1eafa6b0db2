"""Splitting live text into clauses and sentences."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rubato_sdk.tts.segmentation import MAX_SEGMENT_LENGTH, MAX_WORD_LENGTH, TextSegmenter

LONG_LINE = "this line is longer than forty characters and"
FRAGMENTS = [
    *["word", "Smith", "Dr.", "no", "3", "1,000", "3.5", "你好", "好" * 70, "x" * 190, LONG_LINE],
    *[
        " ",
        " ",
        " ",
        "\n",
        "\r\n",
        "- ",
        "# ",
        "1. ",
        ".",
        ",",
        "?",
        '"',
        "。",
        "」",
        "[",
        "]",
        "(",
    ],
]


def split_pieces(pieces):
    segmenter = TextSegmenter()
    return [span for piece in pieces for span in segmenter.push(piece)] + segmenter.flush()


@pytest.mark.parametrize(
    "marked_text",
    [
        "When it rains,| we stay in, and read.| Then we eat!| Do you?",
        "Well, that is all,| I think, for now.",
        "Dr. Smith met Prof. J. R. Jones at 9 a.m. on Jan. 5 in the U.S. today.| Good.",
        "It weighs approx. 3.5 kg and costs $1,000.50.| See Fig. 3 or No. 5 first.| No.| Really.",
        "It was on March 15, 2024 at 10:30.| Visit example.com now.",
        "Wir treffen uns am 3. Oktober bzw. z. B. danach.| Gut.",
        'She said "Stop."| **Then go.**| See [part one. Part two](http://a.b) too.',
        f"See| [the whole guide](http://a.b/{'c' * 200})| today.",
        "# Title|\nBuy these|\n1. milk|\n- eggs",
        f"{LONG_LINE}\nit wraps {LONG_LINE}|\n- an item",
        "今天天气很好，|我们去公园，好吗？|「好。」|走吧",  # noqa: RUF001
        "火车明天上午10：30出发。|“好。”",  # noqa: RUF001
        "यह पहला वाक्य है।| यह दूसरा है।",
        "هل أنت هنا؟| نعم.",
    ],
)
def test_boundaries_are_at_the_marks(marked_text):
    expected = [text.strip().replace("\n", " ") for text in marked_text.split("|")]
    text = marked_text.replace("|", "")
    assert [span.text for span in split_pieces([text])] == expected
    assert [span.text for span in split_pieces(text)] == expected


@pytest.mark.parametrize("text", ["When it rains, ", "Hello there. ", "Yes!\n", "你好。我"])
def test_first_segment_is_returned_without_waiting_for_more_text(text):
    assert len(TextSegmenter().push(text)) == 1


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40), st.lists(st.integers(0, 600)))
def test_segments_cover_the_text_and_do_not_depend_on_the_pieces(fragments, cuts):
    text = "".join(fragments)
    spans = split_pieces([text])
    assert split_pieces(text) == spans
    assert (
        split_pieces(text[start:end] for start, end in pairwise([0, *sorted(cuts), None])) == spans
    )
    for offset, segment in spans:
        assert segment == re.sub("[\r\n]", " ", text[offset : offset + len(segment)])
    words = [word for span in spans for word in re.findall("[0-9A-Za-z]+|[你好]", span.text)]
    assert words == re.findall("[0-9A-Za-z]+|[你好]", text)


def test_long_sentence_is_split_between_words_and_not_after_a_number():
    spans = split_pieces(["weigh 25 kg " * 100])
    assert max(len(span.text) for span in spans) <= MAX_SEGMENT_LENGTH
    assert {span.text.split()[-1] for span in spans} <= {"weigh", "kg"}


def test_endless_word_is_split_at_the_limit():
    lengths = [len(span.text) for span in split_pieces(["x" * (2 * MAX_WORD_LENGTH + 5)])]
    assert lengths == [MAX_WORD_LENGTH, MAX_WORD_LENGTH, 5]
