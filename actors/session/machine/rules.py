"""Every transition of a session. A rule takes a state and a command, and emits events or refuses; it does no I/O.

The theory is write-ahead. `step.started` and `tool.started` are committed before anything is sent or run, so after a
crash, work without such an event is proven unstarted and simply runs, and work with one but no outcome is ambiguous
and is settled as unknown. `docs/architecture.md` draws the states of a session, an input and a call.

Status follows from the rest of the state (`_status`), and `running` is the durable form of a wake: any session with
that status and no live drain needs one. A drain takes the claim with its first write, which raises the epoch and
recovers whatever an earlier drain left in flight. There is no other recovery path. An interrupt raises the epoch too,
and so fences the drain that it stops. The claim ends in the transaction that leaves `running`.
"""

import hashlib
from collections.abc import Callable, Container
from datetime import datetime, timedelta
from typing import Any

from attrs import evolve

from tercet.actors.session.machine import commands, remembered
from tercet.actors.session.machine.fold import Admission, Change, fingerprint
from tercet.actors.session.machine.state import InheritedKey, SessionState
from tercet.schema import events
from tercet.schema.calls import JudgedCall
from tercet.schema.errors import Conflict, LimitExceeded, NotFound, Unavailable
from tercet.schema.ids import CallId, PermissionId
from tercet.schema.messages import Failure, TextPart, kind_of_finish
from tercet.schema.values import Receipt, Status

MAX_RUNNING_CALLS = 16
MAX_CUT_IN_A_ROW = 3
KEY_OFFER = timedelta(hours=24)
CONTINUE = (
    "Continue. Your last step was cut off by a restart. The outcome of any tool call marked as interrupted is unknown: "
    "it may have taken effect, so check before you repeat it."
)
CALL_PAST_ALLOWANCE = "Not run: the step limit was reached"
CALL_OF_PARTIAL_ANSWER = {
    "length": "Not run: your answer was cut off at the limit of output tokens. Call it again, and write less at a time",
    "content_filter": "Not run: the provider refused or filtered this answer",
    "unknown": "Not run: your answer ended for an unknown reason, and may not be whole. Call it again",
}
INTERRUPTED = Failure("interrupted", "Step interrupted")
UNKNOWN = Failure("unknown", events.STEP_UNKNOWN)
_STATUS_EVENTS: dict[Status, events.StatusChanged] = {
    status: events.StatusChanged(status) for status in ("idle", "running", "waiting")
}


# Callers' commands


def create(change: Change, command: commands.Create) -> SessionState:
    if change.state.seq == 0:
        change.emit(command.data)
    elif command.data.owner not in (None, change.state.owned_by):
        raise Conflict(f"{command.session_id} belongs to someone else: choose another id")
    return change.state


def update(change: Change, command: commands.Update) -> SessionState:
    data = command.data
    if change.state.model_pinned and not data.model_pinned:
        data = evolve(data, model=None)
    if data != events.Updated():
        change.emit(data)
        if data.agent and change.state.lacks_agent:
            change.emit(_STATUS_EVENTS["running"])
        change.wake = change.state.status == "running"
    return change.state


def admit(change: Change, command: commands.Admit) -> Receipt:
    state, data = change.state, command.data
    earlier = change.admissions.get(data.id)
    change.wake = not data.held
    if state.step is not None and state.step.message_id == data.id:
        earlier = Admission(state.id, state.step.started_seq, None)
    if earlier is not None:
        first = earlier.data
        if earlier.session_id != state.id or first is None or first != evolve(data, held=first.held):
            raise Conflict(
                f"id {data.id} is already used with another session, prompt, delivery or metadata: choose a new id"
            )
        return Receipt(data.id, state.id, data.delivery, earlier.seq, True)
    if len(state.pending) >= command.max_pending:
        raise LimitExceeded(f"{state.id} has {command.max_pending:,} pending inputs: wait for them, or cancel some")
    if not data.held:
        _check_agent(state, command.agents)
    change.emit(data)
    receipt = Receipt(data.id, state.id, data.delivery, state.seq, False)
    _update_status(change)
    return receipt


