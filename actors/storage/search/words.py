"""What counts as a word. It is decided here and not by the database, so that both engines find the same."""

import re
import unicodedata
from collections.abc import Iterator

MAX_WORD_CHARACTERS = 64
SNIPPET_CHARACTERS = 160
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which a run of letters is no single word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_RUN = rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+"
"""Slow to compile, so that is left to the first search."""
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0655\u00ad]")
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


def indexed(text: str) -> Iterator[str]:
    """A run without spaces gives each character and each pair."""
    for run in re.finditer(_RUN, _plain(text)):
        if run[1]:
            yield from run[1]
            yield from _pairs(run[1])
        else:
            yield run[0][:MAX_WORD_CHARACTERS]


def sought(text: str) -> list[str]:
    runs = re.finditer(_RUN, _plain(text))
    found = (_pairs(run[1]) if len(run[1] or "") > 1 else [run[0][:MAX_WORD_CHARACTERS]] for run in runs)
    return list({word: None for words in found for word in words})


def snippet(text: str, words: list[str]) -> str:
    """One line, from a little before the first of the words."""
    wanted, start = set(words), 0
    for piece in re.finditer(r"\S{1,80}", text):
        if not wanted.isdisjoint(indexed(piece[0])):
            start = max(piece.start() - SNIPPET_CHARACTERS // 4, 0)
            break
    end = start + SNIPPET_CHARACTERS
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _plain(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return unicodedata.normalize("NFC", bare).translate(_LETTERS)


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]
