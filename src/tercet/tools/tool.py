"""What a tool is, and where tools come from."""

import abc
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import trio
from attrs import frozen

from tercet.models.model import ToolSpec
from tercet.schema.calls import FileChange
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject
from tercet.schema.redaction import Redactor
from tercet.tools.context import ToolContext as ToolContext
from tercet.tools.failures import ToolError as ToolError
from tercet.tools.output import Output
from tercet.workspace.policy import Action, Policy, Resource
from tercet.workspace.sandbox.settings import Sandbox
from tercet.workspace.workspace import Workspace

OnUnknown: TypeAlias = Literal["model", "ask"]

DEFAULT_TIMEOUT_SECONDS = 600.0

_is_tool_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


@frozen
class Scope:
    """Where a tool runs, and under which rules."""

    workspace: Workspace
    policy: Policy
    redactor: Redactor
    sandbox: Sandbox | None = None


class Bounded(str):
    """An output that keeps to limits of its own, and is not cut."""


def _as_given(arguments: JsonObject) -> JsonObject:
    return arguments


@frozen(kw_only=True, eq=False, repr=False)
class Tool:
    """Something that a model can call. Make one with `tercet.tool`."""

    spec: ToolSpec
    run: Callable[[Any, ToolContext, Scope], Awaitable[Output]]
    """Takes what `parse` returned."""
    parse: Callable[[JsonObject], Any] = _as_given
    """Checks a call's arguments, and raises `ToolError` if they are wrong. It has no effects."""
    idempotent: bool = False
    sequential: bool = False
    """It waits for the calls before it in its step, and those after it wait for it."""
    durable: bool = False
    on_unknown: OnUnknown = "model"
    interruptible: bool = True
    always: bool = True
    background: bool = False
    on_host: bool = False
    """`run` is for the loop that opened the runtime."""
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    permission: Action = "allow"
    """Holds where no rule matches, for a tool without `resources`."""
    resources: Callable[[Any, Scope], Awaitable[Sequence[Resource]]] | None = None
    """Takes what `parse` returned, and gives what the call would touch."""
    shown: Callable[[Any, Workspace], Awaitable[FileChange]] | None = None
    """Takes the same, and gives the version of the file that an approval would be for."""
    limited_by: str | None = None
    """A tool whose rules bind this one too."""
    is_builtin: bool = False

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not _is_tool_name(self.name):
            raise InvalidParams(
                f"a tool's name must be 1 to 64 of A-Z a-z 0-9 _ -, not {self.name!r:.80}: give it another with name="
            )
        if (
            isinstance(self.timeout, bool)
            or not isinstance(self.timeout, int | float)
            or not 0 < self.timeout < math.inf
        ):
            raise InvalidParams(f"tool {self.name}: timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.on_unknown not in get_args(OnUnknown):
            raise InvalidParams(f"tool {self.name}: on_unknown must be 'model' or 'ask', not {self.on_unknown!r:.60}")
        for name in ("idempotent", "sequential", "durable", "interruptible", "always", "background"):
            if not isinstance(flag := getattr(self, name), bool):
                raise InvalidParams(f"tool {self.name}: {name} must be True or False, not {flag!r}")

    @property
    def name(self) -> str:
        return self.spec.name

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class ToolSource(abc.ABC):
    """Supplies tools that may change, as an MCP server does."""

    name: str
    _is_server = False
    """Its tools' names start with its own, and they have no resources."""

    @abc.abstractmethod
    async def tools(self) -> Sequence[Tool]:
        """The tools on offer now: the same object for as long as they are unchanged."""

    async def run(self, ready: Callable[[], None]) -> None:
        """Keeps the source going, and calls `ready` once `tools` can answer. The runtime restarts it if it fails."""
        ready()
        await trio.sleep_forever()
