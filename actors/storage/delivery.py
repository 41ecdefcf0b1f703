"""Delivers durable sends: takes the rows that are due, and applies each in the transaction that deletes it."""

import logging
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from attrs import evolve, frozen

from tercet.actors.session.machine import children, sends
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.rules import DELIVERIES
from tercet.actors.session.machine.status import INTERRUPTED
from tercet.actors.storage import queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Row, Sql, insert, one, select_in
from tercet.actors.turns import in_turns
from tercet.schema import codec, events, times
from tercet.schema.errors import Damaged, NotFound, TercetError

PAGE = 256
STARTS_PAGE = 64
FAULT_PAUSE_SECONDS = 60
STOP_PAUSE_SECONDS = 0.2
_FIRST_TIME, _NEVER = "1970-01-01T00:00:00.000001Z", "A"
"""The due times of timers sort between these."""
_COLUMNS = "due_at, session_id, key, kind, data"
logger = logging.getLogger("tercet.storage")


def earliest(sql: Sql, among: Collection[str] | None = None) -> str | None:
    """When the next send is due, of all or of those to some sessions."""
    if among is None:
        rows = list(sql.execute("SELECT min(due_at) FROM send", ()))
    elif len(among) > PAGE:
        return next((due_at for due_at, _ in _in_order(sql, among, "", _NEVER)), None)
    else:
        rows = select_in(sql, "SELECT min(due_at) FROM send WHERE session_id IN ({keys})", list(among))
    return min((due_at for (due_at,) in rows if due_at is not None), default=None)


def due(sql: Sql, now: str, among: Collection[str] | None) -> list[str]:
    """The next sessions that have sends to take. Timers, starts and all else each get a page, so none starves."""
    lanes = ((sends.AT_ONCE, sends.AT_ONCE, PAGE), (_FIRST_TIME, now, PAGE), (sends.SOON, sends.SOON, STARTS_PAGE))
    if among is None:
        lane = (
            "SELECT * FROM (SELECT due_at, session_id FROM send WHERE due_at BETWEEN ? AND ? ORDER BY due_at LIMIT ?) "
            "AS lane"
        )
        rows = list(sql.execute(" UNION ALL ".join([lane] * len(lanes)), [value for each in lanes for value in each]))
        found: list[str] = []
        for first, last, most in lanes:
            page = [session_id for due_at, session_id in rows if first <= due_at <= last]
            found += page if len(page) < most else _fair_page(sql, first, last, most)
        return list(dict.fromkeys(found))
    if len(among) > PAGE:
        pages = [list(islice(_in_order(sql, among, first, last), most)) for first, last, most in lanes]
        return list({session_id: None for page in pages for _, session_id in page})
    statement = "SELECT session_id FROM send WHERE session_id IN ({keys}) AND due_at <= ?"
    return list({session_id: None for (session_id,) in select_in(sql, statement, list(among), now)})


def _fair_page(sql: Sql, first: str, last: str, most: int) -> list[str]:
    """Of a lane that has a backlog. Owners take turns among its oldest and its newest sends.

    So a send that falls due behind another owner's thousands is in the next page. A child that is yet to start has no
    owner, and takes turns with its siblings, whose ids differ only in a number.
    """
    end = "SELECT due_at, session_id FROM send WHERE due_at BETWEEN ? AND ? ORDER BY due_at {} LIMIT ?"
    owned = f"SELECT session_id, owned_by FROM ({end}) AS lane LEFT JOIN session ON id = session_id ORDER BY due_at"
    rows = [row for order in ("ASC", "DESC") for row in sql.execute(owned.format(order), (first, last, 2 * most))]
    owners = {session_id: owner or session_id.rpartition("-")[0] for session_id, owner in rows}
    return in_turns(owners, owners.__getitem__)[:most]


