"""Spreads work over the nodes that share a database.

A session runs where it was prompted, so that its caller gets live text. A node that is much the busier, is stopping or
cannot run the session offers it to another. An offer is only a hint: every node's sweep finds what nobody took.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import trio
from attrs import frozen

from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.leases import lease
from tercet.schema.errors import Unavailable
from tercet.supervision.sessions import Directory

UNSHARED_DRAINS = 8
TOLERATED_RATIO = 1.25


@frozen
class _Offer(Operation[None]):
    node: str
    by_taker: Mapping[str, Sequence[str]]

    def run(self, batch: Batch) -> None:
        for taker, session_ids in self.by_taker.items():
            lease.offer(batch.sql, self.node, taker, session_ids)


class Peers:
    def __init__(self, directory: Directory) -> None:
        self._directory, self._services = directory, directory.services
        self._reports: dict[str, lease.Report] = {}
        self._loads: dict[str, int] = {}
        """The drains of each other node that takes work, counting those offered to it since it last reported."""
        self._offers: defaultdict[str, list[str]] = defaultdict(list)
        self._offered = trio.Event()

    def pass_on(self, state: SessionState) -> bool:
        """Offers a session that has work and no owner to another node, unless this one should run it."""
        if not self._loads or self._directory.mode == "own" or (taker := self._choose_taker(state)) is None:
            return False
        if taker in self._loads:
            self._loads[taker] += 1
        self._offers[taker].append(state.id)
        self._offered.set()
        return True

    def take(self, taker: str, session_ids: list[str]) -> None:
        """Acts on another node's offer."""
        if self._directory.mode == "all" and taker in (self._services.node, lease.ANYONE):
            for session_id in session_ids:
                self._directory.wake(session_id)

    async def weigh(self) -> None:
        reports = await self._services.store.read(lease.live_nodes)
        self._loads = {
            node: self._loads[node] if report == self._reports.get(node) else report.drains
            for node, report in reports.items()
            if node != self._services.node and report.drains != lease.TAKES_NO_WORK
        }
        self._reports = reports

    async def send_offers(self) -> None:
        while True:
            await self._offered.wait()
            offers, self._offers, self._offered = self._offers, defaultdict(list), trio.Event()
            with contextlib.suppress(Unavailable):
                await self._services.store.write(_Offer(self._services.node, offers))

    def _choose_taker(self, state: SessionState) -> str | None:
        directory, services = self._directory, self._services
        # Among equals each node picks another one, or they would all pile on the same.
        lightest = min(self._loads, key=lambda node: (self._loads[node], hash(node)))
        if directory.stopping or directory.mode == "none" or not services.may_claim:
            return lightest
        if state.id in services.unserved or not self._has_agent(state):
            return lease.ANYONE
        is_busier = directory.actors.working > max(UNSHARED_DRAINS, self._loads[lightest] * TOLERATED_RATIO)
        return lightest if is_busier and state.id not in services.drains else None

    def _has_agent(self, state: SessionState) -> bool:
        return self._services.locations.get(state.directory, state.workspace).agent(state.agent) is not None
