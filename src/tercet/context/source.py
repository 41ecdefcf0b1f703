"""One source of System Context: a fact that the model is told at the start, and again whenever it changes."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from attrs import Factory, field, frozen

from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.host import Deps, HostContext
from tercet.schema.keyed_state import KeyedState

if TYPE_CHECKING:
    from tercet.workspace.workspace import Workspace

Loader: TypeAlias = Callable[["ContextScope"], Awaitable[str | None] | str | None]


@frozen
class ContextScope(HostContext[Deps]):
    """What a context source's `load` is told about the session that it loads for.

    Attributes:
        session_id: The session's id.
        directory: The session's working directory.
        workspace: The name of its remote workspace, if it has one.
        state: The runtime's saved JSON values, by namespace and key.
        agent: The name of the agent that the session is running.
        owner: The session's owner, if it has one.
        metadata: The session's metadata, overlaid by that of the latest prompt unless a gateway's user sent it. So it
            always comes from your application.
        prompt_metadata: The latest prompt's own metadata, whoever sent it.
        deps: The object that was given to `open_runtime` as `deps`.
        sessions: The runtime, to reach other sessions. It is not limited to this owner's.
    """

    session_id: str
    directory: str
    workspace: str | None
    state: KeyedState = field(repr=False)
    _files: "Workspace" = field(repr=False, alias="_files")


class Unfit(Unavailable):
    """A source has found that the session must not go on, so its last value does not stand."""


def default_baseline(key: str, value: str) -> str:
    return f'<context key="{key}">\n{value}\n</context>'


def default_removal(key: str) -> str:
    return f'The context "{key}" no longer applies.'


def _default_update(source: "ContextSource") -> Callable[[str], str]:
    return lambda value: f'The context "{source.key}" has changed. This replaces it:\n{source.baseline(value)}'


@frozen
class ContextSource:
    """A fact that the model is told at the start, and again whenever it changes.

    It is loaded before each request to the model. `baseline`, `update` and `removal` word it for the model. They must
    have no side effects, and each has a default.

    Attributes:
        key: Its name, unique among an agent's sources: 1 to 120 of `A-Z a-z 0-9 _ . / : -`.
        load: A function, async or plain, from a `ContextScope` to the text, or to `None` if there is none. A plain one
            runs in a thread. If it raises or takes over 10 seconds, the last value stands. At a session's first request
            there is no such value, so the session fails and keeps its prompt.
        baseline: Words the value when the model first learns of it.
        update: Words the new value when it has changed.
        removal: Takes no argument, and says that the value no longer applies.

    Raises:
        InvalidParams: The key is malformed, or one of the functions is not callable.
    """

    key: str
    load: Loader
    baseline: Callable[[str], str] = field(
        kw_only=True,
        repr=False,
        default=Factory(lambda self: lambda value: default_baseline(self.key, value), takes_self=True),
    )
    update: Callable[[str], str] = field(kw_only=True, repr=False, default=Factory(_default_update, takes_self=True))
    removal: Callable[[], str] = field(
        kw_only=True, repr=False, default=Factory(lambda self: lambda: default_removal(self.key), takes_self=True)
    )

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.key, str) or not re.fullmatch(r"[A-Za-z0-9_./:-]{1,120}", self.key):
            raise InvalidParams(f"a context key must be 1 to 120 of A-Z a-z 0-9 _ . / : -, not {self.key!r:.60}")
        for name in ("load", "baseline", "update", "removal"):
            if not callable(getattr(self, name)):
                raise InvalidParams(f"{name} of the context source {self.key!r} must be a function")
