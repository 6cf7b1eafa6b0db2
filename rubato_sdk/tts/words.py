"""Finds the words of a text."""

from __future__ import annotations

import re
import unicodedata

from rubato_sdk.tts.normalization import EMOJI_MODIFIERS, LINK_TARGET
from rubato_sdk.tts.segmentation import UNSPACED_SCRIPTS

_TOKEN = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\s—{UNSPACED_SCRIPTS}]+")
_SPOKEN_PUNCTUATION = "%&@"
_WORD_SUFFIX = re.compile(rf"(?:{LINK_TARGET}|[^\w\s])*")


def find_words(text: str) -> list[tuple[int, int]]:
    """Return the start and end offset of each word, without the punctuation around it.

    In Chinese and Japanese, each character is a word. A Markdown link's URL is not a word.
    """
    text = re.sub(LINK_TARGET, lambda match: " " * len(match[0]), text)
    words = []
    for match in _TOKEN.finditer(text):
        indices = [index for index in range(*match.span()) if _is_spoken(text[index])]
        if indices:
            words.append((indices[0], indices[-1] + 1))
    return words


def skip_word_suffix(text: str, end_offset: int) -> int:
    """Return the offset after any punctuation and link URL that follow a word's `end_offset`."""
    match = _WORD_SUFFIX.match(text, end_offset)
    return match.end() if match else end_offset


def _is_spoken(character: str) -> bool:
    if character in EMOJI_MODIFIERS:
        return False
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sc" or character in _SPOKEN_PUNCTUATION
