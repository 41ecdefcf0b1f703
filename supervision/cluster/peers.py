"""The other nodes' loads, and the sessions offered to them. An offer is a hint: a sweep finds what nobody took."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import trio
from attrs import frozen

from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.leases import lease
from tercet.actors.storage.store import Store
from tercet.schema.errors import Unavailable


@frozen
class _Offer(Operation[None]):
    node: str
    by_taker: Mapping[str, Sequence[str]]

    def run(self, batch: Batch) -> None:
        for taker, session_ids in self.by_taker.items():
            lease.offer(batch.sql, self.node, taker, session_ids)


class Peers:
    def __init__(self, node: str) -> None:
        self.loads: dict[str, int] = {}
        """The drains of each other node that takes work, counting those offered to it since it last reported."""
        self._node = node
        self._last_read: dict[str, lease.NodeLoad] = {}
        self._offers: defaultdict[str, list[str]] = defaultdict(list)
        self._offered = trio.Event()

    def lightest(self) -> str | None:
        # Among equals each node picks another one, or they would all pile on the same.
        return min(self.loads, key=lambda node: (self.loads[node], hash(node)), default=None)

    def offer(self, taker: str, session_id: str) -> None:
        if taker in self.loads:
            self.loads[taker] += 1
        self._offers[taker].append(session_id)
        self._offered.set()

    async def weigh(self, store: Store) -> None:
        read = await store.read(lease.live_nodes)
        self.loads = {
            node: self.loads[node] if load == self._last_read.get(node) else load.drains
            for node, load in read.items()
            if node != self._node and load.drains != lease.TAKES_NO_WORK
        }
        self._last_read = read

    async def send_offers(self, store: Store) -> None:
        while True:
            await self._offered.wait()
            offers, self._offers, self._offered = self._offers, defaultdict(list), trio.Event()
            with contextlib.suppress(Unavailable):
                await store.write(_Offer(self._node, offers))
