"""What a gateway and a remote workspace say to each other: one JSON object in each WebSocket text frame.

    workspace                gateway
    Hello               ->
                        <-   Welcome, or Refused
                        <-   Call, and perhaps its Cancel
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

VERSION = 2
VERSIONS_SERVED = (1, 2)
"""A gateway serves an older workspace too, within `is_known_in`. An older gateway refuses a newer workspace."""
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
class Write:
    path: str
    content: str
    seen: str | None = None
    type: Literal["write"] = _tag("write")


@frozen
class Edit:
    path: str
    old: str
    new: str
    replace_all: bool
    type: Literal["edit"] = _tag("edit")


@frozen
class Search:
    tool: Literal["glob", "grep"]
    path: str
    pattern: str
    policy: Policy
    type: Literal["search"] = _tag("search")


@frozen
class Run:
    command: str
    timeout_seconds: float
    type: Literal["run"] = _tag("run")


@frozen
class Restore:
    change: FileChange
    known: tuple[str, ...]
    type: Literal["restore"] = _tag("restore")


Operation: TypeAlias = Describe | Instructions | Resolve | Read | Write | Edit | Restore | Search | Run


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
    """The next part of a call's text or, with `path`, a whole instruction file or part of a file's earlier content."""

    id: int
    text: str
    path: str | None = None
    type: Literal["piece"] = _tag("piece")


@frozen
class Done:
    id: int
    resolved: ResolvedPath | None = None
    status: int = 0
    stopped: Literal["timeout", "output"] | None = None
    media_type: str | None = None
    """The text is an image or a PDF, in base64."""
    change: FileChange | None = None
    """Its content comes in pieces."""
    type: Literal["done"] = _tag("done")


@frozen
class Failed:
    """The kinds stand for `WorkspaceError`, `Unavailable` and `ToolInterrupted`."""

    id: int
    kind: Literal["error", "unavailable", "interrupted"]
    message: str = ""
    type: Literal["failed"] = _tag("failed")


Order: TypeAlias = Welcome | Refused | Call | Cancel | Probe
Report: TypeAlias = Hello | Piece | Done | Failed | Probe


def is_known_in(version: int, operation: Operation) -> bool:
    """A workspace hangs up on a message that it cannot parse, which ends all of its commands."""
    match operation:
        case Read(column=column):
            return version >= 2 or column == 1
        case Write(seen=seen):
            return version >= 2 or seen is None
        case Restore():
            return version >= 2
    return True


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
