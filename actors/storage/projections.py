"""Turns changes into rows: the log's, and those of each projection."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from operator import attrgetter, is_not, itemgetter
from typing import Any

import attrs
import orjson

from tercet.actors.session.machine.fold import Change, Extras
from tercet.actors.session.machine.sends import Sends
from tercet.actors.session.machine.state import Head, Pending, SessionState
from tercet.actors.storage import blobs, event_rows, file_changes
from tercet.actors.storage.engines.database import Row, Sql, SqlValue, insert, or_update
from tercet.actors.storage.search.index import FOLLOWED
from tercet.schema import codec
from tercet.schema.calls import FileChange
from tercet.schema.events import Record
from tercet.schema.messages import Message

PROJECTIONS = ("session_input", "message", "permission", "wait", "signal")
SESSION_TABLES = (
    *("event", *PROJECTIONS, "tool_output", "blob_use", "file_change"),
    *("offer", "background", "unindexed", "notice"),
)
_SESSION = "INSERT INTO session (id, created_at, status, seq, owner, state, owned_by, parent_id)"
INPUT_COLUMNS = "admitted_seq, id, delivery, synthetic, state, promoted_seq, has_metadata, due_seq"
_INPUT = f"INSERT INTO session_input (session_id, {INPUT_COLUMNS})"
_MESSAGE = "INSERT INTO message (session_id, seq, id, admitted_seq, through_seq, model, cost, data)"
_UNINDEXED = "INSERT INTO unindexed (session_id, after_seq)"
_OR_UPDATE_SESSION = or_update("id", "status, seq, owner, state")
_OR_UPDATE_INPUT = or_update("session_id, admitted_seq", "state, promoted_seq, due_seq")
_OR_UPDATE_MESSAGE = or_update("session_id, seq", "through_seq, model, cost, data")
_tag_of = attrgetter("tag")
_HEAD_DEFAULTS = [field.default for field in attrs.fields(Head)]
"""A head's fields come first in a state, so pairing its values with these leaves out the rest."""


class Rows:
    """The rows of a batch. A row that changes several times in it is made and written once."""

    def __init__(self) -> None:
        self.events: list[tuple[SqlValue, ...]] = []
        self.sessions: dict[str, SessionState] = {}
        self.new_sessions: set[str] = set()
        self.new_inputs: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.inputs: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.messages: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.outputs: list[tuple[SqlValue, ...]] = []
        self.sends: Sends = {}
        self.blobs: dict[str, blobs.Blobs] = {}
        self.unindexed: dict[str, int] = {}
        self._extras: list[tuple[str, Extras]] = []

    def add(self, change: Change, *, new: bool) -> list[Record]:
        state, found = change.state, blobs.Blobs()
        id = state.id
        self.sessions[id] = state
        if new:
            self.new_sessions.add(id)
        records = event_rows.add(change, self.events, found)
        if not FOLLOWED.isdisjoint(map(_tag_of, records)):
            self.unindexed.setdefault(id, records[0].seq - 1)
        for seq, message in change.messages.items():
            self.messages[id, seq] = _message(id, message, change.message_ends.get(seq), found)
        for pending, _ in change.admitted:
            self.new_inputs[id, pending.admitted_seq] = _input(id, pending, "held" if pending.held else "pending", None)
        for pending, input_state, promoted_seq in change.inputs:
            key = (id, pending.admitted_seq)
            inputs = self.new_inputs if key in self.new_inputs else self.inputs
            inputs[key] = _input(id, pending, input_state, promoted_seq)
            if promoted_seq is not None:
                self.messages[id, promoted_seq] = (id, promoted_seq, None, pending.admitted_seq, None, None, None, None)
        if found:
            self.blobs.setdefault(id, {}).update(found)
        if change.has_extras:
            self._add_extras(id, change.extras)
        return records

    def _add_extras(self, id: str, extras: Extras) -> None:
        self.sends |= extras.sends
        self._extras.append((id, extras))
        for seq, message_id in extras.copied:
            self.messages[id, seq] = (id, seq, message_id, seq, None, None, None, None)
        for seqs in extras.reverted:
            for seq in seqs:
                self.messages.pop((id, seq), None)
        for call_id, whole in extras.outputs.items():
            # As JSON, because PostgreSQL's text cannot hold NUL.
            self.outputs.append((id, call_id, orjson.dumps(whole).decode()))

    def write(self, sql: Sql, lock_blobs: blobs.Lock | None = None) -> dict[str, str]:
        """Returns the text of each session's row."""
        heads, new, known = {}, list[tuple[Any, ...]](), list[Row]()
        for id, state in self.sessions.items():
            heads[id] = head = head_row(state)
            row = (id, state.created_at, status_column(state), state.seq, state.claim.owner, head, state.owned_by)
            (new if id in self.new_sessions else known).append((*row, state.parent_id))
        # New rows are plain inserts, so that a race between nodes fails instead of overwriting. They go in
        # the order of their ids, so that two nodes with the same ones cannot deadlock.
        if new:
            insert(sql, _SESSION, sorted(new))
        insert(sql, _SESSION, known, _OR_UPDATE_SESSION)
        insert(sql, event_rows.INSERT, self.events)
        if self.new_inputs:
            insert(sql, _INPUT, sorted(self.new_inputs.values(), key=itemgetter(2)))
        if self.inputs:
            insert(sql, _INPUT, [*self.inputs.values()], _OR_UPDATE_INPUT)
        insert(sql, _MESSAGE, [*self.messages.values()], _OR_UPDATE_MESSAGE)
        if self.unindexed:
            insert(sql, _UNINDEXED, [*self.unindexed.items()], "ON CONFLICT DO NOTHING")
        for output in self.outputs:
            sql.execute("INSERT INTO tool_output (session_id, call_id, output) VALUES (?, ?, ?)", output)
        if self.blobs:
            blobs.write(sql, self.blobs, lock_blobs)
        if self._extras:
            _write_extras(sql, self._extras)
        if self.sends:
            encoded = {
                place: (send.due_at, type(send.message).__name__, codec.encode(send.message)) if send else None
                for place, send in self.sends.items()
            }
            _put(sql, "send", "key", ("due_at", "kind", "data"), encoded)
        return heads


