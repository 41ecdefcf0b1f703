"""Reads of sessions and their projections. Each is indexed, and each page is bounded in rows and in bytes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import TypeVar

import orjson

from tercet.actors.session.machine import outcome, sends
from tercet.actors.session.machine.fold import Admission
from tercet.actors.session.machine.state import Claim, Head, KeptSignal, Pending, SessionState
from tercet.actors.storage import event_rows, log, transcript
from tercet.actors.storage.engines.database import Sql, one, select_in
from tercet.actors.storage.leases import lease
from tercet.actors.storage.pages import PAGE_BYTES, page_of
from tercet.schema import codec, events
from tercet.schema.errors import UNREADABLE, Damaged, NotFound
from tercet.schema.events import Record
from tercet.schema.ids import CallId, PermissionId
from tercet.schema.messages import Message, ToolPart
from tercet.schema.values import Outcome, PendingInput, Schedule, Status

D = TypeVar("D", bound=events.EventData)
H = TypeVar("H", bound=Head)

CUT_INPUT_CHARACTERS = 500
HEADS = "SELECT id, state FROM session WHERE id IN ({keys})"
_UNPROMOTED = ("later", "pending", "held")


def no_session(session_id: str) -> NotFound:
    return NotFound(f"there is no session {session_id}: check the id, or create the session")


def damaged(session_id: str) -> Damaged:
    return Damaged(f"{session_id} is damaged: run `tercet rebuild {session_id}`, or delete it")


@contextmanager
def reading(session_id: str) -> Iterator[None]:
    """Around the decoding of one session's rows."""
    try:
        yield
    except UNREADABLE as error:
        raise damaged(session_id) from error


def head(sql: Sql, session_id: str) -> Head:
    return read_head(session_id, _row(sql, session_id), Head)


def heads(sql: Sql, session_ids: Sequence[str]) -> dict[str, Head]:
    """Of those sessions that exist and can be read."""
    found = {}
    for id, row in select_in(sql, HEADS, session_ids):
        with suppress(Damaged):
            found[id] = read_head(id, row, Head)
    return found


def headless(sql: Sql, session_ids: Sequence[str]) -> list[str]:
    """Those that have a log, and have lost their row."""
    lost = "NOT EXISTS (SELECT 1 FROM session WHERE session.id = event.session_id)"
    statement = f"SELECT session_id FROM event WHERE session_id IN ({{keys}}) AND seq = 1 AND {lost}"
    return [id for (id,) in select_in(sql, statement, session_ids)]


def is_staged(sql: Sql, session_id: str) -> bool:
    return bool(one(sql.execute("SELECT 1 FROM send WHERE session_id = ? AND key = ?", (session_id, sends.STAGING))))


def state(sql: Sql, session_id: str) -> SessionState:
    return read_state(sql, session_id, _row(sql, session_id))


def read_head(session_id: str, row: str | bytes, kind: type[H]) -> H:
    with reading(session_id):
        fields = orjson.loads(row)
        for call in fields.get("calls", ()):
            if call["status"] == "asking":  # As the first release wrote it.
                wait = {"kind": "approval", "name": call["permission_id"], "resources": call.get("resources", ())}
                call.update(status="parked", wait=wait)
        if "inherited_keys" in fields:  # A migration has made offers of them.
            fields["may_have_offers"] = True
        found = codec.load(fields, kind)
        found.claim = codec.load(fields, Claim)
        if found.id != session_id or not (found.log_id and found.seq > 0):
            raise ValueError("it is no head of this session")
    return found


def read_state(sql: Sql, session_id: str, row: str) -> SessionState:
    """A head, with what it leaves out."""
    found = read_head(session_id, row, SessionState)
    if found.pending_from:
        rows = sql.execute(
            "SELECT id, delivery, admitted_seq, state, synthetic, has_metadata, due_seq FROM session_input "
            f"WHERE session_id = ? AND admitted_seq >= ? AND state IN {_UNPROMOTED} ORDER BY admitted_seq",
            (found.id, found.pending_from),
        )
        inputs = [
            (stage, Pending(id, how, seq, stage == "held", bool(synthetic), bool(has_metadata), due_seq))
            for id, how, seq, stage, synthetic, has_metadata, due_seq in rows
        ]
        found.later = tuple(each for stage, each in inputs if stage == "later")
        found.pending = tuple(
            sorted((each for stage, each in inputs if stage != "later"), key=attrgetter("queued_seq"))
        )
    if found.signals_from:
        statement = "SELECT seq, name FROM signal WHERE session_id = ? AND seq >= ? AND kept = 1 ORDER BY seq"
        found.signals = tuple(KeptSignal(*row) for row in sql.execute(statement, (found.id, found.signals_from)))
    if found.calls:
        with reading(session_id):
            [found.message], _ = transcript.page(sql, found.id, found.message_seq - 1, 1)
            for call in found.calls:
                found.part(call.id)
    return found


