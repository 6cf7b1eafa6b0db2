"""Text normalization, phonemization and phrase splitting."""

import subprocess

import pytest
from helpers.training import needs_espeak
from hypothesis import given
from hypothesis import strategies as st

from rubato_sdk import RubatoError
from rubato_sdk.tts import phonemes
from rubato_sdk.tts.phonemes import align_phonemes, convert_to_phonemes, split_phrases

pytestmark = needs_espeak


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It costs $3.50", "It costs three dollars fifty."),
        ("£1 or €2.5 million", "one pound or 2.5 million euros"),
        ("Dr. Smith (aged 42)", "Doctor Smith, aged 42,"),
        ('"Really?" he said — twice…', "Really? he said, twice,"),
        ("one\nline", "one line"),
    ],
)
def test_amounts_abbreviations_and_pauses_match_spoken_form(written, spoken):
    actual = convert_to_phonemes(written, normalize=False)
    assert actual.rstrip(".,") == convert_to_phonemes(spoken, normalize=False).rstrip(".,")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("# Title\nSome **bold** and [a link](http://a.b/c)", "Title, Some bold and a link"),
        ("Buy:\n1. milk\n2. bread\n- eggs", "Buy, 1, milk, 2, bread, eggs"),
        ("2 * 3 in the US", "2 * 3 in the US"),
        ("IT IS UP TO US", "it is up to us"),
        ("$5k, $3M or $0.99", "5 thousand dollars, 3 million dollars or 99 cents"),
        ("2024-03-15 in the 1990s", "March 15, 2024 in the 19 nineties"),
        ("No. 5 on Jan. 5", "number 5 on January 5"),
        ("So do I. Then go", "So do I.\n\nThen go"),
        ("\x1b[1;32mgreen\x1b[0m text", "green text"),
        ("**Sure \U0001f60a**! I \u2764\ufe0f it\U0001f44d\U0001f3fd.", "Sure! I it."),
        ("## Notes ##\n~~Old~~ text<br>[new](http://a.b/c_(d))", "Notes, Old text, new"),
        ("See https://www.example.com today", "See www dot example dot com today"),
        ("cafe\u0301", "caf\u00e9"),
        ("far" + " " * 200_000 + "apart", "far apart"),
    ],
    ids=[
        "markdown",
        "list",
        "multiplication",
        "uppercase",
        "currency",
        "date",
        "abbreviation",
        "pronoun",
        "terminal_colour",
        "emoji",
        "extended_markdown",
        "url",
        "combining_accent",
        "long_whitespace",
    ],
)
def test_normalized_text_matches_spoken_form(written, spoken):
    assert convert_to_phonemes(written) == convert_to_phonemes(spoken, normalize=False)


def test_phonemes_match_espeak_command():
    command = ["espeak-ng", "-q", "--ipa", "-v", "en", "ask for 3.5 tomatoes"]
    expected = subprocess.check_output(command, encoding="utf-8").strip() + "?"
    assert convert_to_phonemes("Ask for 3.5 tomatoes?") == expected


@pytest.mark.parametrize(
    "prefix",
    ["", "It is one of the ", "Pay $3.50 on 2024-03-15, ", "**See** [this](http://a.b/c) "],
)
def test_alignment_locates_a_word_in_the_original_text(prefix):
    text = f"{prefix}giraffes at last."
    actual_phonemes = " " + convert_to_phonemes(text)
    word_phonemes = convert_to_phonemes("giraffes").rstrip(".")
    start = actual_phonemes.index(word_phonemes)
    offsets = align_phonemes(text, list(actual_phonemes))
    assert offsets == sorted(offsets)
    assert (offsets[0], offsets[-1]) == (0, len(text))
    assert text[offsets[start] : offsets[start + len(word_phonemes)]] == "giraffes"


def test_missing_espeak_error_contains_install_command(monkeypatch):
    phonemes._load_espeak.cache_clear()
    monkeypatch.setattr(phonemes.EspeakBackend, "is_available", lambda: False)
    with pytest.raises(RubatoError, match="apt install espeak-ng"):
        convert_to_phonemes("hello")


@given(st.lists(st.sampled_from(["ab", "cdefg,", "h.", "i" * 170, "jk?"]), max_size=90))
def test_split_phrases_bounds_length_and_preserves_letters(words):
    phrases = split_phrases(" ".join(words))
    assert all(len(phrase) <= 151 for phrase in phrases)
    assert list(filter(str.isalpha, "".join(phrases))) == list(filter(str.isalpha, "".join(words)))
