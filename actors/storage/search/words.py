"""What counts as a word. It is decided here and not by the database, so that both engines find the same."""

import bisect
import re
import time
import unicodedata
from collections.abc import Iterator

MAX_WORD_CHARACTERS = 64
SNIPPET_CHARACTERS = 160
PARTS_AT_ONCE, REST_SECONDS, MOST_RESTS = 4, 0.0002, 10
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which a run of letters is no single word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_RUN = rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+"
"""Slow to compile, so that is left to the first search."""
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0655\u00ad]")
_PARTS = re.compile(r".{1,4096}\S*", re.DOTALL)
"""Other threads wait while one call works on a text, so a long one is taken in parts that cut no word."""
_PIECES = re.compile(r"\S{1,80}")
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"}


def indexed(text: str) -> list[str]:
    """The distinct words, in order. A run without spaces gives each character and each pair."""
    found: dict[str, None] = {}
    for count, part in enumerate(_PARTS.finditer(text), 1):
        found |= dict.fromkeys(_words(_plain(part[0])))
        if count % PARTS_AT_ONCE == 0:
            _give_way()
    return list(found)


def _give_way() -> None:
    """A busy thread makes the event loop wait for the GIL at each pass. So it rests until the others are idle."""
    for _ in range(MOST_RESTS):
        before = time.process_time() - time.thread_time()
        time.sleep(REST_SECONDS)
        if time.process_time() - time.thread_time() - before < REST_SECONDS / 4:
            return


def _words(plain: str) -> Iterator[str]:
    for piece in dict.fromkeys(plain.split()):
        if piece.isascii() and piece.isalnum():
            yield piece[:MAX_WORD_CHARACTERS]
            continue
        for run in re.finditer(_RUN, piece):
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
    start = max(_first(text, set(words)) - SNIPPET_CHARACTERS // 4, 0)
    end = start + SNIPPET_CHARACTERS
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _first(text: str, wanted: set[str]) -> int:
    """Narrows it down by halves, so that most of a long text is only searched for a substring."""

    def has_any(part: str) -> bool:
        plain = _plain(part)
        return any(word in plain for word in wanted) and not wanted.isdisjoint(_words(plain))

    part = next((part for part in _PARTS.finditer(text) if has_any(part[0])), None)
    if part is None:
        return 0
    pieces = list(_PIECES.finditer(text, *part.span()))
    # The whole part has one, so its last piece need not be tried.
    found = bisect.bisect_left(
        pieces, True, hi=len(pieces) - 1, key=lambda piece: has_any(text[part.start() : piece.end()])
    )
    return pieces[found].start()


def _plain(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return re.sub(f"[{''.join(_LETTERS)}]", lambda letter: _LETTERS[letter[0]], unicodedata.normalize("NFC", bare))


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]
