"""An event as a row. Its id is left empty if it is the usual one, and its time if `micros` says the same."""

import functools
import re
from datetime import UTC, datetime, timedelta

from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.outcome import NO_ENDING
from tercet.actors.storage import blobs
from tercet.actors.storage.engines.database import Row, Sql, SqlValue
from tercet.schema import codec, events
from tercet.schema.errors import Damaged
from tercet.schema.events import Record, timestamp
from tercet.schema.ids import event_id

INSERT = "INSERT INTO event (session_id, seq, id, type, version, time, micros, checksum, ending, data)"
COLUMNS = "e.seq, e.id, e.type, e.version, e.time, e.micros, e.checksum, e.data"
"""What `read` takes, of the event `e`."""
_WITH_FILES = (events.PromptAdmitted.tag, events.ToolSucceeded.tag, events.MessageCopied.tag)
_is_usual_time = re.compile(r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d\.\d{6}Z", re.ASCII).fullmatch
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def add(change: Change, rows: list[tuple[SqlValue, ...]], found: blobs.Blobs) -> list[Record]:
    """Encodes its events, and appends their values for `INSERT` to `rows`. Their files are moved to `found`."""
    session_id, records = change.state.id, []
    for seq, id, time, data in change.events:
        tag, version, text = data.tag, data.version, codec.encode(data)
        records.append(record := Record(session_id, seq, id, tag, version, time, text))
        if tag in _WITH_FILES and '"media_type"' in text:
            text = blobs.take_out(text, found)
        unusual_id = id if change.has_given_ids and id != event_id(session_id, seq, time) else ""
        ending, (odd_time, micros) = change.endings.get(seq, NO_ENDING), _time_columns(time)
        rows.append((session_id, seq, unusual_id, tag, version, odd_time, micros, record.checksum(), ending, text))
    return records


def read(sql: Sql, session_id: str, row: Row) -> Record:
    """Raises `Damaged` if the row does not match its checksum."""
    record = unchecked(sql, session_id, row)
    if row[-2] not in (None, record.checksum()):
        raise damaged(session_id, record.seq)
    return record


def damaged(session_id: str, seq: int) -> Damaged:
    return Damaged(f"event {seq} of {session_id} is damaged: restore a backup, or delete the session")


def unchecked(sql: Sql, session_id: str, row: Row) -> Record:
    seq, id, tag, version, time, micros, _, data = row
    time = time or time_of(micros)
    data = blobs.put_back(sql, session_id, data) if isinstance(data, str) else data
    return Record(session_id, seq, id or event_id(session_id, seq, time), tag, version, time, data)


@functools.lru_cache(256)
def time_of(micros: int) -> str:
    """The timestamp that `micros` stands for. It is empty for a damaged value, which the checksum then reports."""
    try:
        return timestamp(_EPOCH + micros * _MICROSECOND)
    except (TypeError, OverflowError):
        return ""


@functools.lru_cache(16)
def _time_columns(time: str) -> tuple[str, int | None]:
    """A time is left out if it is as `timestamp` writes it."""
    if not _is_usual_time(time):
        return time, None
    return "", (datetime.fromisoformat(time) - _EPOCH) // _MICROSECOND
