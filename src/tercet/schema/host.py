"""What a tool or a context source knows of the application that it runs in, and of whom it runs for."""

from typing import Any, Generic

from attrs import field, frozen
from typing_extensions import TypeVar

from tercet.schema.api import Sessions
from tercet.schema.json import JsonObject

Deps = TypeVar("Deps", covariant=True, default=Any)


@frozen(kw_only=True)
class HostContext(Generic[Deps]):
    """`deps` is what `open_runtime` was given, and `sessions` is that runtime, which no owner limits.

    `metadata` is the session's, overlaid by that of the latest prompt unless a gateway's user sent it. So it is the
    host's word. `prompt_metadata` is that prompt's own, whoever sent it.
    """

    agent: str = ""
    owner: str | None = None
    metadata: JsonObject = field(factory=dict, repr=False, eq=False)
    prompt_metadata: JsonObject = field(factory=dict, repr=False, eq=False)
    deps: Deps = field(default=None, repr=False, eq=False)
    sessions: Sessions = field(default=None, repr=False, eq=False)
