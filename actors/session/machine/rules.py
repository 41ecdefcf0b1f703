"""Every transition of a session. A rule takes a state and a command, and emits events or refuses; it does no I/O.

The theory is write-ahead. `step.started` and `tool.started` are committed before anything is sent or run, so after a
crash, work without such an event is proven unstarted and simply runs, and work with one but no outcome is ambiguous
and is settled as unknown. `contributing/architecture.md` draws the states of sessions, inputs and calls.

Status follows from the rest of the state (`status.py`), and `running` is the durable form of a wake: any session with
that status and no live drain needs one. A drain takes the claim with its first write, which raises the epoch and
recovers whatever an earlier drain left in flight. There is no other recovery path. An interrupt raises the epoch too,
and so fences the drain that it stops. The claim ends in the transaction that leaves `running`.

The rules of a model's answer are in `answers.py`, and the others in `waiting.py`, `timers.py` and `budget.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from tercet.actors.session.machine import (
    answers,
    budget,
    children,
    commands,
    direct,
    offers,
    recovery,
    sends,
    status,
    timers,
    titles,
    waiting,
)
from tercet.actors.session.machine.fold import Admission, Change
from tercet.actors.session.machine.state import Claim, Head, SessionState
from tercet.actors.session.machine.status import (
    STATUS_EVENTS,
    has_step_to_take,
    status_of,
    stop,
    stop_or_ask_owner,
    update_status,
)
from tercet.schema import events, times
from tercet.schema.calls import Parking, ToolResult
from tercet.schema.errors import Conflict, Forbidden, InvalidParams, LimitExceeded, NotFound, Unavailable
from tercet.schema.messages import Failure
from tercet.schema.money import Quote, Reservation
from tercet.schema.values import Receipt

MAX_RUNNING_CALLS = 16


# Callers' commands


def create(change: Change, command: commands.Create) -> SessionState:
    if change.state.seq == 0:
        change.emit(command.data)
    elif command.data.owner not in (None, change.state.owned_by):
        raise Conflict(f"{command.session_id} belongs to someone else: choose another id")
    elif change.state.by_user and command.data.owner is None:
        raise Conflict(f"a user has made {command.session_id}, and can read it: name its owner, or choose another id")
    return change.state


def update(change: Change, command: commands.Update) -> SessionState:
    data = command.data
    if command.for_user is not None and data.agent and change.state.agent not in command.users_agents:
        raise Forbidden(f"the operator chose the agent of {command.session_id}, and only the operator may change it")
    if change.state.model_pinned and not data.model_pinned:
        data = evolve(data, model=None)
    if command.renew_setup and (setup := command.renew_setup(change.state)) != (change.state.setup or {}):
        data = evolve(data, setup=setup)
    if data != events.Updated():
        change.emit(data)
        if (data.agent or data.model) and change.state.lacks_agent:
            change.emit(STATUS_EVENTS["running"])
        if data.agent or data.model:
            timers.end_delay(change)
        change.wake = change.state.status == "running"
    return change.state


def admit(change: Change, command: commands.Admit) -> Receipt:
    state, data = change.state, command.data
    earlier = change.known.admissions.get(data.id)
    change.wake = not data.held
    if state.step is not None and state.step.message_id == data.id:
        earlier = Admission(state.id, state.step.started_seq, None)
    if earlier is not None:
        first = earlier.data
        if earlier.session_id != state.id or first is None or first != evolve(data, held=first.held):
            what = "tool, set of arguments" if data.tool else "prompt, file, delivery, metadata"
            raise Conflict(f"id {data.id} is already used with another session, {what} or time: choose a new id")
        return Receipt(data.id, state.id, data.delivery, earlier.seq, True)
    if len(state.pending) + len(state.later) >= command.max_pending:
        raise LimitExceeded(f"{state.id} has {command.max_pending:,} pending inputs: wait for them, or cancel some")
    if not data.held:
        _check_lack(state, command.lack)
    if command.refusal:
        raise InvalidParams(command.refusal)
    if command.replacing:
        _cut(change, command.replacing)
    change.emit(data)
    receipt = Receipt(data.id, state.id, data.delivery, state.seq, False)
    if state.awaits_title:
        titles.follow(change, data)
    if data.at and data.at <= change.now:
        change.emit(events.PromptDue(data.id))
    if state.calls:
        waiting.yield_to_steers(change)
    update_status(change)
    return receipt


def cancel_input(change: Change, command: commands.CancelInput) -> None:
    earlier = change.known.admissions.get(command.id)
    if any(pending.id == command.id for pending in change.state.pending + change.state.later):
        change.emit(events.PromptCancelled(command.id))
        if not has_step_to_take(change.state):
            timers.end_delay(change)
        update_status(change)
    elif earlier is None or earlier.data is None or earlier.session_id != command.session_id:
        raise NotFound(f"{command.session_id} has no input {command.id}")
    elif not earlier.cancelled:
        raise Conflict(f"{command.id} has already been promoted: interrupt the session to stop its work")


def resume(change: Change, command: commands.Resume) -> SessionState:
    state = change.state
    _check_lack(state, command.lack)
    only_compacts = state.compaction_requested and not (state.step or state.calls or has_step_to_take(state))
    if (only_compacts or not state.at_work) and (state.pending or state.unanswered):
        change.emit(events.StatusChanged("running", resumed=True))
    change.wake = state.needs_drain and state.claim.owner is None
    return state


def _check_lack(state: SessionState, lack: commands.Lack | None) -> None:
    if lack is not None and (why := lack(state)):
        raise Unavailable(f"{state.id} cannot go on here, because {why}")


def interrupt(change: Change, command: commands.Interrupt) -> SessionState | None:
    state = change.state
    if command.relayed:
        if not state.claim.stop_seq or change.is_claimed_elsewhere:
            return None
        status.interrupt(change, state.claim.stop_seq, command.partial)
        return state
    at_work = state.at_work
    if command.drop_pending:
        for pending in state.pending + state.later:
            change.emit(events.PromptCancelled(pending.id))
    if not at_work:
        return None
    if command.for_good and state.lacks_agent:
        stop(change, None, state.seq)  # No process is there to finish or undo its calls.
    else:
        stop_or_ask_owner(change, command.partial)
    return state


def _drop_all(change: Change, message: sends.DeleteChild) -> None:
    interrupt(change, commands.Interrupt(change.state.id, drop_pending=True, for_good=True))


def abandon(change: Change, command: commands.Abandon) -> None:
    if change.state.status == "running" and not change.is_claimed_elsewhere:
        stop(change, command.error, change.state.seq)


def request_compaction(change: Change, command: commands.RequestCompaction) -> SessionState:
    state = change.state
    _check_lack(state, command.lack)
    if state.stopping_through:
        raise Conflict(f"{state.id} is being stopped: compact it once its calls have ended")
    if not state.compaction_requested:
        change.emit(events.CompactionRequested())
        update_status(change)
    change.wake = True
    return state


def revert(change: Change, command: commands.Revert) -> SessionState:
    _cut(change, command.cut)
    if command.cut.data.regenerates:
        resume(change, commands.Resume(command.session_id, command.lack))
    return change.state


def _cut(change: Change, cut: commands.Cut) -> None:
    state = change.state
    if (state.log_id, state.seq) != (cut.log_id, cut.seq):
        raise commands.Outdated(f"{state.id} keeps changing: leave it alone, and try again")
    check_at_rest(state)
    change.emit(cut.data)
    if state.status == "failed":
        change.emit(STATUS_EVENTS["idle"])


def check_at_rest(head: Head) -> None:
    if head.at_work:
        raise Conflict(f"{head.id} is {head.status}: wait for it or interrupt it, and then revert it")


def await_agent(change: Change, command: commands.AwaitAgent) -> None:
    state = change.state
    if (
        state.status == "running"
        and state.seq == command.seq
        and not (change.is_claimed_elsewhere or state.claim.stop_seq)
    ):
        why = f"It cannot go on here, because {command.lack}"
        change.emit(events.StatusChanged("waiting", error=Failure("agent_missing", why)))
        update_status(change)


def end_import(change: Change) -> None:
    """Leaves an imported session at rest, so that it never starts by itself and sends nothing."""
    timers.withdraw_all(change)
    children.forget_background(change)
    if change.state.at_work or status_of(change.state) in ("running", "waiting"):
        stop(change, None, change.state.seq)
    change.charges = []  # They were paid for elsewhere.
    change.extras.sends = {place: None for place in change.extras.sends if place[0] == change.state.id}


# The drain's writes


def execute(change: Change, command: commands.Execute) -> Change:
    state, claim, report = change.state, change.state.claim, command.report
    if claim.last_write == command.write_id and claim.owner in (None, command.owner):
        return change  # A repeat.
    _check_claim(change, command)
    state.crowded_account = None
    if not isinstance(report, commands.TakeClaim):
        state.claim = Claim(claim.epoch, claim.owner, claim.claimed_seq, command.write_id, claim.stop_seq)
        _record(change, report)
    elif state.needs_drain:
        _take_claim(change, command, report)
    else:
        return change
    if state.claim.stop_seq:
        status.interrupt(change, state.claim.stop_seq)
    if state.claim.owner is not None:
        _advance(change, command)
    return change


def _take_claim(change: Change, command: commands.Execute, report: commands.TakeClaim) -> None:
    state = change.state
    if state.lacks_agent:
        change.emit(STATUS_EVENTS["running"])
    state.claim = Claim(state.claim.epoch + 1, command.owner, state.seq, command.write_id, state.claim.stop_seq)
    if state.claim.stop_seq:
        if state.step:
            # Its node never heard of the stop, so the request may have run to its end. It is charged as after a crash.
            change.emit(events.StepInterrupted(state.step.message_id, status.INTERRUPTED))
        status.interrupt(change, state.claim.stop_seq)
    if state.in_flight:
        recovery.recover(change, report)


def _check_claim(change: Change, command: commands.Execute) -> None:
    state = change.state
    if isinstance(command.report, commands.TakeClaim):
        entitled = not change.is_claimed_elsewhere and command.report.log_id == state.log_id
    else:
        entitled = state.claim.owner == command.owner
    if state.claim.epoch != command.epoch or not entitled:
        raise commands.Stale(f"epoch {command.epoch} of {state.id} has passed")


def _record(change: Change, report: commands.Report) -> None:
    state = change.state
    match report:
        case commands.ModelAnswered():
            answers.record(change, report)
        case commands.CallsEnded():
            _record_results(change, report)
        case commands.CallJudged():
            answers.record_direct(change, report)
        case commands.ModelFailed():
            _record_failure(change, report)
        case commands.Delayed():
            timers.delay_step(change, report)
        case commands.Summarise() | commands.Compacting() if state.stopping_through:
            pass  # The stop has ended that compaction.
        case commands.Summarise():
            _start_summary(change, report)
        case commands.Compacting():
            change.emit(report.data)
            if report.context:
                change.emit(report.context)
        case commands.CannotStart():
            stop(change, report.error, state.claim.claimed_seq)


def _record_results(change: Change, report: commands.CallsEnded) -> None:
    for step in report.steps:
        if isinstance(step, commands.TakeSignal):
            waiting.take_signal(change, step)
        elif not commands.is_overtaken(step, change.state):
            change.emit(step)
    for call_id, ending in report.results.items():
        if isinstance(ending, ToolResult):
            status.settle(change, call_id, ending)
        elif isinstance(ending, Parking):
            waiting.park(change, ending)
        else:
            change.emit(ending)


def _record_failure(change: Change, report: commands.ModelFailed) -> None:
    change.emit(report.data)
    if report.retry_seconds is None:
        stop(change, report.data.error, change.state.claim.claimed_seq)
    else:
        until = times.after(change.now, report.retry_seconds) if report.asked else None
        attempt, error = change.state.retries + 1, report.data.error
        change.emit(events.RetryScheduled(attempt, report.retry_seconds, error, until, report.limited_seconds))


def _advance(change: Change, command: commands.Execute) -> None:
    state = change.state
    if state.direct:
        direct.fail(change)
    if state.stopping_through and not state.calls:
        pass  # The stop is complete.
    elif not command.proceed:
        if not state.in_flight:
            status.release_claim(state)
    elif state.compaction_requested or state.summarising:
        pass  # The drain summarises before anything else starts.
    elif state.calls:
        room = MAX_RUNNING_CALLS - sum(call.status == "running" for call in state.calls)
        for call in state.startable()[:room]:
            if call.answers_with:
                answers.settle_typed(change)
                break
            if call.background:
                children.start_in_background(change, call)
            elif call.repeats and not call.has_run and (why := offers.why_not_to_start(change, call)):
                change.emit(events.ToolFailed(call.id, why))
            else:
                change.emit(events.ToolResumed(call.id) if call.has_run else events.ToolStarted(call.id))
    elif state.step is None and command.plan is not None and not state.retry_at and has_step_to_take(state):
        _start_step(change, command.plan)
    update_status(change)


def _start_step(change: Change, plan: commands.Plan) -> None:
    state = change.state
    if plan.agent != state.agent or plan.pinned_model != state.pinned_model:
        return
    if (inputs := state.next_inputs()) and (plan.quote or inputs[0].delivery == "call"):
        return  # They came after it was measured, or ask no model.
    if plan.setup and plan.setup != state.setup:
        answers.remember_setup(change, plan.setup)
    if plan.context:
        change.emit(plan.context)
    for pending in inputs:
        change.emit(events.PromptPromoted(pending.id))
    reserved = None
    if change.accounts and (balances := change.accounts.balances(state)):
        if plan.quote is None:
            change.step_needs = "quote"
            return
        if (reserved := _reserve_step(change, plan, _grant(change, balances, plan.quote))) is None:
            return
    is_last = state.steps + 1 >= plan.max_steps
    change.emit(events.StepStarted(plan.message_id, plan.model, state.claim.epoch, is_last, reserved))
    change.model_used = plan.model


def _reserve_step(change: Change, plan: commands.Plan, granted: Reservation | Failure | None) -> Reservation | None:
    if granted is None:
        change.step_needs = "quote"
    elif isinstance(granted, Reservation):
        return granted
    elif plan.has_other_model:
        change.step_needs = "another_model"
    else:
        stop(change, granted, change.state.claim.claimed_seq)
    return None


def _start_summary(change: Change, report: commands.Summarise) -> None:
    if report.after:
        change.emit(report.after)
    if not (balances := change.accounts.balances(change.state) if change.accounts else ()):
        change.emit(events.CompactionStarted(report.quote.model))
    elif isinstance(granted := _grant(change, balances, report.quote), Failure):
        change.emit(events.CompactionFailed(granted))
    elif granted:
        change.emit(events.CompactionStarted(report.quote.model, granted))


def _grant(change: Change, balances: Sequence[budget.Balance], quote: Quote) -> Reservation | Failure | None:
    """`None` has the request wait in the line of `crowded_account`."""
    if isinstance(granted := budget.grant(balances, quote, change.state), budget.Crowded):
        change.state.crowded_account = granted.account
        return None
    return granted


RULES: dict[type[commands.Command[Any]], Callable[[Change, Any], object]] = {
    commands.Create: create,
    commands.Update: update,
    commands.Admit: admit,
    commands.CancelInput: cancel_input,
    commands.Resume: resume,
    commands.Interrupt: interrupt,
    commands.AnswerPermission: waiting.answer_permission,
    commands.Signal: waiting.signal,
    commands.ResolveCall: waiting.resolve_call,
    commands.CodeFits: waiting.code_fits,
    commands.CreateSchedule: timers.create_schedule,
    commands.DeleteSchedule: timers.delete_schedule,
    commands.Abandon: abandon,
    commands.RequestCompaction: request_compaction,
    commands.Revert: revert,
    commands.AwaitAgent: await_agent,
    commands.Execute: execute,
}
DELIVERIES: dict[type[sends.Message], Callable[[Change, Any], None]] = {
    sends.TimeUp: waiting.time_up,
    sends.RetryNow: timers.retry_now,
    sends.InputDue: timers.input_due,
    sends.Fire: timers.fire,
    sends.StartChild: children.start,
    sends.StopChild: children.stop,
    sends.DeleteChild: _drop_all,
    sends.ChildReport: children.reported,
}
