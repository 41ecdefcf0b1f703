"""The rows of the transcript. They only say where the log has each message, so that its text is stored once.

A user's message, or a copied one, is the event at `admitted_seq`, and a system message the one at `seq`. An assistant's
is the end of its step, at `seq`, and its calls' events up to `through_seq`. Older rows hold it whole, in `data`.
"""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import get_args

from attrs import evolve

from tercet.actors.session.machine import messages
from tercet.actors.storage import blobs, event_rows, log
from tercet.actors.storage.engines.database import Row, Sql
from tercet.actors.storage.pages import PAGE_BYTES, page_of, size_of_row
from tercet.schema import codec, events
from tercet.schema.errors import Damaged
from tercet.schema.messages import Message

_PAGE = (
    f"SELECT m.seq, m.through_seq, m.model, m.cost, m.data, {event_rows.COLUMNS} FROM message m "
    "LEFT JOIN event e ON e.session_id = m.session_id AND e.seq = coalesce(m.admitted_seq, m.seq) "
    "WHERE m.session_id = ? AND m.seq > ? ORDER BY m.seq LIMIT ?"
)
_OF_CALLS = log.is_one_of(messages.CALL_EVENTS)
_ALWAYS_A_MESSAGE: tuple[type[events.EventData], ...] = (
    events.PromptPromoted,
    events.MessageCopied,
    events.CompactionEnded,
    *get_args(messages.StepEnd),
)
_SOMETIMES_A_MESSAGE = (events.ContextUpdated, events.Reverted)
_HAS_NO_ROW = (
    f"{log.is_one_of((*_ALWAYS_A_MESSAGE, *_SOMETIMES_A_MESSAGE))} "
    "AND (SELECT m.seq FROM message m WHERE m.session_id = e.session_id AND m.seq = e.seq) IS NULL"
)


def page(sql: Sql, session_id: str, after: int, limit: int) -> tuple[list[Message], bool]:
    """The next messages, and whether more follow. One pass over the log finds the calls of them all."""
    rows, more = page_of(sql.execute(_PAGE, (session_id, after, limit + 1)), limit, _size)
    _check_none_is_lost(sql, session_id, range(after + 1, rows[-1][0] if more else log.END))
    spans = [(seq, through_seq) for seq, through_seq, *_ in rows if through_seq]
    seqs = range(spans[0][0] + 1, spans[-1][1] + 1) if spans else range(0)
    call_rows = log.rows(sql, session_id, seqs, _OF_CALLS, at_once=256)
    found, size, has_open_call = list[Message](), 0, False
    for row in rows:
        message, (seq, through_seq) = _without_calls(sql, session_id, row), row[:2]
        own = _between(call_rows, seq, through_seq) if through_seq else []
        size += _size(row) + sum(map(size_of_row, own))
        if found and size > PAGE_BYTES:
            return found, True
        if has_open_call and message.role == "assistant":
            raise LookupError(f"a call before event {seq} has lost its result")
        if own:
            calls = [log.entry(sql, session_id, each, events.EventData).data for each in own]
            message = messages.with_calls(message, calls)
            has_open_call = any(part.type == "tool" and part.status in ("pending", "running") for part in message.parts)
        found.append(message)
    return found, more


def _size(row: Row) -> int:
    return blobs.whole_size(row[4] or row[-1])


def _without_calls(sql: Sql, session_id: str, row: Row) -> Message:
    seq, _, model, cost, whole, *columns = row
    event = log.entry(sql, session_id, columns, events.EventData)
    if not isinstance(event.data, messages.StepEnd):
        message = messages.of_event(seq, event.id, event.data)
    elif whole is None:
        message = messages.of_step(seq, event.data, model, None if cost is None else Decimal(cost))
    else:
        message = codec.decode(blobs.put_back(sql, session_id, whole), Message)
        if message.text != messages.of_step(seq, event.data, model, None).text:
            raise ValueError(f"the message of event {seq} differs from it")
    if message is None:
        raise LookupError(f"event {seq} is no message")
    return evolve(message, created_at=message.created_at or event.time)


def _between(call_rows: Iterator[Row], after: int, through: int) -> list[Row]:
    """One message's rows. Those before them are of reverted messages, and must not be read: they may be damaged."""
    taken = []
    for row in call_rows:
        if row[0] > after:
            taken.append(row)
        if row[0] == through:
            return taken
    raise LookupError(f"event {through} is missing")


def _check_none_is_lost(sql: Sql, session_id: str, seqs: range) -> None:
    """An event's message may lack its row only because a revert has taken it back."""
    while row := next(log.rows(sql, session_id, seqs, _HAS_NO_ROW, at_once=1), None):
        start = _reverted_at(sql, session_id, row[0]) if _is_message(sql, session_id, row) else row[0] + 1
        seqs = range(start, seqs.stop)


def _is_message(sql: Sql, session_id: str, row: Row) -> bool:
    if any(row[2] == kind.tag for kind in _ALWAYS_A_MESSAGE):
        return True
    with suppress(Damaged):
        seq, id, _, data = log.entry(sql, session_id, row, events.EventData)
        return messages.of_event(seq, id, data) is not None
    return False


def _reverted_at(sql: Sql, session_id: str, seq: int) -> int:
    for row in log.rows(sql, session_id, range(seq + 1, log.END), log.is_one_of([events.Reverted]), at_once=1):
        with suppress(Damaged):
            if log.entry(sql, session_id, row, events.Reverted).data.from_seq <= seq:
                return int(row[0])
    raise LookupError(f"the message of event {seq} has lost its row")
