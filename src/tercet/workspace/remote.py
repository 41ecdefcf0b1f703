"""A workspace on another machine, as the built-in tools see it."""

import itertools
import posixpath
from collections.abc import Callable, Sequence
from typing import TypeAlias

import trio
from attrs import Factory, evolve, frozen

from tercet.schema.attachments import attachment
from tercet.schema.calls import FileChange
from tercet.schema.errors import ToolInterrupted
from tercet.schema.messages import Attachment
from tercet.workspace import wire
from tercet.workspace.connected import ConnectedWorkspaces
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.undo import Keep
from tercet.workspace.versions import Expected
from tercet.workspace.workspace import Access, Command, CommandResult, Content, InstructionFile, WorkspaceError

LATE_SECONDS = 60
"""How long after a command's timeout its result may still come."""
MAX_PATH_CHARACTERS = 16_384

_Show: TypeAlias = Callable[[str], None] | None


@frozen
class RemoteWorkspace:
    """`directory` is the session's, which the workspace takes below its own."""

    directory: str
    name: str
    _workspaces: ConnectedWorkspaces
    _access: Access = Factory(Access)

    def under(self, access: Access) -> "RemoteWorkspace":
        return evolve(self, access=access)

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

    async def content(self, path: str, with_text: bool) -> Content:
        pieces, done = await self._call(wire.Inspect(path, with_text))
        if done.file is None or not _is_storable(done.file.path, done.file.version):
            raise WorkspaceError("The workspace answered with something that is not a file.")
        return done.file if done.file.text is None else evolve(done.file, text=_joined(pieces))

    async def write(self, path: str, content: str, expected: Expected, keep: Keep | None = None) -> str:
        return (await self._keeping(wire.Write(path, content, expected), keep))[0]

    async def edit(
        self, path: str, old: str, new: str, replace_all: bool, expected: Expected, keep: Keep | None = None
    ) -> str:
        return (await self._keeping(wire.Edit(path, old, new, replace_all, expected), keep))[0]

    async def restore(self, change: FileChange, known: Sequence[str]) -> bool:
        return (await self._call(wire.Restore(change, tuple(known))))[1].has_restored

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        return await self._text(wire.Search("glob", path, pattern, policy))

    async def grep(self, path: str, pattern: str, policy: Policy, include: str = "*", context: int = 0) -> str:
        return await self._text(wire.Search("grep", path, pattern, policy, include, context))

    async def run(
        self, command: Command, show: Callable[[str], None] | None = None, keep: Keep | None = None
    ) -> CommandResult:
        with trio.move_on_after(command.timeout_seconds + LATE_SECONDS):
            text, done = await self._keeping(wire.Run(command), keep, show)
            return CommandResult(text, done.status, done.stopped)
        raise ToolInterrupted("the workspace never reported the command's end")

    async def instructions(self, below: str | None = None) -> tuple[InstructionFile, ...]:
        return await self._files(wire.Instructions(below))

    async def skills(self, folder: str) -> tuple[InstructionFile, ...]:
        return await self._files(wire.Skills(folder))

    async def check_sandbox(self) -> None:
        await self._call(wire.CheckSandbox())

    async def end_sandbox(self, session: str) -> None:
        await self._call(wire.EndSandbox(session))

    async def _files(self, operation: wire.Operation) -> tuple[InstructionFile, ...]:
        pieces, _ = await self._call(operation)
        return tuple(InstructionFile(piece.path or "AGENTS.md", piece.text) for piece in pieces)

    async def _keeping(self, operation: wire.Operation, keep: Keep | None, show: _Show = None) -> tuple[str, wire.Done]:
        pieces, done = await self._call(operation, show)
        for change, parts in itertools.groupby(pieces, key=lambda piece: piece.change):
            if keep and change and _is_storable(change.path, change.before + change.after):
                keep(evolve(change, content=_joined(list(parts)) or None))
        return _joined([piece for piece in pieces if not piece.change]), done

    async def _text(self, operation: wire.Operation) -> str:
        return _joined((await self._call(operation))[0])

    async def _call(self, operation: wire.Operation, show: _Show = None) -> tuple[list[wire.Piece], wire.Done]:
        return await (await self._workspaces.reach(self.name)).call(self.directory, operation, self._access, show)


def _joined(pieces: list[wire.Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _resolved(done: wire.Done) -> ResolvedPath:
    """Permission rules count on absolute, normal paths."""
    found = done.resolved
    if found is None or not all(map(_is_normal, (found.real, found.written, found.directory, found.home))):
        raise WorkspaceError("The workspace answered with something that is not an absolute path.")
    return found


def _is_storable(path: str, versions: str) -> bool:
    return _is_normal(path) and len(versions) <= 256


def _is_normal(path: str) -> bool:
    return path.startswith("/") and len(path) <= MAX_PATH_CHARACTERS and posixpath.normpath(path) == path