def cancel_input(change: Change, command: commands.CancelInput) -> None:
    earlier = change.admissions.get(command.id)
    if any(pending.id == command.id for pending in change.state.pending):
        change.emit(events.PromptCancelled(command.id))
        _update_status(change)
    elif earlier is None or earlier.data is None or earlier.session_id != command.session_id:
        raise NotFound(f"{command.session_id} has no input {command.id}")
    elif not earlier.cancelled:
        raise Conflict(f"{command.id} has already been promoted: interrupt the session to stop its work")


def resume(change: Change, command: commands.Resume) -> SessionState:
    state = change.state
    _check_agent(state, command.agents)
    only_compacts = state.compaction_requested and not (state.step or state.calls or _has_step_to_take(state))
    if (only_compacts or not state.at_work) and (state.pending or state.unanswered):
        change.emit(events.StatusChanged("running", resumed=True))
    change.wake = state.needs_drain and state.claim.owner is None
    return state


def _check_agent(state: SessionState, agents: Container[str] | None) -> None:
    if agents is not None and state.agent not in agents:
        raise Unavailable(
            f"{state.id} uses the agent {state.agent!r}, which is not here: add it, or update the session"
        )


def interrupt(change: Change, command: commands.Interrupt) -> SessionState | None:
    state = change.state
    if command.relayed:
        if not state.claim.stop_seq or change.foreign:
            return None
        _stop(change, None, state.claim.stop_seq, command.partial)
        return state
    at_work = state.at_work
    if command.drop_pending:
        for pending in state.pending:
            change.emit(events.PromptCancelled(pending.id))
    if not at_work:
        return None
    _stop_or_ask_owner(change, command.partial)
    return state


def answer_permission(change: Change, command: commands.AnswerPermission) -> SessionState:
    state = change.state
    call = next((call for call in state.calls if call.permission_id == command.id), None)
    if call is None:
        raise Conflict(f"{command.id} has already been answered or withdrawn")
    if command.answer == "always":
        change.remembered.append(remembered.grant(state, state.part(call.id).name, call.resources))
    change.emit(events.PermissionReplied(command.id, call.id, command.answer, command.message))
    if command.answer == "reject":
        reason = f"Permission rejected: {command.message}" if command.message else "Permission rejected"
        change.emit(events.ToolFailed(call.id, reason))
        if not command.message:
            _stop_or_ask_owner(change, None)
            return state
    _update_status(change)
    change.wake = True
    return state


def abandon(change: Change, command: commands.Abandon) -> None:
    if change.state.status == "running" and not change.foreign:
        _stop(change, command.error, change.state.seq)


def request_compaction(change: Change, command: commands.RequestCompaction) -> SessionState:
    state = change.state
    _check_agent(state, command.agents)
    if not state.compaction_requested:
        change.emit(events.CompactionRequested())
        _update_status(change)
    change.wake = True
    return state


def await_agent(change: Change, command: commands.AwaitAgent) -> None:
    state = change.state
    if state.status == "running" and state.seq == command.seq and not (change.foreign or state.claim.stop_seq):
        why = f"The agent {command.agent!r} is not here: start a process that has it, or update the session's agent"
        change.emit(events.StatusChanged("waiting", error=Failure("agent_missing", why)))
        _update_status(change)


def end_import(change: Change) -> None:
    """An imported session never starts by itself."""
    if change.state.at_work or _status(change.state) in ("running", "waiting"):
        _stop(change, None, change.state.seq)


# The drain's writes


def execute(change: Change, command: commands.Execute) -> SessionState:
    state = change.state
    if _is_repeat(state, command):
        return state
    _check_claim(change, command)
    if isinstance(command.report, commands.TakeClaim) and not state.needs_drain:
        return state
    state.claim = evolve(state.claim, last_write=command.write_id)
    _record(change, command)
    if state.claim.stop_seq:
        _stop(change, None, state.claim.stop_seq)
    elif state.claim.owner is not None:
        _advance(change, command)
    return state


def _is_repeat(state: SessionState, command: commands.Execute) -> bool:
    return state.claim.last_write == command.write_id and state.claim.owner in (None, command.owner)


def _check_claim(change: Change, command: commands.Execute) -> None:
    state = change.state
    if isinstance(command.report, commands.TakeClaim):
        entitled = not change.foreign and command.report.log_id == state.log_id
    else:
        entitled = state.claim.owner == command.owner
    if state.claim.epoch != command.epoch or not entitled:
        raise commands.Stale(f"epoch {command.epoch} of {state.id} has passed")


