"""An event as a row. Its id is left empty if it is the usual one, and its time if `micros` says the same."""

import functools
import re
from datetime import UTC, datetime, timedelta

from tercet.actors.storage import blobs
from tercet.actors.storage.engines.database import Row, Sql, SqlValue
from tercet.schema import events
from tercet.schema.errors import Damaged
from tercet.schema.events import Record, timestamp
from tercet.schema.ids import event_id

INSERT = "INSERT INTO event (session_id, seq, id, type, version, time, micros, checksum, ending, data)"
COLUMNS = "e.seq, e.id, e.type, e.version, e.time, e.micros, e.checksum, e.data"
"""What `read` takes, of the event `e`."""
_WITH_FILES = (events.PromptAdmitted.tag, events.ToolSucceeded.tag, events.MessageCopied.tag)
_is_usual_time = re.compile(r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d\.\d{6}Z", re.ASCII).fullmatch
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def row_of(record: Record, ending: int, found: blobs.Blobs) -> tuple[SqlValue, ...]:
    """The values for `INSERT`. The event's files are moved to `found`."""
    session_id, seq, id, tag, version, time, data = record
    if tag in _WITH_FILES and '"media_type"' in data:
        data = blobs.take_out(data, found)
    id = "" if id == event_id(session_id, seq, time) else id
    return session_id, seq, id, tag, version, *_time_columns(time), record.checksum(), ending, data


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
