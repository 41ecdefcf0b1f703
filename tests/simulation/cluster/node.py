"""A simulated node: the simulated process with the clustered placement, a clock of its own, and a cluster's faults."""

import itertools
import zlib
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import trio
from attrs import evolve

from simulation.cluster.connection import Connection
from simulation.cluster.freezer import frozen
from simulation.process import Process
from tercet.supervision.cluster import actor, peers, placement

SHARE_OF_FAULTS_WHEN_IDLE = 0.1


async def run_nodes(world, settings, server):
    """Each machine starts a new process some time after its last one has ended."""

    async def run_machine(index):
        own = evolve(settings, data=settings.data / str(index), lease_seconds=world.lease_seconds)
        for life in itertools.count(1):
            world.process = world.nodes[index] = Node(world, own, server, f"{'abc'[index]}{life}")
            await world.process.live()
            await world.pause(world.random.choice((1, 2 * world.lease_seconds)))

    world.database_skew_seconds = world.draw_skew() if world.strikes("clock is skewed") else 0
    with _tuned(world):
        async with trio.open_nursery() as nursery:
            for index in range(len(world.nodes)):
                nursery.start_soon(run_machine, index)


@contextmanager
def _tuned(world):
    """Polling takes most of a run's time, so most runs poll less often than real nodes do, and lean more on hints."""
    slowness = world.random.choice((1, 4, 4, 4))
    with (
        mock.patch.object(actor, "POLL_SECONDS", actor.POLL_SECONDS * slowness),
        mock.patch.object(placement.Clustered, "sweep_seconds", placement.Clustered.sweep_seconds * slowness),
        # No load here is large enough to be shared otherwise.
        mock.patch.object(placement, "UNSHARED_DRAINS", world.random.choice((0, placement.UNSHARED_DRAINS))),
        # Python's hash of a text differs from one process to the next.
        mock.patch.object(peers, "hash", lambda name: zlib.crc32(name.encode()), create=True),
    ):
        yield


class Node(Process):
    def __init__(self, world, settings, server, name):
        super().__init__(world, settings, server)
        self.name, self.is_paused = f"node-{name}", False
        self.skew_seconds = world.draw_skew() if world.strikes("clock is skewed") else 0
        self._database, self._short_name = Connection(self, server), name

    @property
    def is_connected(self):
        return self._database.is_connected

    def build_tree(self, database, hot):
        """The dialect chooses the placement here. Afterwards it chooses the SQL of search, which must be SQLite's."""
        names = SimpleNamespace(token_hex=lambda _: self._short_name)
        with (
            mock.patch.object(database, "dialect", "postgres"),
            mock.patch("tercet.actors.storage.placement.secrets", names),
        ):
            return super().build_tree(database, hot)

    async def live(self):
        try:
            await super().live()
        finally:  # The run may end before a node that was cut off has renewed.
            self._database.note_any_lapse()

    def has_lapsed(self):
        return self._database.has_lapsed()

    async def pause(self, seconds):
        """Called by one of the node's own tasks, which stops with the rest."""

        async def hold():
            with frozen(self):
                await trio.sleep(seconds)
            self.is_paused = False
            self.world.note(f"{self.name} goes on")
            self.world.started.unpark_all()
            over.set()

        if not self.is_paused:
            self.is_paused, over = True, trio.Event()
            trio.lowlevel.spawn_system_task(hold)
            await over.wait()

    async def _await_next_fault(self, rate):
        """Most faults are kept for a node that is at work."""
        while True:
            await super()._await_next_fault(rate)
            if self.sessions.drains or self.world.calm or self.world.chance(SHARE_OF_FAULTS_WHEN_IDLE):
                return

    async def _strike(self, fault):
        world, lease_seconds = self.world, self.world.lease_seconds
        match fault:
            case "node pauses briefly":
                await self.pause(world.random.uniform(0, 0.9) * lease_seconds)
            case "node pauses past its lease":
                await self.pause(world.random.uniform(1, 2.5) * lease_seconds)
            case "node is cut off":
                self._database.out_until = trio.current_time() + world.random.uniform(0, 2) * lease_seconds
            case "node's clock jumps":
                self.skew_seconds = world.draw_skew()
            case "database's clock jumps":
                world.database_skew_seconds = world.draw_skew()
            case _:
                await super()._strike(fault)
