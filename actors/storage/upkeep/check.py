"""Verifies a store. Each session's log is replayed into a scratch database, whose rows the store's must equal.

A page reads one snapshot and a session never spans two, so the check is sound while the store is being written.
"""

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterator

import attrs
import orjson

from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.outcome import ending
from tercet.actors.session.machine.state import Head, SessionState
from tercet.actors.storage import blobs, event_rows, keyed_state, migrations, queries
from tercet.actors.storage.engines.database import Row, Sql, one
from tercet.actors.storage.projections import INPUT_COLUMNS, SESSION_TABLES, Rows, status_column
from tercet.schema import codec, events
from tercet.schema.errors import UNREADABLE, Damaged, InvalidParams
from tercet.schema.maintenance import CheckPage
from tercet.schema.messages import Message

PAGE_SESSIONS = 200
PAGE_EVENTS = 10_000
ROWS_AT_ONCE = 64
# Each projection's columns, starting with the one that orders a session's rows.
_PROJECTIONS = {
    "session_input": INPUT_COLUMNS,
    "message": "seq, id, admitted_seq",
    "permission": "seq, id, asked_at, reply",
    "wait": "seq, call_id, since, kind",
    "signal": "seq, id, name, fingerprint, kept",
}
_NOT_IN_THE_LOG = ("claim", "replay_owner", "may_have_offers")
_TIMERS = "SELECT key FROM send WHERE session_id = ?"


class Unsound(Exception):
    """A session's first problem, from which its others may follow."""


def problems(sql: Sql, *, integrity: bool = False) -> list[str]:
    """All that is wrong with a store. `integrity` adds SQLite's own check of the file, which takes a `PRAGMA`."""
    page = check_page(sql, None, integrity=integrity)
    found = list(page.problems)
    while page.cursor is not None:
        page = check_page(sql, page.cursor, integrity=integrity)
        found += page.problems
    return found


def check_page(sql: Sql, cursor: str | None, *, integrity: bool) -> CheckPage:
    """The file first, then keyed state, then the sessions in the order of their ids."""
    if cursor is not None and not re.fullmatch(r"state/[0-9]{1,18}|sessions/[^\0\ud800-\udfff]*", cursor):
        raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
    try:
        if cursor is None:
            found = _check_file(sql) if integrity else []
            return CheckPage(tuple(found or _check_meta(sql)), 0, 0, None if found else "state/0")
        stage, position = cursor.split("/", 1)
        return _check_keyed_state(sql, int(position)) if stage == "state" else _check_sessions(sql, position)
    except sqlite3.DatabaseError as error:
        return CheckPage((f"the database cannot be read: {str(error)!r:.200}",), 0, 0)


def _check_file(sql: Sql) -> list[str]:
    verdicts = [" ".join(verdict.split()) for (verdict,) in sql.execute("PRAGMA integrity_check(20)", ())]
    return [f"the database file is damaged: {verdict:.200}" for verdict in verdicts if verdict != "ok"]


def _check_meta(sql: Sql) -> list[str]:
    meta = {row[0]: str(row[1]) for row in sql.execute("SELECT name, value FROM meta", ())}
    found = [] if "store_id" in meta else ["meta: store_id is missing"]
    revision = meta.get("state_revision", "")
    if not revision.isdecimal() or int(revision) < keyed_state.latest_revision(sql):
        found.append("meta: state_revision is missing, or behind keyed_state")
    return found


def _check_keyed_state(sql: Sql, after: int) -> CheckPage:
    statement = "SELECT revision, namespace, key, value FROM keyed_state WHERE revision > ? ORDER BY revision LIMIT ?"
    rows = list(sql.execute(statement, (after, 4 * ROWS_AT_ONCE)))
    found = [
        f"keyed_state: the value of {key!r:.80} in {namespace!r:.80} is not JSON"
        for _, namespace, key, value in rows
        if value is not None and not _is_json(value, object)
    ]
    return CheckPage(tuple(found), 0, 0, f"state/{rows[-1][0]}" if rows else "sessions/")


