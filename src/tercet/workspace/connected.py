"""The remote workspaces that are connected to one runtime."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio
from cachetools import LRUCache

from tercet.schema.errors import Unavailable

if TYPE_CHECKING:
    from tercet.workspace.connections import WorkspaceConnection

WAIT_SECONDS = 8
"""For a workspace that is away: several of its redials, yet less than a context source is given."""
BRIEF_WAIT_SECONDS = 2
BRIEF_FOR_SECONDS = 30
"""A step asks several times, so for this long after a wait in vain the next ones are brief."""
MAX_BACKLOG_BYTES = 2**20
MAX_MISSED = 1000


class ConnectedWorkspaces:
    """At most one connection for each name."""

    def __init__(self) -> None:
        self.on_connected: Callable[[], None] = lambda: None
        self._connections: dict[str, WorkspaceConnection] = {}
        self._missed_at = LRUCache[str, float](MAX_MISSED)
        self._connected = trio.Event()

    def __contains__(self, name: str) -> bool:
        return name in self._connections

    async def attach(self, name: str, connection: WorkspaceConnection) -> bool:
        """Gives the name to `connection`, unless another process has it and still answers."""
        while (holder := self._connections.get(name)) is not None:
            if holder.instance != connection.instance and await holder.is_alive():
                return False
            self.detach(name, holder)
            holder.outlet.drop()
        self._connections[name] = connection
        self._missed_at.pop(name, None)
        connection.welcome()
        self._connected.set()
        self._connected = trio.Event()
        self.on_connected()
        return True

    def detach(self, name: str, connection: WorkspaceConnection) -> None:
        connection.close()
        if self._connections.get(name) is connection:
            del self._connections[name]

    async def reach(self, name: str) -> WorkspaceConnection:
        """An open connection with room for a call. Raises `Unavailable` if the workspace stays away."""
        await trio.lowlevel.checkpoint()
        was_missed = trio.current_time() < self._missed_at.get(name, -math.inf) + BRIEF_FOR_SECONDS
        deadline = trio.current_time() + (BRIEF_WAIT_SECONDS if was_missed else WAIT_SECONDS)
        while (connection := self._connections.get(name)) or trio.current_time() < deadline:
            if connection is None:
                with trio.move_on_at(deadline):
                    await self._connected.wait()
                continue
            await connection.outlet.room(MAX_BACKLOG_BYTES)
            if connection.is_open:
                return connection
        self._missed_at[name] = trio.current_time()
        raise Unavailable(
            f"The workspace is unavailable: none named {name!r} is connected. `tercet workspace` connects one"
        )