def _record(change: Change, command: commands.Execute) -> None:
    state = change.state
    match report := command.report:
        case commands.ModelAnswered():
            _record_answer(change, report)
        case commands.CallsEnded():
            _record_results(change, report)
        case commands.TakeClaim():
            if state.lacks_agent:
                change.emit(_STATUS_EVENTS["running"])
            state.claim = evolve(state.claim, epoch=state.claim.epoch + 1, owner=command.owner, claimed_seq=state.seq)
            if state.in_flight and not state.claim.stop_seq:
                _recover(change, report)
        case commands.ModelFailed():
            _record_failure(change, report)
        case commands.Compacting():
            change.emit(report.data)
            if report.context:
                change.emit(report.context)
        case commands.CannotStart():
            _stop(change, report.error, state.claim.claimed_seq)


def _record_answer(change: Change, report: commands.ModelAnswered) -> None:
    state = change.state
    said = tuple([part for part in report.parts if not isinstance(part, JudgedCall)])
    calls = [(position, part) for position, part in enumerate(report.parts) if isinstance(part, JudgedCall)]
    finish = kind_of_finish(report.finish) if calls else "stop"
    cut_in_a_row = state.cut_in_a_row + 1 if finish in ("length", "unknown") else 0
    at_limit = bool(state.step and state.step.last and (calls or report.had_tools))
    final = not calls or at_limit or finish == "content_filter" or cut_in_a_row >= MAX_CUT_IN_A_ROW
    change.emit(events.StepEnded(report.message_id, report.finish, said, report.usage, final, at_limit, cut_in_a_row))
    not_run = CALL_PAST_ALLOWANCE if at_limit else CALL_OF_PARTIAL_ANSWER.get(finish)
    for position, call in calls:
        _record_call(change, evolve(call, action="fail", error=not_run) if not_run else call, position)


def _record_call(change: Change, call: JudgedCall, position: int) -> None:
    earlier = _repeated_call(change, call)
    key, repeats = (earlier.key, earlier.call_id or earlier.key) if earlier else (None, None)
    id, name, arguments = call.id, call.name, call.arguments
    change.emit(
        events.ToolCalled(id, name, arguments, position, call.idempotent, key, call.opaque, repeats, call.sequential)
    )
    if call.action == "fail":
        change.emit(events.ToolFailed(id, call.error))
    elif call.action == "ask":
        permission_id = PermissionId.prefix + id.removeprefix(CallId.prefix)
        change.emit(events.PermissionAsked(permission_id, id, name, arguments, call.resources, repeats))


def _repeated_call(change: Change, call: JudgedCall) -> InheritedKey | None:
    """The unknown call whose key is on offer to this one."""
    state = change.state
    if not state.inherited_keys or call.action == "fail":
        return None
    wanted, taken = fingerprint(call.name, call.arguments), {other.idempotency_key for other in state.calls}
    on_offer = (kept for kept in state.inherited_keys if kept.until is None or kept.until > change.now)
    return next((kept for kept in on_offer if kept.fingerprint == wanted and kept.key not in taken), None)


def _record_results(change: Change, report: commands.CallsEnded) -> None:
    for call_id, result in report.results.items():
        if result.whole is not None:
            change.outputs[call_id] = result.whole
        if result.failed:
            _fail_call(change, call_id, result.text, unknown=result.unknown, cut=result.whole is not None)
        else:
            change.emit(events.ToolSucceeded(call_id, result.text, result.whole is not None))


def _fail_call(change: Change, call_id: str, error: str, *, unknown: bool, cut: bool = False) -> None:
    until = events.timestamp(datetime.fromisoformat(change.now) + KEY_OFFER) if unknown else None
    change.emit(events.ToolFailed(call_id, error, cut, unknown, until))


def _record_failure(change: Change, report: commands.ModelFailed) -> None:
    change.emit(report.data)
    if report.retry_seconds is None:
        _stop(change, report.data.error, change.state.claim.claimed_seq)
    else:
        change.emit(events.RetryScheduled(change.state.retries + 1, report.retry_seconds, report.data.error))


def _advance(change: Change, command: commands.Execute) -> None:
    state = change.state
    if not command.proceed:
        if not state.in_flight:
            state.claim = evolve(state.claim, owner=None)
    elif state.compaction_requested or state.summarising:
        pass  # The drain summarises before anything else starts.
    elif state.calls:
        room = MAX_RUNNING_CALLS - sum(call.status == "running" for call in state.calls)
        for call in state.startable()[:room]:
            change.emit(events.ToolStarted(call.id))
    elif state.step is None and command.plan is not None and _has_step_to_take(state):
        _start_step(change, command.plan)
    _update_status(change)


