"""What a toolbox says of a call, before it runs and after. The session's rules turn both into events."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypeAlias

import orjson
from attrs import field, frozen

from tercet.schema.events import TOOL_INTERRUPTED, AnswersWith, ChildStarted, Leftover, ToolParked, ToolPaused
from tercet.schema.ids import CallId
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment

MAX_NAMED_STEPS = 50
FAMILY_MARK = "\n\n"
"""Goes before a pattern among saved grants. No saved command starts so."""
FINAL_ANSWER = "final_answer"
"""The tool through which a model gives a typed answer."""
ABSENT = ""
"""The version of no file."""
GLIMPSED = "?"
"""In place of a `FileChange`'s `before`, where only a part of the file was read."""


@frozen(slots=False)
class JudgedCall:
    """A call, and what to do with it. `error` is for the model; `resources` are what a reply of `always` would save."""

    name: str
    arguments: JsonObject
    action: Literal["allow", "ask", "fail"]
    error: str = ""
    resources: tuple[str, ...] = ()
    idempotent: bool = False
    sequential: bool = False
    opaque: JsonObject | None = None
    durable: bool = False
    asks_if_unknown: bool = False
    once_only: bool = False
    id: str = field(factory=CallId.create, eq=False)
    answers_with: AnswersWith | None = None
    shown: "FileChange | None" = None
    """The version of the file that an approval of this call would be for."""
    approval_timeout: float | None = None
    fingerprint: str | None = None
    """That of its arguments without their defaults, where it may have spelled any out."""
    uninterruptible: bool = False
    builtin: bool = False
    background: bool = False


@frozen
class FileChange:
    """What a call did to the file at a real path. `before` and `after` are versions, and are the same for a read.

    `content` is the earlier content, compressed and in base64, unless that is too large to keep.
    """

    path: str
    before: str
    after: str
    content: str | None = field(default=None, repr=False)
    by: Literal["command", "request"] | None = None
    """A command made the change, or a request for approval showed this version. The model has seen neither."""


@frozen(slots=False)
class ToolResult:
    """How a call ended. `whole` is there if `text` was cut. With `unknown`, its effect may or may not have happened."""

    text: str
    failed: bool = False
    whole: str | None = None
    unknown: bool = False
    is_verdict: bool = field(default=False, eq=False)
    """The tool chose to fail. Only that, or success, settles the doubt that an earlier attempt has left."""
    files: tuple[Attachment, ...] = ()
    changes: tuple[FileChange, ...] = ()
    detail: str | None = field(default=None, eq=False)
    """The text of the exception that it failed with, which is for the operator alone."""
    left: Leftover | None = None
    is_undone: bool = False
    is_json: bool = field(default=False, eq=False)
    """The tool returned something other than text."""


@frozen
class Parking:
    """A durable call's wish to wait. The rules work out `until`."""

    data: ToolParked
    children: tuple[ChildStarted, ...] = ()


Ending: TypeAlias = ToolResult | Parking | ToolPaused
"""How one run of a tool ends."""


CUT_OFF = ToolResult(TOOL_INTERRUPTED, failed=True, unknown=True)


def call_text(tool: str) -> str:
    """What a model later reads in the place of an input that made a call."""
    return f"[The application calls the tool {tool}.]"


def park_for_code(call_id: str, why: str) -> Parking:
    """Parks a call whose code does not fit it."""
    return Parking(ToolParked(call_id, "code", request=why))


def fingerprint(name: str, value: Json) -> str:
    return hashlib.blake2b(orjson.dumps([name, value], option=orjson.OPT_SORT_KEYS), digest_size=16).hexdigest()


def with_steps(error: str, succeeded: Sequence[str]) -> str:
    """A failed call's error, which tells the model what has happened all the same."""
    names = [f"{name!r}" + f" ({count} times)" * (count > 1) for name, count in Counter(succeeded).items()]
    more = f", and {len(names) - MAX_NAMED_STEPS} more" * (len(names) > MAX_NAMED_STEPS)
    return f"{error}\nThese steps had succeeded: {', '.join(names[:MAX_NAMED_STEPS])}{more}." if names else error


def has_failed(output: str) -> bool:
    """Whether the output of `shell` says that its command failed. The call itself still succeeds."""
    return bool(re.search(r"(\A|\n)\[(Exit status|Ended by signal) \d+\.\]\Z", output[-40:]))
