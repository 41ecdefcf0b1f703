"""Opens local files to read."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator

from tercet.schema.decoding import Form, NotText, decode

MAX_BYTES = 16 * 2**20
"""The largest file that is held in memory whole. A larger one has the encoding of this much of it."""
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_PIECE_CHARACTERS = 1024 * 1024


def open_regular(path: str) -> io.BufferedReader:
    """Opens a path that has no links. It never opens a pipe or a device, which could block or have an effect."""
    folder, name = os.path.split(path)
    with open_folder(folder) as at:
        check_regular(os.stat(name or ".", dir_fd=at))
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
        return open(os.open(name, flags, dir_fd=at), "rb")


@contextlib.contextmanager
def open_folder(path: str, *, create: bool = False) -> Iterator[int]:
    """Goes name by name and follows no link, so that none can be slipped into a path after it was judged."""
    at = os.open("/", _FOLDER)
    try:
        for name in filter(None, path.split("/")):
            if create and not os.access(name, os.F_OK, dir_fd=at):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=at)
            at, outer = os.open(name, _FOLDER, dir_fd=at), at
            os.close(outer)
        yield at
    finally:
        os.close(at)


def check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise NotText("Is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise NotText("Is a pipe, socket or device, not a regular file")


def open_text(path: str) -> io.TextIOWrapper:
    """Opens a file after its byte-order mark. Every line end reads as LF."""
    file = open_regular(path)
    try:
        _, form = start_of(file)
        file.seek(len(form.encode("")))
    except OSError:
        file.close()
        raise
    return io.TextIOWrapper(file, form.encoding, "replace")


def pieces(file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Each line with its number and without its end. A huge one comes in several pieces."""
    number = 1
    while piece := file.readline(_PIECE_CHARACTERS):
        yield number, piece.removesuffix("\n")
        number += piece.endswith("\n")


def start_of(file: io.BufferedReader) -> tuple[str, Form]:
    """The text of a file's first `MAX_BYTES`, less a character that the limit cuts in two."""
    start = file.read(min(os.fstat(file.fileno()).st_size or MAX_BYTES, MAX_BYTES))
    for cut in range(3 if len(start) == MAX_BYTES else 0):
        with contextlib.suppress(NotText):
            if (found := decode(start[: len(start) - cut]))[1].encoding != "cp1252":
                return found
    return decode(start[:-3] if len(start) == MAX_BYTES else start)