def _start_step(change: Change, plan: commands.Plan) -> None:
    state = change.state
    if plan.agent != state.agent or plan.pinned_model != state.pinned_model:
        return
    if plan.context:
        change.emit(plan.context)
    for pending in state.next_inputs():
        change.emit(events.PromptPromoted(pending.id))
    change.emit(events.StepStarted(plan.message_id, plan.model, state.claim.epoch, state.steps + 1 >= plan.max_steps))
    change.remembered.append(remembered.recent_model(plan.model))


# Recovery


def _recover(change: Change, claim: commands.TakeClaim) -> None:
    state = change.state
    attempt = state.recoveries + 1
    if attempt > claim.max_recoveries:
        _settle_open_work(change, UNKNOWN, None)
        change.emit(events.RecoveryExhausted(state.recoveries))
        why = f"Gave up after {state.recoveries} recoveries in a row: send a new prompt, or resume, to try again"
        _stop(change, Failure("recovery_exhausted", why), state.seq)
        return
    if state.summarising:
        change.emit(
            events.CompactionContinued(None, UNKNOWN, attempt)
            if state.compaction_requested
            else events.CompactionFailed(UNKNOWN)
        )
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
            _fail_call(change, call.id, events.TOOL_INTERRUPTED, unknown=True)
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
        change.state.claim = evolve(change.state.claim, stop_seq=change.state.seq)
    else:
        _stop(change, None, change.state.seq, partial)


def _stop(
    change: Change, error: Failure | None, held_through: int, partial: commands.PartialOutput | None = None
) -> None:
    """Ends the work, as failed with an error and as interrupted without. Inputs admitted later still run."""
    state = change.state
    _settle_open_work(change, UNKNOWN if error else INTERRUPTED, partial)
    held_through = max(held_through, state.claim.stop_seq)
    if error:
        change.emit(events.StatusChanged("failed", "failed", error, held_through))
    else:
        change.emit(events.StatusChanged("idle", "interrupted", None, held_through))
    state.claim = evolve(state.claim, epoch=state.claim.epoch + 1, owner=None, stop_seq=0)
    _update_status(change)
    change.stopped, change.wake = True, state.status == "running"


def _settle_open_work(change: Change, error: Failure, partial: commands.PartialOutput | None) -> None:
    state = change.state
    if state.summarising or state.compaction_requested:
        change.emit(events.CompactionFailed(error))
    if state.step:
        _interrupt_step(change, state.step.message_id, error, partial)
    for call in state.calls:
        if call.permission_id:
            change.emit(events.PermissionReplied(call.permission_id, call.id, "withdrawn"))
        _fail_call(change, call.id, events.TOOL_INTERRUPTED, unknown=call.status == "running")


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
    if status != "running" and (state.claim.owner or state.claim.stop_seq):
        state.claim = evolve(state.claim, owner=None, stop_seq=0)


def _status(state: SessionState) -> Status:
    if state.calls:
        can_act = state.claim.stop_seq or state.compaction_requested or state.in_flight or state.startable()
        status: Status = "running" if can_act else "waiting"
    elif state.step or state.compaction_requested or _has_step_to_take(state):
        status = "running"
    else:
        return "failed" if state.status == "failed" else "idle"
    return "waiting" if state.lacks_agent else status


def _has_step_to_take(state: SessionState) -> bool:
    """A drain that takes any step takes the held inputs too. One that only compacts does not."""
    has_stepped = state.claim.owner is not None and state.message_seq > state.claim.claimed_seq
    return state.continuing or any(has_stepped or not pending.held for pending in state.pending)


RULES: dict[type[commands.Command[Any]], Callable[[Change, Any], object]] = {
    commands.Create: create,
    commands.Update: update,
    commands.Admit: admit,
    commands.CancelInput: cancel_input,
    commands.Resume: resume,
    commands.Interrupt: interrupt,
    commands.AnswerPermission: answer_permission,
    commands.Abandon: abandon,
    commands.RequestCompaction: request_compaction,
    commands.AwaitAgent: await_agent,
    commands.Execute: execute,
}