def _write_extras(sql: Sql, changes: Sequence[tuple[str, Extras]]) -> None:
    waits: dict[tuple[str, str], Row | None] = {}
    for id, extras in changes:
        by_call = defaultdict[tuple[int, str], list[FileChange]](list)
        asked = [(permission_id, id, seq, time) for seq, permission_id, time in extras.asked]
        insert(sql, "INSERT INTO permission (id, session_id, seq, asked_at)", asked)
        for permission_id, reply in extras.replied:
            sql.execute("UPDATE permission SET reply = ? WHERE id = ?", (reply, permission_id))
        signals = [(id, *signal, 1) for signal in extras.signals]
        insert(sql, "INSERT INTO signal (session_id, seq, id, name, fingerprint, kept)", signals)
        for seq in extras.consumed:
            sql.execute("UPDATE signal SET kept = 0 WHERE session_id = ? AND seq = ?", (id, seq))
        for seqs in extras.reverted:
            sql.execute(
                "DELETE FROM message WHERE session_id = ? AND seq >= ? AND seq < ?", (id, seqs.start, seqs.stop)
            )
        for seq, call_id, file_change in extras.file_changes:
            by_call[seq, call_id].append(file_change)
        for (seq, call_id), of_call in by_call.items():
            file_changes.add(sql, id, seq, call_id, of_call)
        waits |= {(id, call_id): wait for call_id, wait in extras.waits.items()}
    _put(sql, "wait", "call_id", ("seq", "since", "kind"), waits)


def _put(
    sql: Sql, table: str, key: str, columns: Sequence[str], rows: Mapping[tuple[str, str], Sequence[SqlValue] | None]
) -> None:
    """Writes or, for `None`, deletes rows by their session and `key`."""
    ordered = sorted(rows.items())
    for place, row in ordered:
        if row is None:
            sql.execute(f"DELETE FROM {table} WHERE session_id = ? AND {key} = ?", place)
    insert(
        sql,
        f"INSERT INTO {table} (session_id, {key}, {', '.join(columns)})",
        [(*place, *row) for place, row in ordered if row is not None],
        or_update(f"session_id, {key}", ", ".join(columns)),
    )


def status_column(head: Head) -> str:
    """The sweep finds a session that waits for its agent, and not those that wait for people."""
    return "lacks_agent" if head.lacks_agent else head.status


def head_row(state: SessionState) -> str:
    """Its fields and its claim's, apart from those that have their defaults or rows of their own."""
    fields, claim = vars(state), vars(state.claim)
    row = dict(compress(fields.items(), map(is_not, fields.values(), _HEAD_DEFAULTS)))
    row.pop("claim", None)
    row.update(compress(claim.items(), claim.values()))
    return codec.encode(row)


def _message(session_id: str, message: Message, through_seq: int | None, found: blobs.Blobs) -> tuple[SqlValue, ...]:
    """As `transcript.py` reads it. With no `through_seq` it holds a copy, whose files go to `found`."""
    if through_seq is None:
        return session_id, message.seq, message.id, None, None, None, None, blobs.take_out(codec.encode(message), found)
    cost, through_seq = None if message.cost is None else str(message.cost), through_seq * (through_seq > message.seq)
    return session_id, message.seq, message.id, None, through_seq, message.model, cost, None


def _input(session_id: str, pending: Pending, state: str, promoted_seq: int | None) -> tuple[SqlValue, ...]:
    return (
        session_id,
        pending.admitted_seq,
        pending.id,
        pending.delivery,
        int(pending.synthetic),
        state,
        promoted_seq,
        int(pending.has_metadata),
        pending.due_seq,
    )
