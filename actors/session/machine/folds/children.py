"""The fold of a tree of sessions: what a parent sends to its children, and what they report back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve

from tercet.actors.session.machine import budget, offers, sends
from tercet.actors.session.machine.folds.calls import set_call
from tercet.actors.session.machine.state import (
    NO_USAGE,
    Loan,
    OpenCall,
    OpenWait,
    SessionState,
)
from tercet.schema import events
from tercet.schema.values import Outcome

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change


def report(change: Change, outcome: Outcome | None) -> None:
    """A child's first outcome is that of its task. What it spends after that still counts towards its ancestors.

    It gives back its share, except what its own children may still spend.
    """
    state = change.state
    owed, spent = None if state.has_reported else outcome, None if state.unreported == NO_USAGE else state.unreported
    total, lent = state.total_spend, state.lent
    if owed and owed.status != "completed":
        change.offers.append(offers.Dropped(range(state.seq), "untold"))
    if state.parent_id and (owed or spent or (total, lent) != (state.reported_spend, state.reported_loans)):
        charge = total - state.reported_spend
        message = sends.ChildReport(state.id, owed, spent, state.parent_log_id, charge or None, lent or None)
        change.send(state.parent_id, f"child/{state.id}/{state.seq}", message)
        state.has_reported, state.unreported = state.has_reported or owed is not None, NO_USAGE
        state.reported_spend, state.reported_loans = total, lent


def _started(change: Change, state: SessionState, data: events.ChildStarted) -> None:
    call, wait = _awaiting_children(state, data.call_id)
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
        share=data.share,
        setup=state.setup,
    )
    if data.share and (amount := budget.amount_of(data.share)):
        state.loans += (Loan(data.child_id, amount),)
    change.send(data.child_id, sends.FROM_PARENT, sends.StartChild(created, data.text, data.metadata, data.from_user))


def _ended(change: Change, state: SessionState, data: events.ChildEnded) -> None:
    call, wait = _awaiting_children(state, data.call_id)
    if data.child_id not in wait.children:
        raise LookupError(f"{call.id} is not waiting for {data.child_id}")
    others = tuple([id for id in wait.children if id != data.child_id])
    set_call(state, evolve(call, wait=evolve(wait, children=others)))
    _spent(change, state, data)


def _spent(change: Change, state: SessionState, data: events.ChildEnded | events.ChildSpent) -> None:
    state.may_have_offers = True
    if data.spent:
        state.children_usage += data.spent
        if state.parent_log_id:
            state.unreported += data.spent
    if data.charge:
        state.children_spend += data.charge
    # Reports that are delivered together come in any order.
    loans = [
        evolve(loan, amount=budget.least_of(loan.amount, data.holds)) if loan.child_id == data.child_id else loan
        for loan in state.loans
    ]
    state.loans = tuple([loan for loan in loans if loan.amount])
    if state.parent_log_id and not state.at_work:
        report(change, None)


def _awaiting_children(state: SessionState, call_id: str) -> tuple[OpenCall, OpenWait]:
    if (wait := (call := state.call(call_id)).wait) is None or wait.kind != "child":
        raise LookupError(f"{call_id} is not waiting for children")
    return call, wait


FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.ChildStarted: _started,
    events.ChildEnded: _ended,
    events.ChildSpent: _spent,
}
