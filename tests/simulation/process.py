"""The simulated process: the real runtime, with a database, wakes and actors that can be made to fail."""

import contextlib
import shutil
from datetime import timedelta
from functools import partial
from unittest import mock

import trio
from attrs import evolve

from simulation.world import CrashPoint, Injected
from support.invariants import STALE_MARK
from tercet import Failure, TercetError
from tercet.actors.session.machine import commands
from tercet.actors.storage.engines.database import DatabaseUnavailable
from tercet.runtime.core import Core
from tercet.runtime.runtime import open_core
from tercet.supervision.restarts import TooManyRestarts
from tercet.supervision.supervisor import Supervisor
from tercet.supervision.tree import Tree

LONGEST_COMMIT_SECONDS = 0.02
LONGEST_OUTAGE_SECONDS = 2


class InjectedFault(Injected, DatabaseUnavailable):
    pass


async def run_host(world, settings, disk):
    """Starts a new process whenever the last one has ended."""
    hot, earlier_hot = settings.data / "hot" / "data.mdb", None
    while True:
        world.process = Process(world, settings, disk)
        await world.process.live()
        last_hot = hot.read_bytes() if hot.exists() else None
        if last_hot and world.strikes("LMDB is damaged"):
            _damage(hot, last_hot, earlier_hot, world.random)
        earlier_hot = last_hot
        if world.strikes("agent is renamed"):
            agent, *others = settings.agents
            renamed = evolve(agent, name="renamed" if agent.name == "default" else "default")
            settings = evolve(settings, agents=(renamed, *others))
        await world.pause(1)


class Process(Core):
    def __init__(self, world, settings, disk):
        self.version = world.draw_version()
        agents = tuple(map(_without_changing_tools, settings.agents)) if self.version == "without" else settings.agents
        super().__init__(evolve(settings, agents=agents, seed=world.random.getrandbits(64)))
        self.world, self.runtime, self.dead = world, None, False
        self._database = FaultyDatabase(self, disk)
        self._scope, self._handover, self._fuses = trio.CancelScope(), trio.Event(), {}

    def build_tree(self, database, hot):
        def add(tree, name, actor, **options):
            return Supervisor.add(tree, name, partial(self._crashable, name, actor), **options)

        with mock.patch.object(Tree, "add", add):
            tree = super().build_tree(database, hot)
        sessions, run_session = tree.sessions, tree.sessions.actors._actor
        sessions.actors._actor = lambda id, mailbox: self._crashable(id, partial(run_session, id), mailbox)
        sessions.wake = partial(self._wake, sessions.wake)
        sessions.committed = partial(self._publish, sessions.committed)
        return tree

    async def open_database(self):
        return self._database

    async def live(self):
        world = self.world
        world.note(f"process starts, with the version {self.version!r}")
        try:
            with self._scope:
                async with trio.open_nursery() as self._nursery:
                    async with open_core(self) as self.runtime:
                        world.started.unpark_all()
                        self._nursery.start_soon(self._strike_at_random)
                        await self._handover.wait()
                    self._nursery.cancel_scope.cancel()
        except* (TooManyRestarts, DatabaseUnavailable, Injected):
            world.note("process gives up")
        self.runtime, self.dead = None, True

    def hand_over(self):
        self._handover.set()

    def crash(self):
        """Storage is cut off first. Otherwise this would be a shutdown, whose last writes land."""
        self.dead = True
        self._scope.cancel()

    async def _crashable(self, name, actor, mailbox):
        async def burn():
            await fuse.wait()
            raise Injected(f"{name} was crashed")

        fuse = self._fuses[name] = trio.Event()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(burn)
                await actor(mailbox)
                nursery.cancel_scope.cancel()
        finally:
            del self._fuses[name]

    def _wake(self, wake, session_id):
        async def wake_later():
            await self.world.pause(3)
            wake(session_id)

        if self.world.strikes("wake is lost"):
            return
        delayed = self.world.strikes("wake is delayed")
        if delayed or self.world.strikes("wake is repeated"):
            self._nursery.start_soon(wake_later)
        if not delayed:
            wake(session_id)

    def _publish(self, committed, change, records):
        if self.world.strikes("storage crashes while publishing"):
            raise Injected("storage was crashed")
        committed(change, records)

    async def _strike_at_random(self):
        world = self.world
        rates = {fault: rate for fault, rate in world.timed_faults.items() if fault in world.faults}
        while rates:
            await self._await_next_fault(sum(rates.values()) * world.intensity)
            if world.calm:
                return
            [fault] = world.random.choices(list(rates), list(rates.values()))
            world.strike(fault)
            await self._strike(fault)

    async def _await_next_fault(self, rate):
        await trio.sleep(self.world.random.expovariate(rate))
        await self.world.await_moment(0.5)

    async def _strike(self, fault):
        world = self.world
        working = sorted(self.sessions.drains)
        match fault.split():
            case ["crash"]:
                self.crash()
            case ["host", "cancels"]:
                self._scope.cancel()
            case ["handover"]:
                self.hand_over()
            case ["outage"]:
                self._database.out_until = trio.current_time() + world.random.uniform(0, LONGEST_OUTAGE_SECONDS)
            case ["clock", "jumps"]:
                world.clock += timedelta(seconds=world.random.uniform(*world.random.choice(((-8, 8), (0, 200)))))
            case ["stale", "write"] if working:
                await self._write_under_past_epoch(world.random.choice(working))
            case [name, "actor", "crashes"]:
                name = world.random.choice(working) if name == "session" and working else name
                if name in self._fuses:
                    self._fuses[name].set()

    async def _write_under_past_epoch(self, session_id):
        """Plays a drain that was replaced and does not know it."""
        store, report = self.services.store, commands.CannotStart(Failure(STALE_MARK, "This must be refused"))
        with contextlib.suppress(TercetError):
            past = (await store.head(session_id)).claim.epoch - 1
            await store.write(commands.Execute(session_id, store.placement.node, past, 1, report, None, True))


