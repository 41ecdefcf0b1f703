"""Every transition of a session. A rule takes a state and a command, and emits events or refuses; it does no I/O.

The theory is write-ahead. `step.started` and `tool.started` are committed before anything is sent or run, so after a
crash, work without such an event is proven unstarted and simply runs, and work with one but no outcome is ambiguous
and is settled as unknown.

Status follows from the rest of the state (`_status`), and `running` is the durable form of a wake: any session with
that status and no live drain needs one. A drain takes the claim with its first write, which raises the epoch and
recovers whatever an earlier drain left in flight. There is no other recovery path. An interrupt raises the epoch too,
and so fences the drain that it stops. The claim ends in the transaction that leaves `running`.
"""

import hashlib
from collections.abc import Container

from attrs import evolve

from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change, fingerprint
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.schema import events
from tercet.schema.errors import Conflict, LimitExceeded, Unavailable
from tercet.schema.messages import Failure, TextPart
from tercet.schema.values import Receipt, Status

MAX_RUNNING_CALLS = 16
CONTINUE = (
    "Continue. Your last step was cut off by a restart. The outcome of any tool call marked as interrupted is unknown: "
    "it may have taken effect, so check before you repeat it."
)
CALL_PAST_ALLOWANCE = "Not run: the step limit was reached"
INTERRUPTED = Failure("interrupted", "Step interrupted")
UNKNOWN = Failure("unknown", events.STEP_UNKNOWN)
_STATUS_EVENTS: dict[Status, events.StatusChanged] = {
    status: events.StatusChanged(status) for status in ("idle", "running", "waiting")
}


# Callers' commands


def create(change: Change, command: commands.Create) -> SessionState:
    if change.state.seq == 0:
        change.emit(command.data)
    return change.state


def update(change: Change, command: commands.Update) -> SessionState:
    data = command.data
    if change.state.model_pinned and not data.model_pinned:
        data = evolve(data, model=None)
    if data != events.Updated():
        change.emit(data)
        change.wake = change.state.status == "running"
    return change.state


def admit(change: Change, command: commands.Admit, earlier: commands.Admission | None) -> Receipt:
    state, data = change.state, command.data
    change.wake = not data.held
    if state.step is not None and state.step.message_id == data.id:
        earlier = commands.Admission(state.id, state.step.started_seq, None)
    if earlier is not None:
        first = earlier.data
        if earlier.session_id != state.id or first is None or first != evolve(data, held=first.held):
            raise Conflict(f"id {data.id} is already used with another session, prompt or delivery: choose a new id")
        return Receipt(data.id, state.id, data.delivery, earlier.seq, True)
    if len(state.pending) >= command.max_pending:
        raise LimitExceeded(f"{state.id} has {command.max_pending:,} pending inputs: wait for them, or cancel some")
    if not data.held:
        _check_agent(state, command.agents)
    change.emit(data)
    receipt = Receipt(data.id, state.id, data.delivery, state.seq, False)
    _update_status(change)
    return receipt


def cancel_input(change: Change, command: commands.CancelInput) -> bool:
    if all(pending.id != command.id for pending in change.state.pending):
        return False
    change.emit(events.PromptCancelled(command.id))
    _update_status(change)
    return True


def resume(change: Change, command: commands.Resume) -> SessionState:
    state = change.state
    _check_agent(state, command.agents)
    if state.status in ("idle", "failed") and (state.pending or state.unanswered):
        change.emit(events.StatusChanged("running", resumed=True))
    change.wake = state.status == "running" and state.owner is None
    return state


def _check_agent(state: SessionState, agents: Container[str] | None) -> None:
    if agents is not None and state.agent not in agents:
        raise Unavailable(
            f"{state.id} uses the agent {state.agent!r}, which is not here: add it, or update the session"
        )


def interrupt(change: Change, command: commands.Interrupt) -> SessionState | None:
    state = change.state
    if command.relayed:
        if not state.stop_seq or change.foreign:
            return None
        _stop(change, None, state.stop_seq, command.partial)
        return state
    at_work = state.status in ("running", "waiting")
    if command.drop_pending:
        for pending in state.pending:
            change.emit(events.PromptCancelled(pending.id))
    if not at_work:
        return None
    _stop_or_ask_owner(change, command.partial)
    return state


