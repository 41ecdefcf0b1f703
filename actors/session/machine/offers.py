"""A repeat meets the record. A call whose effect may stand, while the model has cause to ask again, offers its key.

The first identical call in the session's tree takes the offer: it gets the key and, if it is durable, the steps.

| Cause | The call |
|---|---|
| `unknown` | may or may not have had its effect |
| `unfinished` | is durable, and was cut short |
| `reverted` | has left the history |
| `untold` | succeeded in a child that ended with no answer. That child knows of it, and no other session does |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from attrs import frozen

from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.schema import events, times
from tercet.schema.calls import fingerprint
from tercet.schema.json import JsonObject

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change

Cause: TypeAlias = Literal["unknown", "unfinished", "reverted", "untold"]

LOST = (
    "Not run: this repeats an earlier call, and another repeat of that has started meanwhile. "
    "Call it again only if it is to happen once more"
)
STILL_OPEN = "Not run: an earlier call with these arguments is still at work. Call it again once that has ended"
SECONDS = 7 * 86_400
REVERTED_SECONDS = 86_400
"""Shorter, since that call did succeed: the same one on another day is meant to happen again."""


@frozen
class Offer:
    fingerprint: str
    key: str
    place: events.CallPlace
    cause: Cause
    until: str
    steps: events.CallPlace | None = None
    """The call whose journal the repeat takes over. That call has ended."""
    is_open: bool = False
    """The call is still at work, in a child of the session that was reverted. It may yet undo what it has done."""


@frozen
class Spent:
    key: str


@frozen
class Dropped:
    """The calls in this stretch of the log, and those of its children, are to be offered if their effects may stand."""

    seqs: range
    cause: Cause


Finder: TypeAlias = Callable[[str, Sequence[str]], Sequence[Offer]]
"""Gives a tree's offers that have one of some fingerprints, oldest first."""


def find(
    change: Change, name: str, arguments: JsonObject, without_defaults: str | None, instead_of: OpenCall | None = None
) -> Offer | None:
    """The offer that such a call would take."""
    state = change.state
    wanted = [fingerprint(name, arguments), *filter(None, [without_defaults])]
    taken = {call.idempotency_key for call in state.calls if call is not instead_of}
    for offer in change.known.find_offers(state.tree, wanted):
        is_known_here = offer.cause == "untold" and offer.place.session_id == state.id
        if offer.until > change.now and offer.key not in taken and not is_known_here:
            return offer
    return None


def why_not_to_start(change: Change, repeat: OpenCall) -> str | None:
    """Another call may have taken its offer while it waited, and the call that it repeats may not have ended."""
    for offer in change.known.find_offers(change.state.tree, _fingerprints(change.state, repeat)):
        if (offer.key, offer.place.call_id) == (repeat.idempotency_key, repeat.repeats):
            return STILL_OPEN if offer.is_open else None
    return LOST


def of_failed(state: SessionState, call: OpenCall, end: events.ToolFailed, now: str) -> list[Offer]:
    """The model may repeat what it asked for, or what it was told had run."""
    place = events.CallPlace(state.id, call.id, state.message_seq)
    cause: Cause = "unfinished" if end.left else "unknown"
    until = end.key_offered_until or times.after(now, SECONDS)
    return [Offer(each, call.idempotency_key, place, cause, until) for each in _fingerprints(state, call)]


def _fingerprints(state: SessionState, call: OpenCall) -> list[str]:
    part = state.part(call.id)
    return sorted(
        {*call.fingerprints, *(fingerprint(part.name, each) for each in (part.arguments, state.arguments(call)))}
    )
