"""Makes and removes feeds, hands their notices out, and deletes those that are acknowledged.

A notice's `held_until` is empty while it can be taken, and a time while it is out. A take sets it to null if the notice
is behind another of its session, so that no later take reads past it, and an acknowledgement clears it again. Takes and
acknowledgements take turns between nodes. Writers of notices wait for neither.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from attrs import frozen

from tercet.actors.session.machine import outcome
from tercet.actors.storage import event_rows, keyed_state, log
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Row, Sql, one
from tercet.actors.storage.feed import notices
from tercet.actors.storage.pages import PAGE_BYTES
from tercet.schema import codec, events, times
from tercet.schema.errors import UNREADABLE, Damaged, InvalidParams, LimitExceeded, NotFound
from tercet.schema.feed import Notice
from tercet.schema.messages import Failure
from tercet.schema.values import Outcome

MAX_FEEDS = 32
ROWS_AT_ONCE = 5000
"""How many notices one transaction deletes, or finds to be behind others."""
READ_AT_ONCE = 64
_ID = re.compile(r"ntc_([0-9a-f]{12})-([0-9]{1,18})-([0-9]{1,18})-([!-~]{1,200})")
_ONE = "session_id = ? AND feed = ? AND seq = ? AND part = ?"
_IS_BEHIND = (
    "EXISTS (SELECT 1 FROM notice m WHERE m.session_id = n.session_id AND m.feed = n.feed "
    "AND (m.seq, m.part) < (n.seq, n.part))"
)
_OLDEST = f"""
    SELECT n.session_id, n.seq, n.part, {_IS_BEHIND}, n.log, n.owner, n.data,
        {event_rows.COLUMNS.replace("e.", "p.")}, {event_rows.COLUMNS}
    FROM notice n
    LEFT JOIN event e ON e.session_id = n.session_id AND e.seq = n.seq AND n.data IS NULL
    LEFT JOIN event p ON p.session_id = n.session_id AND p.seq = n.part AND n.data IS NULL
    WHERE n.feed = ? AND n.held_until = '' ORDER BY n.created_at LIMIT ?
"""
_RELEASE_NEXT = """
    UPDATE notice SET held_until = '' WHERE session_id = ? AND feed = ? AND held_until || '' IS NULL AND (seq, part) = (
        SELECT seq, part FROM notice WHERE session_id = ? AND feed = ? ORDER BY seq, part LIMIT 1)
