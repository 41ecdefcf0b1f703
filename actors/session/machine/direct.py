"""How a direct call ends: one that an input has asked for, with no model. Its result is that input's outcome."""

from contextlib import suppress

import orjson

from tercet.actors.session.machine.fold import Change
from tercet.schema import events
from tercet.schema.calls import ToolResult
from tercet.schema.json import Json
from tercet.schema.messages import Failure


def complete(change: Change, call_id: str, result: ToolResult) -> None:
    assert change.state.message is not None
    change.emit(events.CallEnded(call_id, change.state.message.id, _value_of(result)))


def fail(change: Change) -> None:
    """For a change in which the call has failed, in whatever way. If a stop is the cause, that is the outcome."""
    state = change.state
    failed = next((data for *_, data in reversed(change.events) if isinstance(data, events.ToolFailed)), None)
    if failed and state.message and not (state.calls or state.stopping_through):
        error = Failure("unknown" if failed.unknown else "tool", failed.error)
        change.emit(events.CallEnded(failed.call_id, state.message.id, error=error))


def _value_of(result: ToolResult) -> Json:
    text = result.text if result.whole is None else result.whole
    if result.is_json:
        with suppress(ValueError):  # `redact` may have changed it.
            return orjson.loads(text or "null")
    return text
