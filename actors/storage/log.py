"""The one reader of the log. It checks each event against its checksum, and gives its data as the event's own type."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from tercet.actors.storage import event_rows
from tercet.actors.storage.engines.database import Row, Sql, SqlValue
from tercet.actors.storage.pages import page_of
from tercet.schema import codec, events
from tercet.schema.errors import UNREADABLE, Damaged

D = TypeVar("D", bound=events.EventData)

END = 2**62
"""Beyond any sequence number."""


class Entry(NamedTuple, Generic[D]):
    seq: int
    id: str
    time: str
    data: D


def read(
    sql: Sql, session_id: str, seqs: range, kinds: Iterable[type[events.EventData]]
) -> Iterator[Entry[events.EventData]]:
    """The events of some kinds, oldest first. A damaged one is left out, so that it can still be reverted."""
    for row in rows(sql, session_id, seqs, is_one_of(kinds)):
        with suppress(Damaged):
            yield entry(sql, session_id, row, events.EventData)


def first(
    sql: Sql, session_id: str, seqs: range, kind: type[D], condition: str = "TRUE", *, newest_first: bool = False
) -> Entry[D] | None:
    """The first event of a kind that meets a condition in SQL. Raises `Damaged` if that one cannot be trusted."""
    condition += "" if kind is events.EventData else f" AND {is_one_of([kind])}"
    row = next(rows(sql, session_id, seqs, condition, newest_first=newest_first, at_once=1), None)
    return entry(sql, session_id, row, kind) if row else None


def at(sql: Sql, session_id: str, seq: int, kind: type[D]) -> Entry[D]:
    """An event that another row points to, on the same snapshot."""
    if found := first(sql, session_id, range(seq, seq + 1), kind):
        return found
    raise event_rows.damaged(session_id, seq)


def entry(sql: Sql, session_id: str, row: Row, kind: type[D]) -> Entry[D]:
    """Of a row that has `event_rows.COLUMNS`."""
    _, seq, id, tag, version, time, text = event_rows.read(sql, session_id, row)
    with suppress(*UNREADABLE):
        if isinstance(data := codec.decode(text, events.EVENT_TYPES[tag, version]), kind):
            return Entry(seq, id, time, data)
    raise event_rows.damaged(session_id, seq)


def rows(
    sql: Sql,
    session_id: str,
    seqs: range,
    condition: str = "TRUE",
    values: Sequence[SqlValue] = (),
    *,
    newest_first: bool = False,
    at_once: int = 64,
) -> Iterator[Row]:
    """Rows for `entry`, of the event `e`. They are fetched a few at a time, because an event may be large."""
    statement = (
        f"SELECT {event_rows.COLUMNS} FROM event e WHERE session_id = ? AND seq >= ? AND seq < ? AND ({condition}) "
        f"ORDER BY seq {'DESC' if newest_first else 'ASC'} LIMIT {at_once}"
    )
    while seqs:
        page, is_cut = page_of(sql.execute(statement, (session_id, seqs.start, seqs.stop, *values)), at_once)
        yield from page
        if len(page) < at_once and not is_cut:
            return
        seqs = range(seqs.start, page[-1][0]) if newest_first else range(page[-1][0] + 1, seqs.stop)


def is_one_of(kinds: Iterable[type[events.EventData]]) -> str:
    return f"type IN ({', '.join(repr(kind.tag) for kind in kinds)})"
