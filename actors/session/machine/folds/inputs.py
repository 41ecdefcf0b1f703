"""The fold of inputs: those for now, those for later, and the schedules that make them."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from attrs import evolve

from tercet.actors.session.machine import sends
from tercet.actors.session.machine.state import (
    Pending,
    Recurring,
    SessionState,
)
from tercet.schema import events
from tercet.schema.values import Delivery

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change

MAX_ANSWERING = 16


def set_held(change: Change, is_held: Callable[[Pending], bool]) -> None:
    updated = []
    for pending in change.state.pending:
        held = is_held(pending)
        if held != pending.held:
            change.inputs.append((pending, "held" if held else "pending", None))
        updated.append(evolve(pending, held=held))
    change.state.pending = tuple(updated)


def _admitted(change: Change, state: SessionState, data: events.PromptAdmitted) -> None:
    how: Literal[Delivery, "call"] = "call" if data.tool else data.delivery
    pending = Pending(data.id, how, state.seq, data.held, data.synthetic, bool(data.metadata or data.tools))
    state.pending_from = state.pending_from or state.seq
    change.admitted.append((pending, data))
    if data.at:
        state.later += (pending,)
        change.inputs.append((pending, "later", None))
        change.set_timer(f"input/{data.id}", data.at, sends.InputDue(data.id))
    else:
        state.pending += (pending,)
    if data.schedule_id:
        _set_schedule(change, evolve(_schedule(state, data.schedule_id), last_input=data.id))


def _due(change: Change, state: SessionState, data: events.PromptDue) -> None:
    pending = evolve(_take(change, data.id, or_later=True), held=data.held, due_seq=state.seq)
    state.pending += (pending,)
    state.pending_from = min(state.pending_from or pending.admitted_seq, pending.admitted_seq)
    change.inputs.append((pending, "held" if data.held else "pending", None))


def _promoted(change: Change, state: SessionState, data: events.PromptPromoted) -> None:
    pending = _take(change, data.id, or_later=False)
    change.inputs.append((pending, "promoted", state.seq))
    state.unanswered = state.continuing = True
    state.answering = (*state.answering[-MAX_ANSWERING:], data.id)
    state.metadata_seq = state.metadata_seq_after([pending])
    if not pending.synthetic:
        state.steps = state.recoveries = state.misses = 0


def _cancelled(change: Change, state: SessionState, data: events.PromptCancelled) -> None:
    change.inputs.append((_take(change, data.id, or_later=True), "cancelled", None))


def _take(change: Change, id: str, *, or_later: bool) -> Pending:
    state = change.state
    found, state.pending = _without(state.pending, id)
    if found is None and or_later:
        found, state.later = _without(state.later, id)
        change.clear_timer(f"input/{id}")
    if found is None:
        raise LookupError(f"{id} is not a pending input")
    if found.admitted_seq == state.pending_from:
        state.pending_from = min(map(attrgetter("admitted_seq"), state.pending + state.later[:1]), default=0)
    return found


def _without(inputs: tuple[Pending, ...], id: str) -> tuple[Pending | None, tuple[Pending, ...]]:
    for index, pending in enumerate(inputs):
        if pending.id == id:
            return pending, inputs[:index] + inputs[index + 1 :]
    return None, inputs


def _schedule_created(change: Change, state: SessionState, data: events.ScheduleCreated) -> None:
    made = Recurring(data.schedule_id, state.seq, data.cron, data.timezone, data.next_at)
    if earlier := state.schedule(made.id):
        made = evolve(made, last_input=earlier.last_input)
    else:
        state.schedules += (made,)
    _set_schedule(change, made)


def _schedule_fired(change: Change, state: SessionState, data: events.ScheduleFired) -> None:
    _set_schedule(change, evolve(_schedule(state, data.schedule_id), next_at=data.next_at))


def _schedule_deleted(change: Change, state: SessionState, data: events.ScheduleDeleted) -> None:
    gone = _schedule(state, data.schedule_id)
    state.schedules = tuple([each for each in state.schedules if each is not gone])
    change.clear_timer(f"schedule/{gone.id}")


def _schedule(state: SessionState, id: str) -> Recurring:
    if (found := state.schedule(id)) is None:
        raise LookupError(f"there is no schedule {id!r}")
    return found


def _set_schedule(change: Change, new: Recurring) -> None:
    change.state.schedules = tuple([new if each.id == new.id else each for each in change.state.schedules])
    change.set_timer(f"schedule/{new.id}", new.next_at, sends.Fire(new.id))


FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.PromptAdmitted: _admitted,
    events.PromptDue: _due,
    events.PromptPromoted: _promoted,
    events.PromptCancelled: _cancelled,
    events.ScheduleCreated: _schedule_created,
    events.ScheduleFired: _schedule_fired,
    events.ScheduleDeleted: _schedule_deleted,
}
