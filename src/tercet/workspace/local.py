"""The workspace on this machine."""

import os
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from tercet.schema.calls import FileChange
from tercet.schema.json import valid_text
from tercet.schema.messages import Attachment
from tercet.workspace import files, search
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.processes import Commands
from tercet.workspace.threads import Threads
from tercet.workspace.undo import Keep
from tercet.workspace.workspace import CommandResult, InstructionFile, WorkspaceError

T = TypeVar("T")

_HIDDEN_VARIABLES = frozenset(
    {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENROUTER_API_KEY", "OLLAMA_API_KEY"}
    | {"TERCET_TOKEN", "TERCET_DATABASE"}
)
_SHORTEST_EMBEDDED_SECRET = 6
"""A shorter secret, such as the `x` given to a local server, is looked for only as a whole word."""

_threads = Threads("tercet files", 32)


class LocalWorkspace:
    """Files and commands with this process's own rights. It is not a sandbox.

    A command's environment lacks provider keys, Tercet's token and database, `hidden_variables`, and every variable
    whose value holds one of those keys or of `secrets()`.
    """

    def __init__(
        self, directory: str, *, secrets: Callable[[], Collection[str]] = tuple, hidden_variables: Collection[str] = ()
    ) -> None:
        self.directory = directory
        self._secrets = secrets
        self._hidden = _HIDDEN_VARIABLES.union(hidden_variables)
        self._commands = Commands()
        weakref.finalize(self, self._commands.end_background)

    def close(self) -> None:
        """Ends what commands left running in the background, as dropping the workspace or exiting also does."""
        self._commands.end_background()

    async def resolve(self, path: str) -> ResolvedPath:
        return await self._at(path, lambda found: found)

    async def read(self, path: str, offset: int, limit: int) -> str | Attachment:
        return await self._at(path, lambda found: files.read(found.real, path, offset, limit))

    async def write(self, path: str, content: str, keep: Keep | None = None) -> str:
        return _kept(*await self._at(path, lambda found: files.write(found.real, path, content)), keep)

    async def edit(self, path: str, old: str, new: str, replace_all: bool, keep: Keep | None = None) -> str:
        return _kept(*await self._at(path, lambda found: files.edit(found.real, path, old, new, replace_all)), keep)

    async def restore(self, change: FileChange, known: Sequence[str]) -> None:
        await self._at(change.path, lambda _: files.restore(change.path, change, known))

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        return await self._at(path, lambda found: search.glob(found, pattern, policy))

    async def grep(self, path: str, pattern: str, policy: Policy) -> str:
        return await search.grep(await self._at(path, lambda found: search.searchable(found, policy)), pattern)

    async def run(
        self, command: str, timeout_seconds: float, show: Callable[[str], None] | None = None
    ) -> CommandResult:
        try:
            return await self._commands.run(command, self.directory, self._environment(), timeout_seconds, show)
        except OSError as error:
            raise WorkspaceError(f"Cannot run a command in {self.directory}: {error.strerror}") from None

    async def instructions(self) -> tuple[InstructionFile, ...]:
        return await _threads.run(lambda: files.instructions(self.directory))

    async def _at(self, path: str, operation: Callable[[ResolvedPath], T]) -> T:
        try:
            return await _threads.run(lambda: operation(self._resolve(path)))
        except OSError as error:
            raise WorkspaceError(f"{path}: {error.strerror or error}") from None

    def _resolve(self, path: str) -> ResolvedPath:
        if "\0" in path:
            raise WorkspaceError("A path cannot hold a NUL character.")
        directory, home = os.path.realpath(self.directory), os.path.realpath(os.path.expanduser("~"))
        joined = os.path.join(directory, os.path.expanduser(path))
        real = os.path.realpath(joined)
        # After a loop of links, `realpath` leaves the rest of the path unresolved.
        if os.path.realpath(real) != real:
            raise WorkspaceError(f"{path}: Too many levels of symbolic links")
        return ResolvedPath(real, os.path.normpath(joined), directory, home, os.path.isdir(real))

    def _environment(self) -> dict[str, str]:
        keys = [os.environ.get(name, "") for name in self._hidden]
        secrets = {*filter(None, self._secrets()), *(key for key in keys if len(key) >= 2 * _SHORTEST_EMBEDDED_SECRET)}
        kept = {
            name: value
            for name, value in os.environ.items()
            if name not in self._hidden and not any(_reveals(value, secret) for secret in secrets)
        }
        return {**kept, "PWD": self.directory}


def _kept(text: str, change: FileChange, keep: Keep | None) -> str:
    # A name that is not Unicode could not be stored.
    if keep is not None and valid_text(change.path) == change.path:
        keep(change)
    return text


def _reveals(value: str, secret: str) -> bool:
    return secret in value if len(secret) >= _SHORTEST_EMBEDDED_SECRET else secret in value.split()
