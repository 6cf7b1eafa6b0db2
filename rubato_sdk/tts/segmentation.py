"""Splits text into clauses and sentences as it arrives, in any language.

A boundary depends only on the text, and never on how the text was divided into pieces.
"""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from rubato_sdk.tts.normalization import MAX_UNWRAPPED_LINE_LENGTH

MAX_SEGMENT_LENGTH = 200
"""The length at which a sentence is split. A character of `UNSPACED_SCRIPTS` counts as 3."""
MAX_WORD_LENGTH = 2000
UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
"""Kana and Han, as a regular expression's character ranges."""
_UNSPACED_CHARACTER_LENGTH = 3
_MIN_FIRST_CLAUSE_LENGTH = 10
_MAX_ABBREVIATION_LENGTH = 5
_LOOKAHEAD_LENGTH = 16

_CLOSERS = "\"'”’»)\\]*_」』）】》"  # noqa: RUF001
_SENTENCE_MARKS = ".!?…।॥؟۔։።។။。！？"  # noqa: RUF001
_BOUNDARY = re.compile(
    rf"(?P<mark>[.!?…।॥؟۔։።។။,;:،؛])[{_CLOSERS}“]{{0,4}}(?=\s)"  # noqa: RUF001
    rf"|(?P<wide_mark>[。！？，、；：])[{_CLOSERS}]{{0,4}}+(?=[^。！？])"  # noqa: RUF001
    r"|\n"
)
_LIST_ITEM = re.compile(r"[ \t]{0,8}(?:[-*+•]|#{1,6}|\d{1,3}[.)])\s")
_INCOMPLETE_LIST_ITEM = re.compile(r"[ \t]{0,8}(?:[-*+•]|#{1,6}|\d{1,3}[.)]?)?\Z")
_OPEN_LINK = re.compile(r"(?<!\x1b)\[[^\[\]]*\Z")
_LAST_WORD = re.compile(r"(?<![\w.,:'’])[\w.,:'’]+\Z")  # noqa: RUF001
_NEXT_CHARACTER = re.compile(r"[^\S\n]{0,4}+(.)", re.DOTALL)
_WORD_CHARACTER = re.compile(r"[^\W_]")
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPTS}]")
_WORD_GAP = re.compile(rf"(?<=\S)(?=\s)|(?<=[{UNSPACED_SCRIPTS}])(?=[{UNSPACED_SCRIPTS}])")
_NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# An initial, a dotted abbreviation, an ordinal or list number, or a word with no vowel.
_ABBREVIATION = re.compile(r"\w|(?:[^\W\d]{1,3}\.)+[^\W\d]{1,3}|\d{1,2}|[b-df-hj-np-tv-xz]{2,4}")
_ABBREVIATIONS = frozenset(
    """
    adm al approx apr apt assn aug ave avg blvd bros ca capt cent co col corp dec dept dist ed eq
    esp esq est etc ext feb fig figs gen gov hon ibid inc incl jan jul jun maj mar max messrs min
    misc no nos nov oct op pres prof ref rep rev sec sen sep sept tel univ ver viz vol
    abs allg evtl inkl sog usw av env mlle mme ste aprox avda dra sra srta ud uds dott ecc sig
    гг др им млн млрд пр руб см стр тыс ул
    """.split()  # noqa: RUF001, SIM905
)
# These are also words or names, so the next word decides.
_AMBIGUOUS_ABBREVIATIONS = frozenset({"no", "max", "cent", "sec", "min", "fig", "est", "mar"})


class TextSpan(NamedTuple):
    """A segment, and the offset of its first character in the whole text."""

    offset: int
    text: str
    """The original characters, except that each line break is a space."""


class _IncompleteTextError(Exception):
    """The next boundary depends on text that has not arrived."""