def running(sql: Sql, after: tuple[str, str], limit: int, node: str | None) -> list[tuple[str, str, str | None]]:
    """The creation time, id and owner of sessions that have work and that no other live node holds, oldest first."""
    unheld = f"AND (owner IS NULL OR owner = ? OR owner NOT IN (SELECT owner FROM {lease.LIVE}))" if node else ""
    rows = sql.execute(
        "SELECT created_at, id, owner FROM session WHERE status IN ('running', 'lacks_agent') "
        f"AND (created_at, id) > (?, ?) {unheld} ORDER BY created_at, id LIMIT ?",
        (*after, node, limit) if node else (*after, limit),
    )
    return [(created_at, id, owner) for created_at, id, owner in rows]


def admissions(sql: Sql, message_ids: Sequence[str]) -> dict[str, Admission]:
    """The earlier uses of these ids, as inputs or as other messages."""
    rows = select_in(
        sql,
        f"SELECT i.id, i.session_id, i.state, {event_rows.COLUMNS} FROM session_input i "
        "JOIN event e ON e.session_id = i.session_id AND e.seq = i.admitted_seq WHERE i.id IN ({keys}) UNION ALL "
        "SELECT id, session_id, NULL, seq, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM message WHERE id IN ({keys})",
        message_ids,
    )
    found: dict[str, Admission] = {}
    for id, session_id, input_state, *event in rows:
        # A fork's copy of an input does not replace it. An id whose prompt cannot be read is still in use.
        found.setdefault(id, Admission(session_id, event[0], None))
        if input_state is not None:
            with suppress(Damaged):
                prompt = log.entry(sql, session_id, event, events.PromptAdmitted).data
                found[id] = Admission(session_id, event[0], prompt, input_state == "cancelled")
    return found


def records(sql: Sql, session_id: str, after: int, limit: int) -> tuple[list[Record], bool]:
    """A page of the log, and whether more follows."""
    statement = f"SELECT {event_rows.COLUMNS} FROM event e WHERE session_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    rows, more = page_of(sql.execute(statement, (session_id, after, limit + 1)), limit)
    return [event_rows.read(sql, session_id, row) for row in rows], more


def event_data(sql: Sql, session_id: str, seq: int, kind: type[D]) -> D:
    if found := log.first(sql, session_id, range(seq, seq + 1), kind):
        return found.data
    raise no_session(session_id)


def messages(sql: Sql, session_id: str, after: int, limit: int) -> tuple[list[Message], bool]:
    """A page of the transcript, and whether more follows."""
    try:
        return transcript.page(sql, session_id, after, limit)
    except UNREADABLE as error:
        _row(sql, session_id)  # It may have been deleted between two statements.
        raise damaged(session_id) from error


def pending_inputs(sql: Sql, session_id: str) -> tuple[PendingInput, ...]:
    found_head = head(sql, session_id)
    rows = sql.execute(
        "SELECT state, admitted_seq FROM session_input "
        f"WHERE session_id = ? AND admitted_seq >= ? AND state IN {_UNPROMOTED} ORDER BY admitted_seq",
        (session_id, found_head.pending_from or found_head.seq + 1),
    )
    found, size = [], 0
    for input_state, seq in list(rows):
        prompt = event_data(sql, session_id, seq, events.PromptAdmitted)
        size += len(prompt.text)
        text = prompt.text if size <= PAGE_BYTES else prompt.text[:CUT_INPUT_CHARACTERS]
        is_held, is_cut = input_state == "held", text != prompt.text
        found.append(PendingInput(prompt.id, text, prompt.delivery, is_held, is_cut, prompt.at))
    return tuple(found)


def schedules(sql: Sql, session_id: str) -> tuple[Schedule, ...]:
    found, size = [], 0
    for each in head(sql, session_id).schedules:
        made = event_data(sql, session_id, each.seq, events.ScheduleCreated)
        size += len(made.text) + len(orjson.dumps(made.arguments) if made.tool else b"")
        text, arguments = (
            (made.text, made.arguments) if size <= PAGE_BYTES else (made.text[:CUT_INPUT_CHARACTERS], None)
        )
        is_cut = (text, arguments) != (made.text, made.arguments)
        found.append(Schedule(each.id, text, each.cron, each.timezone, each.next_at, is_cut, made.tool, arguments))
    return tuple(found)


def signal_use(sql: Sql, session_id: str, id: str) -> tuple[int, str] | None:
    row = one(sql.execute("SELECT seq, fingerprint FROM signal WHERE session_id = ? AND id = ?", (session_id, id)))
    return (row[0], row[1]) if row else None


