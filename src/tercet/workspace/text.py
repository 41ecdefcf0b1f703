"""Opens text files in whatever encoding they declare.

This file is also the program that `grep` runs, apart from Tercet: a regular expression holds the interpreter's lock for
as long as it backtracks, and only a process can be stopped in the middle of one. So it imports only the standard
library.
"""

import codecs
import io
import json
import os
import re
import signal
import stat
import sys
from collections.abc import Callable, Iterator

SNIFF_BYTES = 8192
_PIECE_CHARACTERS = 1024 * 1024
_EXCERPT_CHARACTERS = 300

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class NotText(OSError):
    """A file is binary, or is no regular file."""


def open_regular(path: str) -> io.BufferedReader:
    """Opens a path that has no links. It never opens a pipe or a device, which could block or have an effect."""
    check_regular(os.stat(path))
    return open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW))


def check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise NotText("Is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise NotText("Is a pipe, socket or device, not a regular file")


def encoding_of(start: bytes) -> tuple[bytes, str]:
    """The byte-order mark and the encoding of a file that starts so. Raises `NotText` if it is binary."""
    mark, encoding = next((each for each in _MARKS if start.startswith(each[0])), (b"", "utf-8"))
    if "\0" in start[:SNIFF_BYTES].decode(encoding, "replace") or start.startswith(b"%PDF-"):
        raise NotText("Is a binary file, not text (or is UTF-16 without a byte-order mark)")
    return mark, encoding


def open_text(path: str) -> io.TextIOWrapper:
    """Opens a file after its byte-order mark. Every line end reads as LF, and every invalid byte as U+FFFD."""
    file = open_regular(path)
    try:
        mark, encoding = encoding_of(file.read(SNIFF_BYTES))
        file.seek(len(mark))
    except OSError:
        file.close()
        raise
    return io.TextIOWrapper(file, encoding, "replace")


def pieces(file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Each line with its number and without its end. A huge one comes in several pieces."""
    number = 1
    while piece := file.readline(_PIECE_CHARACTERS):
        yield number, piece.removesuffix("\n")
        number += piece.endswith("\n")


def _matching_lines(path: str, search: Callable[[str], re.Match[str] | None]) -> Iterator[tuple[int, str]]:
    reported = 0
    with open_text(path) as file:
        for number, line in pieces(file):
            if (found := search(line)) and number != reported:
                reported = number
                start = max(0, min(found.start() - _EXCERPT_CHARACTERS // 3, len(line) - _EXCERPT_CHARACTERS))
                end = start + _EXCERPT_CHARACTERS
                yield number, f"{'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"


def _grep(pattern: str, paths: list[str], limit: int, seconds: int) -> None:
    """Prints a JSON line for each match, `[file, line, text]`, and for each failure, `[file, 0, cause]`."""
    # The alarm ends this process even if Tercet is no longer there to do it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        search = re.compile(pattern).search
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}")
    for index, path in enumerate(paths):
        try:
            for number, text in _matching_lines(path, search):
                print(json.dumps([index, number, text]), flush=True)
                if (limit := limit - 1) == 0:
                    return
        except OSError as error:
            if len(paths) == 1 or not isinstance(error, NotText):
                print(json.dumps([index, 0, error.strerror or str(error)]))


if __name__ == "__main__":
    _grep(*json.load(sys.stdin))
