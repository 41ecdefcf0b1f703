"""Replays a log from another store into this one.

The writer must not wait while a long log is judged. So `compare` reads a snapshot, `fold` works from that alone, and
`ImportAll` has only to see that each session is still as the snapshot had it before it writes the rows.
"""

from collections.abc import Iterator, Sequence

from attrs import astuple, frozen

from tercet.actors.session.machine import rules
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.machine.timers import MAX_SCHEDULES
from tercet.actors.storage import queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Row, Sql, select_in
from tercet.actors.storage.projections import head_row
from tercet.actors.storage.upkeep.log_format import Line, blaming
from tercet.schema import codec, events
from tercet.schema.errors import Conflict, InvalidParams, LimitExceeded, NotFound
from tercet.schema.events import Record, timestamp

MAX_PENDING = 10_000
MAX_PARTS = 4096
MAX_TOKENS = 2**62
_SIGNAL = "the signal id "


@frozen
class Import:
    """What one session's new lines change, if it is still `base`."""

    base: SessionState
    change: Change
    new_ids: dict[str, int]
    """Each id that the lines bring in, with its line."""

    def check_ids(self, sql: Sql) -> None:
        """A new session's own rows can only be pieces of it."""
        uses = _uses(sql, self.base.id, self.new_ids)
        if used := [(self.new_ids[id], id, owner) for id, owner in uses if self.base.seq or owner != self.base.id]:
            number, id, owner = min(used)
            raise Conflict(f"line {number}: {id} is already used by {owner}: import into another store")


@frozen
class ImportAll(Operation[bool]):
    """Answers whether it wrote them all. Otherwise it writes none."""

    imports: Sequence[Import]

    def session_ids(self) -> Sequence[str]:
        return [each.base.id for each in self.imports]

    def run(self, batch: Batch) -> bool:
        if any(head_row(batch.change(each.base.id, create=True).state) != head_row(each.base) for each in self.imports):
            return False
        batch.flush()
        self.check_ids(batch.sql)
        for each in self.imports:
            batch.keep(each.change)
        return True

    def check_ids(self, sql: Sql) -> None:
        for each in self.imports:
            each.check_ids(sql)


def compare(sql: Sql, lines: Sequence[Line]) -> tuple[SessionState, Sequence[Line]]:
    """The session as it is stored, and the lines that are new to it. Those that are not must equal what it has."""
    first, session_id = lines[0], lines[0].session_id
    try:
        state = queries.state(sql, session_id)
    except NotFound:
        state = SessionState(id=session_id)
    if first.seq > state.seq + 1:
        raise InvalidParams(
            f"line {first.number}: the log has a gap: it starts at event {first.seq}, and this store needs event "
            f"{state.seq + 1} of {session_id} next"
        )
    known = lines[: state.seq - first.seq + 1]
    for line, record in zip(known, _records(sql, session_id, first.seq - 1), strict=False):
        if not _is_same(sql, line, record):
            raise Conflict(
                f"line {line.number}: this store has a different event at sequence {line.seq} of {session_id}: "
                "delete that session first, or import into another store"
            )
    return state, lines[len(known) :]


def fold_all(compared: Sequence[tuple[SessionState, Sequence[Line]]]) -> ImportAll:
    imports, shared = [fold(base, new) for base, new in compared if new], dict[str, int]()
    for each in imports:
        for id, number in each.new_ids.items():
            if id.startswith(("msg_", "per_")) and shared.setdefault(id, number) != number:
                raise InvalidParams(f"line {number}: {id} is already used on line {shared[id]}")
    return ImportAll(imports)


