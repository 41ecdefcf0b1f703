"""What every rule shares: a session's status follows from its state, and there is one way to stop and to end a call."""

from decimal import Decimal

from attrs import evolve

from tercet.actors.session.machine import budget, commands, direct, offers
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.folds.calls import stop_children
from tercet.actors.session.machine.state import Claim, OpenCall, SessionState
from tercet.schema import events, times
from tercet.schema.calls import ToolResult, with_steps
from tercet.schema.messages import Failure, TextPart, Usage
from tercet.schema.values import Status

INTERRUPTED = Failure("interrupted", "Step interrupted")
UNKNOWN = Failure("unknown", events.STEP_UNKNOWN)
NOT_RETRIED = ("budget_exhausted", "recovery_exhausted", "damaged", "internal")
STATUS_EVENTS: dict[Status, events.StatusChanged] = {
    status: events.StatusChanged(status) for status in ("idle", "running", "waiting")
}


def stop_or_ask_owner(change: Change, partial: commands.PartialOutput | None) -> None:
    """Only the owner has the partial text, and only the owner can cancel the tools."""
    if change.is_claimed_elsewhere:
        change.state.claim = evolve(change.state.claim, stop_seq=change.state.seq)
        for call in change.state.calls:
            if not call.uninterruptible:
                stop_children(change, call)
    else:
        interrupt(change, change.state.seq, partial)


def interrupt(change: Change, held_through: int, partial: commands.PartialOutput | None = None) -> None:
    """Stops the work. If calls outlast that, all else ends now, and the stop is complete when they have ended."""
    state = change.state
    held_through = max(held_through, state.claim.stop_seq, state.stopping_through)
    if not any(map(_outlasts_a_stop, state.calls)):
        stop(change, None, held_through, partial)
        return
    state.claim = evolve(state.claim, stop_seq=0)
    has_newer_inputs = change.inputs or any(each.queued_seq > state.stopping_through for each in state.pending)
    if not state.stopping_through or has_newer_inputs:
        change.emit(events.StopRequested(held_through))
    _end_compaction(change, INTERRUPTED)
    for call in state.calls:
        if not (_outlasts_a_stop(call) or call.status == "running"):
            _cut_off(change, call)
        elif not (call.uninterruptible or call.is_stopping):
            # The drain is not fenced. It cancels what runs, and reports how that has ended.
            change.emit(events.ToolStopping(call.id))
            if call.wait and call.wait.kind in ("signal", "time"):
                end_wait(change, call, "withdrawn")
    update_status(change)
    change.wake = True


def _outlasts_a_stop(call: OpenCall) -> bool:
    if not call.has_started:
        return False
    may_compensate = call.durable and call.has_journal
    needs_person = call.asks_if_unknown and call.may_have_acted
    return call.uninterruptible or may_compensate or needs_person


def stop(
    change: Change, error: Failure | None, held_through: int, partial: commands.PartialOutput | None = None
) -> None:
    """Ends the work, as failed with an error and as interrupted without. Inputs admitted later still run."""
    state = change.state
    settle_open_work(change, UNKNOWN if error else INTERRUPTED, partial)
    held_through = max(held_through, state.claim.stop_seq, state.stopping_through)
    if error and state.may_retry and error.type not in NOT_RETRIED and not state.direct:
        change.emit(events.StatusChanged("failed", "failed", error, held_through, retried=True))
        change.emit(events.StatusChanged("running", resumed=True))
    elif error:
        change.emit(events.StatusChanged("failed", "failed", error, held_through))
    else:
        change.emit(events.StatusChanged("idle", "interrupted", None, held_through))
    state.claim = evolve(state.claim, epoch=state.claim.epoch + 1, owner=None, stop_seq=0)
    update_status(change)
    change.stopped, change.wake = True, state.status == "running"


def settle_open_work(change: Change, error: Failure, partial: commands.PartialOutput | None) -> None:
    state = change.state
    _end_compaction(change, error)
    if state.step:
        interrupt_step(change, state.step.message_id, error, partial)
    for call in state.calls:
        _cut_off(change, call)