def _in_order(sql: Sql, among: Collection[str], first: str, last: str) -> Iterator[Row]:
    """For many sessions, as those of a map are. Looking each of them up would take longer with every child."""
    statement = "SELECT due_at, session_id FROM send WHERE due_at BETWEEN ? AND ? ORDER BY due_at LIMIT ?"
    seen, limit = 0, STARTS_PAGE
    while True:
        rows = list(sql.execute(statement, (first, last, limit)))
        yield from (row for row in rows[seen:] if row[1] in among)
        if len(rows) < limit:
            return
        seen, limit = limit, 4 * limit


@frozen
class Deliver(Operation[None]):
    """Of two nodes that deliver to one session, the second finds no rows."""

    sessions: Sequence[str]

    def session_ids(self) -> Sequence[str]:
        return self.sessions

    def run(self, batch: Batch) -> None:
        batch.flush()
        statement = f"DELETE FROM send WHERE session_id IN ({{keys}}) AND due_at <= ? RETURNING {_COLUMNS}"
        rows = sorted(map(tuple, select_in(batch.sql, statement, self.sessions, batch.now)))
        # A child that did not exist could not be locked, and another node may have started it since.
        batch.load({row[1] for row in rows})
        for row in rows:
            _deliver(batch, row)


def _deliver(batch: Batch, row: Row) -> None:
    _, session_id, key, kind, data = row
    try:
        with queries.reading(session_id):
            message = codec.decode(data, sends.KINDS[kind])
        if isinstance(message, sends.Unstage):
            if session_id not in batch.states:
                batch.wipe(session_id)
            return
        change = batch.change(session_id, create=isinstance(message, sends.StartChild))
        message = _completed(batch, change, message)
        DELIVERIES[type(message)](change, message)
    except NotFound:
        if isinstance(message, sends.StopChild):  # It took the place of the start.
            batch.send(sends.lost_child(message.parent_id, session_id, INTERRUPTED))
        return
    except TercetError as error:
        if isinstance(error, Damaged) and kind == sends.DeleteChild.__name__:
            batch.delete(session_id)
        else:
            logger.warning("%s: its %s is put off: %s", session_id, key, error, extra={"session_id": session_id})
            _put_off(batch, row, FAULT_PAUSE_SECONDS)
        return
    batch.keep(change)
    if isinstance(message, sends.DeleteChild):
        if change.state.at_work:  # Its owner has been asked to stop.
            _put_off(batch, row, STOP_PAUSE_SECONDS)
        else:
            batch.delete(session_id)


def _completed(batch: Batch, change: Change, message: sends.Message) -> sends.Message:
    """Adds what a pure rule cannot look up. Raises `NotFound` for a child whose parent has gone."""
    if isinstance(message, sends.Fire) and (schedule := change.state.schedule(message.schedule_id)):
        created = queries.event_data(batch.sql, change.state.id, schedule.seq, events.ScheduleCreated)
        return evolve(message, text=created.text, tool=created.tool, arguments=created.arguments)
    if isinstance(message, sends.StartChild):
        parent_id = message.created.parent_id or ""
        if not one(batch.sql.execute("SELECT 1 FROM session WHERE id = ?", (parent_id,))):
            raise queries.no_session(parent_id)
        if message.prompt_seq:
            prompt = queries.event_data(batch.sql, parent_id, message.prompt_seq, events.PromptAdmitted)
            return evolve(message, metadata=prompt.metadata, from_user=prompt.from_user)
    found = children.awaiting(change.state, message) if isinstance(message, sends.ChildReport) else None
    if isinstance(message, sends.ChildReport) and found and (wait := found[1]).queued:
        first = queries.event_data(batch.sql, change.state.id, wait.seq + 1, events.ChildStarted)
        own = queries.event_data(batch.sql, change.state.id, wait.queued_seq, events.ChildQueued)
        return evolve(message, next_child=evolve(first, child_id=own.child_id, text=own.text, arguments=own.arguments))
    return message


def _put_off(batch: Batch, row: Row, seconds: float) -> None:
    again = (times.after(batch.now, seconds), *row[1:])
    insert(batch.sql, f"INSERT INTO send ({_COLUMNS})", [again], "ON CONFLICT (session_id, key) DO NOTHING")