def _check_sessions(sql: Sql, after: str) -> CheckPage:
    statement = "SELECT id FROM session WHERE id > ? ORDER BY id LIMIT ?"
    ids = [id for (id,) in sql.execute(statement, (after, PAGE_SESSIONS + 1))]
    found, sessions, replayed = [], 0, 0
    # A database with no name is private, and spills to a deleted file when it outgrows its cache.
    with contextlib.closing(sqlite3.connect("", isolation_level=None)) as scratch:
        for id in migrations.MIGRATIONS:
            migrations.apply(scratch, "sqlite", id)
        while sessions < min(len(ids), PAGE_SESSIONS) and replayed < PAGE_EVENTS:
            scratch.execute("BEGIN")
            try:
                replayed += _check_session(sql, scratch, ids[sessions])
            except Unsound as problem:
                found.append(f"{_shown(ids[sessions])}: {problem}")
            scratch.rollback()
            sessions += 1
    through = ids[sessions - 1] if sessions < len(ids) else None
    found += _orphans(sql, after, through)
    return CheckPage(tuple(found), sessions, replayed, None if through is None else f"sessions/{through}")


def _check_session(sql: Sql, scratch: Sql, session_id: str) -> int:
    state, cut_calls = _replay(sql, scratch, session_id)
    _compare_head(sql, state)
    for table, columns in _PROJECTIONS.items():
        both = (_rows(source, table, columns, session_id) for source in (sql, scratch))
        for stored, replayed in itertools.zip_longest(*both):
            if stored != replayed:
                raise Unsound(_difference(table, stored, replayed))
    _compare_messages(sql, scratch, session_id)
    _compare_outputs(sql, session_id, cut_calls)
    timers = ({key for (key,) in each.execute(_TIMERS, (session_id,))} for each in (scratch, sql))
    if lost := next(timers) - next(timers):
        raise Unsound(f"send lacks the row for its timer {_shown(min(lost))}")
    return state.seq


def _replay(sql: Sql, scratch: Sql, session_id: str) -> tuple[SessionState, set[str]]:
    """Returns the state that the log leads to, and the calls whose output was cut."""
    state, cut_calls = SessionState(id=session_id), set[str]()
    log = log_rows(sql, session_id)
    while page := list(itertools.islice(log, ROWS_AT_ONCE)):
        change, rows = Change(state, ""), Rows()
        for row in page:
            data = fold_row(change, row)
            if isinstance(data, events.WithOutput) and data.cut:
                cut_calls.add(data.call_id)
        # The scratch rows hold the fold's own messages, to compare with what the store's rows lead to.
        change.message_ends.clear()
        rows.add(change, new=state.seq == 0)
        rows.events.clear()
        try:
            rows.write(scratch)
        except sqlite3.IntegrityError:
            raise Unsound(f"an id is used twice by the events up to {change.state.seq}") from None
        state = change.state
    if not state.log_id:
        raise Unsound("its log does not start with session.created")
    return state, cut_calls


def log_rows(sql: Sql, session_id: str) -> Iterator[Row]:
    """A session's events for `fold_row`, with their ids, times and files put back, and their checksums unchecked."""
    rows: Iterator[Row] = _rows(sql, "event", f"{event_rows.COLUMNS.replace('e.', '')}, ending", session_id)
    for *row, stored_ending in rows:
        try:
            record = event_rows.unchecked(sql, session_id, row)
        except Damaged:
            raise Unsound(f"a file of event {row[0]} is missing") from None
        yield record.seq, record.id, record.tag, record.version, record.time, stored_ending, record.data, row[-2]


def fold_row(change: Change, row: Row) -> events.EventData:
    seq, id, tag, version, time, stored_ending, text, checksum = row
    if seq != change.state.seq + 1:
        raise Unsound(f"the log has a gap: event {change.state.seq + 1} is missing")
    if (tag, version) not in events.EVENT_TYPES:
        raise Unsound(f"event {seq} has the unknown type {tag!r:.60}, version {version!r:.20}")
    try:
        data = codec.parse(orjson.loads(text), events.EVENT_TYPES[tag, version], "data")
    except UNREADABLE as error:
        raise Unsound(f"event {seq} cannot be read: {error}") from None
    if stored_ending != ending(data):
        raise Unsound(f"event {seq} has the wrong mark in its column `ending`")
    change.now = time
    try:
        change.emit(data, id)
    except LookupError as error:
        raise Unsound(f"event {seq} does not fit the events before it: {_shown(str(error))}") from None
    if checksum not in (None, events.Record(change.state.id, seq, id, tag, version, time, text).checksum()):
        raise Unsound(f"event {seq} does not match its checksum")
    return data


