"""A workspace on another machine, as the built-in tools see it."""

import posixpath
from collections.abc import Callable, Sequence

import trio
from attrs import evolve, frozen

from tercet.schema.attachments import attachment
from tercet.schema.calls import FileChange
from tercet.schema.errors import ToolInterrupted
from tercet.schema.messages import Attachment
from tercet.workspace import wire
from tercet.workspace.connected import ConnectedWorkspaces
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.undo import Keep
from tercet.workspace.workspace import CommandResult, InstructionFile, WorkspaceError

LATE_SECONDS = 60
"""How long after a command's timeout its result may still come."""
MAX_PATH_CHARACTERS = 16_384


@frozen
class RemoteWorkspace:
    """`directory` is the session's, which the workspace takes below its own."""

    directory: str
    name: str
    _workspaces: ConnectedWorkspaces

    @property
    def is_reachable(self) -> bool:
        return self.name in self._workspaces

    async def describe(self) -> tuple[str, str]:
        """The working directory as that machine knows it, and its operating system."""
        pieces, done = await self._call(wire.Describe())
        return _resolved(done).directory, _joined(pieces)[:100]

    async def resolve(self, path: str) -> ResolvedPath:
        return _resolved((await self._call(wire.Resolve(path)))[1])

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        most = 2**62  # JSON integers end at 64 bits, and a model's do not.
        text, done = await self._keeping(wire.Read(path, min(offset, most), min(limit, most), min(column, most)), keep)
        return attachment(done.media_type, text, posixpath.basename(path)) if done.media_type else text

    async def write(self, path: str, content: str, keep: Keep | None = None, seen: str | None = None) -> str:
        return (await self._keeping(wire.Write(path, content, seen), keep))[0]

    async def edit(self, path: str, old: str, new: str, replace_all: bool, keep: Keep | None = None) -> str:
        return (await self._keeping(wire.Edit(path, old, new, replace_all), keep))[0]

    async def restore(self, change: FileChange, known: Sequence[str]) -> None:
        await self._call(wire.Restore(change, tuple(known)))

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        return await self._text(wire.Search("glob", path, pattern, policy))

    async def grep(self, path: str, pattern: str, policy: Policy) -> str:
        return await self._text(wire.Search("grep", path, pattern, policy))

    async def run(
        self, command: str, timeout_seconds: float, show: Callable[[str], None] | None = None
    ) -> CommandResult:
        with trio.move_on_after(timeout_seconds + LATE_SECONDS):
            pieces, done = await self._call(wire.Run(command, timeout_seconds))
            return CommandResult(_joined(pieces), done.status, done.stopped)
        raise ToolInterrupted("the workspace never reported the command's end")

    async def instructions(self) -> tuple[InstructionFile, ...]:
        pieces, _ = await self._call(wire.Instructions())
        return tuple(InstructionFile(piece.path or "AGENTS.md", piece.text) for piece in pieces)

    async def _keeping(self, operation: wire.Operation, keep: Keep | None) -> tuple[str, wire.Done]:
        pieces, done = await self._call(operation)
        if keep and done.change and _is_normal(done.change.path) and len(done.change.before + done.change.after) <= 128:
            keep(evolve(done.change, content=_joined([piece for piece in pieces if piece.path]) or None))
        return _joined([piece for piece in pieces if not piece.path]), done

    async def _text(self, operation: wire.Operation) -> str:
        return _joined((await self._call(operation))[0])

    async def _call(self, operation: wire.Operation) -> tuple[list[wire.Piece], wire.Done]:
        return await (await self._workspaces.reach(self.name)).call(self.directory, operation)


def _joined(pieces: list[wire.Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _resolved(done: wire.Done) -> ResolvedPath:
    """Permission rules count on absolute, normal paths."""
    found = done.resolved
    if found is None or not all(map(_is_normal, (found.real, found.written, found.directory, found.home))):
        raise WorkspaceError("The workspace answered with something that is not an absolute path.")
    return found


def _is_normal(path: str) -> bool:
    return path.startswith("/") and len(path) <= MAX_PATH_CHARACTERS and posixpath.normpath(path) == path
