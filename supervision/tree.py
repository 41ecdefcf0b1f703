"""A runtime's supervision tree.

    tercet (rest_for_one)
      storage    the only writer
      hub        events to subscribers and, with several nodes, from the others
      tools      MCP servers, if there are any (one_for_one)
      commands   background commands, if an agent has built-in tools
      sessions   an actor for each live session (keyed)
      courier    delivers durable sends when they are due
      recovery   wakes sessions that have work and no drain
      gateway    if one is served

The stores belong to no actor, so that they outlive a restart.
"""

import contextlib
import logging
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from tercet.actors.mailbox import Address, Mailbox
from tercet.actors.request import Request
from tercet.actors.session.actor import SessionMessage
from tercet.actors.session.followers import SessionHub
from tercet.actors.session.registry import LiveSessions
from tercet.actors.session.services import Host, Limits, Services
from tercet.actors.session.slots import Lines, StepSlots
from tercet.actors.statistics import Statistics
from tercet.actors.storage.actor import Storage
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import Database
from tercet.actors.storage.placement import Executes, Placement, Solo
from tercet.actors.storage.store import Store
from tercet.agents.location import Locations
from tercet.bridge.loops import current_loop
from tercet.schema.errors import Unavailable
from tercet.schema.owners import OwnerLimits
from tercet.supervision.courier import Look, run_courier
from tercet.supervision.keyed_supervisor import KeyedSupervisor
from tercet.supervision.recovery import Sweep, run_recovery
from tercet.supervision.restarts import RestartPolicy
from tercet.supervision.supervisor import Supervisor
from tercet.tools.tool import ToolSource

if TYPE_CHECKING:
    from tercet.actors.storage.engines.postgres import PostgresDatabase

STORAGE_CAPACITY = 65_536
MAX_LIVE_SESSIONS = 20_000


class SessionActors(KeyedSupervisor[str, SessionMessage]):
    is_free = KeyedSupervisor._is_free

    def __init__(self, sessions: LiveSessions) -> None:
        super().__init__(
            "sessions",
            sessions.run_actor,
            policy=RestartPolicy(max_restarts=5, within_seconds=60),
            grace_seconds=sessions.services.limits.grace_seconds,
            max_children=MAX_LIVE_SESSIONS,
            on_give_up=sessions.abandon,
        )

    @property
    def stopping(self) -> bool:
        return self._stop_requested


class Tree(Supervisor):
    def __init__(
        self,
        database: Database,
        hot: HotPlane,
        locations: Locations,
        counters: Statistics,
        *,
        host: Callable[[], Host],
        limits: Limits,
        lines: Lines,
        executes: Executes,
        sources: Sequence[ToolSource],
        seed: int | None,
        owner_limits: OwnerLimits | None,
    ) -> None:
        super().__init__("tercet", strategy="rest_for_one")
        if database.dialect == "postgres":
            from tercet.supervision.cluster.actor import follow_cluster
            from tercet.supervision.cluster.placement import Clustered

            clustered = Clustered(cast("PostgresDatabase", database), hot, locations, limits.lease_seconds)
            placement: Placement = clustered
            run_hub = partial(follow_cluster, clustered, self.sweep_soon)
        else:
            placement, run_hub = Solo(database, hot), partial(_follow_nobody)
        placement.redact = locations.redactor.event if locations.redactor.function else None
        placement.agent_budgets = {name: agent.budget for name, agent in locations.agents.items()}
        placement.has_agent_budgets, placement.owner_limits = any(placement.agent_budgets.values()), owner_limits
        # Writes go to an address, so the sessions can be built on it before the actor that tells them of commits.
        address: Address[Request[Any]] = self.add(
            "storage", lambda mailbox: self._storage.run(mailbox), capacity=STORAGE_CAPACITY
        )
        store = Store(placement, address)
        slots = StepSlots(limits.max_concurrent_steps, lines)
        jitter = random.Random(seed)
        self.services = Services(store, SessionHub(), locations, host, limits, slots, jitter, placement, current_loop())
        placement.used_so_far = self.services.hub.used_so_far
        self.sessions = LiveSessions(self.services, counters, executes, self._look_soon)
        self.sessions.actors = self.session_actors = SessionActors(self.sessions)
        self._storage = Storage(placement, self.sessions, counters)
        self.add("hub", partial(run_hub, self.sessions))
        if sources:
            self.nest(_supervise_sources(sources))
        if executes != "none" and any(agent.uses_workspace for agent in locations.agents.values()):
            self.add("commands", partial(self.services.background.run, self.sessions.executes, executes == "all"))
        self.nest(self.session_actors)
        self._courier = self.add("courier", partial(run_courier, store, self.sessions.addressed))
        self._recovery = self.add("recovery", partial(run_recovery, self.sessions), capacity=1, grace_seconds=0)

    async def await_sends(self) -> None:
        """Returns once what is due at once has been delivered, if that can be done now."""
        with contextlib.suppress(Unavailable):
            await self._courier.ask(Look())

    def adopt(self, session_ids: Sequence[str]) -> None:
        """Where only callers' own sessions are executed, makes these some of them."""
        self.sessions.adopt(session_ids)
        self._look_soon()
        self.sweep_soon()

    def _look_soon(self) -> None:
        with contextlib.suppress(Unavailable):
            self._courier.tell_nowait(Look())

    def sweep_soon(self) -> None:
        with contextlib.suppress(Unavailable):
            self._recovery.tell_nowait(Sweep())

    def reconsider_unserved(self) -> None:
        """Something that a session lacked may be here now."""
        if unserved := self.services.placement.unserved:
            unserved.clear()
            self.sweep_soon()


async def _follow_nobody(sessions: LiveSessions, mailbox: Mailbox[Any]) -> None:
    sessions.missed()
    await mailbox.wait_stopping()


def _supervise_sources(sources: Sequence[ToolSource]) -> Supervisor:
    async def run(source: ToolSource, mailbox: Mailbox[Any]) -> None:
        try:
            await source.run(mailbox.ready)
        except Unavailable as error:
            logging.getLogger("tercet.tools").warning("%s", error)

    supervisor = Supervisor("tools", policy=RestartPolicy(max_restarts=None, first_delay_seconds=0.2))
    for index, source in enumerate(sources):
        taken = any(other.name == source.name for other in sources[:index])
        supervisor.add(f"{source.name}-{index}" if taken else source.name, partial(run, source), grace_seconds=0)
    return supervisor
