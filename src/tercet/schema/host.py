"""What a tool or a context source knows of the application that it runs in, and of whom it runs for."""

from typing import Any, Generic

from attrs import field, frozen
from typing_extensions import TypeVar

from tercet.schema.api import Sessions
from tercet.schema.json import JsonObject

Deps = TypeVar("Deps", covariant=True, default=Any)


@frozen(kw_only=True)
class HostContext(Generic[Deps]):
    """What tools, hooks and context sources know of the application, and of whom they run for.

    Attributes:
        agent: The agent's name.
        owner: The session's owner, if it has one.
        metadata: The session's metadata, overlaid by the latest prompt's unless a gateway's user sent that. So all of
            it comes from your own code.
        prompt_metadata: The latest prompt's own metadata, whoever sent it.
        deps: What `open_runtime` was given as `deps`.
        sessions: The runtime. It reaches every owner's sessions.
    """

    agent: str = ""
    owner: str | None = None
    metadata: JsonObject = field(factory=dict, repr=False, eq=False)
    prompt_metadata: JsonObject = field(factory=dict, repr=False, eq=False)
    deps: Deps = field(default=None, repr=False, eq=False)
    sessions: Sessions = field(default=None, repr=False, eq=False)
