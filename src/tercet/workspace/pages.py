"""Pages of numbered lines, each small enough to reach a model uncut."""

import re
from collections.abc import Iterable

from tercet.schema.json import valid_text
from tercet.workspace.workspace import WorkspaceError

MAX_LINES = 2000
MAX_BYTES = 50 * 1024
LINE_CHARACTERS = 2000
LONE_LINE_CHARACTERS = 12_000
"""How much of a line is shown when it is the only one asked for."""

# What is left is for notes below the page.
PAGE_LINES = MAX_LINES - 4
PAGE_BYTES = MAX_BYTES - 1024
_LONGEST_WORD = 256
_LAST_WORD = re.compile(r"""[\s"',;][^\s"',;]*\Z""")


def page(lines: Iterable[str], offset: int, limit: int, column: int = 1) -> str:
    """Up to `limit` of `lines` from number `offset`, with a note of how to go on. It takes no more than it needs.

    The lines start at `column`.
    """
    width = LONE_LINE_CHARACTERS if limit == 1 else LINE_CHARACTERS
    shown: list[str] = []
    size, number, limit = 0, 0, min(limit, PAGE_LINES)
    for number, line in enumerate(lines, 1):
        if number < offset:
            continue
        if len(line) > width:
            kept = whole_words(line, width)
            line = f"{kept} [line cut: continue with offset={number}, limit=1, column={column + len(kept)}]"
        line = f"{number}\t{valid_text(line)}"
        size += len(line.encode()) + 1
        if shown and (size > PAGE_BYTES or len(shown) >= limit):
            return "\n".join([*shown, f"[More follows: continue with offset={number}.]"])
        shown.append(line)
    if number and not shown:
        raise WorkspaceError(f"offset {offset} is past the end: the last line is {number}")
    return "\n".join(shown) or "[Empty.]"


def whole_words(line: str, width: int) -> str:
    """Half a secret would pass a host's `redact`, so a cut falls between words where it can."""
    last = _LAST_WORD.search(line, max(width - _LONGEST_WORD, 0), width + 1)
    return line[: min(last.start() + 1, width) if last else width]
