"""The far end of a remote workspace: it carries out a gateway's calls in one directory of this machine."""

import logging
import os
import platform
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager

import trio
from attrs import evolve
from cachetools import LRUCache

from tercet.schema import codec
from tercet.schema.calls import FileChange
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.json import valid_text
from tercet.workspace import wire
from tercet.workspace.connected import MAX_BACKLOG_BYTES
from tercet.workspace.connections import Outlet
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.policy import ResolvedPath, relative_to
from tercet.workspace.workspace import Content, InstructionFile, WorkspaceError

KEPT_DIRECTORIES = 64
LIVE_SECONDS = 0.1
MAX_ERROR_CHARACTERS = 16_384
logger = logging.getLogger("tercet.workspace")


class Offered:
    """It outlives a connection, and so does what finished commands have left in the background."""

    def __init__(self, root: str, secrets: Collection[str], on_call: Callable[[wire.Operation], None]) -> None:
        """`root` is absolute, and has no links."""
        self._root, self._secrets, self._on_call = root, secrets, on_call
        self._places = LRUCache[str, LocalWorkspace](KEPT_DIRECTORIES)

    async def serve(self, outlet: Outlet, receive: Callable[[], Awaitable[str | bytes | None]]) -> None:
        """Answers calls until the connection ends, and then cancels those under way."""
        calls: dict[int, trio.CancelScope] = {}
        long_answer = trio.StrictFIFOLock()

        async def answer(call: wire.Call) -> None:
            end: wire.Report = wire.Failed(call.id, "interrupted")
            with calls[call.id]:
                async with _live_output(call, outlet) as show:
                    pieces, result = await self._attempt(call, show)
                async with long_answer if len(pieces) > 1 else trio.Lock():
                    for piece in pieces:
                        await trio.lowlevel.checkpoint()
                        await outlet.room(MAX_BACKLOG_BYTES)
                        outlet.send(codec.encode(piece))
                end = result
            del calls[call.id]
            outlet.send(codec.encode(end))

        async with trio.open_nursery() as nursery:
            while (frame := await receive()) is not None:
                match order := wire.read_order(frame):
                    case wire.Call(id=id) if id not in calls and len(calls) < 2 * wire.MAX_CALLS:
                        calls[id] = trio.CancelScope()
                        nursery.start_soon(answer, order)
                    case wire.Cancel(id=id):
                        calls.get(id, trio.CancelScope()).cancel()
                    case wire.Probe():
                        outlet.send(codec.encode(order))
                    case wire.Refused(reason):
                        raise InvalidParams(reason)
                    case _:
                        raise InvalidParams(f"a {order.type} message came out of turn")
            nursery.cancel_scope.cancel()

    def close(self) -> None:
        while self._places:
            self._places.popitem()[1].close()

    async def _attempt(self, call: wire.Call, show: Callable[[str], None]) -> tuple[list[wire.Piece], wire.Report]:
        try:
            files = self._place(call.directory).under(call.access)
            self._on_call(call.operation)
            return await _perform(files, call.id, call.operation, show)
        except Exception as error:
            message = valid_text(str(error)[:MAX_ERROR_CHARACTERS])
            if not isinstance(error, WorkspaceError | Unavailable):
                logger.debug("A %s call raised", call.operation.type, exc_info=error)
                message = f"{type(error).__name__}: {message}"
            return [], wire.Failed(call.id, "unavailable" if isinstance(error, Unavailable) else "error", message)

    def _place(self, directory: str) -> LocalWorkspace:
        """A session's directory is taken below the root, unless it already spells out a place there."""
        is_spelled_out = relative_to(os.path.realpath(directory), self._root) is not None
        real = os.path.realpath(directory if is_spelled_out else os.path.join(self._root, directory.lstrip("/")))
        if relative_to(real, self._root) is None:
            raise Unavailable(f"The workspace is unavailable: the directory {directory} leads out of {self._root}")
        if not os.path.isdir(real):
            raise Unavailable(f"The workspace is unavailable: there is no directory {real}")
        return self._places.get(real) or self._places.setdefault(
            real, LocalWorkspace(real, secrets=lambda: self._secrets)
        )


