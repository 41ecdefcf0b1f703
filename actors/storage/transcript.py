"""The rows of the transcript. Most only say where the log has their message, so that its text is stored once.

A user's message, or a copied one, is the event at `admitted_seq`. An assistant's is the end of its step, at `seq`, and
its calls' events up to `through_seq`. Any other has its JSON in `data`.
"""

from collections.abc import Iterator
from decimal import Decimal

from attrs import evolve

from tercet.actors.session.machine import messages
from tercet.actors.session.machine.fold import user_message
from tercet.actors.storage import blobs, event_rows
from tercet.actors.storage.engines.database import Row, Sql
from tercet.actors.storage.pages import PAGE_BYTES, page_of
from tercet.schema import codec, events
from tercet.schema.messages import Message

EVENTS_AT_ONCE = 256
_PAGE = (
    "SELECT m.seq, m.through_seq, m.model, m.cost, m.data IS NOT NULL, "
    f"{event_rows.COLUMNS.replace('e.data', 'coalesce(m.data, e.data)')} FROM message m "
    "LEFT JOIN event e ON e.session_id = m.session_id AND e.seq = coalesce(m.admitted_seq, m.seq) "
    "WHERE m.session_id = ? AND m.seq > ? ORDER BY m.seq LIMIT ?"
)
_CALLS = (
    f"SELECT {event_rows.COLUMNS} FROM event e WHERE session_id = ? AND seq > ? AND seq <= ? "
    f"AND type IN {tuple(kind.tag for kind in messages.CALL_EVENTS)} ORDER BY seq LIMIT {EVENTS_AT_ONCE}"
)


def page(sql: Sql, session_id: str, after: int, limit: int) -> tuple[list[Message], bool]:
    """The next messages, and whether more follow. One pass over the log finds the calls of them all."""
    rows, more = page_of(sql.execute(_PAGE, (session_id, after, limit + 1)), limit)
    spans = [(seq, through_seq) for seq, through_seq, *_ in rows if through_seq]
    log = _call_rows(sql, session_id, spans[0][0], spans[-1][1]) if spans else iter(())
    found, size, has_open_call = list[Message](), 0, False
    for row in rows:
        message, (seq, through_seq) = _without_calls(sql, session_id, row), row[:2]
        own = (
            [event_rows.read(sql, session_id, each) for each in _between(log, seq, through_seq)] if through_seq else []
        )
        size += blobs.whole_size(row[-1]) + sum([len(record.data) for record in own])
        if found and size > PAGE_BYTES:
            return found, True
        if has_open_call and message.role == "assistant":
            raise LookupError(f"a call before event {seq} has lost its result")
        if own:
            message = messages.with_calls(message, map(event_rows.data_of, own))
            has_open_call = any(part.type == "tool" and part.status in ("pending", "running") for part in message.parts)
        found.append(message)
    return found, more


def _without_calls(sql: Sql, session_id: str, row: Row) -> Message:
    seq, _, model, cost, is_whole, *event = row
    if is_whole:
        message = codec.decode(blobs.put_back(sql, session_id, event[-1]), Message)
    else:
        message = _message_in(event_rows.data_of(event_rows.read(sql, session_id, event)), seq, model, cost)
    return evolve(message, created_at=message.created_at or event_rows.time_in(event))


def _message_in(data: events.EventData, seq: int, model: str, cost: str | None) -> Message:
    match data:
        case events.PromptAdmitted():
            return user_message(seq, data)
        case events.MessageCopied():
            return evolve(data.message, seq=seq)
        case events.StepEnded() | events.StepFailed() | events.StepInterrupted():
            return messages.of_step(seq, data, model, None if cost is None else Decimal(cost))
    raise LookupError(f"event {seq} is no message")


def _between(log: Iterator[Row], after: int, through: int) -> list[Row]:
    """One message's rows. Those before them are of reverted messages, and must not be read: they may be damaged."""
    taken = []
    for row in log:
        if row[0] > after:
            taken.append(row)
        if row[0] == through:
            return taken
    raise LookupError(f"event {through} is missing")


def _call_rows(sql: Sql, session_id: str, after: int, through: int) -> Iterator[Row]:
    more = True
    while more:
        rows, is_cut = page_of(sql.execute(_CALLS, (session_id, after, through)), EVENTS_AT_ONCE)
        for row in rows:
            yield row
            after = row[0]
        more = is_cut or len(rows) == EVENTS_AT_ONCE
