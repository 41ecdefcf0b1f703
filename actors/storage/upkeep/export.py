"""Writes the logs of a session and its descendants as JSON Lines, each after its parent's."""

import re

import orjson

from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import events
from tercet.schema.errors import Conflict, InvalidParams, NotFound, Unavailable
from tercet.schema.events import Record
from tercet.schema.maintenance import ExportPage

PAGE_CHARACTERS = 2**20
PAGE_EVENTS = 1000
_RESULTS = (events.ToolSucceeded.tag, events.ToolFailed.tag, events.OutputCopied.tag)
_read_cursor = re.compile(r"(ses_[^/]+)/(evt_[^/]+)/([0-9]{1,18})/([0-9]{1,18})/([0-9]{1,18})").fullmatch


def page(sql: Sql, top_id: str, cursor: str | None) -> ExportPage:
    """A cursor names a session, its log and its last event, then the line and the character at which to go on."""
    head, last, seq, offset = _position(sql, top_id, cursor)
    [(origin,)] = sql.execute("SELECT value FROM meta WHERE name = 'store_id'", ())
    records, _ = queries.records(sql, head.id, seq - 1, min(max(last - seq + 1, 1), PAGE_EVENTS))
    if not records or records[0].seq != seq or records[-1].seq != seq + len(records) - 1:
        raise Unavailable(f"the log of {head.id} has a gap: run `tercet check`, and restore a backup")
    pieces, room = [], PAGE_CHARACTERS
    for record in records:
        text = _write_line(sql, record, origin)[offset:]
        pieces.append(text[:room])
        if len(text) > room:
            offset += room
            break
        seq, offset, room = seq + 1, 0, room - len(text)
    if seq > last:
        if (following := _next_in_tree(sql, top_id, head)) is None:
            return ExportPage("".join(pieces))
        head, last, seq = following, following.seq, 1
    return ExportPage("".join(pieces), f"{head.id}/{head.log_id}/{last}/{seq}/{offset}")


def _position(sql: Sql, top_id: str, cursor: str | None) -> tuple[Head, int, int, int]:
    top = queries.head(sql, top_id)
    if cursor is None:
        return top, top.seq, 1, 0
    if (found := _read_cursor(cursor)) is None:
        raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
    try:
        if (head := queries.head(sql, found[1])).log_id == found[2]:
            return head, int(found[3]), int(found[4]), int(found[5])
    except NotFound:
        pass
    raise Conflict(f"{found[1]} was deleted during the export: start over")


def _next_in_tree(sql: Sql, top_id: str, head: Head) -> Head | None:
    """Its first child, or else the next child of its nearest ancestor that has one. It never leaves the top's tree."""
    statement = (
        "SELECT id FROM session WHERE parent_id = ? AND (created_at, id) > (?, ?) ORDER BY created_at, id LIMIT 1"
    )
    parent, after = head, ("", "")
    while True:
        if row := one(sql.execute(statement, (parent.id, *after))):
            child = queries.head(sql, row[0])
            if child.parent_log_id in (None, parent.log_id) and child.id != top_id:
                return child
            after = (child.created_at, child.id)
        elif parent.id == top_id or parent.parent_id is None:
            return None
        else:
            parent, after = queries.head(sql, parent.parent_id), (parent.created_at, parent.id)


def _write_line(sql: Sql, record: Record, origin: str) -> str:
    line = record.wire() | {"version": record.version, "origin": origin}
    if record.tag in _RESULTS and (result := orjson.loads(record.data)).get("cut"):
        statement = "SELECT output FROM tool_output WHERE session_id = ? AND call_id = ?"
        if (row := one(sql.execute(statement, (record.session_id, result["call_id"])))) is None:
            raise Unavailable(f"event {record.seq} of {record.session_id} has lost its output: run `tercet check`")
        line["whole_output"] = orjson.Fragment(row[0])
    text = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE).decode()
    # JSON allows these three unescaped, but many programs take them for line ends.
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