""".strip()


@frozen
class Depth:
    feed: str
    notices: int
    oldest: str | None


@frozen
class CreateFeed(Operation[None]):
    name: str

    def run(self, batch: Batch) -> None:
        _take_turn(batch)
        names = _names(batch.sql)
        if self.name in names:
            return
        if len(names) >= MAX_FEEDS:
            raise LimitExceeded(f"there are {MAX_FEEDS} feeds, which is the limit: delete one")
        # Another node may have written some while an earlier feed of this name was being deleted.
        batch.sql.execute("DELETE FROM notice WHERE feed = ?", (self.name,))
        batch.sql.execute("INSERT INTO feed (name) VALUES (?)", (self.name,))
        batch.placement.has_feeds = None


@frozen
class DeleteFeed(Operation[bool]):
    """Deletes some of its notices and, with the last of them, the feed. Answers whether it is gone."""

    name: str

    def run(self, batch: Batch) -> bool:
        _take_turn(batch)
        batch.wakes_takers = True
        some = "SELECT session_id, seq, part FROM notice WHERE feed = ? LIMIT ?"
        rows = list(batch.sql.execute(some, (self.name, ROWS_AT_ONCE)))
        for session_id, seq, part in rows:
            batch.sql.execute(f"DELETE FROM notice WHERE {_ONE}", (session_id, self.name, seq, part))
        if len(rows) == ROWS_AT_ONCE:
            return False
        batch.sql.execute("DELETE FROM feed WHERE name = ?", (self.name,))
        batch.placement.has_feeds = None
        return True


@frozen
class Take(Operation[list[Notice]]):
    name: str
    limit: int
    hold_seconds: float
    session_id = None
    """It changes no session, so their copies stay good while it commits."""

    def run(self, batch: Batch) -> list[Notice]:
        sql, until = batch.sql, times.after(batch.now, self.hold_seconds)
        _take_turn(batch)
        expired = "UPDATE notice SET held_until = '' WHERE feed = ? AND held_until > '' AND held_until <= ?"
        sql.execute(expired, (self.name, batch.now))
        taken, size = list[Notice](), 0
        for _ in range(ROWS_AT_ONCE // READ_AT_ONCE):
            count = min(READ_AT_ONCE, self.limit - len(taken) + 15)
            for row in (rows := list(sql.execute(_OLDEST, (self.name, count)))):
                session_id, seq, part, is_behind = row[:4]
                size += 0 if is_behind else len(row[6] or row[-1] or "")
                if taken and size > PAGE_BYTES:
                    return taken
                place = (session_id, self.name, seq, part)
                sql.execute(f"UPDATE notice SET held_until = ? WHERE {_ONE}", (None if is_behind else until, *place))
                if not is_behind:
                    taken.append(_notice(sql, row))
                    if len(taken) == self.limit:
                        return taken
            if len(rows) < count:
                break
        return taken


@frozen
class Acknowledge(Operation[None]):
    name: str
    places: Sequence[tuple[str, int, int, str]]
    session_id = None

    def run(self, batch: Batch) -> None:
        _take_turn(batch)
        for log_mark, seq, part, session_id in self.places:
            line = (session_id, self.name)
            batch.sql.execute(f"DELETE FROM notice WHERE {_ONE} AND log = ?", (*line, seq, part, log_mark))
            batch.sql.execute(_RELEASE_NEXT, line * 2)
        batch.placement.has_feeds, batch.wakes_takers = batch.placement.has_feeds or None, True


def place_of(id: object) -> tuple[str, int, int, str]:
    if not (isinstance(id, str) and (found := _ID.fullmatch(id))):
        raise InvalidParams(f"ids must be those of notices, and {id!r:.80} is none")
    return found[1], int(found[2]), int(found[3]), found[4]


def _notice(sql: Sql, row: Row) -> Notice:
    """What cannot be read is told as a failure, so that it holds up nothing."""
    session_id, seq, part, _, log_mark, owner, data, *pointed_at = row
    id, input_id = f"ntc_{log_mark}-{seq}-{part}-{session_id}", None
    with suppress(Damaged, *UNREADABLE):
        if data is None:
            middle = len(pointed_at) // 2
            input_id = log.entry(sql, session_id, pointed_at[:middle], events.PromptPromoted).data.id
            if decided := outcome.decided_by(log.entry(sql, session_id, pointed_at[middle:], events.EventData).data):
                return Notice(id, "outcome", session_id, owner, input_id, decided)
        elif (told := codec.decode(data, notices.Content)).wait:
            return Notice(id, "wait", session_id, owner, wait=told.wait)
        elif told.outcome:
            return Notice(id, "outcome", session_id, owner, told.input_id, told.outcome)
    failure = Failure("damaged", str(event_rows.damaged(session_id, seq)))
    return Notice(id, "outcome", session_id, owner, input_id, Outcome("failed", error=failure))


def next_due(sql: Sql, name: str) -> str | None:
    """When a notice can be taken: empty for now, the end of the first hold, or none."""
    first = "SELECT held_until FROM notice WHERE feed = ? AND held_until >= '' ORDER BY held_until LIMIT 1"
    if (row := one(sql.execute(f"SELECT ({first}) FROM feed WHERE name = ?", (name, name)))) is None:
        raise NotFound(f"there is no feed {name!r}: create it")
    due: str | None = row[0]
    return due


def depths(sql: Sql) -> list[Depth]:
    statement = "SELECT count(*), min(created_at) FROM notice WHERE feed = ?"
    return [Depth(name, *row) for name in _names(sql) for row in list(sql.execute(statement, (name,)))]


def _names(sql: Sql) -> list[str]:
    return [name for (name,) in sql.execute("SELECT name FROM feed ORDER BY name", ())]


def _take_turn(batch: Batch) -> None:
    """The lock is that of keyed state, because two batches could take two locks in opposite orders."""
    if batch.dialect == "postgres":
        keyed_state.lock(batch.sql)
