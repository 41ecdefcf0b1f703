"""The remote workspaces that are connected to one runtime, and the calls under way on each. It knows no socket."""

import itertools
import math
from collections.abc import Callable
from typing import Protocol

import trio
from attrs import define, field

from tercet.schema import codec
from tercet.schema.attachments import MAX_CHARACTERS
from tercet.schema.errors import InvalidParams, ToolInterrupted, Unavailable
from tercet.workspace import wire
from tercet.workspace.workspace import WorkspaceError

WAIT_SECONDS = 8
"""For a workspace that is away: several of its redials, yet less than a context source is given."""
BRIEF_WAIT_SECONDS = 2
BRIEF_FOR_SECONDS = 30
"""A step asks several times, so for this long after a wait in vain the next ones are brief."""
PROBE_SECONDS = 3
CANCEL_SECONDS = 2
MAX_TEXT_CHARACTERS = 4 * 2**20
MAX_OUTPUT_CHARACTERS = 32 * 2**20
MAX_HELD_CHARACTERS = 48 * 2**20
"""Of all unfinished answers on a connection. A workspace sends one long answer at a time."""
MAX_PIECES = 4096
MAX_BACKLOG_BYTES = 2**20
MAX_MISSED = 1000


class Outlet(Protocol):
    def send(self, text: str) -> None: ...

    async def room(self, below_bytes: int) -> None: ...

    def drop(self) -> None: ...


@define
class _Pending:
    max_characters: int
    pieces: list[wire.Piece] = field(factory=list)
    characters: int = 0
    end: wire.Done | wire.Failed | None = None
    ended: trio.Event = field(factory=trio.Event)


class WorkspaceConnection:
    """One connection of a workspace. A call is sent on one connection, once."""

    def __init__(self, instance: str, outlet: Outlet) -> None:
        self.instance, self.outlet = instance, outlet
        self.is_open = True
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._held_characters = 0
        self._heard = trio.Event()

    async def call(self, directory: str, operation: wire.Operation) -> tuple[list[wire.Piece], wire.Done]:
        """Cancelling it cancels the operation, and waits a moment for a command to have ended."""
        if len(self._pending) >= wire.MAX_CALLS:
            raise Unavailable(f"The workspace is unavailable: it is busy with {wire.MAX_CALLS:,} calls")
        id, is_command = next(self._ids), isinstance(operation, wire.Run)
        self._send(wire.Call(id, directory, operation))
        most = MAX_CHARACTERS if isinstance(operation, wire.Read) else MAX_TEXT_CHARACTERS
        pending = self._pending[id] = _Pending(MAX_OUTPUT_CHARACTERS if is_command else most)
        try:
            await pending.ended.wait()
        except trio.Cancelled:
            self._send(wire.Cancel(id))
            with trio.move_on_after(CANCEL_SECONDS if is_command else 0, shield=True):
                await pending.ended.wait()
            raise
        finally:
            self._forget(id)
        match pending.end:
            case wire.Done() as done:
                return pending.pieces, done
            case wire.Failed(kind="error", message=message):
                raise WorkspaceError(message)
            case wire.Failed(kind="unavailable", message=message):
                raise Unavailable(message)
        raise ToolInterrupted("the workspace went away")

    def take(self, report: wire.Report) -> None:
        """Raises `InvalidParams` if the workspace has broken the protocol."""
        self._heard.set()
        if isinstance(report, wire.Hello):
            raise InvalidParams("hello came twice")
        # An answer may cross its call's cancellation.
        if isinstance(report, wire.Probe) or (pending := self._pending.get(report.id)) is None:
            return
        if isinstance(report, wire.Piece):
            self._keep(pending, report)
        else:
            pending.end = report
            pending.ended.set()
            self._forget(report.id)

    async def is_alive(self) -> bool:
        if self._heard.is_set():
            self._heard = trio.Event()
            self._send(wire.Probe())
        with trio.move_on_after(PROBE_SECONDS) as silence:
            await self._heard.wait()
        return self.is_open and not silence.cancelled_caught

    def welcome(self) -> None:
        self._heard.set()
        self._send(wire.Welcome())

    def close(self) -> None:
        self.is_open = False
        self._heard.set()
        for pending in self._pending.values():
            pending.ended.set()

    def _keep(self, pending: _Pending, piece: wire.Piece) -> None:
        size = len(piece.text) + len(piece.path or "")
        pending.pieces.append(piece)
        pending.characters += size
        self._held_characters += size
        is_long = pending.characters > pending.max_characters or len(pending.pieces) > MAX_PIECES
        if is_long or self._held_characters > MAX_HELD_CHARACTERS:
            raise InvalidParams("its answer is too long")

    def _forget(self, id: int) -> None:
        if pending := self._pending.pop(id, None):
            self._held_characters -= pending.characters

    def _send(self, order: wire.Order) -> None:
        self.outlet.send(codec.encode(order))


class ConnectedWorkspaces:
    """At most one connection for each name."""

    def __init__(self) -> None:
        self.on_connected: Callable[[], None] = lambda: None
        self._connections: dict[str, WorkspaceConnection] = {}
        self._missed_at: dict[str, float] = {}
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
        if len(self._missed_at) > MAX_MISSED:
            del self._missed_at[next(iter(self._missed_at))]
        raise Unavailable(
            f"The workspace is unavailable: none named {name!r} is connected. `tercet workspace` connects one"
        )
