"""The workspace on this machine."""

import copy
import json
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self, TypeVar

from tercet.schema.calls import ABSENT, FileChange
from tercet.schema.json import valid_text
from tercet.schema.messages import Attachment
from tercet.workspace import environment, files, instructions, search
from tercet.workspace.commands import LocalCommands
from tercet.workspace.places import Places
from tercet.workspace.policy import Policy, Reach, ResolvedPath, refusal_of, relative_to
from tercet.workspace.threads import Threads
from tercet.workspace.undo import Keep, Watch
from tercet.workspace.versions import Expected
from tercet.workspace.workspace import Access, Command, CommandResult, Content, InstructionFile, WorkspaceError

T = TypeVar("T")

_threads = Threads("tercet files", 32)


class LocalWorkspace:
    """Files and commands with this process's own rights.

    A command's environment lacks `hidden_variables`, those that look secret, and those that hold one of `secrets()`.
    `store` is the data directory, and `configuration` has the files that the rules came from.
    """

    def __init__(
        self,
        directory: str,
        *,
        secrets: Callable[[], Collection[str]] = tuple,
        hidden_variables: Collection[str] = (),
        store: str | None = None,
        configuration: Collection[str] = (),
    ) -> None:
        self.directory = directory
        self._secrets, self._hidden = secrets, hidden_variables
        self._store, self._configuration = store, configuration
        self._access, self._commands = Access(), LocalCommands(directory)
        self._origin: LocalWorkspace | None = None
        weakref.finalize(self, self._commands.end)

    def under(self, access: Access) -> Self:
        view = copy.copy(self)
        view._access, view._origin = access, self  # Dropping the origin would end the commands.
        return view

    def close(self) -> None:
        """Ends what commands left running in the background, as dropping the workspace or exiting also does."""
        self._commands.end()

    @property
    def is_reachable(self) -> bool:
        return os.path.isdir(self.directory)

    async def resolve(self, path: str) -> ResolvedPath:
        return await self._at(path, lambda _, found: found, "none")

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        def read(places: Places, found: ResolvedPath) -> tuple[str | Attachment, list[FileChange]]:
            if found.is_directory:
                judge = places.judge_below(found, self._access.reading)
                return files.listing(found.real, path, offset, limit, lambda each: judge(each, each) != "deny"), []
            if not os.path.lexists(found.real):
                _kept(None, [FileChange(found.real, ABSENT, ABSENT)], keep)
            content, version = files.read(found.real, path, offset, limit, column)
            return content, [version]

        return _kept(*await self._at(path, read), keep)

    async def content(self, path: str, with_text: bool) -> Content:
        return await self._at(path, lambda _, found: files.content_of(found.real, with_text))

    async def write(self, path: str, content: str, expected: Expected, keep: Keep | None = None) -> str:
        written = await self._at(path, lambda _, found: files.write(found.real, path, content, expected), "write")
        return _kept(*written, keep)

    async def edit(
        self, path: str, old: str, new: str, replace_all: bool, expected: Expected, keep: Keep | None = None
    ) -> str:
        def edit(_: Places, found: ResolvedPath) -> tuple[str, list[FileChange]]:
            return files.edit(found.real, path, old, new, replace_all, expected)

        return _kept(*await self._at(path, edit, "write"), keep)

    async def restore(self, change: FileChange, known: Sequence[str]) -> bool:
        return await self._at(change.path, lambda *_: files.restore(change.path, change, known))

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        return await self._at(path, lambda places, root: search.glob(root, pattern, places.judge_below(root, policy)))

    async def grep(self, path: str, pattern: str, policy: Policy, include: str = "*", context: int = 0) -> str:
        def find(places: Places, root: ResolvedPath) -> search.Searchable:
            return search.searchable(root, include, places.judge_below(root, policy))

        return await search.grep(await self._at(path, find), pattern, context)

    async def run(
        self, command: Command, show: Callable[[str], None] | None = None, keep: Keep | None = None
    ) -> CommandResult:
        watch = await _threads.run(lambda: Watch(command.watched)) if command.watched else None
        access = self._access
        named = (*access.variables, *(access.sandbox.env if access.sandbox else ()))
        variables = environment.without_secrets(self._secrets(), self._hidden, named)
        try:
            result = await self._commands.run(command, access, variables, self._places, show)
        except OSError as error:
            raise WorkspaceError(f"Cannot run a command in {self.directory}: {error.strerror}") from None
        return _kept(result, await _threads.run(lambda: list(watch.changes())) if watch else (), keep)

    async def check_sandbox(self) -> None:
        await self._commands.check_sandbox(self._access, self._places)

    async def end_sandbox(self, session: str) -> None:
        await self._commands.end_sandbox(session)

    async def skills(self, folder: str) -> tuple[InstructionFile, ...]:
        return await _threads.run(lambda: instructions.skills(self._places(), self._access.reading, folder))

    async def instructions(self, below: str | None = None) -> tuple[InstructionFile, ...]:
        policy = self._access.reading
        if below is None:
            return await _threads.run(lambda: instructions.above(self._places(), policy))
        return await _threads.run(lambda: instructions.nested(self._places(), policy, below))

    def _places(self) -> Places:
        return Places(self.directory, self._store, self._configuration, self._access)

    async def _at(self, path: str, operation: Callable[[Places, ResolvedPath], T], needs: Reach = "read") -> T:
        """The path is checked where it leads now, since a running command may have moved a link since it was judged."""

        def attempt() -> T:
            found = (places := self._places()).resolve(path)
            if needs != "none" and (refusal := refusal_of(found, changes=needs == "write")):
                raise WorkspaceError(f"{path}: {refusal}.")
            try:
                return operation(places, found)
            except FileNotFoundError as error:
                near = (each for each in files.near_names(found.real) if places.judge(reading, each) != "deny")
                names = [_spelled_out(relative_to(each, found.directory) or each) for each in near]
                hint = f". Did you mean {' or '.join(names)}?" if names else ""
                raise WorkspaceError(f"{path}: {error.strerror}{hint}") from None

        reading = self._access.reading
        try:
            return await _threads.run(attempt)
        except OSError as error:
            raise WorkspaceError(f"{path}: {error.strerror or error}") from None


def _spelled_out(name: str) -> str:
    name = valid_text(name)
    return name if name.isascii() else f"{name} (in JSON, {json.dumps(name)})"


def _kept(result: T, changes: Iterable[FileChange], keep: Keep | None) -> T:
    for change in changes:
        # A name that is not Unicode could not be stored.
        if keep is not None and valid_text(change.path) == change.path:
            keep(change)
    return result
