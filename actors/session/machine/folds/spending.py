"""The fold of what requests use. Every step and every request for a summary starts and ends here."""

from decimal import Decimal

from tercet.actors.session.machine.state import SessionState
from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, Reservation


def start(state: SessionState, reserved: Reservation | None) -> None:
    state.requests += 1
    state.reserved = reserved


def end(state: SessionState, usage: Usage | None, cost: Decimal | None) -> Decimal | None:
    """Returns the cost that it charged."""
    if usage:
        state.usage += usage
        if state.parent_log_id:
            state.unreported += usage
    elif state.reserved:
        state.unknown_tokens += state.reserved.tokens
        cost = state.reserved.cost or None
    state.reserved = None
    if cost:
        state.cost = EXACT.add(state.cost, cost)
    return cost