def answer_permission(change: Change, command: commands.AnswerPermission) -> SessionState:
    call = asking(change.state, command.id)
    change.emit(events.PermissionReplied(command.id, call.id, command.answer, command.message))
    if command.answer == "reject":
        reason = f"Permission rejected: {command.message}" if command.message else "Permission rejected"
        change.emit(events.ToolFailed(call.id, reason))
        if not command.message:
            _stop_or_ask_owner(change, None)
            return change.state
    _update_status(change)
    change.wake = True
    return change.state


def asking(state: SessionState, permission_id: str) -> OpenCall:
    for call in state.calls:
        if call.permission_id == permission_id:
            return call
    raise Conflict(f"{permission_id} has already been answered or withdrawn")


def abandon(change: Change, command: commands.Abandon) -> None:
    if change.state.status == "running" and not change.foreign:
        _stop(change, command.error, change.state.seq)


def compact(change: Change, command: commands.Compact) -> None:
    if command.log_id != change.state.log_id or not _compact(change, command.compaction):
        raise Conflict(f"{command.session_id} was compacted by someone else meanwhile")


def end_import(change: Change) -> None:
    """An imported session never starts by itself."""
    if change.state.status in ("running", "waiting") or _status(change.state) in ("running", "waiting"):
        _stop(change, None, change.state.seq)


# The drain's writes


def execute(change: Change, command: commands.Execute) -> SessionState:
    state, report = change.state, command.report
    if state.last_write == command.write_id and state.owner in (None, command.owner):
        return state
    if isinstance(report, commands.Claim):
        entitled = not change.foreign and report.log_id == state.log_id
    else:
        entitled = state.owner == command.owner
    if state.epoch != command.epoch or not entitled:
        raise commands.Stale(f"epoch {command.epoch} of {state.id} has passed")
    if isinstance(report, commands.Claim) and state.status != "running":
        return state
    state.last_write = command.write_id
    match report:
        case commands.Answered():
            _record_answer(change, report)
        case commands.Settled():
            for result in report.results:
                change.emit(result.data)
        case commands.Claim():
            state.epoch, state.owner, state.claimed_seq = state.epoch + 1, command.owner, state.seq
            if state.in_flight and not state.stop_seq:
                _recover(change, report)
        case commands.Faulted():
            _record_fault(change, report)
        case commands.Compaction():
            _compact(change, report)
        case commands.Failed():
            _stop(change, report.error, state.claimed_seq)
    if state.stop_seq:
        _stop(change, None, state.stop_seq)
    elif state.owner is not None:
        _advance(change, command)
    return state


def _record_answer(change: Change, report: commands.Answered) -> None:
    state = change.state
    change.emit(report.data)
    for call in report.calls:
        data = call.data
        if state.inherited_keys and call.action != "fail":
            wanted = fingerprint(data.name, data.arguments)
            taken = {other.idempotency_key for other in state.calls}
            keys = (kept.key for kept in state.inherited_keys if kept.fingerprint == wanted and kept.key not in taken)
            data = evolve(data, idempotency_key=next(keys, None))
        change.emit(data)
        if report.data.final:
            change.emit(events.ToolFailed(data.call_id, CALL_PAST_ALLOWANCE))
        elif call.action == "fail":
            change.emit(events.ToolFailed(data.call_id, call.error))
        elif call.action == "ask":
            asked = events.PermissionAsked(call.permission_id, data.call_id, data.name, data.arguments, call.resources)
            change.emit(asked)


def _record_fault(change: Change, report: commands.Faulted) -> None:
    change.emit(report.data)
    if report.retry_seconds is None:
        _stop(change, report.data.error, change.state.claimed_seq)
    else:
        change.emit(events.RetryScheduled(change.state.retries + 1, report.retry_seconds, report.data.error))


def _compact(change: Change, compaction: commands.Compaction) -> bool:
    if compaction.previous_seq != change.state.compaction_seq:
        return False
    change.emit(compaction.data)
    if compaction.context:
        change.emit(compaction.context)
    return True


def _advance(change: Change, command: commands.Execute) -> None:
    state = change.state
    if not command.proceed:
        if not state.in_flight:
            state.owner = None
    elif state.calls:
        room = MAX_RUNNING_CALLS - sum(call.status == "running" for call in state.calls)
        for call in [call for call in state.calls if call.status == "ready"][:room]:
            change.emit(events.ToolStarted(call.id))
    elif state.step is None and command.plan is not None and (state.continuing or state.pending):
        _start_step(change, command.plan)
    _update_status(change)


