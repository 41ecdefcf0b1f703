"""How methods are declared. A handler's annotations and docstring drive parsing, dispatch and `rpc.discover`.

A group of methods is a module with a `Table` of its own, which `methods.py` includes.
"""

import typing
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias, TypeVar

import trio
from attrs import field, frozen

from tercet.gateway.server.subscriptions import Subscriptions
from tercet.runtime.handle import LocalSession
from tercet.runtime.runtime import Runtime

Kind: TypeAlias = Literal["read", "write", "prompt", "subscription", "wait", "work"]
"""How a request is ordered, counted and ended.

| Kind         | Starts                                  | Counts against | When the connection ends |
|--------------|-----------------------------------------|----------------|--------------------------|
| read         | after earlier writes to its subject     | requests       | cancelled                |
| subscription | the same, and holds up later reads      | requests       | cancelled                |
| wait         | after earlier writes to its subject     | waits          | cancelled                |
| write        | before the next request is read         | requests       | finished                 |
| prompt       | the same: calling its handler queues it | requests       | finished                 |
| work         | before the next request is read         | waits          | cancelled                |
"""


@frozen
class Context:
    """What a handler knows of its connection. Plain HTTP has no subscriptions."""

    runtime: Runtime
    tenant: str | None
    is_operator: bool
    subscriptions: Subscriptions | None
    waits: dict[str, trio.CancelScope] = field(factory=dict)
    """The requests that `rpc.cancel` can end, by id."""
    uploads: dict[str, bytearray] = field(factory=dict)
    """The pieces so far of a log that is being imported."""

    def session(self, id: str) -> LocalSession:
        return LocalSession(self.runtime._core, id)


Handler: TypeAlias = Callable[[Context, Any], Awaitable[object]]
H = TypeVar("H", bound=Handler)


@frozen
class Method:
    name: str
    kind: Kind
    summary: str
    params: type
    result: Any
    handler: Handler


class Table(dict[str, Method]):
    def method(self, name: str, kind: Kind, *, result: Any = None) -> Callable[[H], H]:
        """Declares `handler(context, params)`. One that returns ready-made JSON names its shape in `result`."""

        def declare(handler: H) -> H:
            hints = typing.get_type_hints(handler)
            summary = " ".join((handler.__doc__ or "").split())
            self[name] = Method(name, kind, summary, hints["params"], result or hints["return"], handler)
            return handler

        return declare
