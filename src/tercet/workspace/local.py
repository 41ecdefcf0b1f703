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
from tercet.workspace.places import Places
from tercet.workspace.policy import Policy, ResolvedPath, relative_to
from tercet.workspace.processes import Commands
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
        self._access, self._commands = Access(), Commands()
        self._origin: LocalWorkspace | None = None
        weakref.finalize(self, self._commands.end_background)

    def under(self, access: Access) -> Self:
        view = copy.copy(self)
        view._access, view._origin = access, self  # Dropping the origin would end the commands.
        return view

    def close(self) -> None:
        """Ends what commands left running in the background, as dropping the workspace or exiting also does."""
        self._commands.end_background()

    @property
    def is_reachable(self) -> bool:
        return os.path.isdir(self.directory)

    async def resolve(self, path: str) -> ResolvedPath:
        return await self._at(path, lambda _, found: found)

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
        return _kept(*await self._at(path, lambda _, found: files.write(found.real, path, content, expected)), keep)

    async def edit(
        self, path: str, old: str, new: str, replace_all: bool, expected: Expected, keep: Keep | None = None
    ) -> str:
        edited = await self._at(path, lambda _, found: files.edit(found.real, path, old, new, replace_all, expected))
        return _kept(*edited, keep)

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
        variables = environment.without_secrets(self._secrets(), self._hidden, self._access.variables)
        variables |= environment.UNATTENDED | {"PWD": self.directory}
        try:
            result = await self._commands.run(command.text, self.directory, variables, command.timeout_seconds, show)
        except OSError as error:
            raise WorkspaceError(f"Cannot run a command in {self.directory}: {error.strerror}") from None
        return _kept(result, await _threads.run(lambda: list(watch.changes())) if watch else (), keep)

    async def instructions(self, below: str | None = None) -> tuple[InstructionFile, ...]:
        policy = self._access.reading
        if below is None:
            return await _threads.run(lambda: instructions.above(self._places(), policy))
        return await _threads.run(lambda: instructions.nested(self._places(), policy, below))

    def _places(self) -> Places:
        return Places(self.directory, self._store, self._configuration)

    async def _at(self, path: str, operation: Callable[[Places, ResolvedPath], T]) -> T:
        def attempt() -> T:
            found = (places := self._places()).resolve(path)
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
