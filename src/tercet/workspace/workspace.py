"""What the built-in tools ask of a workspace.

Each operation is one round trip, and its arguments and result pass through `tercet.schema.codec`, so that a workspace
on another machine needs only a thin proxy.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NoReturn, Protocol

from attrs import frozen

from tercet.schema.calls import FileChange
from tercet.schema.errors import Unavailable
from tercet.schema.messages import Attachment
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.undo import Keep


class WorkspaceError(Exception):
    """An operation failed for a reason that the model can act on. It sees the message as it is."""


@frozen
class CommandResult:
    """How a command ended, and its standard output and error together. A negative `status` is a signal."""

    output: str
    status: int
    stopped: Literal["timeout", "output"] | None = None


@frozen
class InstructionFile:
    """An `AGENTS.md` file."""

    path: str
    text: str


class Workspace(Protocol):
    """Files and commands. Paths are absolute, start with `~`, or are relative to `directory`.

    Any operation may raise `WorkspaceError`, `Unavailable` if it never began, or `ToolInterrupted` if its outcome is
    unknown. The file operations return the text that the model sees.
    """

    @property
    def directory(self) -> str: ...

    @property
    def is_reachable(self) -> bool: ...

    async def resolve(self, path: str) -> ResolvedPath:
        """Follows `~`, `..` and links, dangling ones too."""

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        """Up to `limit` numbered lines of a file, or entries of a directory, from line `offset`. The first is 1.

        An image or a PDF comes whole. `keep` is given the version of a text.
        """

    async def write(self, path: str, content: str, keep: Keep | None = None, seen: str | None = None) -> str:
        """Makes a file, or atomically replaces the version that was `seen`. `keep` is given what undoes that."""

    async def edit(self, path: str, old: str, new: str, replace_all: bool, keep: Keep | None = None) -> str:
        """Replaces text in a file, atomically."""

    async def restore(self, change: FileChange, known: Sequence[str]) -> None:
        """Makes a file as it was before a change, if its digest is one of those `known`. It can be repeated."""

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        """Lists the files below `path` that match `pattern` and that `policy` allows."""

    async def grep(self, path: str, pattern: str, policy: Policy) -> str:
        """Finds the lines that match a regular expression, in one file or in those below it that `policy` allows."""

    async def run(
        self, command: str, timeout_seconds: float, show: Callable[[str], None] | None = None
    ) -> CommandResult:
        """Runs a shell command. Cancellation ends its process group. A local one gives `show` its live output."""

    async def instructions(self) -> tuple[InstructionFile, ...]:
        """The `AGENTS.md` files from `directory` upward, outermost first. Raises `Unavailable` if one is unreadable."""


@frozen
class UnavailableWorkspace:
    """Stands in where there is no workspace."""

    directory: str
    reason: str
    is_reachable = True
    """No other node would do better."""

    async def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise Unavailable(f"The workspace is unavailable: {self.reason}")

    resolve = read = write = edit = restore = glob = grep = run = instructions = _refuse
