"""Many tenants in one process: each has a runtime of its own, for as long as it is in use.

    host (rest_for_one)
      storage    holds the directory's lock, and the gateway's token and address
      tools      MCP servers, which all tenants share
      tenants    a task for each open tenant, which runs that tenant's tree
      gateway

A tenant's task waits for its predecessor to end, takes a slot, opens the runtime, and closes it when told to. Telling
it takes it out of the table in the same breath, so nobody gets hold of a runtime that is closing.
"""

import contextlib
import heapq
import logging
import math
import resource
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import trio
from attrs import evolve

from tercet.actors.mailbox import Mailbox
from tercet.actors.storage import delivery, queries
from tercet.runtime.backend import Load
from tercet.runtime.core import Core
from tercet.runtime.runtime import Runtime, backend_of, open_core
from tercet.runtime.settings import Settings
from tercet.runtime.tenant_stores import next_work, stored_tenants, tenant_directory
from tercet.schema import times
from tercet.schema.errors import InvalidParams, TercetError, Unavailable
from tercet.schema.events import timestamp
from tercet.workspace.connected import ConnectedWorkspaces

DESCRIPTORS_EACH = 9
"""The directory's lock, five of SQLite's and three of LMDB's."""
MAX_OPEN = 2000
MAX_IDLE = 64
IDLE_SECONDS = 60
WAIT_SECONDS = 8
"""For a slot. Most WebSocket clients give a handshake ten."""
CONCURRENT_OPENINGS = 8
CONCURRENT_RECOVERIES = 4
LOOK_SECONDS, HURRIED_LOOK_SECONDS = 1, 0.05
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 300
current_tenant: ContextVar[str | None] = ContextVar("tenant", default=None)
logger = logging.getLogger("tercet.tenants")


class Full(Unavailable):
    """Every slot is taken by a tenant that is in use."""


class Tenant:
    """One opening of a tenant."""

    runtime: Runtime

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_open = False
        self.refusal: Unavailable = Unavailable("the server is stopping: try again later")
        self.users: set[trio.CancelScope] = set()
        self.used_at = trio.current_time()
        self.queueing = trio.CancelScope()
        self.settled, self.dismissed, self.ended = trio.Event(), trio.Event(), trio.Event()


