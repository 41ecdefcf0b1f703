"""The fold: which event may follow which, and what each does to a session's state and projections.

Live commands, import and `check` all go through `Change.emit`, so projections cannot drift from the log. An event that
does not fit the state raises `LookupError`, which only a foreign or damaged log can cause.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import orjson
from attrs import evolve, frozen

from tercet.actors.session.machine.outcome import InputState
from tercet.actors.session.machine.remembered import Remembered
from tercet.actors.session.machine.state import InheritedKey, OpenCall, OpenStep, Pending, SessionState
from tercet.schema import events
from tercet.schema.ids import EventId
from tercet.schema.json import JsonObject
from tercet.schema.messages import Failure, Message, Part, TextPart, ToolPart, Usage

CONTEXT_PART, COMPACTION_PART = "context", "compaction"
MAX_INHERITED_KEYS = 256


@frozen
class Admission:
    """The earlier use of a message id. `data` is absent if that was not an input."""

    session_id: str
    seq: int
    data: events.PromptAdmitted | None
    cancelled: bool = False


class Change:
    """One command's events, and the rows that they change. It works on a copy, so a refusal leaves no trace."""

    def __init__(
        self, state: SessionState, now: str, *, foreign: bool = False, admissions: Mapping[str, Admission] = {}
    ) -> None:
        self.state, self.now, self.admissions = state.copy(), now, admissions
        self.foreign = foreign
        """Another node holds the claim, and its lease has not expired."""
        self.events: list[tuple[int, str, str, events.EventData]] = []
        self.messages: dict[int, Message] = {}
        self.admitted: list[tuple[Pending, events.PromptAdmitted]] = []
        self.inputs: list[tuple[Pending, InputState, int | None]] = []
        """Each later change of an input's state, with the sequence number of a promotion."""
        self.asked: list[tuple[int, str, str]] = []
        self.replied: list[tuple[str, str]] = []

        # What the rules add, which no event holds.
        self.outputs: dict[str, str] = {}
        """The whole of each call's output that was cut."""
        self.remembered: list[Remembered] = []
        self.wake = False
        self.stopped = False
        """Whatever ran under an earlier epoch is to be cancelled."""

    def emit(self, data: events.EventData, id: str | None = None) -> None:
        state = self.state
        if state.seq == 0 and type(data) is not events.Created:
            raise LookupError("a log starts with session.created")
        state.seq += 1
        state.updated_at = self.now
        self.events.append((state.seq, id or EventId.create(), self.now, data))
        _FOLDS[type(data)](self, state, data)
        if state.message and not state.calls and not data.tag.startswith(("step.ended", "tool.")):
            state.message = None


def user_message(seq: int, prompt: events.PromptAdmitted) -> Message:
    return Message(
        prompt.id, seq, "user", (TextPart(prompt.text), *prompt.images), prompt.synthetic, metadata=prompt.metadata
    )


def fingerprint(name: str, arguments: JsonObject) -> str:
    return hashlib.blake2b(orjson.dumps([name, arguments], option=orjson.OPT_SORT_KEYS), digest_size=16).hexdigest()


def _created(change: Change, state: SessionState, data: events.Created) -> None:
    if state.seq != 1:
        raise LookupError("only the first event may be session.created")
    state.log_id, state.created_at = change.events[-1][1], change.now
    state.title, state.agent, state.model, state.model_pinned = data.title, data.agent, data.model, data.model_pinned
    state.directory, state.workspace = data.directory, data.workspace
    state.owned_by, state.metadata, state.parent_id = data.owner, data.metadata, data.parent_id


def _updated(change: Change, state: SessionState, data: events.Updated) -> None:
    state.title = state.title if data.title is None else data.title
    state.metadata = state.metadata if data.metadata is None else data.metadata
    if data.agent and (state.step or state.calls):
        state.step_agent = state.step_agent or state.agent
    state.agent = data.agent or state.agent
    if data.model is not None:
        state.model, state.model_pinned = data.model, data.model_pinned


def _status(change: Change, state: SessionState, data: events.StatusChanged) -> None:
    state.status, state.error = data.status, data.error
    if data.stopped:
        state.continuing, state.retries, state.cut_in_a_row = False, 0, 0
        _set_held(change, lambda pending: pending.held or pending.admitted_seq <= data.held_through)
    elif data.resumed:
        state.continuing = state.unanswered
        _set_held(change, lambda _: False)


def _set_held(change: Change, is_held: Callable[[Pending], bool]) -> None:
    updated = []
    for pending in change.state.pending:
        held = is_held(pending)
        if held != pending.held:
            change.inputs.append((pending, "held" if held else "pending", None))
        updated.append(evolve(pending, held=held))
    change.state.pending = tuple(updated)


def _admitted(change: Change, state: SessionState, data: events.PromptAdmitted) -> None:
    pending = Pending(data.id, data.delivery, state.seq, data.held, data.synthetic, bool(data.metadata))
    state.pending += (pending,)
    state.pending_from = state.pending[0].admitted_seq
    change.admitted.append((pending, data))


