"""The rules of what is due at a time: an input for later, a schedule, and a retry that the provider put off.

A timer may have been overtaken in the transaction that delivers it, so each rule looks at the state first.
"""

from attrs import evolve

from tercet.actors.session.machine import commands, sends
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.status import has_step_to_take
from tercet.actors.session.machine.waiting import go_on
from tercet.schema import events, times
from tercet.schema.errors import LimitExceeded, NotFound
from tercet.schema.ids import MessageId
from tercet.schema.values import Schedule

MAX_SCHEDULES = 100


def input_due(change: Change, message: sends.InputDue) -> None:
    if any(pending.id == message.id for pending in change.state.later):
        change.emit(events.PromptDue(message.id))
        go_on(change)


def retry_now(change: Change, message: sends.RetryNow) -> None:
    if change.state.retry_at and change.state.retry_at <= change.now:
        change.emit(events.RetryDue())
        go_on(change)


def delay_step(change: Change, report: commands.Delayed) -> None:
    state = change.state
    if (report.agent, report.pinned_model) == (state.agent, state.pinned_model) and has_step_to_take(state):
        until = None if report.seconds is None else times.after(change.now, report.seconds)
        change.emit(events.StepDelayed(until, report.limited_seconds))


def end_delay(change: Change) -> None:
    """For a step that is no longer wanted, or is now for another model."""
    if change.state.retry_at:
        change.emit(events.RetryDue())
        go_on(change)


def create_schedule(change: Change, command: commands.CreateSchedule) -> Schedule:
    state, id, cron, timezone = change.state, command.id, command.cron, command.timezone
    next_at, earlier = times.next_firing(cron, timezone, change.now), state.schedule(id)
    if earlier is None and len(state.schedules) >= MAX_SCHEDULES:
        raise LimitExceeded(f"{state.id} has {MAX_SCHEDULES} schedules, which is the limit: end one first")
    if earlier and (earlier.cron, earlier.timezone) == (cron, timezone):
        # A program that declares its schedules as it starts must not lose the firing that it missed.
        next_at = min(next_at, earlier.next_at)
    change.emit(events.ScheduleCreated(id, command.text, cron, timezone, next_at, command.tool, command.arguments))
    return Schedule(id, command.text, cron, timezone, next_at, False, command.tool, command.arguments)


def delete_schedule(change: Change, command: commands.DeleteSchedule) -> None:
    if change.state.schedule(command.id) is None:
        raise NotFound(f"{change.state.id} has no schedule {command.id!r:.80}")
    change.emit(events.ScheduleDeleted(command.id))


def fire(change: Change, message: sends.Fire) -> None:
    """The next firing is reckoned from now, so all that were missed become this one."""
    state = change.state
    if (schedule := state.schedule(message.schedule_id)) is None or schedule.next_at > change.now:
        return
    last = next((pending for pending in state.pending if pending.id == schedule.last_input), None)
    next_at = times.next_firing(schedule.cron, schedule.timezone, change.now)
    change.emit(events.ScheduleFired(schedule.id, next_at, skipped=last is not None))
    if last is None:
        prompt = events.PromptAdmitted(MessageId.create(), message.text, "queue", schedule_id=schedule.id)
        change.emit(evolve(prompt, tool=message.tool, arguments=message.arguments))
    elif last.held:
        # Otherwise one interrupt would silence the schedule for good.
        change.emit(events.PromptDue(last.id))
    go_on(change)


def withdraw_all(change: Change) -> None:
    for schedule in change.state.schedules:
        change.emit(events.ScheduleDeleted(schedule.id))
    for pending in change.state.later:
        change.emit(events.PromptDue(pending.id, held=True))
