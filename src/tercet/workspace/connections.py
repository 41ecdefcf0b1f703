"""One connection of a remote workspace, and the calls under way on it. It knows no socket."""

import itertools
from collections.abc import Callable
from typing import Protocol

import trio
from attrs import define, field

from tercet.schema import codec
from tercet.schema.attachments import MAX_CHARACTERS
from tercet.schema.errors import InvalidParams, ToolInterrupted, Unavailable
from tercet.workspace import wire
from tercet.workspace.workspace import Access, WorkspaceError

PROBE_SECONDS = 3
CANCEL_SECONDS = 2
MAX_TEXT_CHARACTERS = 4 * 2**20
MAX_OUTPUT_CHARACTERS = 44 * 2**20
MAX_HELD_CHARACTERS = 48 * 2**20
"""Of all unfinished answers on a connection. A workspace sends one long answer at a time."""
MAX_PIECES = 4096


class Outlet(Protocol):
    def send(self, text: str) -> None: ...

    async def room(self, below_bytes: int) -> None: ...

    def drop(self) -> None: ...


@define
class _Pending:
    max_characters: int
    show: Callable[[str], None] | None
    pieces: list[wire.Piece] = field(factory=list)
    characters: int = 0
    end: wire.Done | wire.Failed | None = None
    ended: trio.Event = field(factory=trio.Event)


class WorkspaceConnection:
    """One connection of a workspace. A call is sent on one connection, once."""

    def __init__(self, hello: wire.Hello, outlet: Outlet) -> None:
        self.instance, self.outlet = hello.instance, outlet
        self.is_open = True
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._held_characters = 0
        self._heard = trio.Event()

    async def call(
        self, directory: str, operation: wire.Operation, access: Access, show: Callable[[str], None] | None = None
    ) -> tuple[list[wire.Piece], wire.Done]:
        """Cancelling it cancels the operation, and waits a moment for a command to have ended."""
        if len(self._pending) >= wire.MAX_CALLS:
            raise Unavailable(f"The workspace is unavailable: it is busy with {wire.MAX_CALLS:,} calls")
        id, is_command = next(self._ids), isinstance(operation, wire.Run)
        self._send(wire.Call(id, directory, operation, access))
        most = MAX_CHARACTERS if isinstance(operation, wire.Read) else MAX_TEXT_CHARACTERS
        is_long = is_command or isinstance(operation, wire.Inspect)
        pending = self._pending[id] = _Pending(MAX_OUTPUT_CHARACTERS if is_long else most, show)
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
        elif isinstance(report, wire.Live):
            if pending.show is not None:
                pending.show(report.text)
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
        if change := piece.change:
            size += len(change.path) + len(change.before) + len(change.after) + len(change.content or "")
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