def _promoted(change: Change, state: SessionState, data: events.PromptPromoted) -> None:
    pending = _take_pending(state, data.id)
    change.inputs.append((pending, "promoted", state.seq))
    state.unanswered = state.continuing = True
    state.metadata_seq = state.metadata_seq_after([pending])
    if not pending.synthetic:
        state.steps = state.recoveries = 0


def _cancelled(change: Change, state: SessionState, data: events.PromptCancelled) -> None:
    change.inputs.append((_take_pending(state, data.id), "cancelled", None))


def _take_pending(state: SessionState, id: str) -> Pending:
    for index, pending in enumerate(state.pending):
        if pending.id == id:
            state.pending = state.pending[:index] + state.pending[index + 1 :]
            state.pending_from = state.pending[0].admitted_seq if state.pending else 0
            return pending
    raise LookupError(f"{id} is not a pending input")


def _step_started(change: Change, state: SessionState, data: events.StepStarted) -> None:
    # Only a foreign log leaves work open behind a newer step. It is superseded: settled, and never reopened.
    for call in state.calls:
        if call.permission_id:
            change.replied.append((call.permission_id, "withdrawn"))
        _settle(change, call.id, "failed", None, events.TOOL_INTERRUPTED)
    state.step = OpenStep(data.message_id, data.model, state.seq, data.last)
    state.steps += 1
    state.step_agent = None
    if data.epoch > state.claim.epoch:
        state.claim = evolve(state.claim, epoch=data.epoch)
    state.model = data.model


def _step_ended(change: Change, state: SessionState, data: events.StepEnded) -> None:
    state.message = _close_step(change, data.message_id, data.parts, data.finish, None, data.usage)
    state.retries, state.cut_in_a_row = 0, 0 if data.final else data.cut_in_a_row
    _count(state, data.usage)
    if data.final:
        state.unanswered = state.continuing = False
        state.recoveries = 0
        state.inherited_keys = tuple([kept for kept in state.inherited_keys if (kept.until or "") > change.now])


def _step_stopped(change: Change, state: SessionState, data: events.StepFailed | events.StepInterrupted) -> None:
    _close_step(change, data.message_id, data.parts, None, data.error, None)


def _close_step(
    change: Change, id: str, parts: tuple[Part, ...], finish: str | None, error: Failure | None, usage: Usage | None
) -> Message:
    state = change.state
    if state.step is None or state.step.message_id != id:
        raise LookupError(f"{id} is not the open step")
    message = Message(id, state.seq, "assistant", parts, False, finish, error, usage, state.step.model)
    state.step, state.message_seq = None, state.seq
    change.messages[state.seq] = message
    return message


def _recovered(change: Change, state: SessionState, data: events.StepRecovered) -> None:
    state.recoveries, state.recovered_step = data.attempt, data.message_id


def _retry_scheduled(change: Change, state: SessionState, data: events.RetryScheduled) -> None:
    state.retries = data.attempt
    state.steps = max(state.steps - 1, 0)


def _called(change: Change, state: SessionState, data: events.ToolCalled) -> None:
    if state.message is None:
        raise LookupError("a call must follow the end of its step")
    part = ToolPart(data.call_id, data.name, data.arguments, "pending", None, None, data.opaque)
    parts = state.message.parts
    _set_parts(change, state.message, (*parts[: data.position], part, *parts[data.position :]))
    key = data.idempotency_key or data.call_id
    state.calls += (OpenCall(data.call_id, "ready", key, data.idempotent, None, (), data.repeats, data.sequential),)


def _tool_started(change: Change, state: SessionState, data: events.ToolStarted) -> None:
    call = _call_in(state, data.call_id, "ready")
    _set_call(
        state,
        OpenCall(call.id, "running", call.idempotency_key, call.idempotent, None, (), call.repeats, call.sequential),
    )
    _set_part(change, call.id, "running", None, None)
    # Only now is an inherited key spent: a repeat that is rejected must leave it for the next.
    if state.inherited_keys:
        state.inherited_keys = tuple(kept for kept in state.inherited_keys if kept.key != call.idempotency_key)


def _succeeded(change: Change, state: SessionState, data: events.ToolSucceeded) -> None:
    _call_in(state, data.call_id, "running")
    _settle(change, data.call_id, "succeeded", data.output, None)


def _tool_failed(change: Change, state: SessionState, data: events.ToolFailed) -> None:
    call = _call_in(state, data.call_id, "ready", "running")
    if data.unknown:
        part = state.part(data.call_id)
        until, same = data.key_offered_until, fingerprint(part.name, part.arguments)
        inherited = InheritedKey(same, call.idempotency_key, until and call.id, until)
        state.inherited_keys = (*state.inherited_keys, inherited)[-MAX_INHERITED_KEYS:]
    _settle(change, data.call_id, "failed", None, data.error)


