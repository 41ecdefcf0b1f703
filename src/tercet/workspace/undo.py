"""What is kept of a file's earlier content, so that a revert can put it back."""

import base64
import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

from attrs import evolve

from tercet.schema.calls import FileChange
from tercet.schema.redaction import Redactor

Keep: TypeAlias = Callable[[FileChange], None]

GLIMPSED = "?"
"""In place of `before`, where only a part of the file was read."""
ABSENT = ""
"""The digest of no file."""
MAX_BYTES = 16 * 2**20
MAX_KEPT_CHARACTERS = 3 * 2**20


def digest(content: bytes | None) -> str:
    return ABSENT if content is None else hashlib.sha256(content).hexdigest()


def change_of(path: str, before: bytes | None, after: bytes) -> FileChange:
    """`before` is cut after `MAX_BYTES` and one more."""
    kept = base64.b64encode(zlib.compress(before or b"", 1)).decode()
    fits = len(before or b"") <= MAX_BYTES and len(kept) <= MAX_KEPT_CHARACTERS
    return FileChange(path, digest(before), digest(after), kept if fits else None)


def seen_version(changes: Sequence[FileChange]) -> str | None:
    """The version of a file that a session knows whole: the last that it read or wrote, with its own edits since."""
    seen = None
    for change in changes:
        if seen is None or change.before in (change.after, seen, ABSENT):
            seen = change.after
    return seen


def unpack(kept: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(kept), MAX_BYTES)


def redacted(change: FileChange, redactor: Redactor) -> FileChange:
    """A content from which something would be removed is not kept at all."""
    if redactor.function is None or change.content is None:
        return change
    try:
        text = unpack(change.content).decode(errors="replace")
    except (ValueError, zlib.error):
        return evolve(change, content=None)
    return change if redactor.result(text) == text else evolve(change, content=None)