class FaultyDatabase:
    dialect = "sqlite"

    def __init__(self, process, disk):
        self._process, self._world, self._disk = process, process.world, disk
        self.out_until = 0

    async def transaction(self, work):
        world = self._world
        await world.pause(LONGEST_COMMIT_SECONDS)
        world.commits += 1
        self._maybe_crash("before")
        if trio.current_time() < self.out_until or world.strikes("commit fails"):
            raise DatabaseUnavailable("the commit failed")
        result = await self._commit(work)
        self._maybe_crash("after")
        # Readers see a commit before the storage actor hears of it.
        await world.pause(LONGEST_COMMIT_SECONDS)
        if self._process.dead or world.strikes("commit succeeds without saying so"):
            raise DatabaseUnavailable("the commit's answer was lost")
        return result

    def read_nowait(self, work):
        if self._world.strikes("read fails"):
            raise InjectedFault("the read failed")
        return self._disk.read_nowait(work)

    async def read(self, work):
        return self.read_nowait(work)

    async def scan(self, work):
        await self._world.pause(LONGEST_COMMIT_SECONDS)
        return self.read_nowait(work)

    async def scrub(self):
        pass

    async def aclose(self):
        pass

    async def _commit(self, work):
        result = self._disk.transaction_nowait(work)
        self._disk.trace_new_events(self._world)
        self._world.stir()
        return result

    def _maybe_crash(self, side):
        world, fault = self._world, f"crash {side} a commit"
        if world.crash_point == CrashPoint(world.commits, side):
            world.strike(fault)
            self._process.crash()
        elif not self._process.dead and world.strikes(fault):
            self._process.crash()
        if self._process.dead:
            raise InjectedFault("the process is dead")


def _without_changing_tools(agent):
    def is_kept(name):
        return "changing" not in name

    permissions = {name: rule for name, rule in agent.permissions.items() if is_kept(name)}
    return evolve(agent, tools=[tool for tool in agent.tools if is_kept(tool.name)], permissions=permissions)


def _damage(file, contents, earlier, random):
    at = random.random()
    middle = int(at * len(contents))
    match random.choice(("delete", "truncate", "overwrite", "turn back")):
        case "delete":
            shutil.rmtree(file.parent)
        case "truncate":
            file.write_bytes(contents[:middle])
        case "overwrite":
            file.write_bytes(contents[:middle] + b"\xa5" * 4096 + contents[middle + 4096 :])
        case "turn back":
            file.write_bytes(earlier or b"")