def fold(base: SessionState, lines: Sequence[Line]) -> Import:
    """Makes the change that the new lines amount to, which leaves the session at rest."""
    if base.at_work:
        raise Conflict(f"line {lines[0].number}: {base.id} is at work here: wait for it or interrupt it first")
    change, new_ids = Change(base, ""), dict[str, int]()
    owner = change.state.replay_owner = base.replay_owner or lines[0].origin
    for line in lines:
        with blaming(line.number):
            if line.origin != owner:
                raise Conflict(
                    f"{base.id} takes new events only from the store {owner!r}, not from {line.origin!r}: "
                    "delete that session first, or import into another store"
                )
            for id in _new_ids(line):
                if new_ids.setdefault(id, line.number) != line.number:
                    raise InvalidParams(f"{id} is already used on line {new_ids[id]}")
            _emit(change, line)
    change.now = timestamp()
    rules.end_import(change)
    return Import(base, change, new_ids)


def _emit(change: Change, line: Line) -> None:
    state, data = change.state, line.data
    change.now = line.time
    try:
        change.emit(data, line.id)
    except LookupError as error:
        raise InvalidParams(f"{events.PREFIX}{data.tag} does not fit the events before it: {error}") from None
    if line.whole_output is not None and isinstance(data, events.WithOutput):
        change.extras.outputs[data.call_id] = line.whole_output
    if len(state.signals) > MAX_PENDING or len(state.schedules) > MAX_SCHEDULES:
        raise LimitExceeded(f"the limits are {MAX_PENDING:,} kept signals, and {MAX_SCHEDULES} schedules")
    if len(state.pending) + len(state.later) > MAX_PENDING or (state.message and len(state.message.parts) > MAX_PARTS):
        raise LimitExceeded(f"the limits are {MAX_PENDING:,} pending inputs, and {MAX_PARTS:,} parts in a message")
    is_counted = getattr(data, "usage", None) or getattr(data, "spent", None)
    if is_counted and max(astuple(state.usage + state.children_usage)) > MAX_TOKENS:
        raise LimitExceeded("the session's usage adds up to more than can be stored")


def _new_ids(line: Line) -> tuple[str, ...]:
    match line.data:
        case events.PromptAdmitted(id=id) | events.PermissionAsked(id=id) | events.ToolCalled(call_id=id):
            return line.id, id
        case events.StepStarted() | events.CompactionEnded() | events.ContextUpdated() if line.data.message_id:
            return line.id, line.data.message_id
        case events.SignalReceived(signal_id=str(id)):
            return line.id, _SIGNAL + id
    return (line.id,)


def _uses(sql: Sql, session_id: str, ids: dict[str, int]) -> Iterator[Row]:
    """Those of `ids` that the store has already, each with its session."""
    for table, prefix in (("session_input", "msg_"), ("message", "msg_"), ("permission", "per_")):
        keys = [id for id in ids if id.startswith(prefix)]
        original = " AND admitted_seq IS NULL" * (table == "message")  # A fork's copies do not count.
        yield from select_in(sql, f"SELECT id, session_id FROM {table} WHERE id IN ({{keys}}){original}", keys)
    for (id,) in list(sql.execute("SELECT id FROM signal WHERE session_id = ? AND id IS NOT NULL", (session_id,))):
        if _SIGNAL + id in ids:
            yield _SIGNAL + id, session_id
    for (call_id,) in list(sql.execute("SELECT call_id FROM tool_output WHERE session_id = ?", (session_id,))):
        if call_id in ids:
            yield call_id, session_id


def _records(sql: Sql, session_id: str, after: int) -> Iterator[Record]:
    more = True
    while more:
        page, more = queries.records(sql, session_id, after, 256)
        yield from page
        after += len(page)


def _is_same(sql: Sql, line: Line, record: Record) -> bool:
    data = line.data
    if (line.seq, line.id, line.time, data.tag) != (record.seq, record.id, record.time, record.tag):
        return False
    if data.version != record.version or data != codec.decode(record.data, type(data)):
        return False
    if isinstance(data, events.WithOutput) and data.cut:
        return line.whole_output == queries.whole_output(sql, line.session_id, data.call_id)
    return True
