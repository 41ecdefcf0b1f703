"""Reads that start from the latest: a log from its end, and sessions by their last event."""

import orjson

from tercet.actors.session.machine.state import Head, Summary
from tercet.actors.storage import event_rows, queries
from tercet.actors.storage.engines.database import Dialect, Row, Sql, SqlValue, one
from tercet.actors.storage.pages import PAGE_BYTES, page_of
from tercet.schema import events
from tercet.schema.errors import Damaged
from tercet.schema.events import Record
from tercet.schema.messages import Failure

ROWS_AT_ONCE = 64
_UPDATED_AT: dict[Dialect, str] = {
    "sqlite": """substr(state, instr(state, '"updated_at":"') + 14, 27)""",
    "postgres": """substr(state, strpos(state, '"updated_at":"') + 14, 27) COLLATE "C" """,
}


def history(sql: Sql, session_id: str, before_seq: int, limit: int) -> tuple[list[Record], list[Record]]:
    """The events before one, newest first, and the admissions that they promote. It passes over what was reverted."""
    found, admissions, size = list[Record](), list[Record](), 0
    while rows := _rows_before(sql, session_id, before_seq):
        for row in rows:
            found.append(record := event_rows.read(sql, session_id, row))
            size += len(record.data)
            if record.tag == events.PromptPromoted.tag:
                admissions.append(_admission(sql, record))
                size += len(admissions[-1].data)
            if len(found) == limit or size > PAGE_BYTES:
                return found, admissions
            if (before_seq := continues_before(record)) != record.seq:
                break
    return found, admissions


def continues_before(record: Record) -> int:
    return int(orjson.loads(record.data)["from_seq"]) if record.tag == events.Reverted.tag else record.seq


def _rows_before(sql: Sql, session_id: str, seq: int) -> list[Row]:
    statement = f"SELECT {event_rows.COLUMNS} FROM event e WHERE session_id = ? AND seq < ? ORDER BY seq DESC LIMIT ?"
    return page_of(sql.execute(statement, (session_id, seq, ROWS_AT_ONCE)), ROWS_AT_ONCE)[0]


def _admission(sql: Sql, promotion: Record) -> Record:
    statement = (
        f"SELECT {event_rows.COLUMNS} FROM session_input i JOIN event e ON e.session_id = i.session_id "
        "AND e.seq = i.admitted_seq WHERE i.id = ?"
    )
    if row := one(sql.execute(statement, (orjson.loads(promotion.data)["id"],))):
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
        f"SELECT {_UPDATED_AT[dialect]}, id, created_at, state FROM session WHERE {' AND '.join(where)} "
        "ORDER BY 1 DESC, id DESC LIMIT ?"
    )
    rows = sql.execute(statement, (*values, limit))
    return [(f"{time}/{id}", _summary(id, created_at, row)) for time, id, created_at, row in rows]


def _summary(id: str, created_at: str, row: str) -> Summary:
    try:
        return queries.read_head(id, row, Head)
    except Damaged as error:
        failure = Failure("damaged", str(error))
        return Summary(id=id, status="failed", error=failure, created_at=created_at, updated_at=created_at)
