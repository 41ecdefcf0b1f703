"""Composes a runtime: opens the stores, and builds the supervision tree over them.

    tercet (rest_for_one)
      storage    the only writer
      hub        events to subscribers and, with several nodes, from the others
      tools      MCP servers, if there are any (one_for_one)
      sessions   an actor for each live session (keyed)
      recovery   wakes sessions that have work and no drain
      gateway    if one is served

The stores and the directory lock belong to no actor, so that they outlive a restart.
"""

import contextlib
import logging
import os
import random
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import trio

from tercet.actors.hub import Hub
from tercet.actors.mailbox import Mailbox
from tercet.actors.session.services import Services
from tercet.actors.statistics import Statistics
from tercet.actors.storage import migrations
from tercet.actors.storage.actor import Storage
from tercet.actors.storage.cache.copies import Copies
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import Database
from tercet.actors.storage.engines.host import HostDatabase
from tercet.actors.storage.engines.sqlite import FILE_NAME, SqliteDatabase
from tercet.actors.storage.leases.lock import own_directory
from tercet.actors.storage.store import Store
from tercet.agents.location import Locations
from tercet.models.resolver import Models
from tercet.runtime.settings import Settings
from tercet.runtime.state import State
from tercet.runtime.tenant_stores import TenantDatabase
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.supervision.cluster.actor import Cluster
from tercet.supervision.recovery import Sweep, run_recovery
from tercet.supervision.restarts import RestartPolicy
from tercet.supervision.sessions import Directory
from tercet.supervision.supervisor import Supervisor
from tercet.tools.tool import ToolSource
from tercet.workspace.lines import Lines
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.remote import RemoteWorkspace
from tercet.workspace.workspace import UnavailableWorkspace, Workspace

if TYPE_CHECKING:
    from tercet.actors.storage.engines.postgres import PostgresDatabase

STORAGE_CAPACITY = 65_536