def _end_compaction(change: Change, error: Failure) -> None:
    state = change.state
    if state.summarising or state.compaction_requested:
        charge: tuple[Usage | None, Decimal | None] = None, None
        if state.summarising and error is not UNKNOWN:
            used = change.accounts.used_so_far(state) if change.accounts else None
            charge = (used.usage, used.cost) if used and used.usage else budget.charge_for_stop(state)
        change.emit(events.CompactionFailed(error, *charge))


def _cut_off(change: Change, call: OpenCall) -> None:
    if call.wait and call.wait.kind == "approval":
        change.emit(events.PermissionReplied(call.wait.name or "", call.id, "withdrawn"))
    elif call.wait:
        end_wait(change, call, "withdrawn")
    left = leftover_of(call)
    error = with_steps(events.TOOL_INTERRUPTED, left.succeeded if left else ())
    fail_call(change, call.id, ToolResult(error, failed=True, unknown=call.may_have_acted, left=left))


def leftover_of(call: OpenCall) -> events.Leftover | None:
    """Of a call that is ended from outside."""
    if call.wait and call.wait.left:
        return call.wait.left
    return events.Leftover() if call.durable and call.has_journal and call.may_have_acted else None


def end_wait(change: Change, call: OpenCall, reason: events.WakeReason) -> None:
    """Wakes a call without what it waited for."""
    unanswered = call.wait.name if call.wait and call.wait.kind == "signal" else None
    change.emit(events.ToolWoken(call.id, reason, unanswered=unanswered))


def interrupt_step(change: Change, message_id: str, error: Failure, partial: commands.PartialOutput | None) -> None:
    if partial is None and change.accounts:
        partial = change.accounts.used_so_far(change.state)
    if error is UNKNOWN:
        change.emit(events.StepInterrupted(message_id, error, (TextPart(error.message, "recovery:execution"),)))
    elif partial and partial.message_id == message_id and partial.usage:
        change.emit(events.StepInterrupted(message_id, error, partial.parts, partial.usage, partial.cost))
    else:
        parts = partial.parts if partial and partial.message_id == message_id else ()
        change.emit(events.StepInterrupted(message_id, error, parts, *budget.charge_for_stop(change.state)))


def update_status(change: Change) -> None:
    state = change.state
    if state.direct:
        direct.fail(change)
    if state.stopping_through and not state.calls:
        stop(change, None, state.stopping_through)
        return
    status = status_of(state)
    if status != state.status:
        change.emit(STATUS_EVENTS[status])
    if status != "running" and (state.claim.owner or state.claim.stop_seq):
        release_claim(state)


def release_claim(state: SessionState) -> None:
    state.claim = Claim(state.claim.epoch, None, state.claim.claimed_seq, state.claim.last_write)


def status_of(state: SessionState) -> Status:
    if state.calls or state.retry_at:
        can_act = state.claim.stop_seq or state.compaction_requested or state.in_flight or state.startable()
        status: Status = "running" if can_act else "waiting"
    elif state.step or state.compaction_requested or has_step_to_take(state):
        status = "running"
    else:
        return "failed" if state.status == "failed" else "idle"
    return "waiting" if state.lacks_agent else status


def has_step_to_take(state: SessionState) -> bool:
    """A drain that takes any step takes the held inputs too. One that only compacts does not."""
    has_stepped = state.claim.owner is not None and state.message_seq > state.claim.claimed_seq
    return state.continuing or any(has_stepped or not pending.held for pending in state.pending)


def settle(change: Change, call_id: str, result: ToolResult) -> None:
    if result.unknown and change.state.call(call_id).asks_if_unknown:
        change.emit(events.ToolParked(call_id, "unknown", request=result.detail or result.text, left=result.left))
        return
    if result.whole is not None:
        change.extras.outputs[call_id] = result.whole
    if result.failed:
        fail_call(change, call_id, result)
    else:
        change.emit(events.ToolSucceeded(call_id, result.text, result.whole is not None, result.files))
    if result.changes:
        change.extras.file_changes += [(change.state.seq, call_id, each) for each in result.changes]
    if change.state.direct and not result.failed:
        direct.complete(change, call_id, result)


def fail_call(change: Change, call_id: str, result: ToolResult) -> None:
    until = times.after(change.now, offers.SECONDS) if result.unknown or result.left else None
    failed = events.ToolFailed(call_id, result.text, result.whole is not None, result.unknown, until, result.detail)
    change.emit(evolve(failed, left=result.left, undone=result.is_undone))
