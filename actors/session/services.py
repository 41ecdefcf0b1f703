"""What the sessions of one runtime share."""

import random
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from attrs import Factory, frozen

from tercet.actors.session.followers import SessionHub
from tercet.actors.session.slots import StepSlots
from tercet.actors.storage.placement import Placement
from tercet.actors.storage.store import Store
from tercet.actors.storage.trees import Trees
from tercet.agents.location import Locations
from tercet.bridge.loops import Loop
from tercet.schema.api import Sessions
from tercet.schema.keyed_state import KeyedState

if TYPE_CHECKING:
    from tercet.actors.session.background import Background


@frozen
class Limits:
    max_recoveries: int
    stall_timeout_seconds: float
    grace_seconds: float
    lease_seconds: float
    max_concurrent_steps: int
    max_prompt_bytes: int


@frozen
class Host:
    """What users' code is given of the application. `state` and `sessions` work on the host's loop."""

    deps: object
    state: KeyedState
    sessions: Sessions


@frozen
class Services:
    store: Store
    hub: SessionHub
    locations: Locations
    host: Callable[[], Host]
    limits: Limits
    slots: StepSlots
    jitter: random.Random
    placement: Placement
    loop: Loop
    """The runtime's own."""
    trees: Trees = Factory(lambda self: Trees(self.store), takes_self=True)

    @cached_property
    def background(self) -> "Background":
        """It brings the shell and the sandbox, which only built-in tools use."""
        from tercet.actors.session.background import Background

        return Background(self.store, self.locations.redactor)