@asynccontextmanager
async def _live_output(call: wire.Call, outlet: Outlet) -> AsyncIterator[Callable[[str], None]]:
    """If output comes faster than it can be sent, the latest is kept."""
    waiting, has_some = "", trio.Event()

    def show(text: str) -> None:
        nonlocal waiting
        waiting = (waiting + text)[-wire.PIECE_CHARACTERS :]
        has_some.set()

    async def pass_on() -> None:
        nonlocal waiting, has_some
        while True:
            await has_some.wait()
            await trio.sleep(LIVE_SECONDS)
            await outlet.room(MAX_BACKLOG_BYTES)
            outlet.send(codec.encode(wire.Live(call.id, waiting)))
            waiting, has_some = "", trio.Event()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_on)
        yield show
        nursery.cancel_scope.cancel()


async def _perform(
    files: LocalWorkspace, id: int, operation: wire.Operation, show: Callable[[str], None]
) -> tuple[list[wire.Piece], wire.Done]:
    text, done, changes = "", wire.Done(id), list[FileChange]()
    match operation:
        case wire.Instructions(below):
            return _whole_files(id, await files.instructions(below)), done
        case wire.Skills(folder):
            return _whole_files(id, await files.skills(folder)), done
        case wire.CheckSandbox():
            await files.check_sandbox()
        case wire.EndSandbox(session):
            await files.end_sandbox(session)
        case wire.Describe():
            text = platform.system().replace("Darwin", "macOS")
            done = wire.Done(id, _sendable(await files.resolve(".")))
        case wire.Resolve(path):
            done = wire.Done(id, _sendable(await files.resolve(path)))
        case wire.Read(path, offset, limit, column):
            read = await files.read(path, offset, limit, column, changes.append)
            text, done = (
                (read, done) if isinstance(read, str) else (read.data, wire.Done(id, media_type=read.media_type))
            )
        case wire.Inspect(path, with_text):
            file = await files.content(path, with_text)
            text = file.text or ""
            done = wire.Done(id, file=Content(valid_text(file.path), file.version, file.text and ""))
        case wire.Write(path, content, expected):
            text = await files.write(path, content, expected, changes.append)
        case wire.Edit(path, old, new, replace_all, expected):
            text = await files.edit(path, old, new, replace_all, expected, changes.append)
        case wire.Restore(change, known):
            done = wire.Done(id, has_restored=await files.restore(change, known))
        case wire.Search("glob", path, pattern, policy):
            text = await files.glob(path, pattern, policy)
        case wire.Search("grep", path, pattern, policy, include, context):
            text = await files.grep(path, pattern, policy, include, context)
        case wire.Run(command):
            result = await files.run(command, show, changes.append)
            text, done = result.output, wire.Done(id, status=result.status, stopped=result.stopped)
    pieces = [wire.Piece(id, part) for part in _parts(valid_text(text))]
    for change in changes:
        bare = evolve(change, content=None)
        pieces += [wire.Piece(id, part, change=bare) for part in _parts(change.content or "") or [""]]
    return pieces, done


def _whole_files(id: int, found: Sequence[InstructionFile]) -> list[wire.Piece]:
    return [wire.Piece(id, valid_text(file.text), valid_text(file.path)) for file in found]


def _parts(text: str) -> list[str]:
    return [text[start : start + wire.PIECE_CHARACTERS] for start in range(0, len(text), wire.PIECE_CHARACTERS)]


def _sendable(path: ResolvedPath) -> ResolvedPath:
    """A file's name need not be Unicode."""
    return evolve(path, real=valid_text(path.real), written=valid_text(path.written), home=valid_text(path.home))