class Core:
    """The parts of a runtime, for Tercet's own use."""

    def __init__(self, settings: Settings, *, host: "Core | None" = None, lines: Lines | None = None) -> None:
        """Checks all that can be checked before anything is stored.

        A tenant uses its `host`'s secrets, counters, connections to providers and MCP servers.
        """
        self.settings, self._is_tenant = settings, host is not None
        self.lines = Lines() if lines is None else lines
        self.secrets: set[str] = host.secrets if host else set()
        """Values that are kept out of commands' environments."""
        if isinstance(settings.database, str):
            self.secrets.add(settings.database)
        self.statistics: Statistics = host.statistics if host else Statistics()
        self.hub = Hub()
        self.tree = Supervisor("tercet", strategy="rest_for_one")
        self.directory = Directory(self.hub, self.statistics, settings.executes, settings.grace_seconds)
        self.default_directory: str = (
            host.default_directory if host else resolve_directory(os.fspath(settings.directory or "."), Path.cwd())
        )
        self._models: Models = (
            host._models
            if host
            else Models(base_url=settings.base_url, context_window=settings.context_window, aliases=settings.models)
        )
        self.locations = Locations(settings.agents, self._models, settings.model, self._open_workspace)
        for agent in settings.agents:
            self.locations.model(agent, None)

    @property
    def services(self) -> Services:
        return self.directory.services

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Takes the data directory and opens its stores. Call `run` inside."""
        settings = self.settings
        async with own_directory(settings.data, settings.lock_wait_seconds):
            database = await self.open_database()
            hot = HotPlane(settings.data / "hot")
            try:
                self._build(database, hot)
                with trio.CancelScope(shield=True):
                    name = "the database" if settings.database else str(settings.data / FILE_NAME)
                    await migrations.migrate(database, name, creates=settings.creates)
                yield
            finally:
                self.services.store.closed = True
                self.hub.close()
                with trio.CancelScope(shield=True):
                    hot.close()
                    await database.aclose()
                    self.locations.close()
                    if not self._is_tenant:
                        await self._models.aclose()

    async def run(self, *, task_status: trio.TaskStatus[None]) -> None:
        await self.tree.run(task_status=task_status)
        # The stores may stay open for the host's block, but nothing that it waits for can happen any more.
        self.hub.close()

    async def open_database(self) -> Database:
        settings = self.settings
        if settings.database is None:
            return await (TenantDatabase if self._is_tenant else SqliteDatabase).open(settings.data)
        if not isinstance(settings.database, str):
            return HostDatabase(settings.database)
        try:
            from tercet.actors.storage.engines.postgres import PostgresDatabase
        except ImportError:
            raise Unavailable("a database URL needs psycopg: install Tercet with its `postgres` extra") from None
        return await PostgresDatabase.open(settings.database, settings.lease_seconds)

    def _build(self, database: Database, hot: HotPlane) -> None:
        settings, directory, tree = self.settings, self.directory, self.tree
        node, shared = f"node-{secrets.token_hex(6)}", database.dialect == "postgres"
        copies = Copies(database, hot)
        storage = Storage(
            database, copies, directory, self.statistics, node if shared else None, settings.lease_seconds
        )
        store = Store(database, copies, tree.add("storage", storage.run, capacity=STORAGE_CAPACITY))
        directory.services = Services(
            store=store,
            hub=self.hub,
            locations=self.locations,
            state=State(store, settings.max_json_depth),
            node=node,
            max_recoveries=settings.max_recoveries,
            stall_timeout_seconds=settings.stall_timeout_seconds,
            jitter=random.Random(settings.seed),
            may_claim=not shared,
        )
        if settings.tracer_provider is not None:
            from tercet.agents.tracing import Tracing

            directory.services.tracing = Tracing(settings.tracer_provider)
        if shared:
            tree.add("hub", Cluster(cast("PostgresDatabase", database), directory, self.sweep_soon).run)
            self.lines.on_connected = self._reconsider_unserved
        else:
            tree.add("hub", self._run_hub)
        given = [each for agent in settings.agents for each in agent.tools if isinstance(each, ToolSource)]
        if given and settings.executes != "none" and not self._is_tenant:
            tree.nest(_supervise_sources(list({id(source): source for source in given}.values())))
        tree.nest(directory.actors)
        self._recovery = tree.add("recovery", partial(run_recovery, directory), capacity=1, grace_seconds=0)

    def sweep_soon(self) -> None:
        with contextlib.suppress(Unavailable):
            self._recovery.tell_nowait(Sweep())

    def _reconsider_unserved(self) -> None:
        self.services.unserved.clear()
        self.sweep_soon()

    async def _run_hub(self, mailbox: Mailbox[Any]) -> None:
        self.directory.missed()
        await mailbox.wait_stopping()

    def _open_workspace(self, directory: str, name: str | None) -> Workspace:
        if name is not None:
            return RemoteWorkspace(directory, name, self.lines)
        if not self.settings.local_workspace:
            return UnavailableWorkspace(
                directory, "this server has no local workspace: use a remote one, or turn it on"
            )
        hidden = [model.api_key_env for model in self.settings.models.values() if model.api_key_env]
        if isinstance(self.settings.database, str):
            hidden.append("PGPASSWORD")
        return LocalWorkspace(directory, secrets=lambda: self.secrets, hidden_variables=hidden)


def resolve_directory(path: str, base: Path | str) -> str:
    """The absolute form of a directory that must exist."""
    try:
        resolved = Path(base, os.path.expanduser(path)).resolve()
        resolved.as_posix().encode()
        if resolved.is_dir():
            return resolved.as_posix()
    except (OSError, ValueError, RuntimeError):
        pass
    raise InvalidParams(f"directory {path!r:.200} is not a directory that exists: create it, or choose another")


def _supervise_sources(sources: list[ToolSource]) -> Supervisor:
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
