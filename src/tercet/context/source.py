"""One source of System Context: a fact that the model is told at the start, and again whenever it changes."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from attrs import Factory, field, frozen

from tercet.schema.errors import InvalidParams
from tercet.schema.host import Deps, HostContext
from tercet.schema.keyed_state import KeyedState

if TYPE_CHECKING:
    from tercet.workspace.workspace import Workspace

Loader: TypeAlias = Callable[["ContextScope"], Awaitable[str | None] | str | None]


@frozen
class ContextScope(HostContext[Deps]):
    """The session that a source is loaded for. `workspace` names its remote workspace, if it has one."""

    session_id: str
    directory: str
    workspace: str | None
    state: KeyedState = field(repr=False)
    _files: "Workspace" = field(repr=False, alias="_files")


def default_baseline(key: str, value: str) -> str:
    return f'<context key="{key}">\n{value}\n</context>'


def default_removal(key: str) -> str:
    return f'The context "{key}" no longer applies.'


def _default_update(source: "ContextSource") -> Callable[[str], str]:
    return lambda value: f'The context "{source.key}" has changed. This replaces it:\n{source.baseline(value)}'


@frozen
class ContextSource:
    """Something that the model should know, read before each step.

    `load(scope)` returns the text, returns `None` if there is none, or raises if it cannot tell just now. A plain
    function runs in a thread. The renderers are pure functions that word it for the model: `baseline(value)` when the
    model first learns of it, `update(value)` with the new value when it changes, and `removal()` when it is gone.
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