def _tool_retried(change: Change, state: SessionState, data: events.ToolRetried) -> None:
    _call_in(state, data.call_id, "running")
    state.recoveries = data.attempt


def _asked(change: Change, state: SessionState, data: events.PermissionAsked) -> None:
    call = _call_in(state, data.call_id, "ready")
    _set_call(state, evolve(call, status="asking", permission_id=data.id, resources=data.resources))
    change.asked.append((state.seq, data.id, change.now))


def _replied(change: Change, state: SessionState, data: events.PermissionReplied) -> None:
    if (call := state.call(data.call_id)).permission_id != data.id:
        raise LookupError(f"{data.call_id} is not waiting for {data.id}")
    _set_call(state, evolve(call, status="ready", permission_id=None, resources=()))
    change.replied.append((data.id, data.reply))


def _call_in(state: SessionState, call_id: str, *allowed: str) -> OpenCall:
    if (call := state.call(call_id)).status not in allowed:
        found = {"ready": "has not started", "asking": "is waiting for approval", "running": "has started"}
        raise LookupError(f"{call_id} {found[call.status]}")
    return call


def _set_call(state: SessionState, call: OpenCall) -> None:
    state.calls = tuple([call if other.id == call.id else other for other in state.calls])


def _settle(
    change: Change, call_id: str, status: Literal["succeeded", "failed"], output: str | None, error: str | None
) -> None:
    settled = change.state.call(call_id)
    change.state.calls = tuple([call for call in change.state.calls if call is not settled])
    _set_part(change, call_id, status, output, error)


def _set_part(
    change: Change,
    call_id: str,
    status: Literal["running", "succeeded", "failed"],
    output: str | None,
    error: str | None,
) -> None:
    old, message = change.state.part(call_id), change.state.message
    assert message is not None
    new = ToolPart(call_id, old.name, old.arguments, status, output, error, old.opaque)
    _set_parts(change, message, tuple([new if part is old else part for part in message.parts]))


def _set_parts(change: Change, old: Message, parts: tuple[Part, ...]) -> None:
    message = Message(old.id, old.seq, "assistant", parts, False, old.finish, None, old.usage, old.model)
    change.state.message = change.messages[message.seq] = message


def _context_updated(change: Change, state: SessionState, data: events.ContextUpdated) -> None:
    state.context_seq = state.seq
    if data.baseline is not None:
        state.baseline_seq = state.seq
    if data.message_id and data.text:
        change.messages[state.seq] = Message(data.message_id, state.seq, "system", (TextPart(data.text, CONTEXT_PART),))


def _compaction_requested(change: Change, state: SessionState, data: events.CompactionRequested) -> None:
    state.compaction_requested = True


def _compaction_started(change: Change, state: SessionState, data: events.CompactionStarted) -> None:
    if state.summarising:
        raise LookupError("a request for a summary is already open")
    state.summarising = True


def _compaction_continued(change: Change, state: SessionState, data: events.CompactionContinued) -> None:
    if not state.summarising:
        raise LookupError("no request for a summary is open")
    state.summarising, state.recoveries = False, data.attempt or state.recoveries
    _count(state, data.usage)


def _compaction_over(change: Change, state: SessionState, data: events.EventData) -> None:
    state.summarising = state.compaction_requested = False
    _count(state, getattr(data, "usage", None))


def _count(state: SessionState, usage: Usage | None) -> None:
    if usage:
        state.usage += usage


def _compacted(change: Change, state: SessionState, data: events.CompactionEnded) -> None:
    if data.through_seq > min(state.settled_seq, state.seq - 1):
        raise LookupError("a summary can cover only messages that have settled")
    state.compaction_seq = state.seq
    _compaction_over(change, state, data)
    parts = (TextPart(data.summary, COMPACTION_PART),)
    change.messages[state.seq] = Message(data.message_id, state.seq, "system", parts, usage=data.usage)


_FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.Created: _created,
    events.Updated: _updated,
    events.StatusChanged: _status,
    events.PromptAdmitted: _admitted,
    events.PromptPromoted: _promoted,
    events.PromptCancelled: _cancelled,
    events.StepStarted: _step_started,
    events.StepEnded: _step_ended,
    events.StepFailed: _step_stopped,
    events.StepInterrupted: _step_stopped,
    events.StepRecovered: _recovered,
    events.RetryScheduled: _retry_scheduled,
    events.ToolCalled: _called,
    events.ToolStarted: _tool_started,
    events.ToolSucceeded: _succeeded,
    events.ToolFailed: _tool_failed,
    events.ToolRetried: _tool_retried,
    events.PermissionAsked: _asked,
    events.PermissionReplied: _replied,
    events.ContextUpdated: _context_updated,
    events.CompactionRequested: _compaction_requested,
    events.CompactionStarted: _compaction_started,
    events.CompactionContinued: _compaction_continued,
    events.CompactionFailed: _compaction_over,
    events.CompactionSkipped: _compaction_over,
    events.CompactionEnded: _compacted,
    events.RecoveryExhausted: lambda change, state, data: None,
}
