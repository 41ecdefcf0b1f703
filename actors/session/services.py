"""What the sessions of one runtime share."""

import random
from typing import TYPE_CHECKING

from attrs import define, field

from tercet.actors.hub import Hub
from tercet.actors.storage.store import Store
from tercet.agents.location import Locations
from tercet.schema.keyed_state import KeyedState

if TYPE_CHECKING:
    from tercet.actors.session.drain import Drain
    from tercet.agents.tracing import Tracing


@define(kw_only=True)
class Services:
    store: Store
    hub: Hub
    locations: Locations
    state: KeyedState
    node: str
    """This runtime's name, as the owner of claims."""
    max_recoveries: int
    stall_timeout_seconds: float
    jitter: random.Random
    tracing: "Tracing | None" = None
    may_claim: bool = True
    """False while this node's lease is in doubt."""
    drains: "dict[str, Drain]" = field(factory=dict)
    """The drains under way, by session."""
    unserved: dict[str, float] = field(factory=dict)
    """Sessions that this process cannot execute, and when that was last found."""
