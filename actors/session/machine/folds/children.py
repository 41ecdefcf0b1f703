"""The fold of a tree of sessions: what a parent sends to its children, and what they report back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve

from tercet.actors.session.machine import offers, sends
from tercet.actors.session.machine.folds.calls import call_in, count_children, set_call
from tercet.actors.session.machine.state import (
    NO_USAGE,
    BackgroundCall,
    OpenCall,
    OpenWait,
    SessionState,
)
from tercet.schema import events
from tercet.schema.calls import fingerprint
from tercet.schema.values import Outcome

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change


def report(change: Change, outcome: Outcome | None) -> None:
    """A child's first outcome is that of its task. What it spends after that still counts towards its ancestors."""
    state = change.state
    owed, spent = None if state.has_reported else outcome, None if state.unreported == NO_USAGE else state.unreported
    total = state.total_spend
    if owed and owed.status != "completed":
        change.extras.offers.append(offers.Dropped(range(state.seq), "untold"))
    if state.parent_id and (owed or spent or total != state.reported_spend):
        charge = total - state.reported_spend
        message = sends.ChildReport(state.id, owed, spent, state.parent_log_id, charge or None)
        change.send(state.parent_id, f"child/{state.id}/{state.seq}", message)
        state.has_reported, state.unreported = state.has_reported or owed is not None, NO_USAGE
        state.reported_spend = total


def _started(change: Change, state: SessionState, data: events.ChildStarted) -> None:
    if data.background:
        call = call_in(state, data.call_id, "running")
        state.background += (BackgroundCall(call.id, data.child_id, data.tool or "", sameness(state, call)),)
        count_children(state, running=1)
    else:
        call, wait = _awaiting_children(state, data.call_id)
        if wait.is_counted:
            count_children(state, queued=-min(wait.queued, 1), running=1)
        if wait.queued:
            wait = evolve(wait, queued=wait.queued - 1, queued_seq=wait.queued_seq + 1)
        set_call(state, evolve(call, has_acted=True, wait=evolve(wait, children=(*wait.children, data.child_id))))
    created = events.Created(
        data.agent,
        data.model,
        state.directory,
        data.model_pinned,
        workspace=state.workspace,
        owner=state.owned_by,
        metadata=state.metadata,
        parent_id=state.id,
        parent_log_id=state.log_id,
        root_log_id=state.tree,
        depth=state.depth + 1,
        setup=state.setup,
        retries=data.retries,
    )
    task = (data.text, data.metadata, data.from_user, data.tool, data.arguments)
    start = sends.StartChild(created, *task, prompt_seq=state.metadata_seq if data.background else 0)
    change.extras.sends[data.child_id, sends.FROM_PARENT] = sends.Send(sends.SOON, start)


def sameness(state: SessionState, call: OpenCall) -> str:
    """What identical calls have in common."""
    return call.fingerprints[0] if call.fingerprints else fingerprint(state.part(call.id).name, state.arguments(call))


def _queued(change: Change, state: SessionState, data: events.ChildQueued) -> None:
    call, wait = _awaiting_children(state, data.call_id)
    first_seq = wait.queued_seq or state.seq
    if first_seq + wait.queued != state.seq or not (wait.children and wait.is_counted):
        raise LookupError("queued children must follow those that have started, with nothing between them")
    set_call(state, evolve(call, wait=evolve(wait, queued=wait.queued + 1, queued_seq=first_seq)))
    count_children(state, queued=1)


def _ended(change: Change, state: SessionState, data: events.ChildEnded) -> None:
    if is_counted := any(each.child_id == data.child_id for each in state.background):
        state.background = tuple([each for each in state.background if each.child_id != data.child_id])
    else:
        call, wait = _awaiting_children(state, data.call_id)
        if data.child_id not in wait.children:
            raise LookupError(f"{call.id} is not waiting for {data.child_id}")
        at, is_counted = wait.children.index(data.child_id), wait.is_counted
        set_call(state, evolve(call, wait=evolve(wait, children=wait.children[:at] + wait.children[at + 1 :])))
    if is_counted:
        is_completed = data.outcome.status == "completed"
        count_children(state, running=-1, completed=int(is_completed), failed=int(not is_completed))
    _spent(change, state, data)


def _spent(change: Change, state: SessionState, data: events.ChildEnded | events.ChildSpent) -> None:
    state.may_have_offers = True
    if data.spent:
        state.children_usage += data.spent
        if state.parent_log_id:
            state.unreported += data.spent
    if data.charge:
        state.children_spend += data.charge
    if state.parent_log_id and not state.at_work:
        report(change, None)


def _awaiting_children(state: SessionState, call_id: str) -> tuple[OpenCall, OpenWait]:
    if (wait := (call := state.call(call_id)).wait) is None or wait.kind != "child":
        raise LookupError(f"{call_id} is not waiting for children")
    return call, wait


FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.ChildStarted: _started,
    events.ChildQueued: _queued,
    events.ChildEnded: _ended,
    events.ChildSpent: _spent,
}
