"""How a direct call ends: one that an input has asked for, with no model. Its result is that input's outcome."""

from contextlib import suppress

import orjson
from attrs import evolve

from tercet.actors.session.machine.fold import Change
from tercet.schema import events
from tercet.schema.calls import ToolResult, call_text
from tercet.schema.ids import MessageId
from tercet.schema.json import Json
from tercet.schema.messages import Failure


def complete(change: Change, call_id: str, result: ToolResult) -> None:
    assert change.state.message is not None
    change.emit(events.CallEnded(call_id, change.state.message.id, _value_of(result)))


def fail(change: Change) -> None:
    """For a change in which the call has failed, in whatever way. If a stop is the cause, that is the outcome."""
    state = change.state
    failed = next((data for *_, data in reversed(change.events) if isinstance(data, events.ToolFailed)), None)
    call, message = change.settled, state.message
    if not (failed and call and message) or state.calls or state.stopping_through:
        return
    part, error = state.part(call.id), Failure("unknown" if failed.unknown else "tool", failed.error)
    # A call that was refused would be again, and one that may have had its effect is never silently repeated.
    is_retried = state.may_retry and call.has_started and (call.idempotent or not failed.unknown)
    change.emit(events.CallEnded(call.id, message.id, error=error, retried=is_retried))
    if is_retried:
        again = events.PromptAdmitted(MessageId.create(), call_text(part.name), "queue", synthetic=True)
        change.emit(evolve(again, tool=part.name, arguments=part.arguments))


def _value_of(result: ToolResult) -> Json:
    text = result.text if result.whole is None else result.whole
    if result.is_json:
        with suppress(ValueError):  # `redact` may have changed it.
            return orjson.loads(text or "null")
    return text
