"""One node's way to the simulated server. It stands in for `PostgresDatabase`, and can be made to fail."""

import math

import trio

from simulation.cluster.server import Locked
from simulation.process import FaultyDatabase, InjectedFault
from tercet.schema.events import timestamp

LONGEST_READ_SECONDS = 0.01
LONGEST_SLOW_READ_SECONDS = 0.6
LONGEST_DELAY_SECONDS = 3
LOCK_RETRY_SECONDS = 0.05
SAFE_SHARE_OF_LEASE = 0.9


class Connection(FaultyDatabase):
    def __init__(self, node, server):
        super().__init__(node, server)
        self._renewed_at = math.inf

    @property
    def is_connected(self):
        return trio.current_time() >= self.out_until

    def now(self):
        """The database's clock."""
        return timestamp(self._world.database_now())

    async def transaction(self, work):
        def watched(sql):
            nonlocal renews
            result, renews = work(sql), sql.renews_lease
            return result

        began_at, renews = trio.current_time(), False
        result = await super().transaction(watched)
        if renews:
            self.note_any_lapse()
            self._renewed_at = began_at
        return result

    transaction_aside = transaction

    def has_lapsed(self):
        # A node stops at that very moment, which a subtraction may round either way.
        return round(trio.current_time() - self._renewed_at, 9) >= SAFE_SHARE_OF_LEASE * self._world.lease_seconds

    def note_any_lapse(self):
        """A node that has gone too long without a renewal may have lost its work, as in a crash."""
        world = self._world
        if self.has_lapsed():
            world.note("its lease had lapsed")
            world.tallies["lapsed leases"] += 1
            world.ledger.crashes += 1

    def read_nowait(self, work):
        if not self.is_connected:
            raise InjectedFault("the database is out of reach")
        return super().read_nowait(work)

    async def read(self, work):
        """Other nodes may commit between a read and its answer."""
        world, result = self._world, self.read_nowait(work)
        if world.strikes("read is slow"):
            await trio.sleep(world.random.uniform(0, LONGEST_SLOW_READ_SECONDS))
        elif world.chance(0.2):
            await world.pause(LONGEST_READ_SECONDS)
        return result

    async def listen(self, channel, deliver):
        world = self._world

        async def deliver_late(hint):
            await trio.sleep(world.random.uniform(0, LONGEST_DELAY_SECONDS))
            deliver(hint)

        with self._disk.listening(channel) as hints:
            async with trio.open_nursery() as nursery:
                async for hint in hints:
                    if not self.is_connected or world.strikes("notification is lost"):
                        continue
                    is_late = world.strikes("notification is late")
                    if is_late or world.strikes("notification is doubled"):
                        nursery.start_soon(deliver_late, hint)
                    if not is_late:
                        deliver(hint)

    async def evict_stalled(self):
        """The simulated server ends every stalled transaction by itself."""

    async def _commit(self, work):
        node, world, server = self._process, self._world, self._disk
        gives_up_at = trio.current_time() + 0.7 * world.lease_seconds
        while True:
            try:
                if node.sessions.drains and world.strikes("node pauses inside a transaction"):
                    with server.holding_locks(work, world.lease_seconds / 3):
                        await node.pause(world.random.uniform(0, 2.5) * world.lease_seconds)
                if not node.dead and self.is_connected:
                    return server.commit(node.name, work)
            except Locked:
                world.tallies["tries at a locked row"] += 1
                if trio.current_time() < gives_up_at:
                    await trio.sleep(LOCK_RETRY_SECONDS)
                    continue
            raise InjectedFault("the transaction was ended")
