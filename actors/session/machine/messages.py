"""How a message follows from events: an assistant's from its step's end and its calls' events, and any other from one.

The fold builds messages with these functions, and storage rebuilds stored ones with the same, so that an
answer or a tool's output is stored once: in the log.
"""

from collections.abc import Iterable
from decimal import Decimal
from operator import attrgetter
from typing import Literal, TypeAlias

import attrs
import orjson

from tercet.schema import events
from tercet.schema.ids import EventId
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, Message, Part, TextPart, ToolPart

StepEnd: TypeAlias = events.StepEnded | events.StepFailed | events.StepInterrupted
CALL_EVENTS = (events.ToolCalled, events.ToolStarted, events.PermissionReplied, events.ToolSucceeded, events.ToolFailed)
CORRECTED = "[Whoever approved this call changed its arguments to: {:.4000}]"
CONTEXT_PART, COMPACTION_PART, IMPORTED_PART, REVERTED_PART = "context", "compaction", "imported", "reverted"
"""The id of a system message's only part says what kind it is."""


def of_event(seq: int, event_id: str, data: events.EventData) -> Message | None:
    """The message that an event holds, if it holds one. A step's lacks its model, its cost and its calls."""
    match data:
        case events.PromptAdmitted():
            return user_message(seq, data)
        case events.MessageCopied():
            return attrs.evolve(data.message, seq=seq)
        case events.ContextUpdated() if data.message_id and data.text:
            return Message(data.message_id, seq, "system", (TextPart(data.text, CONTEXT_PART),))
        case events.CompactionEnded():
            parts = (TextPart(data.summary, COMPACTION_PART),)
            return Message(data.message_id, seq, "system", parts, usage=data.usage, cost=data.cost)
        case events.Reverted() if data.notice:
            id = f"msg_reverted-{event_id.removeprefix(EventId.prefix)}"
            return Message(id, seq, "system", (TextPart(data.notice, REVERTED_PART),))
    return of_step(seq, data, None, None) if isinstance(data, StepEnd) else None


def user_message(seq: int, prompt: events.PromptAdmitted) -> Message:
    parts: tuple[Part, ...] = (TextPart(prompt.text), *prompt.images)
    scheduled = bool(prompt.at or prompt.schedule_id)
    metadata, files = prompt.metadata, prompt.files
    return Message(prompt.id, seq, "user", parts, prompt.synthetic, metadata=metadata, scheduled=scheduled, files=files)


def of_step(seq: int, end: StepEnd, model: str | None, cost: Decimal | None) -> Message:
    finish, error = (end.finish, None) if isinstance(end, events.StepEnded) else (None, end.error)
    return Message(end.message_id, seq, "assistant", end.parts, False, finish, error, end.usage, model, cost=cost)


def with_call(message: Message, data: events.ToolCalled) -> Message:
    part = ToolPart(data.call_id, data.name, data.arguments, "pending", None, None, data.opaque)
    return with_parts(message, (*message.parts[: data.position], part, *message.parts[data.position :]))


def with_start(message: Message, call_id: str) -> Message:
    return _with_status(message, call_id, "running", None, None, ())


def with_result(
    message: Message, end: events.ToolSucceeded | events.ToolFailed, corrected: JsonObject | None
) -> Message:
    note = "" if corrected is None else f"\n{CORRECTED.format(orjson.dumps(corrected).decode())}"
    if isinstance(end, events.ToolSucceeded):
        return _with_status(message, end.call_id, "succeeded", end.output + note, None, end.files)
    return _with_status(message, end.call_id, "failed", None, end.error + note, ())


def with_calls(message: Message, log: Iterable[events.EventData]) -> Message:
    """`log` has the `CALL_EVENTS` that followed its step."""
    corrected: dict[str, JsonObject] = {}
    for data in log:
        if isinstance(data, events.ToolCalled):
            message = with_call(message, data)
        elif isinstance(data, events.ToolStarted):
            message = with_start(message, data.call_id)
        elif isinstance(data, events.ToolSucceeded | events.ToolFailed):
            message = with_result(message, data, corrected.get(data.call_id))
        elif isinstance(data, events.PermissionReplied) and data.arguments is not None:
            corrected[data.call_id] = data.arguments
    return message


def _with_status(
    message: Message,
    call_id: str,
    status: Literal["running", "succeeded", "failed"],
    output: str | None,
    error: str | None,
    files: tuple[Attachment, ...],
) -> Message:
    for index, old in enumerate(parts := message.parts):
        if isinstance(old, ToolPart) and old.id == call_id:
            new = ToolPart(call_id, old.name, old.arguments, status, output, error, old.opaque, files=files)
            return with_parts(message, (*parts[:index], new, *parts[index + 1 :]))
    raise LookupError(f"{call_id} is not an open call")


def with_parts(old: Message, parts: tuple[Part, ...]) -> Message:
    """As `attrs.evolve`, at a quarter of its cost."""
    return Message(old.id, old.seq, old.role, parts, *_after_parts(old))


_after_parts = attrgetter(*[field.name for field in attrs.fields(Message)[4:]])
