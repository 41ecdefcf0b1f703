"""Reads that start from the latest: a log from its end, and sessions by their last event."""

from tercet.actors.session.machine.state import Summary
from tercet.actors.storage import event_rows, listings, log, queries
from tercet.actors.storage.engines.database import Dialect, Sql, SqlValue, one
from tercet.actors.storage.pages import PAGE_BYTES
from tercet.schema import codec, events
from tercet.schema.events import Record

_UPDATED_AT: dict[Dialect, str] = {
    "sqlite": """substr(state, instr(state, '"updated_at":"') + 14, 27)""",
    "postgres": """substr(state, strpos(state, '"updated_at":"') + 14, 27) COLLATE "C" """,
}

_OF_MAPS = (events.ChildStarted, events.ChildQueued, events.ChildEnded)
_MAP_TAGS = frozenset(kind.tag for kind in _OF_MAPS)
LONGEST_RUN = 64


def history(sql: Sql, session_id: str, before_seq: int, limit: int) -> tuple[list[Record], list[Record]]:
    """The events before one, newest first, and the admissions that they promote.

    It passes over what was reverted, and over the middle of a long run of children's events.
    """
    found, admissions, size, run = list[Record](), list[Record](), 0, 0
    rows = log.rows(sql, session_id, range(before_seq), newest_first=True)
    while len(found) < limit and size <= PAGE_BYTES and (row := next(rows, None)):
        found.append(record := event_rows.read(sql, session_id, row))
        size += len(record.data)
        run = run + 1 if record.tag in _MAP_TAGS else 0
        if run == LONGEST_RUN:
            rows = log.rows(sql, session_id, _up_to_start_of_run(sql, record), newest_first=True)
        elif record.tag == events.PromptPromoted.tag:
            admissions.append(_admission(sql, record))
            size += len(admissions[-1].data)
        elif record.tag == events.Reverted.tag:
            rows = log.rows(sql, session_id, range(continues_before(record)), newest_first=True)
    return found, admissions


def _up_to_start_of_run(sql: Sql, record: Record) -> range:
    """The run's first event stays, as it may start the subagent of another call."""
    statement = (
        f"SELECT seq FROM event WHERE session_id = ? AND seq < ? AND NOT ({log.is_one_of(_OF_MAPS)}) "
        "ORDER BY seq DESC LIMIT 1"
    )
    [(before_run,)] = sql.execute(statement, (record.session_id, record.seq))
    return range(min(before_run + 2, record.seq))


def continues_before(record: Record) -> int:
    return codec.decode(record.data, events.Reverted).from_seq if record.tag == events.Reverted.tag else record.seq


def _admission(sql: Sql, promotion: Record) -> Record:
    statement = (
        f"SELECT {event_rows.COLUMNS} FROM session_input i JOIN event e ON e.session_id = i.session_id "
        "AND e.seq = i.admitted_seq WHERE i.id = ?"
    )
    if row := one(sql.execute(statement, (codec.decode(promotion.data, events.PromptPromoted).id,))):
        return event_rows.read(sql, promotion.session_id, row)
    raise queries.damaged(promotion.session_id)


def sessions(
    sql: Sql, dialect: Dialect, owner: str | None, status: str | None, before: list[str] | None, limit: int
) -> list[tuple[str, Summary]]:
    """Each with its cursor. No index serves this order, since every commit would have to write it."""
    where, values = ["parent_id IS NULL"], list[SqlValue]()
    if owner is not None:
        where, values = [*where, "owned_by = ?"], [*values, owner]
    if status is not None:
        stored = "lacks_agent" if status == "waiting" else status
        where, values = [*where, "status IN (?, ?)"], [*values, status, stored]
    if before is not None:
        where, values = [*where, f"({_UPDATED_AT[dialect]}, id) < (?, ?)"], [*values, *before]
    statement = (
        f"SELECT {_UPDATED_AT[dialect]}, id, created_at, owned_by, state FROM session WHERE {' AND '.join(where)} "
        "ORDER BY 1 DESC, id DESC LIMIT ?"
    )
    rows = sql.execute(statement, (*values, limit))
    return [(f"{time}/{id}", listings.summary(id, *rest)) for time, id, *rest in rows]