class Hold:
    """Keeps a tenant open. Enter it at once: the block is cancelled if the tenant's runtime crashes."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant, self._scope = tenant, trio.CancelScope()
        tenant.users.add(self._scope)

    @contextlib.contextmanager
    def entered(self) -> Iterator[Runtime]:
        try:
            with self._scope:
                yield self.tenant.runtime
        finally:
            self.release()

    def release(self) -> None:
        self.tenant.users.discard(self._scope)
        self.tenant.used_at = trio.current_time()


class Tenants:
    def __init__(self, host: Runtime, *, max_open: int = MAX_OPEN, idle_seconds: float = IDLE_SECONDS) -> None:
        """Joins the tree of `host`, which was opened with `host_settings`."""
        self._host, self._idle_seconds = host._core, idle_seconds
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The other half is for connections, providers and commands.
        fitting = max_open if limit == resource.RLIM_INFINITY else limit // 2 // DESCRIPTORS_EACH
        self.max_open = max(1, min(max_open, fitting))
        self.max_descriptors = self.max_open * DESCRIPTORS_EACH
        self.openings = self.failures = self.refusals = 0
        self.past_restarts = Counter[str]()
        """Of the actors of tenants that are no longer open."""
        self._current: dict[str, Tenant] = {}
        self._closing: dict[str, Tenant] = {}
        self._workspaces: WeakValueDictionary[str, ConnectedWorkspaces] = WeakValueDictionary()
        self._unfinished: set[str] = set()
        self._alarms: list[tuple[str, str]] = []
        """A heap of the times at which closed tenants have work. `_due` has the one that holds for each."""
        self._due: dict[str, str] = {}
        self._slots, self._opening = trio.Semaphore(self.max_open), trio.Semaphore(CONCURRENT_OPENINGS)
        self._recovering = trio.Semaphore(CONCURRENT_RECOVERIES)
        self._crowded = trio.Event()
        self._nurseries: tuple[trio.Nursery, trio.Nursery] | None = None
        # Each tenant's own tree keeps to the grace period.
        self._host.tree.add("tenants", self._run, capacity=1, grace_seconds=math.inf)

    @property
    def cores(self) -> list[Core]:
        tenants = (*self._current.values(), *self._closing.values())
        return [tenant.runtime._core for tenant in tenants if tenant.is_open]

    def loads(self) -> list[Load]:
        return [backend_of(core.host.sessions).load() for core in self.cores]

    def workspaces(self, name: str) -> ConnectedWorkspaces:
        """A tenant's remote workspaces. They stay connected while it is closed."""
        return self._workspaces.setdefault(name, ConnectedWorkspaces())

    async def hold(self, name: str) -> Hold:
        """Waits until the tenant is ready. Raises `Unavailable`, in words that the tenant may read."""
        await trio.lowlevel.checkpoint()
        if self._nurseries is None:
            raise Unavailable("the server is stopping: try again later")
        if (tenant := self._current.get(name)) is None:
            settings = self._settings_of(name)
            tenant = self._current[name] = Tenant(name)
            self._nurseries[0].start_soon(self._keep, tenant, settings, name=f"tenants/{name}")
        hold = Hold(tenant)
        try:
            await tenant.settled.wait()
            if not tenant.is_open or tenant.dismissed.is_set():
                raise type(tenant.refusal)(str(tenant.refusal))
        except BaseException:
            hold.release()
            raise
        return hold

    async def _run(self, mailbox: Mailbox[Any]) -> None:
        async with trio.open_nursery() as tenants:
            try:
                async with trio.open_nursery() as chores:
                    self._nurseries = tenants, chores
                    chores.start_soon(self._evict)
                    chores.start_soon(self._find_unfinished)
                    await mailbox.wait_stopping()
                    self._nurseries = None
                    chores.cancel_scope.cancel()
            finally:
                self._nurseries = None
                for tenant in list(self._current.values()):
                    self._dismiss(tenant)

    async def _keep(self, tenant: Tenant, settings: Settings) -> None:
        name = tenant.name
        current_tenant.set(name)
        try:
            if await self._take_slot(tenant):
                try:
                    await self._open(tenant, settings)
                finally:
                    self._slots.release()
        except Exception as error:
            self.failures += 1
            what = "has crashed" if tenant.is_open else "cannot be opened"
            is_bug = tenant.is_open or not isinstance(error, TercetError)
            logger.error("The tenant %s %s: %s", name, what, error, exc_info=is_bug)
            # The cause names the server's paths.
            tenant.refusal = Unavailable(f"the tenant {name} {what}: the server's log says why")
            if tenant.is_open:
                self._recover_soon(name, FIRST_RETRY_SECONDS)
        finally:
            for table in (self._current, self._closing):
                if table.get(name) is tenant:
                    del table[name]
            if tenant.is_open:
                self.past_restarts.update({each.name: each.restarts for each in tenant.runtime.statistics().children})
            tenant.is_open = False
            tenant.settled.set()
            tenant.ended.set()

    async def _take_slot(self, tenant: Tenant) -> bool:
        with tenant.queueing:
            if (earlier := self._closing.get(tenant.name)) not in (None, tenant):
                await earlier.ended.wait()
            self._crowded.set()
            with trio.move_on_after(WAIT_SECONDS):
                await self._slots.acquire()
                return True
            self.refusals += 1
            tenant.refusal = Full(
                f"the server has {self.max_open:,} tenants in use, which is its limit: try again later"
            )
        return False

    async def _open(self, tenant: Tenant, settings: Settings) -> None:
        async with contextlib.AsyncExitStack() as stack:
            async with self._opening:
                if tenant.dismissed.is_set() or not tenant.users:
                    self._dismiss(tenant)
                    return
                core = Core(settings, host=self._host, workspaces=self.workspaces(tenant.name))
                tenant.runtime = await stack.enter_async_context(open_core(core))
            self.openings += 1
            tenant.is_open = True
            tenant.settled.set()
            logger.debug("The tenant %s is open", tenant.name)
            try:
                await tenant.dismissed.wait()
            finally:
                # After a crash, clients must lose their connections and redial before they hear that all has ended.
                self._dismiss(tenant)
                for user in tenant.users:
                    user.cancel()
            await core.tree.stop()
            # A write whose caller had gone may have landed after the tenant was found idle.
            if _has_work(core):
                self._recover_soon(tenant.name, 0)
            self._open_at(tenant.name, _next_send(core))
        logger.debug("The tenant %s is closed", tenant.name)

    def _dismiss(self, tenant: Tenant) -> None:
        if self._current.get(tenant.name) is tenant:
            self._closing[tenant.name] = self._current.pop(tenant.name)
        tenant.queueing.cancel()
        tenant.dismissed.set()

    async def _evict(self) -> None:
        while True:
            with trio.move_on_after(HURRIED_LOOK_SECONDS if self._slots.statistics().tasks_waiting else LOOK_SECONDS):
                await self._crowded.wait()
            self._crowded, now = trio.Event(), trio.current_time()
            self._open_those_due()
            unused = [tenant for tenant in self._current.values() if tenant.is_open and not tenant.users]
            idle = []
            for tenant in unused:
                if _has_work(tenant.runtime._core):
                    tenant.used_at = now
                else:
                    idle.append(tenant)
            surplus = max(len(self._current) - self.max_open, len(idle) - MAX_IDLE)
            for position, tenant in enumerate(sorted(idle, key=lambda tenant: tenant.used_at)):
                if position < surplus or now - tenant.used_at >= self._idle_seconds:
                    self._dismiss(tenant)

    async def _find_unfinished(self) -> None:
        data = self._host.settings.data
        try:
            names = await trio.to_thread.run_sync(stored_tenants, data)
        except OSError as error:
            logger.error("Cannot look for unfinished work in %s: %s", error.filename, error.strerror)
            return
        for name in names:
            if (due_at := await trio.to_thread.run_sync(next_work, tenant_directory(data, name))) is not None:
                self._open_at(name, min(due_at, self._due.get(name, due_at)))

    def _open_at(self, name: str, due_at: str | None) -> None:
        if due_at is None:
            self._due.pop(name, None)
        elif self._due.get(name) != due_at:
            self._due[name] = due_at
            heapq.heappush(self._alarms, (due_at, name))
            self._open_those_due()

    def _open_those_due(self) -> None:
        while self._alarms and self._alarms[0][0] <= timestamp():
            due_at, name = heapq.heappop(self._alarms)
            if self._due.get(name) == due_at:
                del self._due[name]
                self._recover_soon(name, 0)

    def _recover_soon(self, name: str, delay_seconds: float) -> None:
        if self._nurseries is not None and name not in self._unfinished:
            self._unfinished.add(name)
            self._nurseries[1].start_soon(self._recover, name, delay_seconds)

    async def _recover(self, name: str, delay_seconds: float) -> None:
        """Opening a tenant is all that it takes: its runtime finds the work, and the work keeps it open."""
        try:
            while True:
                await trio.sleep(delay_seconds)
                try:
                    async with self._recovering:
                        (await self.hold(name)).release()
                    return
                except Full:
                    delay_seconds = 0
                except Unavailable:
                    delay_seconds = min(max(2 * delay_seconds, FIRST_RETRY_SECONDS), MAX_RETRY_SECONDS)
        finally:
            self._unfinished.discard(name)

    def _settings_of(self, name: str) -> Settings:
        settings = self._host.settings
        return evolve(settings, data=tenant_directory(settings.data, name), executes="all", lock_wait_seconds=1)


def host_settings(settings: Settings) -> Settings:
    """For the runtime that tenants hang from. Nobody prompts it, so it executes nothing."""
    if settings.database is not None:
        raise InvalidParams(
            "--tenants keeps a SQLite store for each tenant, and cannot use --database: leave one of them out"
        )
    return evolve(settings, executes="own")


def _next_send(core: Core) -> str | None:
    try:
        return core.services.placement.database.read_nowait(delivery.earliest)
    except Unavailable:
        return times.after(timestamp(), MAX_RETRY_SECONDS)


def _has_work(core: Core) -> bool:
    """A session whose calls are parked has none, and nor has one that this process cannot run."""
    placement = core.services.placement
    if core.sessions.drains or ((due_at := _next_send(core)) is not None and due_at <= timestamp()):
        return True
    try:
        limit = len(placement.unserved) + 1
        running = placement.database.read_nowait(lambda sql: queries.running(sql, ("", ""), limit, None))
    except Unavailable:
        return False
    return any(session_id not in placement.unserved for _, session_id, _ in running)
