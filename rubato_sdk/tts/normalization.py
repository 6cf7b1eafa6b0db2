"""Text normalization: rewrites Markdown, URLs, dates and currency amounts in their spoken form."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from rubato_sdk.errors import InputError

CURRENCY_NAMES = {"$": "dollar", "£": "pound", "€": "euro"}
_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
_MONTHS = {name[:3]: name for name in _MONTH_NAMES.split()}
_DECADE_NAMES = "tens twenties thirties forties fifties sixties seventies eighties nineties"
_MAGNITUDE_NAMES = {"m": "million", "b": "billion", "t": "trillion"}
MAX_UNWRAPPED_LINE_LENGTH = 40
LINK_TARGET = r"\]\((?:[^()\s]|\([^()\s]{0,100}\)){0,2000}+\)"
"""A regular expression for the end of a Markdown link, from its closing bracket on."""
_EMOJI = "\u231a-\u23ff\u2600-\u266c\u2670-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
EMOJI_MODIFIERS = "\u200d\u20e3\ufe0e\ufe0f"
"""The joiner, the keycap and the presentation selectors."""


def _expand_magnitude(match: re.Match[str]) -> str:
    symbol, amount, magnitude = match.groups()
    if magnitude.lower() in ("k", "thousand"):
        return f"{amount} thousand {CURRENCY_NAMES[symbol]}s"
    return f"{symbol}{amount} {_MAGNITUDE_NAMES[magnitude[0].lower()]}"


def _expand_cents(match: re.Match[str]) -> str:
    symbol, cents = match.groups()
    return f"{int(cents)} {'pence' if symbol == '£' else 'cents'}"


def _expand_iso_date(match: re.Match[str]) -> str:
    year, month, day = match.groups()
    return f"{_MONTH_NAMES.split()[int(month) - 1]} {int(day)}, {year}"


def _expand_decade(match: re.Match[str]) -> str:
    century, decade = match.groups()
    return f"{century} {_DECADE_NAMES.split()[int(decade) - 1]}"


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Terminal control sequences, such as colours.
    (r"\x1b\[[\d;?]{0,30}[A-Za-z]", ""),
    # Markdown links, headings, list items and emphasis.
    (rf"!?\[([^\[\]\n]{{0,300}}){LINK_TARGET}", r"\1"),
    (r"(?m)^#{1,6} (.*?)(?: #{1,6})?$", r"\n\1\n"),
    (r"(?m)^(?:[-*+•]|(\d{1,3})[.)]) ", lambda match: f"\n{match[1]}, " if match[1] else "\n"),
    (r"(?<![\w*])\*{1,3}(?=[^\s*])|(?<=[^\s*])\*{1,3}(?![\w*])|`|~~", ""),
    (r"<br ?/?>", "\n\n"),
    # espeak would read each emoji's name.
    (f"[{EMOJI_MODIFIERS}]", ""),
    (f"[{_EMOJI}]+", " "),
    # phonemizer removes the period of a domain name.
    (r"\bhttps?://", ""),
    (r"(?<=[A-Za-z\d])\.(?=(?:com|org|net|edu|gov|io|ai|co|uk|dev)\b)|(?<=\bwww)\.", " dot "),
    # The line break after a short line is a pause. After a long line it is word wrapping.
    (rf"(?m)^(.{{1,{MAX_UNWRAPPED_LINE_LENGTH}}})\n", r"\1\n\n"),
    (
        r"(?i)([$£€])(\d[\d,.]{0,20}) ?(k|m|bn?|tn|thousand|[mb]illion|trillion)\b",
        _expand_magnitude,
    ),
    (r"([$£€])0\.(\d\d)\b(?! \w+illion)", _expand_cents),
    (r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b", _expand_iso_date),
    (r"\b(1\d|20)([1-9])0'?s\b", _expand_decade),
    # Abbreviations, whose period must not end a sentence.
    (rf"\b({'|'.join(_MONTHS)})t?\. (?=\d)", lambda match: f"{_MONTHS[match[1]]} "),
    (r"\bNo\. (?=\d)", "number "),
    (r"\b([a-z])\.([a-z])\. (?=[a-z\d])", lambda match: f"{match[1]}-{match[2]} ".upper()),
    # The pronoun "I" at the end of a sentence is not an initial.
    (r"(?<=[a-z] )I\. ", "I.\n\n"),
    # espeak spells out some uppercase words, such as IT, so lowercase runs of four or more.
    (r"\b[A-Z][A-Z']{0,30}(?: [A-Z][A-Z']{0,30}\b){3,}", lambda match: match[0].lower()),
]


def check_utf8(text: str) -> None:
    """Raise `InputError` if `text` can't be encoded as UTF-8."""
    if re.search("[\ud800-\udfff]", text):
        raise InputError("text is not valid UTF-8: it contains surrogate code points")


def check_latin_script(text: str) -> None:
    """Raise `InputError` if most of the letters of `text` are not Latin."""
    counts = {letter: count for letter, count in Counter(text).items() if letter.isalpha()}
    letter_count = sum(counts.values())
    latin_count = sum(
        count for letter, count in counts.items() if "LATIN" in unicodedata.name(letter, "")
    )
    if 2 * latin_count < letter_count:
        raise InputError(
            f"the voice supports only English, but only {latin_count} of the text's "
            f"{letter_count} letters are in the Latin script"
        )


def normalize_text(text: str) -> str:
    """Return `text` in spoken form."""
    lines = unicodedata.normalize("NFC", text).splitlines()
    text = "\n".join(" ".join(line.split()) for line in lines)
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)
    return text
