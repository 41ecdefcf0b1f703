"""The program that `grep` runs, apart from Tercet.

A regular expression holds the interpreter's lock for as long as it backtracks, and only a process can be stopped in the
middle of one.
"""

import json
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator

from tercet.schema.decoding import NotText, UnknownEncoding
from tercet.workspace.text import open_text, pieces

_EXCERPT_CHARACTERS = 300


def main(pattern: str, paths: list[str], context: int, limit: int, seconds: int) -> None:
    """Prints JSON lines: `[file, line, is_match, text]`, and `[file, 0, false, cause]` for each failure."""
    # The alarm ends this process even if Tercet is no longer there to do it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        search = re.compile(pattern).search
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}")
    for index, path in enumerate(paths):
        try:
            for row in _shown_lines(path, search, context):
                print(json.dumps([index, *row]), flush=True)
                if (limit := limit - 1) == 0:
                    return
        except OSError as error:
            if len(paths) == 1 or isinstance(error, UnknownEncoding) or not isinstance(error, NotText):
                print(json.dumps([index, 0, False, error.strerror or str(error)]))


def _shown_lines(
    path: str, search: Callable[[str], re.Match[str] | None], context: int
) -> Iterator[tuple[int, bool, str]]:
    before = deque[tuple[int, str]](maxlen=context)
    matched = shown = 0
    with open_text(path) as file:
        for number, line in pieces(file):
            if (found := search(line)) and number != matched:
                yield from ((each, False, _excerpt(text, 0)) for each, text in before if shown < each < number)
                matched = shown = number
                yield number, True, _excerpt(line, found.start())
            elif matched and shown < number <= matched + context:
                shown = number
                yield number, False, _excerpt(line, 0)
            elif context and not (before and before[-1][0] == number):
                before.append((number, line))


def _excerpt(line: str, at: int) -> str:
    start = max(0, min(at - _EXCERPT_CHARACTERS // 3, len(line) - _EXCERPT_CHARACTERS))
    end = start + _EXCERPT_CHARACTERS
    return f"{'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"
