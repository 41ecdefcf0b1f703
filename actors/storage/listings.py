"""Reads that span sessions: the list of them, and the parked calls."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

import orjson
from attrs import frozen

from tercet.actors.session.machine.state import Head, SessionState, Summary
from tercet.actors.storage import event_rows, log, queries
from tercet.actors.storage.engines.database import Row, Sql, SqlValue, one
from tercet.actors.storage.pages import Sized, listing, sized
from tercet.actors.storage.queries import read_head
from tercet.schema import events
from tercet.schema.errors import Damaged, NotFound
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Failure
from tercet.schema.values import Listing, PermissionRequest, Status, Wait, WaitKind

SCANNED_AT_ONCE = 500
# A partial index is used only by a statement that spells out its condition.
_HAS_STATUS: dict[Status, str] = {
    "idle": "status = 'idle'",
    "running": "status IN ('running', 'lacks_agent') AND status <> 'lacks_agent'",
    "waiting": "status IN ('waiting', 'lacks_agent')",
    "failed": "status = 'failed'",
}
TREE = (
    "WITH RECURSIVE tree (id) AS (SELECT id FROM session WHERE id = ? "
    "UNION SELECT session.id FROM session JOIN tree ON session.parent_id = tree.id) SELECT id FROM tree"
)


@frozen
class Filter:
    """`metadata` has no index, and is looked for row by row."""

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


@frozen
class WaitFilter:
    """`after` is a cursor: the time and sequence number at which a wait began, and its session."""

    session_id: str | None
    owner: str | None
    after: tuple[str, int, str]
    limit: int


def permission_requests(sql: Sql, wanted: WaitFilter) -> Listing[PermissionRequest]:
    def read(row: Row) -> Sized[PermissionRequest]:
        _, _, session_id, _, owner, *event = row
        return sized(request_of(session_id, owner, log.entry(sql, session_id, event, events.PermissionAsked)))

    return listing(_open_waits(sql, wanted, "approval"), wanted.limit, read, 3)


def waits(sql: Sql, wanted: WaitFilter, kind: WaitKind | None) -> Listing[Wait]:
    """A page of the parked calls. It reads several tables, so it must run on one snapshot."""
    state_of = lru_cache(1)(partial(queries.state, sql))

    def read(row: Row) -> Sized[Wait]:
        _, _, session_id, call_id, _, *event = row
        return sized(wait_of(state_of(session_id), call_id, log.entry(sql, session_id, event, events.EventData).data))

    return listing(_open_waits(sql, wanted, kind), wanted.limit, read, 3)


def request_of(session_id: str, owner: str | None, asked: log.Entry[events.PermissionAsked]) -> PermissionRequest:
    data = asked.data
    call = (data.call_id, data.tool, data.arguments, data.repeats, data.once_only)
    return PermissionRequest(data.id, session_id, *call, owner, asked.time, data.until)


def wait_of(state: SessionState, call_id: str, began_with: events.EventData) -> Wait:
    with queries.reading(state.id):
        call = state.call(call_id)
    if (wait := call.wait) is None:
        raise queries.damaged(state.id)
    request = began_with.request if isinstance(began_with, events.ToolParked) else None
    shown = (wait.kind, wait.name, request, wait.until, wait.from_user)
    return Wait(state.id, call_id, state.part(call_id).name, state.arguments(call), *shown)


def tree(sql: Sql, session_id: str) -> list[str]:
    """A session and its descendants."""
    return [id for (id,) in sql.execute(TREE, (session_id,))]


def code_waits(sql: Sql, after: tuple[str, int, str]) -> list[tuple[str, int, str, str]]:
    """A page of the calls that are parked for their code: since when, at which event, and in which session."""
    statement = (
        "SELECT since, seq, session_id, call_id FROM wait WHERE kind = 'code' AND (since, seq, session_id) > (?, ?, ?) "
        "ORDER BY since, seq, session_id LIMIT ?"
    )
    return [(since, seq, id, call_id) for since, seq, id, call_id in sql.execute(statement, (*after, SCANNED_AT_ONCE))]


def at_work_in_tree(sql: Sql, session_id: str) -> list[Head]:
    statement = f"SELECT id FROM session WHERE id IN ({TREE}) AND status || '' NOT IN ('idle', 'failed')"
    return list(queries.heads(sql, [id for (id,) in sql.execute(statement, (session_id,))]).values())


def is_stopping(sql: Sql, session_id: str) -> bool:
    """Whether a stop is still on its way through a tree, or a call in it has yet to react. It needs one snapshot."""
    on_its_way = f"SELECT 1 FROM send WHERE session_id IN ({TREE}) AND due_at = '' LIMIT 1"
    return bool(one(sql.execute(on_its_way, (session_id,)))) or any(
        head.claim.stop_seq or any(call.is_stopping and not call.wait for call in head.calls)
        for head in at_work_in_tree(sql, session_id)
        if not head.lacks_agent
    )


def _open_waits(sql: Sql, wanted: WaitFilter, kind: WaitKind | None) -> Iterable[Row]:
    # Behind an expression, the indexes of kinds and of age are not preferred to that of sessions.
    kind_of, since = ("w.kind || ''", "w.since || ''") if wanted.session_id or wanted.owner else ("w.kind", "w.since")
    where, values = _where(
        (f"w.session_id IN ({TREE})", wanted.session_id and [wanted.session_id]),
        ("w.session_id IN (SELECT id FROM session WHERE owned_by = ?)", wanted.owner and [wanted.owner]),
        (f"{kind_of} = ?", kind and [kind]),
        (f"({since}, w.seq, w.session_id) > (?, ?, ?)", wanted.after if wanted.after[0] else None),
    )
    statement = (
        "SELECT w.since, w.seq, w.session_id, w.call_id, (SELECT owned_by FROM session WHERE id = w.session_id), "
        f"{event_rows.COLUMNS} FROM wait w "
        f"JOIN event e ON e.session_id = w.session_id AND e.seq = w.seq WHERE {where or 'TRUE'} "
        f"ORDER BY {since}, w.seq, w.session_id LIMIT ?"
    )
    return sql.execute(statement, (*values, wanted.limit + 1))


def permission_session(sql: Sql, permission_id: str, owner: str | None) -> str:
    statement = "SELECT s.id, s.owned_by FROM permission p JOIN session s ON s.id = p.session_id WHERE p.id = ?"
    row = one(sql.execute(statement, (permission_id,)))
    if row is None or owner not in (None, row[1]):
        raise NotFound(f"there is no permission request {permission_id}")
    return str(row[0])


def _newest(sql: Sql, wanted: Filter, before: Sequence[str] | None, limit: int) -> list[Summary]:
    status = wanted.status
    # Behind an expression, the index of a status is not preferred to that of an owner or a parent.
    has_status = _HAS_STATUS[status or "idle"].replace(
        "status", "status || ''" if wanted.owner or wanted.parent else "status"
    )
    where, values = _where(
        ("(created_at, id) < (?, ?)", before),
        (has_status, status and []),
        ("owned_by = ?", wanted.owner and [wanted.owner]),
        ("parent_id IS NULL", []) if wanted.parent is None else ("parent_id = ?", [wanted.parent]),
    )
    statement = f"SELECT id, created_at, owned_by, state FROM session WHERE {where} ORDER BY created_at DESC, id DESC"
    return [summary(*row) for row in sql.execute(f"{statement} LIMIT ?", (*values, limit))]


def _where(*conditions: tuple[str, Sequence[SqlValue] | None]) -> tuple[str, list[SqlValue]]:
    """Joins those whose values are not `None`."""
    given = [(text, values) for text, values in conditions if values is not None]
    return " AND ".join(text for text, _ in given), [value for _, values in given for value in values]


def summary(id: str, created_at: str, owner: str | None, row: str) -> Summary:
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
