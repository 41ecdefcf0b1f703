"""What a gateway and a remote workspace say to each other: one JSON object in each WebSocket text frame.

    workspace                gateway
    Hello               ->
                        <-   Welcome, or Refused
                        <-   Call, and perhaps its Cancel
    Live ...            ->
    Piece ... Done      ->   (or Failed)

Nothing that a workspace sends holds an array or more than a piece of text, so parsing it is cheap whatever it is.
"""

from typing import Any, Literal, TypeAlias

import orjson
from attrs import field, frozen

from tercet.schema import codec
from tercet.schema.calls import FileChange
from tercet.schema.errors import InvalidParams
from tercet.workspace.policy import Policy, ResolvedPath
from tercet.workspace.versions import Expected
from tercet.workspace.workspace import Access, Command, Content

VERSION = 3
"""A workspace applies rules too, so one of another version is refused."""
PIECE_CHARACTERS = 2**16
MAX_REPORT_BYTES = 2**19
"""A workspace's largest frame. A character takes up to six bytes in JSON."""
MAX_CALLS = 1024


def _tag(name: str) -> Any:
    return field(default=name, kw_only=True, metadata=codec.ALWAYS)


@frozen
class Describe:
    type: Literal["describe"] = _tag("describe")


@frozen
class Instructions:
    below: str | None = None
    type: Literal["instructions"] = _tag("instructions")


@frozen
class Resolve:
    path: str
    type: Literal["resolve"] = _tag("resolve")


@frozen
class Read:
    path: str
    offset: int
    limit: int
    column: int = 1
    type: Literal["read"] = _tag("read")


@frozen
class Inspect:
    path: str
    with_text: bool
    type: Literal["inspect"] = _tag("inspect")


@frozen
class Write:
    path: str
    content: str
    expected: Expected
    type: Literal["write"] = _tag("write")


@frozen
class Edit:
    path: str
    old: str
    new: str
    replace_all: bool
    expected: Expected
    type: Literal["edit"] = _tag("edit")


@frozen
class Search:
    tool: Literal["glob", "grep"]
    path: str
    pattern: str
    policy: Policy
    include: str = "*"
    context: int = 0
    type: Literal["search"] = _tag("search")


@frozen
class Run:
    command: Command
    type: Literal["run"] = _tag("run")


@frozen
class Skills:
    folder: str
    type: Literal["skills"] = _tag("skills")


@frozen
class CheckSandbox:
    type: Literal["check_sandbox"] = _tag("check_sandbox")


@frozen
class EndSandbox:
    session: str
    type: Literal["end_sandbox"] = _tag("end_sandbox")


@frozen
class Restore:
    change: FileChange
    known: tuple[str, ...]
    type: Literal["restore"] = _tag("restore")


_OnFiles: TypeAlias = Instructions | Skills | Resolve | Read | Inspect | Write | Edit | Restore | Search
Operation: TypeAlias = Describe | _OnFiles | Run | CheckSandbox | EndSandbox


@frozen
class Welcome:
    type: Literal["welcome"] = _tag("welcome")


@frozen
class Refused:
    """Unless it is `final`, the workspace may be taken later."""

    reason: str
    final: bool = False
    type: Literal["refused"] = _tag("refused")


@frozen
class Call:
    """`directory` is the session's."""

    id: int
    directory: str
    operation: Operation
    access: Access = field(factory=Access)
    type: Literal["call"] = _tag("call")


@frozen
class Cancel:
    id: int
    type: Literal["cancel"] = _tag("cancel")


@frozen
class Probe:
    """Asks for a sign of life, and is that sign when it comes back."""

    type: Literal["probe"] = _tag("probe")


@frozen
class Hello:
    """`instance` is random, and the same for as long as the process lives."""

    version: int
    instance: str
    type: Literal["hello"] = _tag("hello")


@frozen
class Piece:
    """The next part of a call's text, or with `path` a whole instruction file, or with `change` of its content."""

    id: int
    text: str
    path: str | None = None
    change: FileChange | None = None
    type: Literal["piece"] = _tag("piece")


@frozen
class Live:
    """The latest output of a command that still runs. Some may be left out."""

    id: int
    text: str
    type: Literal["live"] = _tag("live")


@frozen
class Done:
    id: int
    resolved: ResolvedPath | None = None
    status: int = 0
    stopped: Literal["timeout", "output"] | None = None
    media_type: str | None = None
    """The text is an image or a PDF, in base64."""
    file: Content | None = None
    """Its text, if that is not `None`, comes in pieces."""
    has_restored: bool = False
    type: Literal["done"] = _tag("done")


@frozen
class Failed:
    """The kinds stand for `WorkspaceError`, `Unavailable` and `ToolInterrupted`."""

    id: int
    kind: Literal["error", "unavailable", "interrupted"]
    message: str = ""
    type: Literal["failed"] = _tag("failed")


Order: TypeAlias = Welcome | Refused | Call | Cancel | Probe
Report: TypeAlias = Hello | Piece | Live | Done | Failed | Probe


def read_order(frame: str | bytes) -> Order:
    """What a gateway sent. Raises `InvalidParams`."""
    return codec.parse(_decode(frame), Order, "the message")  # type: ignore[arg-type]  # A union is no `type`.


def read_report(frame: str | bytes) -> Report:
    """What a workspace sent. Raises `InvalidParams`."""
    return codec.parse(_decode(frame), Report, "the message")  # type: ignore[arg-type]


def _decode(frame: str | bytes) -> object:
    try:
        return orjson.loads(frame)
    except orjson.JSONDecodeError:
        raise InvalidParams("the message is not JSON") from None
