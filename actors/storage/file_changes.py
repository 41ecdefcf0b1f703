"""What each session's calls did to files, and the versions that it read, as changes that change nothing.

A revert and the guards of `write` and `edit` use it. It is not in the log, and not exported. A row is one call's: its
data is one change, or has a list of `changes`, and its content has a line for each.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import orjson
from attrs import evolve

from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import codec
from tercet.schema.calls import GLIMPSED, FileChange

Recorded: TypeAlias = tuple[int, str, FileChange]
"""A change without its content, after its sequence number and its call."""

MAX_SESSION_CHARACTERS = 64 * 2**20
MAX_WATCHED_FILES = 256
_SEVERAL_PLACES = "*"
_SELECT = "SELECT seq, data FROM file_change WHERE session_id = ?"


def add(sql: Sql, session_id: str, seq: int, call_id: str, changes: Sequence[FileChange]) -> None:
    """`size` is a running total, so the oldest contents can go once the newer ones fill the session's room."""
    contents = "\n".join(each.content or "" for each in changes).rstrip("\n") or None
    latest = "SELECT size FROM file_change WHERE session_id = ? ORDER BY seq DESC LIMIT 1"
    size = (one(sql.execute(latest, (session_id,))) or (0,))[0] + len(contents or "")
    data = codec.encode({"call_id": call_id, "changes": [evolve(each, content=None) for each in changes]})
    place = _place(changes[0].path) if len({each.path for each in changes}) == 1 else _SEVERAL_PLACES
    statement = "INSERT INTO file_change (session_id, seq, place, size, data, content) VALUES (?, ?, ?, ?, ?, ?)"
    sql.execute(statement, (session_id, seq, place, size, data, contents))
    if contents and size > MAX_SESSION_CHARACTERS:
        statement = "UPDATE file_change SET content = NULL WHERE session_id = ? AND size <= ? AND content IS NOT NULL"
        sql.execute(statement, (session_id, size - MAX_SESSION_CHARACTERS))


def between(sql: Sql, session_id: str, seqs: range) -> list[Recorded]:
    """Those that changed something, oldest first."""
    rows = sql.execute(f"{_SELECT} AND seq >= ? AND seq < ? ORDER BY seq", (session_id, seqs.start, seqs.stop))
    return [each for each in _recorded(rows) if each[2].before not in (each[2].after, GLIMPSED)]


def of_path(sql: Sql, session_id: str, path: str, after_seq: int) -> list[Recorded]:
    """The latest, oldest first."""
    statement = f"{_SELECT} AND place IN (?, ?) AND seq > ? ORDER BY seq DESC LIMIT 1000"
    rows = list(sql.execute(statement, (session_id, _place(path), _SEVERAL_PLACES, after_seq)))
    return [each for each in _recorded(reversed(rows)) if each[2].path == path]


def edited(sql: Sql, session_id: str) -> tuple[str, ...]:
    """The files that a revert could put back, the latest first."""
    rows = sql.execute(f"{_SELECT} AND content IS NOT NULL ORDER BY seq DESC LIMIT 1000", (session_id,))
    return tuple({change.path: None for _, _, change in _recorded(rows)})[:MAX_WATCHED_FILES]


def content(sql: Sql, session_id: str, seq: int, path: str) -> str | None:
    row = one(sql.execute("SELECT data, content FROM file_change WHERE session_id = ? AND seq = ?", (session_id, seq)))
    if not (row and row[1]):
        return None
    kept = zip(_recorded([(seq, row[0])]), row[1].split("\n"), strict=False)
    return next((text or None for (_, _, change), text in kept if change.path == path), None)


def _recorded(rows: Iterable[Any]) -> list[Recorded]:
    loaded = ((seq, orjson.loads(text)) for seq, text in rows)
    return [
        (seq, data["call_id"], codec.load(each, FileChange))
        for seq, data in loaded
        for each in data.get("changes", [data])
    ]


def _place(path: str) -> str:
    """A path can be too long for an index."""
    return hashlib.blake2b(path.encode(errors="replace"), digest_size=12).hexdigest()