def _start_step(change: Change, plan: commands.Plan) -> None:
    state = change.state
    if plan.agent != state.agent or plan.pinned_model != state.pinned_model:
        return
    if plan.context:
        change.emit(plan.context)
    steers = [pending for pending in state.pending if pending.delivery == "steer"]
    for pending in steers or (() if state.continuing else state.pending[:1]):
        change.emit(events.PromptPromoted(pending.id))
    change.emit(events.StepStarted(plan.message_id, plan.model, state.epoch, state.steps + 1 >= plan.max_steps))


# Recovery


def _recover(change: Change, claim: commands.Claim) -> None:
    state = change.state
    attempt = state.recoveries + 1
    if attempt > claim.max_recoveries:
        _settle_open_work(change, UNKNOWN, None)
        change.emit(events.RecoveryExhausted(state.recoveries))
        why = f"Gave up after {state.recoveries} recoveries in a row: send a new prompt, or resume, to try again"
        _stop(change, Failure("recovery_exhausted", why), state.seq)
        return
    abandoned = state.step.message_id if state.step else None
    if state.step:
        _interrupt_step(change, state.step.message_id, UNKNOWN, None)
    for call in state.calls:
        if call.status != "running":
            continue
        if call.idempotent and call.id in claim.rerunnable:
            change.emit(events.ToolRetried(call.id, attempt))
        else:
            abandoned = state.message.id if state.message else None
            change.emit(events.ToolFailed(call.id, events.TOOL_INTERRUPTED, unknown=True))
    if abandoned is None:
        return
    # A step whose calls run in turns can be abandoned twice. It still gets one continue.
    already_continued = state.recovered_step == abandoned
    change.emit(events.StepRecovered(abandoned, attempt))
    if not already_continued:
        digest = hashlib.blake2b(f"{state.id}/{abandoned}".encode(), digest_size=12).hexdigest()
        change.emit(events.PromptAdmitted(f"msg_continue-{digest}", CONTINUE, "steer", synthetic=True))


# Stopping, and status


def _stop_or_ask_owner(change: Change, partial: commands.PartialOutput | None) -> None:
    """Only the owner has the partial text, and only the owner can cancel the tools."""
    if change.foreign:
        change.state.stop_seq = change.state.seq
    else:
        _stop(change, None, change.state.seq, partial)


def _stop(
    change: Change, error: Failure | None, held_through: int, partial: commands.PartialOutput | None = None
) -> None:
    """Ends the work, as failed with an error and as interrupted without. Inputs admitted later still run."""
    state = change.state
    _settle_open_work(change, UNKNOWN if error else INTERRUPTED, partial)
    held_through = max(held_through, state.stop_seq)
    if error:
        change.emit(events.StatusChanged("failed", "failed", error, held_through))
    else:
        change.emit(events.StatusChanged("idle", "interrupted", None, held_through))
    state.epoch, state.owner, state.stop_seq = state.epoch + 1, None, 0
    _update_status(change)
    change.stopped, change.wake = True, state.status == "running"


def _settle_open_work(change: Change, error: Failure, partial: commands.PartialOutput | None) -> None:
    state = change.state
    if state.step:
        _interrupt_step(change, state.step.message_id, error, partial)
    for call in state.calls:
        if call.permission_id:
            change.emit(events.PermissionReplied(call.permission_id, call.id, "withdrawn"))
        change.emit(events.ToolFailed(call.id, events.TOOL_INTERRUPTED, unknown=call.status == "running"))


def _interrupt_step(change: Change, message_id: str, error: Failure, partial: commands.PartialOutput | None) -> None:
    parts = partial.parts if partial and partial.message_id == message_id else ()
    if error is UNKNOWN:
        parts = (TextPart(error.message, "recovery:execution"),)
    change.emit(events.StepInterrupted(message_id, error, parts))


def _update_status(change: Change) -> None:
    state = change.state
    status = _status(state)
    if status != state.status:
        change.emit(_STATUS_EVENTS[status])
    if status != "running":
        state.owner, state.stop_seq = None, 0


def _status(state: SessionState) -> Status:
    if state.calls:
        return "waiting" if not state.stop_seq and all(call.status == "asking" for call in state.calls) else "running"
    if state.step or state.continuing:
        return "running"
    # A drain that holds the claim takes held inputs too.
    if state.pending and (state.owner is not None or not all(pending.held for pending in state.pending)):
        return "running"
    return "failed" if state.status == "failed" else "idle"
