"""Composes a runtime: checks its settings, opens its stores, and builds the supervision tree over them."""

import copy
import functools
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import attrs
import trio

from tercet.actors.session.machine.commands import Lack
from tercet.actors.session.registry import LiveSessions
from tercet.actors.session.services import Host, Limits, Services
from tercet.actors.session.slots import Lines
from tercet.actors.statistics import Statistics
from tercet.actors.storage import migrations
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import Database
from tercet.actors.storage.engines.host import HostDatabase
from tercet.actors.storage.engines.sqlite import FILE_NAME, SqliteDatabase
from tercet.actors.storage.leases.lock import own_directory
from tercet.actors.storage.store import Store, UserStore
from tercet.agents.location import NOWHERE as NOWHERE
from tercet.agents.location import Locations
from tercet.agents.secrets import given_to_servers
from tercet.agents.setups import NoModel
from tercet.models.resolver import Models
from tercet.runtime.settings import Settings
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.redaction import Redactor
from tercet.supervision.tree import Tree
from tercet.tools.tool import ToolSource
from tercet.user_code import abandoned
from tercet.workspace.connected import ConnectedWorkspaces
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import UnavailableWorkspace, Workspace

if TYPE_CHECKING:
    from tercet.actors.storage.engines.postgres import PostgresDatabase

logger = logging.getLogger("tercet.tools")


class Core:
    """The parts of a runtime, for Tercet's own use."""

    tree: Tree
    store: Store
    services: Services
    sessions: LiveSessions
    lack: Lack | None
    host: Host
    """These are there from when it is opened."""

    def __init__(
        self, settings: Settings, *, host: "Core | None" = None, workspaces: ConnectedWorkspaces | None = None
    ) -> None:
        """Checks all that can be checked before anything is stored.

        A tenant uses its `host`'s secrets, counters, models' lines, and connections to providers and MCP servers.
        """
        self.settings, self._is_tenant = settings, host is not None
        self._root: Path = host._root if host else settings.data
        """The data directory, which for a tenant holds the other tenants too."""
        self.workspaces = ConnectedWorkspaces() if workspaces is None else workspaces
        self.secrets: set[str] = host.secrets if host else set()
        """Values that are kept out of commands' environments."""
        if isinstance(settings.database, str):
            self.secrets.add(settings.database)
        self.statistics: Statistics = host.statistics if host else Statistics()
        self.default_directory: str = (
            host.default_directory if host else resolve_directory(os.fspath(settings.directory or "."), Path.cwd())
        )
        self._models: Models = (
            host._models
            if host
            else Models(
                base_url=settings.base_url,
                api_key_env=settings.api_key_env,
                context_window=settings.context_window,
                aliases=settings.models,
            )
        )
        self._lines: Lines = host._lines if host else Lines()
        hooks = []
        if settings.tracer_provider is not None:
            from tercet.agents.tracing import Tracing

            hooks.append(Tracing(settings.tracer_provider))
        self.redactor = Redactor(settings.redact)
        self.locations = Locations(
            settings.agents,
            self._models,
            settings.model or ("demo" if settings.allows_demo else NoModel()),
            self._open_workspace,
            hooks,
            self.redactor,
            settings.remembered,
            has_base_url=settings.base_url is not None,
            is_demo_unasked=settings.model is None and settings.allows_demo,
        )
        for agent in self.locations.agents.values():
            self.locations.model(agent, None)

    def for_user(self, user: str) -> "Core":
        """The same runtime, as far as that user's sessions go."""
        limited = copy.copy(self)
        limited.store = UserStore(self.store, user)
        return limited

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Takes the data directory and opens its stores. Call `run` inside."""
        settings = self.settings
        async with own_directory(settings.data, settings.lock_wait_seconds):
            database = await self.open_database()
            hot = HotPlane(settings.data / "hot")
            self.tree = self.build_tree(database, hot)
            self.services, self.sessions, self.store = self.tree.services, self.tree.sessions, self.tree.services.store
            # Where another process may execute a session, what this one lacks is no reason to refuse its work.
            self.lack = self.locations.lack if settings.executes != "none" and self.store.placement.is_alone else None
            self.workspaces.on_connected = self.tree.reconsider_unserved
            try:
                with trio.CancelScope(shield=True):
                    name = "the database" if settings.database else str(settings.data / FILE_NAME)
                    await migrations.migrate(database, name, creates=settings.creates)
                yield
            finally:
                self.store.closed = True
                self._end_waits()
                with trio.CancelScope(shield=True):
                    hot.close()
                    await database.aclose()
                    self.locations.close()
                    if not self._is_tenant:
                        await self._models.aclose()
                        for held in abandoned():
                            logger.error("The runtime has closed, but %s still runs, and Trio will wait for it", held)

    async def run(self, *, task_status: trio.TaskStatus[None]) -> None:
        with trio.CancelScope() as running:
            if self.store.database.dialect == "postgres":
                cast("PostgresDatabase", self.store.database).fence(max(migrations.MIGRATIONS), running.cancel)
            await self.tree.run(task_status=task_status)
        # The stores may stay open for the host's block, but nothing that it waits for can happen any more.
        self._end_waits()
        if running.cancel_called:
            raise Unavailable(migrations.SUPERSEDED)

    def _end_waits(self) -> None:
        self.services.hub.close()
        self.store.placement.takers.close()

    async def open_database(self) -> Database:
        settings = self.settings
        if settings.database is None:
            # Doubled locks take two more descriptors, and tenants have no local workspace by default.
            return await SqliteDatabase.open(settings.data, doubles_locks=not self._is_tenant)
        if not isinstance(settings.database, str):
            return HostDatabase(settings.database)
        try:
            from tercet.actors.storage.engines.postgres import PostgresDatabase
        except ImportError:
            raise Unavailable("a database URL needs psycopg: install Tercet with its `postgres` extra") from None
        return await PostgresDatabase.open(settings.database, settings.lease_seconds)

    def build_tree(self, database: Database, hot: HotPlane) -> Tree:
        settings, agents = self.settings, self.locations.agents.values()
        sources = {id(each): each for agent in agents for each in agent.tools if isinstance(each, ToolSource)}
        return Tree(
            database,
            hot,
            self.locations,
            self.statistics,
            host=functools.partial(getattr, self, "host"),
            limits=Limits(**{name: getattr(settings, name) for name in attrs.fields_dict(Limits)}),
            lines=self._lines,
            executes=settings.executes,
            sources=() if settings.executes == "none" or self._is_tenant else list(sources.values()),
            seed=settings.seed,
            owner_limits=settings.owner_limits,
        )

    def _open_workspace(self, directory: str, name: str | None) -> Workspace:
        if name is not None:
            from tercet.workspace.remote import RemoteWorkspace

            return RemoteWorkspace(directory, name, self.workspaces)
        if not self.settings.local_workspace:
            return UnavailableWorkspace(
                directory, "this server has no local workspace: use a remote one, or turn it on"
            )
        if directory == NOWHERE:
            return UnavailableWorkspace(
                directory, "this session has no local files: those are only for sessions that the operator creates"
            )
        hidden = [
            name
            for name in (self.settings.api_key_env, *(each.api_key_env for each in self.settings.models.values()))
            if name
        ]
        hidden += self.locations.key_variables
        if isinstance(self.settings.database, str):
            hidden.append("PGPASSWORD")
        self.secrets |= given_to_servers(self.locations.agents.values(), self.settings.models.values())
        return LocalWorkspace(
            directory,
            secrets=lambda: self.secrets,
            hidden_variables=hidden,
            store=str(self._root),
            configuration=self.settings.configuration,
        )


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