def call_events(sql: Sql, session_id: str, call_id: str, after: int) -> tuple[list[tuple[int, events.EventData]], bool]:
    """A page of the events whose first field names this call or its request for approval, and whether more follows."""
    start = f'{{"call_id":"{call_id}"'
    reply = f'{{"id":"{PermissionId.prefix}{call_id.removeprefix(CallId.prefix)}"'
    condition, values = "substr(data, 1, ?) = ? OR substr(data, 1, ?) = ?", (len(start), start, len(reply), reply)
    rows, more = page_of(log.rows(sql, session_id, range(after + 1, log.END), condition, values, at_once=257), 256)
    return [(row[0], log.entry(sql, session_id, row, events.EventData).data) for row in rows], more


def journal_events(
    sql: Sql, place: events.CallPlace
) -> tuple[list[tuple[int, events.EventData, events.SignalReceived | None]], bool]:
    """As `call_events`, each with the signal that it consumes."""
    page, more = call_events(sql, place.session_id, place.call_id, place.seq)
    found = []
    for seq, data in page:
        signal_seq = data.signal_seq if isinstance(data, events.ToolWoken) else 0
        signal = event_data(sql, place.session_id, signal_seq, events.SignalReceived) if signal_seq else None
        found.append((seq, data, signal))
    return found, more


def continued_call(sql: Sql, place: events.CallPlace) -> events.CallPlace | None:
    """The call whose steps this one took over."""
    continued = None
    for _, data in call_events(sql, place.session_id, place.call_id, place.seq)[0]:
        if isinstance(data, events.ToolCalled | events.PermissionReplied) and data.arguments is not None:
            continued = data.continues
    return continued


def input_outcome(sql: Sql, session_id: str, input_id: str) -> tuple[outcome.InputState, Status, Outcome | None]:
    """An input's state and its session's status, from one snapshot, and then the first outcome since its promotion."""
    statement = (
        "SELECT i.state, s.status, i.promoted_seq FROM session_input i JOIN session s ON s.id = i.session_id "
        "WHERE i.id = ? AND i.session_id = ?"
    )
    if (row := one(sql.execute(statement, (input_id, session_id)))) is None:
        head(sql, session_id)
        raise NotFound(f"{session_id} has no input {input_id}")
    input_state, status, promoted_seq = row
    return input_state, status, promoted_seq and _outcome(sql, session_id, range(promoted_seq, log.END))


def latest_outcome(sql: Sql, session_id: str, through_seq: int) -> Outcome:
    return _outcome(sql, session_id, range(through_seq + 1), newest_first=True) or outcome.NOTHING_TO_DO


def first_rest(sql: Sql, session_id: str, after: int) -> int | None:
    """The first event after `after` at which the session's work ended."""
    found = log.first(sql, session_id, range(after + 1, log.END), events.EventData, f"ending IN {outcome.RESTING}")
    return found.seq if found else None


def compaction_outcome(sql: Sql, session_id: str, after: int) -> Outcome | None:
    """That of the first compaction to be over after an event."""
    ends = log.is_one_of(outcome.COMPACTION_ENDS)
    found = log.first(sql, session_id, range(after + 1, log.END), events.EventData, ends)
    return outcome.of_compaction(found.data) if found else None


def whole_output(sql: Sql, session_id: str, call_id: str) -> str | None:
    row = one(sql.execute("SELECT output FROM tool_output WHERE session_id = ? AND call_id = ?", (session_id, call_id)))
    with reading(session_id):
        return orjson.loads(row[0]) if row else None


def any_output(sql: Sql, session_id: str, call_id: str) -> str | None:
    """Also one that is whole in the transcript, and was cut only to fit a window."""
    if (whole := whole_output(sql, session_id, call_id)) is not None or not re.fullmatch(r"[\w.-]{1,200}", call_id):
        return whole
    statement = (
        "SELECT (SELECT max(m.seq) FROM message m WHERE m.session_id = e.session_id AND m.seq <= e.seq) FROM event e "
        "WHERE e.session_id = ? AND e.type IN ('tool.called', 'message.copied') AND e.data LIKE ? "
        "ORDER BY e.seq DESC LIMIT 16"
    )
    for (seq,) in list(sql.execute(statement, (session_id, f'%id":"{call_id}"%'))):
        for part in messages(sql, session_id, seq - 1, 1)[0][0].parts if seq else ():
            if isinstance(part, ToolPart) and part.id == call_id:
                return part.output or part.error
    return None


def _row(sql: Sql, session_id: str) -> str:
    if (row := one(sql.execute("SELECT state FROM session WHERE id = ?", (session_id,)))) is None:
        raise no_session(session_id)
    return str(row[0])


def _outcome(sql: Sql, session_id: str, seqs: range, *, newest_first: bool = False) -> Outcome | None:
    deciding = f"ending IN {outcome.DECIDING}"
    found = log.first(sql, session_id, seqs, events.EventData, deciding, newest_first=newest_first)
    return outcome.decided_by(found.data) if found else None
