"""What each session's `write` and `edit` did to files, and the versions that it read, as changes that change nothing.

A revert and the guard of `write` use it. It is not in the log, and not exported.
"""

import hashlib
from collections.abc import Sequence

import orjson
from attrs import evolve

from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import codec
from tercet.schema.calls import FileChange
from tercet.workspace.undo import GLIMPSED

MAX_SESSION_CHARACTERS = 64 * 2**20


def add(sql: Sql, session_id: str, seq: int, call_id: str, change: FileChange) -> None:
    """`size` is a running total, so the oldest contents can go once the newer ones fill the session's room."""
    latest = "SELECT size FROM file_change WHERE session_id = ? ORDER BY seq DESC LIMIT 1"
    size = (one(sql.execute(latest, (session_id,))) or (0,))[0] + len(change.content or "")
    data = codec.encode(codec.fields_of(evolve(change, content=None)) | {"call_id": call_id})
    statement = "INSERT INTO file_change (session_id, seq, place, size, data, content) VALUES (?, ?, ?, ?, ?, ?)"
    sql.execute(statement, (session_id, seq, _place(change.path), size, data, change.content))
    if change.content and size > MAX_SESSION_CHARACTERS:
        statement = "UPDATE file_change SET content = NULL WHERE session_id = ? AND size <= ? AND content IS NOT NULL"
        sql.execute(statement, (session_id, size - MAX_SESSION_CHARACTERS))


def between(sql: Sql, session_id: str, seqs: range) -> Sequence[tuple[int, str, FileChange]]:
    """Oldest first and without their contents, each with its sequence number and its call."""
    statement = "SELECT seq, data FROM file_change WHERE session_id = ? AND seq >= ? AND seq < ? ORDER BY seq"
    rows = [(seq, orjson.loads(data)) for seq, data in sql.execute(statement, (session_id, seqs.start, seqs.stop))]
    return [
        (seq, data["call_id"], codec.load(data, FileChange))
        for seq, data in rows
        if data["before"] not in (data["after"], GLIMPSED)
    ]


def of_path(sql: Sql, session_id: str, path: str, step_seq: int) -> Sequence[FileChange]:
    """The latest, oldest first and without their contents. The model has yet to see a read of its present step."""
    statement = "SELECT seq, data FROM file_change WHERE session_id = ? AND place = ? ORDER BY seq DESC LIMIT 1000"
    rows = [(seq, codec.decode(data, FileChange)) for seq, data in sql.execute(statement, (session_id, _place(path)))]
    return [each for seq, each in reversed(rows) if seq < step_seq or each.before != each.after]


def content(sql: Sql, session_id: str, seq: int) -> str | None:
    row = one(sql.execute("SELECT content FROM file_change WHERE session_id = ? AND seq = ?", (session_id, seq)))
    return row[0] if row else None


def _place(path: str) -> str:
    """A path can be too long for an index."""
    return hashlib.blake2b(path.encode(errors="replace"), digest_size=12).hexdigest()
