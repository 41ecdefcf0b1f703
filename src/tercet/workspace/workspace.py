"""What the built-in tools ask of a workspace.

Each operation is one round trip, and its arguments and result pass through `tercet.schema.codec`, so that a workspace
on another machine needs only a thin proxy.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NoReturn, Protocol, Self

from attrs import Factory, frozen

from tercet.schema.calls import FileChange
from tercet.schema.errors import Unavailable
from tercet.schema.messages import Attachment
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.sandbox.settings import Sandbox
from tercet.workspace.undo import Keep
from tercet.workspace.versions import Expected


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
    """An `AGENTS.md` or a `SKILL.md`."""

    path: str
    text: str


@frozen
class Content:
    """A file as it is now. `path` has no links. There is no `text` if the file is absent, large or binary."""

    path: str
    version: str
    text: str | None = None


@frozen
class Access:
    """What one agent may have of a workspace: the rules of its `read`, its secret variables and folders of skills."""

    reading: Policy = Factory(Policy)
    variables: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    sandbox: Sandbox | None = None


@frozen
class Command:
    """`watched` are the files whose changes are to be kept. Commands of one `session` share a sandbox."""

    text: str
    timeout_seconds: float
    watched: tuple[str, ...] = ()
    session: str = ""
    is_outside: bool = False


class Workspace(Protocol):
    """Files and commands. Paths are absolute, start with `~`, or are relative to `directory`.

    Any operation may raise `WorkspaceError`, `Unavailable` if it never began, or `ToolInterrupted` if its outcome is
    unknown. The file operations return the text that the model sees.
    """

    @property
    def directory(self) -> str: ...

    @property
    def is_reachable(self) -> bool: ...

    def under(self, access: Access) -> "Workspace":
        """The same workspace, as one agent may use it."""

    async def resolve(self, path: str) -> ResolvedPath:
        """Follows `~`, `..` and links, dangling ones too."""

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        """Up to `limit` numbered lines of a file, or entries of a directory, from line `offset`. The first is 1.

        An image or a PDF comes whole. `keep` is given the version of a file.
        """

    async def content(self, path: str, with_text: bool) -> Content:
        """A file's version, and its whole text. This is not for the model."""

    async def write(self, path: str, content: str, expected: Expected, keep: Keep | None = None) -> str:
        """Makes a file, or atomically replaces the version that is `expected`. `keep` is given what undoes that."""

    async def edit(
        self, path: str, old: str, new: str, replace_all: bool, expected: Expected, keep: Keep | None = None
    ) -> str:
        """Replaces text in a file, atomically."""

    async def restore(self, change: FileChange, known: Sequence[str]) -> bool:
        """Makes a file as it was before a change, if its version is one of those `known`. Says whether it had to."""

    async def glob(self, path: str, pattern: str, policy: Policy) -> str:
        """Lists the files below `path` that match `pattern` and that `policy` allows."""

    async def grep(self, path: str, pattern: str, policy: Policy, include: str = "*", context: int = 0) -> str:
        """Finds the lines that match a regular expression, in one file or in those below it that `policy` allows."""

    async def run(
        self, command: Command, show: Callable[[str], None] | None = None, keep: Keep | None = None
    ) -> CommandResult:
        """Runs a shell command. Cancellation ends its process group. `show` is given its live output."""

    async def check_sandbox(self) -> None:
        """Raises `WorkspaceError` if commands cannot be confined."""

    async def end_sandbox(self, session: str) -> None:
        """Ends a session's sandbox, and all that runs in it."""

    async def skills(self, folder: str) -> tuple[InstructionFile, ...]:
        """The start of each `SKILL.md` in one of the agent's folders of skills."""

    async def instructions(self, below: str | None = None) -> tuple[InstructionFile, ...]:
        """The `AGENTS.md` files that may be read, outermost first. Raises `Unavailable` if one is unreadable.

        They are those down to `directory` or, with `below`, those between there and that path.
        """


@frozen
class UnavailableWorkspace:
    """Stands in where there is no workspace."""

    directory: str
    reason: str
    is_reachable = True
    """No other node would do better."""

    async def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise Unavailable(f"The workspace is unavailable: {self.reason}")

    def under(self, access: Access) -> Self:
        return self

    resolve = read = content = write = edit = restore = glob = grep = run = _refuse
    check_sandbox = end_sandbox = skills = instructions = _refuse
