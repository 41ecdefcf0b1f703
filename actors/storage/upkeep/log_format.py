"""A session's log as JSON Lines: what a line must be like to be read back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import orjson
from attrs import frozen

from tercet.schema import codec, events
from tercet.schema.arguments import (
    MAX_NAME_BYTES,
    MAX_OWNER_BYTES,
    check_integer,
    check_metadata,
    check_name,
)
from tercet.schema.attachments import check_file, check_files, check_image, check_images
from tercet.schema.errors import Conflict, InvalidParams, LimitExceeded
from tercet.schema.ids import CallId, EventId, MessageId, PermissionId, SessionId
from tercet.schema.json import MAX_DEPTH, JsonObject, check_json
from tercet.schema.maintenance import TOO_LONG_REMEDY, check_log_size
from tercet.schema.messages import ImagePart, attachments_of
from tercet.schema.times import read_time

# What is added to a session that exists is one transaction, which must end well within a node's lease.
MAX_EVENTS = 100_000
# Counts are added up, and a sum must fit 64 bits.
MAX_COUNT = 2**40
_ID_FIELDS = {
    "message_id": MessageId,
    "call_id": CallId,
    "child_id": SessionId,
    "parent_log_id": EventId,
    "idempotency_key": CallId,
    "repeats": CallId,
    "parent_id": SessionId,
    "forked_from": SessionId,
    "before": MessageId,
}
_NAME_BYTES = {
    "agent": 1024,
    "model": 1024,
    "directory": 8192,
    "workspace": 64,
    "owner": MAX_OWNER_BYTES,
    "signal_id": MAX_NAME_BYTES,
    "schedule_id": MAX_NAME_BYTES,
}


@frozen
class Line:
    """An event of a log that is being imported. `number` is its line in the file."""

    number: int
    id: str
    session_id: str
    seq: int
    time: str
    origin: str
    data: events.EventData
    whole_output: str | None


@frozen
class _Envelope:
    id: str
    session_id: str
    seq: int
    type: str
    time: str
    data: JsonObject
    version: int
    origin: str
    whole_output: str | None = None


def read_log(log: bytes) -> list[list[Line]]:
    """The events of a session and of its descendants, each in order and once. A line is judged by those before it."""
    check_log_size(len(log))
    logs: dict[str, list[Line]] = {}
    for number, text in _numbered(log):
        with blaming(number):
            line = _read_line(number, text)
            if logs and line.session_id not in logs and not getattr(line.data, "parent_id", None):
                raise InvalidParams(
                    f"this event is of {line.session_id}, not {next(iter(logs))}: "
                    "a log holds one session, with its descendants"
                )
            lines = logs.setdefault(line.session_id, [])
            if not lines or _follows(lines, line):
                lines.append(line)
        if len(lines) > MAX_EVENTS:
            raise LimitExceeded(f"the log is over the limit of {MAX_EVENTS:,} events: {TOO_LONG_REMEDY}")
    if not logs:
        raise InvalidParams("the log has no events: give a file that `tercet export` wrote")
    return list(logs.values())


@contextmanager
def blaming(number: int) -> Iterator[None]:
    """Names the line in a refusal."""
    try:
        yield
    except (InvalidParams, LimitExceeded, Conflict) as error:
        raise type(error)(f"line {number}: {error}") from None


def _numbered(log: bytes) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank."""
    number, start = 1, 0
    for found in re.finditer(rb"[^\r\n]+", log):
        gap = log[start : found.start()]
        number, start = number + (gap.count(b"\n") or gap.count(b"\r")), found.end()
        # Files that were joined have a byte-order mark each.
        if text := found[0].removeprefix(b"\xef\xbb\xbf").strip():
            yield number, text


def _read_line(number: int, text: bytes) -> Line:
    try:
        raw = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        cause = (
            "not valid UTF-8 (save the file as that)"
            if "UTF-8" in error.msg
            else f"not JSON ({error.msg}, at column {error.colno})"
        )
        raise InvalidParams(f"this is {cause}: each line must be one event, as `tercet export` wrote it") from None
    line = codec.parse(raw, _Envelope)
    kind = events.EVENT_TYPES.get((line.type.removeprefix(events.PREFIX), line.version))
    if kind is None or not line.type.startswith(events.PREFIX):
        raise InvalidParams(
            f"type {line.type!r:.60} with version {line.version} is unknown: if a newer Tercet wrote it, upgrade"
        )
    # Values that may nest to the limit lie up to three levels down.
    check_json(line.data, "data", MAX_DEPTH + 3)
    data = codec.parse(line.data, kind, "data")
    _check_values(data)
    if getattr(data, "cut", False) != (line.whole_output is not None):
        raise InvalidParams("whole_output must be there exactly if data.cut is true")
    return Line(
        number,
        EventId.check(line.id, "id"),
        SessionId.check(line.session_id, "session_id"),
        check_integer(line.seq, "seq", 1),
        read_time(line.time, "time"),
        check_name(line.origin, "origin", 128),
        data,
        line.whole_output,
    )


def _follows(lines: list[Line], line: Line) -> bool:
    """Whether `line` is the next event, as against an earlier one again."""
    index = line.seq - lines[0].seq
    if not 0 <= index <= len(lines):
        raise InvalidParams(f"the log has a gap, or is out of order: event {line.seq} follows event {lines[-1].seq}")
    if (
        index < len(lines)
        and attrs.evolve(line, number=lines[index].number, origin=lines[index].origin) != lines[index]
    ):
        raise Conflict(f"line {lines[index].number} has a different event at sequence {line.seq}")
    return index == len(lines)


def _check_values(data: events.EventData) -> None:
    """What the runtime makes sure of before it emits an event, and relies on afterwards."""
    kind: type = type(data)
    for field in attrs.fields(kind):
        name, value = f"data.{field.name}", getattr(data, field.name)
        if value is None:
            continue
        if field.name == "id":
            (PermissionId if data.tag.startswith("permission.") else MessageId).check(value, name)
        elif field.name in _ID_FIELDS:
            _ID_FIELDS[field.name].check(value, name)
        elif field.name in _NAME_BYTES:
            check_name(value, name, _NAME_BYTES[field.name])
        elif field.name == "metadata":
            check_metadata(value, name)
        elif field.name in ("usage", "spent", "reserved", "charge", "holds"):
            for part, count in attrs.asdict(value).items():
                if isinstance(count, int):
                    check_integer(count, f"{name}.{part}", 0, MAX_COUNT)
        elif field.name in ("key_offered_until", "until", "at", "next_at"):
            read_time(value, name)
        elif field.type is int:
            check_integer(value, name, 0, MAX_COUNT)
    if isinstance(data, events.Created) and not data.directory.startswith("/"):
        raise InvalidParams(f"data.directory must be an absolute path, not {data.directory!r:.60}")
    if isinstance(data, events.SignalReceived | events.ToolParked) and data.name is not None:
        check_name(data.name, "data.name", 1024)
    files = list(data.files) if isinstance(data, events.ToolSucceeded) else []
    if isinstance(data, events.MessageCopied):
        MessageId.check(data.message.id, "data.message.id")
        files = attachments_of(data.message)
    for file in files:
        check_image(file, "an image") if isinstance(file, ImagePart) else check_file(file, "a file")
    if isinstance(data, events.PromptAdmitted):
        check_files(data.files, check_images(data.images))
        if not data.text.strip():
            raise InvalidParams("data.text must not be blank")
