"""Turns changes into rows: the log's, and those of each projection."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import orjson

from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.outcome import ending
from tercet.actors.session.machine.sends import Sends
from tercet.actors.session.machine.state import Head, Pending
from tercet.actors.storage import blobs, event_rows, file_changes, transcript
from tercet.actors.storage.engines.database import Sql, SqlValue, insert
from tercet.actors.storage.search.index import FOLLOWED
from tercet.schema import codec
from tercet.schema.calls import FileChange
from tercet.schema.events import Record

PROJECTIONS = ("session_input", "message", "permission", "wait", "signal")
SESSION_TABLES = ("event", *PROJECTIONS, "tool_output", "blob_use", "file_change", "offer", "background", "unindexed")
_SESSION = "INSERT INTO session (id, created_at, status, seq, owner, state, owned_by, parent_id)"
INPUT_COLUMNS = "admitted_seq, id, delivery, synthetic, state, promoted_seq, has_metadata, due_seq"
_INPUT = f"INSERT INTO session_input (session_id, {INPUT_COLUMNS})"


class Rows:
    """The rows of a batch. A row that changes several times in it is written once."""

    def __init__(self) -> None:
        self.events: list[tuple[SqlValue, ...]] = []
        self.new_sessions: dict[str, tuple[SqlValue, ...]] = {}
        self.sessions: dict[str, tuple[SqlValue, ...]] = {}
        self.new_inputs: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.inputs: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.messages: dict[tuple[str, int], tuple[SqlValue, ...]] = {}
        self.permissions: list[tuple[SqlValue, ...]] = []
        self.replies: list[tuple[str, str]] = []
        self.outputs: list[tuple[SqlValue, ...]] = []
        self.waits: dict[tuple[str, str], tuple[int, str, str] | None] = {}
        self.signals: list[tuple[SqlValue, ...]] = []
        self.consumed: list[tuple[str, int]] = []
        self.sends: Sends = {}
        self.blobs: dict[str, blobs.Blobs] = {}
        self.reverted: list[tuple[str, int, int]] = []
        self.file_changes: dict[tuple[str, int, str], list[FileChange]] = {}
        self.unindexed: dict[str, int] = {}

    def add(self, change: Change, *, new: bool) -> tuple[list[Record], str]:
        """Returns the change's records and its encoded state. If encoding fails, it has added nothing."""
        state, encode = change.state, codec.encode
        id = state.id
        head = head_row(state)
        records = [
            Record(id, seq, event_id, data.tag, data.version, time, encode(data))
            for seq, event_id, time, data in change.events
        ]
        found: blobs.Blobs = {}
        messages = [
            transcript.row_of(id, message, change.message_ends.get(seq), found)
            for seq, message in change.messages.items()
        ]
        for record, (_, _, _, data) in zip(records, change.events, strict=True):
            self.events.append(event_rows.row_of(record, ending(data), found))
            if record.tag in FOLLOWED:
                self.unindexed.setdefault(id, record.seq - 1)
        if found:
            self.blobs.setdefault(id, {}).update(found)
        sessions = self.new_sessions if new or id in self.new_sessions else self.sessions
        sessions[id] = (
            id,
            state.created_at,
            status_column(state),
            state.seq,
            state.claim.owner,
            head,
            state.owned_by,
            state.parent_id,
        )
        for seq, row in zip(change.messages, messages, strict=True):
            self.messages[id, seq] = row
        for pending, _ in change.admitted:
            self.new_inputs[id, pending.admitted_seq] = _input(id, pending, "held" if pending.held else "pending", None)
        for pending, input_state, promoted_seq in change.inputs:
            key = (id, pending.admitted_seq)
            inputs = self.new_inputs if key in self.new_inputs else self.inputs
            inputs[key] = _input(id, pending, input_state, promoted_seq)
            if promoted_seq is not None:
                self.messages[id, promoted_seq] = transcript.row_for(id, promoted_seq, None, pending.admitted_seq)
        if change.copied or change.reverted or change.file_changes:
            self._add_history(change)
        for seq, permission_id, time in change.asked:
            self.permissions.append((permission_id, id, seq, time))
        self.replies += change.replied
        for call_id, wait in change.waits.items():
            self.waits[id, call_id] = wait
        for signal in change.signals:
            self.signals.append((id, *signal, 1))
        for seq in change.consumed:
            self.consumed.append((id, seq))
        self.sends |= change.sends
        for call_id, whole in change.outputs.items():
            # As JSON, because PostgreSQL's text cannot hold NUL.
            self.outputs.append((id, call_id, orjson.dumps(whole).decode()))
        return records, head

    def _add_history(self, change: Change) -> None:
        id = change.state.id
        for seq, message_id in change.copied:
            self.messages[id, seq] = transcript.row_for(id, seq, message_id, seq)
        for seqs in change.reverted:
            self.reverted.append((id, seqs.start, seqs.stop))
            for seq in seqs:
                self.messages.pop((id, seq), None)
        for seq, call_id, file_change in change.file_changes:
            self.file_changes.setdefault((id, seq, call_id), []).append(file_change)

    def write(self, sql: Sql, lock_blobs: blobs.Lock | None = None) -> None:
        # New rows are plain inserts, so that a race between nodes fails instead of overwriting. They go in
        # the order of their ids, so that two nodes with the same ones cannot deadlock.
        insert(sql, _SESSION, sorted(self.new_sessions.values()))
        insert(
            sql,
            _SESSION,
            list(self.sessions.values()),
            "ON CONFLICT (id) DO UPDATE SET "
            "status = excluded.status, seq = excluded.seq, owner = excluded.owner, state = excluded.state",
        )
        insert(sql, event_rows.INSERT, self.events)
        insert(sql, _INPUT, sorted(self.new_inputs.values(), key=itemgetter(2)))
        insert(
            sql,
            _INPUT,
            list(self.inputs.values()),
            "ON CONFLICT (session_id, admitted_seq) DO UPDATE SET "
            "state = excluded.state, promoted_seq = excluded.promoted_seq, due_seq = excluded.due_seq",
        )
        insert(sql, transcript.INSERT, list(self.messages.values()), transcript.OR_UPDATE)
        insert(sql, "INSERT INTO permission (id, session_id, seq, asked_at)", self.permissions)
        for permission_id, reply in self.replies:
            sql.execute("UPDATE permission SET reply = ? WHERE id = ?", (reply, permission_id))
        for output in self.outputs:
            sql.execute("INSERT INTO tool_output (session_id, call_id, output) VALUES (?, ?, ?)", output)
        insert(
            sql, "INSERT INTO unindexed (session_id, after_seq)", [*self.unindexed.items()], "ON CONFLICT DO NOTHING"
        )
        for reverted in self.reverted:
            sql.execute("DELETE FROM message WHERE session_id = ? AND seq >= ? AND seq < ?", reverted)
        for call, changes in self.file_changes.items():
            file_changes.add(sql, *call, changes)
        if self.blobs:
            blobs.write(sql, self.blobs, lock_blobs)
        if self.waits or self.signals or self.consumed or self.sends:
            self._write_waiting(sql)

    def _write_waiting(self, sql: Sql) -> None:
        insert(sql, "INSERT INTO signal (session_id, seq, id, name, fingerprint, kept)", self.signals)
        for signal in self.consumed:
            sql.execute("UPDATE signal SET kept = 0 WHERE session_id = ? AND seq = ?", signal)
        _put(sql, "wait", "call_id", ("seq", "since", "kind"), self.waits)
        encoded = {
            place: None if send is None else (send.due_at, type(send.message).__name__, codec.encode(send.message))
            for place, send in self.sends.items()
        }
        _put(sql, "send", "key", ("due_at", "kind", "data"), encoded)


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
        f"ON CONFLICT (session_id, {key}) DO UPDATE SET {', '.join(f'{each} = excluded.{each}' for each in columns)}",
    )


def status_column(head: Head) -> str:
    """The sweep finds a session that waits for its agent, and not those that wait for people."""
    return "lacks_agent" if head.lacks_agent else head.status


def head_row(head: Head) -> str:
    return codec.encode(codec.fields_of(head) | codec.fields_of(head.claim))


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