def _compare_head(sql: Sql, replayed: SessionState) -> None:
    statement = "SELECT created_at, status, seq, owner, owned_by, parent_id, state FROM session WHERE id = ?"
    row = one(sql.execute(statement, (replayed.id,)))
    try:
        stored = queries.read_head(replayed.id, row[-1] if row else "", Head)
    except Damaged:
        raise Unsound("its row in session cannot be read") from None
    if stored.seq > replayed.seq:
        raise Unsound(f"the log has a gap: event {replayed.seq + 1} is missing")
    logged = [each.name for each in attrs.fields(Head) if each.name not in _NOT_IN_THE_LOG]
    if stored.requests < replayed.requests:  # The first release did not count them.
        stored.requests = replayed.requests
    wrong = [name for name in logged if getattr(stored, name) != getattr(replayed, name)]
    if wrong:
        raise Unsound(f"its row in session differs from replay in {', '.join(wrong)}")
    columns = (stored.created_at, status_column(stored), stored.seq, stored.claim.owner)
    if row and tuple(row[:-1]) != (*columns, stored.owned_by, stored.parent_id):
        raise Unsound("the columns of its row in session differ from its state")


def _compare_messages(sql: Sql, scratch: Sql, session_id: str) -> None:
    stored: dict[int, Message] = {}
    statement = "SELECT seq, data FROM message WHERE session_id = ? AND data IS NOT NULL ORDER BY seq"
    for seq, text in scratch.execute(statement, (session_id,)):
        for limit in (ROWS_AT_ONCE, 1):
            with contextlib.suppress(Damaged):
                if seq not in stored:
                    stored = {each.seq: each for each in queries.messages(sql, session_id, seq - 1, limit)[0]}
        if stored.get(seq) != codec.decode(blobs.put_back(scratch, session_id, text), Message):
            raise Unsound(f"its row in message for event {seq} differs from replay")


def _compare_outputs(sql: Sql, session_id: str, cut_calls: set[str]) -> None:
    stored = {id for (id,) in sql.execute("SELECT call_id FROM tool_output WHERE session_id = ?", (session_id,))}
    for call_id in sorted(stored | cut_calls):
        if call_id not in cut_calls:
            raise Unsound(f"tool_output has a row for {_shown(call_id)}, whose output was not cut")
        statement = "SELECT output FROM tool_output WHERE session_id = ? AND call_id = ?"
        row = one(sql.execute(statement, (session_id, call_id)))
        if row is None or not _is_json(row[0], str):
            raise Unsound(f"the whole output of {_shown(call_id)} is missing, or cannot be read")


def _orphans(sql: Sql, after: str, through: str | None) -> Iterator[str]:
    within = "session_id > ?" if through is None else "session_id > ? AND session_id <= ?"
    for table in SESSION_TABLES:
        statement = (
            f"SELECT session_id FROM (SELECT DISTINCT session_id FROM {table} WHERE {within}) AS used "
            "WHERE NOT EXISTS (SELECT 1 FROM session WHERE session.id = used.session_id) ORDER BY session_id LIMIT 20"
        )
        for (session_id,) in sql.execute(statement, (after,) if through is None else (after, through)):
            if not queries.is_staged(sql, session_id):
                yield f"{_shown(session_id)}: {table} has rows for it, but there is no such session"


def _rows(sql: Sql, table: str, columns: str, session_id: str) -> Iterator[tuple[object, ...]]:
    """A session's rows in order, a few at a time, because some engines fetch a whole result."""
    order, after = columns.partition(",")[0], -1
    statement = f"SELECT {columns} FROM {table} WHERE session_id = ? AND {order} > ? ORDER BY {order} LIMIT ?"
    while True:
        page = list(sql.execute(statement, (session_id, after, ROWS_AT_ONCE)))
        yield from map(tuple, page)
        if len(page) < ROWS_AT_ONCE:
            return
        after = page[-1][0]


def _difference(table: str, stored: Row | None, replayed: Row | None) -> str:
    if replayed and (not stored or (isinstance(stored[0], int) and stored[0] > replayed[0])):
        return f"{table} lacks the row for event {replayed[0]}"
    assert stored is not None
    if not replayed or stored[0] != replayed[0]:
        return f"{table} has a row for event {stored[0]!r:.20} that replay does not give"
    return f"its row in {table} for event {stored[0]} differs from replay"


def _is_json(text: str, kind: type) -> bool:
    try:
        return isinstance(orjson.loads(text), kind)
    except orjson.JSONDecodeError:
        return False


def _shown(text: object) -> str:
    """What comes from a damaged row may hold anything."""
    return text[:200] if isinstance(text, str) and text.isprintable() else f"{text!r:.200}"
