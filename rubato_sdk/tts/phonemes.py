"""Converts English text to phonemes with espeak-ng, and splits them into phrases."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any

import numpy as np

from rubato_sdk.errors import RubatoError, require_extra
from rubato_sdk.tts.normalization import CURRENCY_NAMES, check_utf8, normalize_text
from rubato_sdk.tts.words import find_words

with require_extra("tts"):
    from phonemizer.backend import EspeakBackend

_MAX_PHRASE_LENGTH = 150  # in phoneme characters; about the length of a training sentence
_ABBREVIATION = re.compile(r"\b(Mrs?|Ms|Dr|St|Prof|Jr|Sr|vs|[A-Z](?=\. [A-Z]))\.")
_AMOUNT = re.compile(r"([$£€])(\d(?:[\d,]*\d)?)(?:\.(\d\d)\b|(\.\d+))?( (?:[mb]|tr)illion)?")
# Punctuation is a pause only at the end of a word, so "3.5" and "10:30" are not split.
_PAUSE = re.compile(r"""\s*([.,;:!?…]+)["'”’)\]]*(?:\s+|$)|\s*(?:—|--|\s-\s|[()])\s*|\n\s*\n""")  # noqa: RUF001
_CACHED_WORD_COUNT = 4096
_MAX_MATCHED_LENGTH = 600  # matching takes quadratic time, so longer phonemes align linearly
_ESPEAK_LOCK = threading.Lock()  # espeak has global state


def convert_to_phonemes(text: str, *, normalize: bool = True) -> str:
    """Return British IPA with stress marks, and `.`, `,`, `?` or `!` at each pause.

    Training and inference both call this function. `normalize=False` omits `normalize_text`.
    Raises `InputError` if `text` contains surrogates.
    """
    check_utf8(text)
    if normalize:
        text = normalize_text(text)
    # `_PAUSE` takes quadratic time on long runs of whitespace.
    text = re.sub(r"\s{3,}", _collapse_whitespace, text.replace("\0", " "))
    text = _AMOUNT.sub(_expand_amount, _ABBREVIATION.sub(r"\1", text))
    fields = _PAUSE.split(text)
    clauses = []
    for clause, punctuation in zip(fields[::2], [*fields[1::2], "."], strict=True):
        if not any(character.isalnum() for character in clause):
            continue
        with _ESPEAK_LOCK:
            lines = _load_espeak().phonemize([" ".join(clause.split())], strip=True)
        if phonemes := " ".join(lines).strip():
            pause = next((mark for mark in "?!." if mark in (punctuation or "")), ",")
            clauses.append(phonemes + pause)
    return " ".join(clauses)


def split_phrases(phonemes: str) -> list[str]:
    """Split `phonemes` into sentences, and split a long sentence at a comma or else a space."""
    phrases = []
    for sentence in re.split(r"(?<=[.?!]) ", phonemes):
        offset = 0
        while len(sentence) - offset > _MAX_PHRASE_LENGTH:
            window = sentence[offset : offset + _MAX_PHRASE_LENGTH]
            comma_end = window.rfind(",", _MAX_PHRASE_LENGTH // 4) + 1
            space_end = window.rfind(" ", 1) + 1
            character_count = comma_end or space_end or len(window)
            phrases.append(window[:character_count].strip().removesuffix(",") + ",")
            offset += character_count
        phrases.append(sentence[offset:].strip())
    return [phrase for phrase in phrases if phrase.strip(".,?!")]


def align_phonemes(text: str, tokens: Sequence[str]) -> list[int]:
    """Return the spoken characters of `text` after each count of `tokens`, from 0 to all.

    `tokens` concatenate to the phonemes of `text`. Normalization and espeak merge, split and
    reorder words, so each word is also phonemized alone, and the two results are matched.
    """
    words = find_words(text)
    word_phonemes = [_convert_word(text[start:end]) for start, end in words]
    # The offsets of each word's start and end, in the isolated phonemes and in the actual ones.
    lengths = np.array([len(phonemes) for phonemes in word_phonemes], np.int64)
    ends = (lengths + 1).cumsum()
    isolated_offsets = np.column_stack([ends - lengths, ends]).ravel()
    actual = "".join(tokens)
    isolated_knots, actual_knots = _match_strings(" " + " ".join(word_phonemes), actual)
    # Where the actual phonemes have an insertion, such as a pause, it goes between the words.
    epsilons = np.tile([1e-6, -1e-6], len(words))
    actual_offsets = np.interp(isolated_offsets + epsilons, isolated_knots, actual_knots)
    actual_offsets = np.maximum.accumulate(actual_offsets.round(3))
    token_offsets = np.cumsum([0, *map(len, tokens)])
    text_offsets = np.interp(
        token_offsets, [0, *actual_offsets, len(actual)], [0, *np.ravel(words), len(text)]
    )
    return list(map(int, text_offsets))


def _match_strings(left: str, right: str) -> tuple[list[int], list[int]]:
    """Return corresponding offsets in `left` and `right`, from their starts to their ends."""
    blocks = []
    if max(len(left), len(right)) <= _MAX_MATCHED_LENGTH:
        blocks = SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    left_offsets = [block.a + shift for block in blocks for shift in (0, block.size)]
    right_offsets = [block.b + shift for block in blocks for shift in (0, block.size)]
    return [0, *left_offsets, len(left)], [0, *right_offsets, len(right)]


@lru_cache(_CACHED_WORD_COUNT)
def _convert_word(word: str) -> str:
    return convert_to_phonemes(word).rstrip(".,?!")


def _collapse_whitespace(match: re.Match[str]) -> str:
    return "\n\n" if match[0].count("\n") > 1 else " "


def _expand_amount(match: re.Match[str]) -> str:
    symbol, integer, cents, fraction, magnitude = match.groups("")
    if magnitude and cents:
        fraction = f".{cents}"
        cents = ""
    number = f"{integer}{fraction}{magnitude}"
    plural_suffix = "" if number == "1" else "s"
    return f"{number} {CURRENCY_NAMES[symbol]}{plural_suffix} {cents.lstrip('0')}".strip()


@cache
def _load_espeak() -> Any:
    if not EspeakBackend.is_available():
        raise RubatoError(
            "espeak-ng is not installed: run apt install espeak-ng on Debian or Ubuntu, or brew "
            "install espeak-ng on macOS"
        )
    # phonemizer warns whenever a number expands to several words. This logger is private to the
    # backend, so the application's logging configuration is unchanged.
    logger = logging.Logger(__name__, logging.ERROR)
    return EspeakBackend("en-gb", with_stress=True, language_switch="remove-flags", logger=logger)
