"""Which version of a file a change may replace. A version is a digest or, for a large file, its identity and times."""

import hashlib
import os
from collections.abc import Sequence

from attrs import frozen

from tercet.schema.calls import ABSENT, FileChange
from tercet.workspace.text import MAX_BYTES, open_regular

_EMPTY = hashlib.sha256().hexdigest()


@frozen
class Expected:
    """The version that the model has `seen` whole, and the one that a person has `approved` a change of."""

    seen: str | None = None
    approved: str | None = None

    def objection(self, version: str) -> str | None:
        """Why that version must not be replaced."""
        if self.approved not in (None, version):
            return "it has changed since approval was asked, which was for the version shown then. Read it again."
        if self.seen is None or version in (self.seen, ABSENT):
            return None
        if self.seen != ABSENT:
            return (
                "someone else, or a command, has changed it since you last saw it, and this would discard that. "
                "Read it again, from its start."
            )
        if version != _EMPTY:
            return "it exists, and this would discard what you have not seen. Read it from its start, with no limit."
        return None


def expected_of_edit(changes: Sequence[FileChange]) -> Expected:
    """From a session's record of one file. An approval lasts through what the calls before it do."""
    approved = None
    for change in changes:
        if change.by == "request" or change.before == approved:
            approved = change.after
    return Expected(None, approved)


def expected_of_write(changes: Sequence[FileChange]) -> Expected:
    """The model knows what it last read, with its own edits since. If it never did, a person's approval will do."""
    seen, approved = None, expected_of_edit(changes).approved
    for change in changes:
        if change.by is None and change.before in (change.after, seen, ABSENT):
            seen = change.after
    return Expected((approved or ABSENT) if seen is None else seen, approved)


def digest(content: bytes | None) -> str:
    return ABSENT if content is None else hashlib.sha256(content).hexdigest()


def snapshot(real: str) -> tuple[str, bytes | None]:
    """A file's version, and its content unless it is absent or large. Blocks."""
    try:
        with open_regular(real) as file:
            status = os.fstat(file.fileno())
            if status.st_size <= MAX_BYTES and len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return digest(content), content
    except FileNotFoundError:
        return ABSENT, None
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}", None