class TextSegmenter:
    """Ends segments at sentences, and with `splits_first_clause` the first one at a clause.

    A segment contains a letter or a digit, and never ends inside a word, a number or an
    abbreviation, unless the word exceeds `MAX_WORD_LENGTH`.
    """

    def __init__(self, splits_first_clause: bool = True) -> None:
        self._splits_first_clause = splits_first_clause
        self._buffer = ""
        self._buffer_offset = 0
        self._start = 0  # in the buffer, which also retains the start of the current line
        self._ends_at_clause = self._splits_first_clause

    def push(self, piece: str) -> list[TextSpan]:
        """Append `piece`, and return the segments that it completes."""
        retained_start = max(self._start - MAX_UNWRAPPED_LINE_LENGTH - 1, 0)
        self._buffer = self._buffer[retained_start:] + piece
        self._buffer_offset += retained_start
        self._start -= retained_start
        return self._take_spans(is_complete=False)

    def flush(self) -> list[TextSpan]:
        """Return the segments of all the buffered text. More text may follow."""
        spans = self._take_spans(is_complete=True)
        self._ends_at_clause = self._splits_first_clause
        return spans

    def _take_spans(self, is_complete: bool) -> list[TextSpan]:
        spans = []
        while self._skip_whitespace():
            try:
                end = self._find_end(is_complete)
            except _IncompleteTextError:
                if not is_complete:
                    break
                end = len(self._buffer)
            text = self._buffer[self._start : end].rstrip()
            if _WORD_CHARACTER.search(text):
                spans.append(
                    TextSpan(self._buffer_offset + self._start, re.sub("[\r\n]", " ", text))
                )
                self._ends_at_clause = False
            self._start = end
        return spans

    def _skip_whitespace(self) -> bool:
        """Return whether any text remains."""
        while self._start < len(self._buffer) and self._buffer[self._start].isspace():
            self._start += 1
        return self._start < len(self._buffer)

    def _find_end(self, is_complete: bool) -> int:
        text = self._buffer
        start = self._start
        limit = self._find_length_limit()
        clause_end = None
        for match in _BOUNDARY.finditer(text, start, limit + 1):
            mark = match["mark"] or match["wide_mark"]
            if mark is None:
                if self._is_line_break(match.start(), is_complete):
                    return match.end()
            elif self._is_pause(match, is_complete):
                length = _measure_length(text[start : match.end()])
                if mark in _SENTENCE_MARKS or (
                    self._ends_at_clause and length >= _MIN_FIRST_CLAUSE_LENGTH
                ):
                    return match.end()
                if length >= MAX_SEGMENT_LENGTH // 4:
                    clause_end = match.end()
        if len(text) < limit + _LOOKAHEAD_LENGTH and not (is_complete and len(text) > limit):
            raise _IncompleteTextError
        return clause_end or self._find_word_end(limit)

    def _find_length_limit(self) -> int:
        """Return the offset at which the segment reaches `MAX_SEGMENT_LENGTH`."""
        limit = self._start + MAX_SEGMENT_LENGTH
        for match in _UNSPACED_CHARACTER.finditer(self._buffer, self._start, limit):
            if match.start() >= limit:
                break
            limit = max(limit - _UNSPACED_CHARACTER_LENGTH + 1, match.end())
        return limit

    def _is_line_break(self, offset: int, is_complete: bool) -> bool:
        """Return whether the newline at `offset` is a pause, as opposed to word wrapping."""
        text = self._buffer
        if self._buffer_offset + offset <= MAX_UNWRAPPED_LINE_LENGTH:
            return True
        if "\n" in text[max(offset - MAX_UNWRAPPED_LINE_LENGTH - 1, 0) : offset]:
            return True
        if text[self._start] == "#" or _LIST_ITEM.match(text, offset + 1):
            return True
        if not is_complete and _INCOMPLETE_LIST_ITEM.match(text, offset + 1):
            raise _IncompleteTextError
        return False

    def _is_pause(self, match: re.Match[str], is_complete: bool) -> bool:
        """Return whether the punctuation of `match` ends a clause or a sentence."""
        prefix = self._buffer[self._start : match.start()]
        if not _WORD_CHARACTER.search(prefix) or _OPEN_LINK.search(prefix + match[0]):
            return False
        word_match = _LAST_WORD.search(prefix)
        word = word_match[0] if word_match else ""
        if match["mark"] == "," and word[-1:].isdigit():  # "March 15, 2024"
            return not self._peek_next_character(match.end(), is_complete).isdigit()
        if match["wide_mark"]:
            return not (prefix[-1].isdigit() and self._buffer[match.end()].isdigit())
        if match["mark"] != ".":
            return True
        if word.lower() not in _AMBIGUOUS_ABBREVIATIONS:
            if _is_abbreviation(word):
                return False
            if not (word.istitle() and len(word) <= _MAX_ABBREVIATION_LENGTH):
                return True
        next_character = self._peek_next_character(match.end(), is_complete)
        return not (next_character.islower() or next_character.isdigit())

    def _peek_next_character(self, offset: int, is_complete: bool) -> str:
        match = _NEXT_CHARACTER.match(self._buffer, offset)
        if match is None and not is_complete:
            raise _IncompleteTextError
        return match[1] if match else ""

    def _find_word_end(self, limit: int) -> int:
        """Return the last gap between words before `limit`, or else the first one after it."""
        text = self._buffer
        gaps = [match.start() for match in _WORD_GAP.finditer(text, self._start + 1, limit + 1)]
        for gap in reversed(gaps):
            is_bound = text[gap - 1] in ".0123456789" or text[gap] in _NO_BREAK_SPACES
            if not is_bound and not _OPEN_LINK.search(text, self._start, gap):
                return gap
        if gaps and "](" not in text[gaps[-1] : limit]:  # half of a link would have its URL spoken
            return gaps[-1]
        end = self._start + MAX_WORD_LENGTH
        if match := _WORD_GAP.search(text, limit, end + 1):
            return match.start()
        if len(text) <= end:
            raise _IncompleteTextError
        while end > limit and unicodedata.category(text[end]).startswith("M"):
            end -= 1
        return end


def _measure_length(text: str) -> int:
    return len(text) + (_UNSPACED_CHARACTER_LENGTH - 1) * len(_UNSPACED_CHARACTER.findall(text))


def _is_abbreviation(word: str) -> bool:
    return word.lower() in _ABBREVIATIONS or bool(_ABBREVIATION.fullmatch(word.lower()))
