"""The workspace on this machine."""

import json
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from tercet.schema.calls import FileChange
from tercet.schema.json import valid_text
from tercet.schema.messages import Attachment
from tercet.workspace import files, instructions, search
from tercet.workspace.policy import Policy, ResolvedPath, relative_to
from tercet.workspace.processes import Commands
from tercet.workspace.threads import Threads
from tercet.workspace.undo import ABSENT, Keep
from tercet.workspace.workspace import CommandResult, InstructionFile, WorkspaceError

T = TypeVar("T")

_HIDDEN_VARIABLES = frozenset(
    {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENROUTER_API_KEY", "OLLAMA_API_KEY"}
    | {"TERCET_TOKEN", "TERCET_DATABASE"}
)
_UNATTENDED = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR", "SVN_EDITOR"), "true"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER"), "cat"),
    **dict.fromkeys(("GIT_ASKPASS", "SUDO_ASKPASS", "AWS_PAGER"), ""),
    **dict.fromkeys(("SSH_ASKPASS_REQUIRE", "GCM_INTERACTIVE"), "never"),
    **dict.fromkeys(("PIP_NO_INPUT", "GH_PROMPT_DISABLED"), "1"),
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
}
"""Nobody is there to close an editor or a pager, or to type a password."""
_SHORTEST_EMBEDDED_SECRET = 6
"""A shorter secret, such as the `x` given to a local server, is looked for only as a whole word."""

_threads = Threads("tercet files", 32)


class LocalWorkspace:
    """Files and commands with this process's own rights. It is not a sandbox.

    A command's environment lacks provider keys, Tercet's token and database, `hidden_variables`, and every variable
    whose value holds one of those keys or of `secrets()`.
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
        self._store, self._configuration = store, configuration
        self.directory = directory
        self._secrets = secrets
        self._hidden = _HIDDEN_VARIABLES.union(hidden_variables)
        self._commands = Commands()
        weakref.finalize(self, self._commands.end_background)

    def close(self) -> None:
        """Ends what commands left running in the background, as dropping the workspace or exiting also does."""
        self._commands.end_background()

    @property
    def is_reachable(self) -> bool:
        return os.path.isdir(self.directory)

    async def resolve(self, path: str) -> ResolvedPath:
        return await self._at(path, lambda found: found)

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        def read(found: ResolvedPath) -> tuple[str | Attachment, FileChange | None]:
            if not os.path.lexists(found.real):
                _kept(None, FileChange(found.real, ABSENT, ABSENT), keep)
            content, version = files.read(found.real, path, offset, limit, column, notes := instructions.nested(found))
            return content + notes if isinstance(content, str) else content, version

        return _kept(*await self._at(path, read), keep)

    async def write(self, path: str, content: str, keep: Keep | None = None, seen: str | None = None) -> str:
        return await self._change(path, lambda real: files.write(real, path, content, seen), keep)

    async def edit(self, path: str, old: str, new: str, replace_all: bool, keep: Keep | None = None) -> str:
        return await self._change(path, lambda real: files.edit(real, path, old, new, replace_all), keep)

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
        return await _threads.run(lambda: instructions.above(self.directory))

    async def _change(self, path: str, operation: Callable[[str], tuple[str, FileChange]], keep: Keep | None) -> str:
        notes, (text, change) = await self._at(path, lambda found: (instructions.nested(found), operation(found.real)))
        return _kept(text + notes, change, keep)

    async def _at(self, path: str, operation: Callable[[ResolvedPath], T]) -> T:
        def attempt() -> T:
            found = self._resolve(path)
            try:
                return operation(found)
            except FileNotFoundError as error:
                near = [relative_to(each, found.directory) or each for each in files.near_names(found.real)]
                hint = f". Did you mean {' or '.join(map(_spelled_out, near))}?" if near else ""
                raise WorkspaceError(f"{path}: {error.strerror}{hint}") from None

        try:
            return await _threads.run(attempt)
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
        return {**kept, **_UNATTENDED, "PWD": self.directory}


def _spelled_out(name: str) -> str:
    name = valid_text(name)
    return name if name.isascii() else f"{name} (in JSON, {json.dumps(name)})"


def _kept(text: T, change: FileChange | None, keep: Keep | None) -> T:
    # A name that is not Unicode could not be stored.
    if keep is not None and change is not None and valid_text(change.path) == change.path:
        keep(change)
    return text


def _reveals(value: str, secret: str) -> bool:
    return secret in value if len(secret) >= _SHORTEST_EMBEDDED_SECRET else secret in value.split()
