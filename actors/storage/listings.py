"""Reads that span sessions: the list of them, and the calls that wait for approval."""

from collections.abc import Sequence
from contextlib import suppress

import orjson
from attrs import frozen

from tercet.actors.session.machine.state import Head, Summary
from tercet.actors.storage.engines.database import Sql, SqlValue, one
from tercet.actors.storage.queries import page_of, read_head, reading
from tercet.schema import codec, events
from tercet.schema.errors import Damaged, NotFound
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Failure
from tercet.schema.values import Listing, PermissionRequest, Status

SCANNED_AT_ONCE = 500


@frozen
class Filter:
    """`owner` and `parent` have indexes. The others are looked for row by row."""

    status: Status | None
    owner: str | None
    parent: str | None
    metadata: JsonObject | None


def sessions(sql: Sql, wanted: Filter, before: Sequence[str] | None, limit: int) -> list[Summary]:
    """Newest first, from before a time of creation and an id."""
    if not wanted.metadata:
        return _newest(sql, wanted, before, limit)
    found: list[Summary] = []
    values = {key: _canonical(value) for key, value in wanted.metadata.items()}
    while len(found) < limit and (page := _newest(sql, wanted, before, SCANNED_AT_ONCE)):
        for each in page:
            has = each.metadata or {}
            if all(key in has and _canonical(has[key]) == value for key, value in values.items()):
                found.append(each)
        before = (page[-1].created_at, page[-1].id)
    return found[:limit]


def permission_requests(
    sql: Sql, session_id: str | None, owner: str | None, after: tuple[str, int, str], limit: int
) -> Listing[PermissionRequest]:
    where, values = _where(
        ("p.session_id = ?", session_id and [session_id]),
        ("p.session_id IN (SELECT id FROM session WHERE owned_by = ?)", owner and [owner]),
        ("(p.asked_at, p.seq) >= (?, ?) AND (p.asked_at, p.seq, p.id) > (?, ?, ?)", [*after[:2], *after]),
    )
    statement = (
        "SELECT p.asked_at, p.seq, p.id, p.session_id, e.data FROM permission p "
        f"JOIN event e ON e.session_id = p.session_id AND e.seq = p.seq WHERE p.reply IS NULL AND {where} "
        "ORDER BY p.asked_at, p.seq, p.id LIMIT ?"
    )
    rows, more = page_of(sql.execute(statement, (*values, limit + 1)), limit)
    found = []
    for *_, asker, text in rows:
        with suppress(Damaged), reading(asker):
            data = codec.decode(text, events.PermissionAsked)
            found.append(PermissionRequest(data.id, asker, data.call_id, data.tool, data.arguments, data.repeats))
    return Listing.of(found, "/".join(map(str, rows[-1][:3])) if more else None)


def permission_session(sql: Sql, permission_id: str, owner: str | None) -> str:
    statement = "SELECT s.id, s.owned_by FROM permission p JOIN session s ON s.id = p.session_id WHERE p.id = ?"
    row = one(sql.execute(statement, (permission_id,)))
    if row is None or owner not in (None, row[1]):
        raise NotFound(f"there is no permission request {permission_id}")
    return str(row[0])


def _newest(sql: Sql, wanted: Filter, before: Sequence[str] | None, limit: int) -> list[Summary]:
    status = wanted.status
    where, values = _where(
        ("(created_at, id) < (?, ?)", before),
        ("status IN (?, ?)", status and [status, "lacks_agent" if status == "waiting" else status]),
        ("owned_by = ?", wanted.owner and [wanted.owner]),
        ("parent_id IS NULL", []) if wanted.parent is None else ("parent_id = ?", [wanted.parent]),
    )
    statement = f"SELECT id, created_at, owned_by, state FROM session WHERE {where} ORDER BY created_at DESC, id DESC"
    return [_summary(*row) for row in sql.execute(f"{statement} LIMIT ?", (*values, limit))]


def _where(*conditions: tuple[str, Sequence[SqlValue] | None]) -> tuple[str, list[SqlValue]]:
    """Joins those whose values are not `None`."""
    given = [(text, values) for text, values in conditions if values is not None]
    return " AND ".join(text for text, _ in given), [value for _, values in given for value in values]


def _summary(id: str, created_at: str, owner: str | None, row: str) -> Summary:
    """A session whose row cannot be read shows as failed, with the remedy."""
    try:
        return read_head(id, row, Head)
    except Damaged as error:
        failure = Failure("damaged", str(error))
        return Summary(
            id=id, status="failed", error=failure, created_at=created_at, updated_at=created_at, owned_by=owner
        )


def _canonical(value: Json) -> bytes:
    """In Python, `True` would equal 1."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
