"""What is kept of a file's earlier content, so that a revert can put it back."""

import base64
import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from attrs import evolve

from tercet.schema.calls import ABSENT, FileChange
from tercet.schema.decoding import NotText, decode
from tercet.schema.redaction import Redactor
from tercet.workspace.text import MAX_BYTES
from tercet.workspace.versions import snapshot

Keep: TypeAlias = Callable[[FileChange], None]

MAX_KEPT_CHARACTERS = 3 * 2**20
MAX_WATCHED_BYTES = 8 * 2**20


def change_of(path: str, before: str, content: bytes | None, after: str) -> FileChange:
    """`content` is that of the version `before`, if that was small enough to read."""
    kept = base64.b64encode(zlib.compress(content or b"", 1)).decode()
    fits = (content is not None or before == ABSENT) and len(kept) <= MAX_KEPT_CHARACTERS
    return FileChange(path, before, after, kept if fits else None)


def unpack(kept: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(kept), MAX_BYTES)


def redacted(change: FileChange, redactor: Redactor) -> FileChange:
    """A content from which something would be removed is not kept at all, nor is one that cannot be checked."""
    if redactor.function is None or change.content is None:
        return change
    try:
        text, _ = decode(unpack(change.content))
    except (ValueError, zlib.error, NotText):
        return evolve(change, content=None)
    return change if redactor.result(text) == text else evolve(change, content=None)


class Watch:
    """Tells what a command has done to some files, as a formatter does to those that were edited. It blocks."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._before: dict[str, tuple[str, bytes | None]] = {}
        room = MAX_WATCHED_BYTES
        for path in paths:
            with contextlib.suppress(OSError):
                if os.path.realpath(path) == path and (not os.path.exists(path) or os.path.getsize(path) <= room):
                    _, content = self._before[path] = snapshot(path)
                    room -= len(content or b"")

    def changes(self) -> Iterator[FileChange]:
        for path, (before, content) in self._before.items():
            with contextlib.suppress(OSError):
                if (after := snapshot(path)[0]) != before:
                    yield evolve(change_of(path, before, content, after), by="command")
