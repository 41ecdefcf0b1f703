"""How methods are declared. A handler's annotations and docstring drive parsing, dispatch and `rpc.discover`.

Each verb of the session interface is a method too. A group of the others is a module with a `Table` of its own,
which `methods.py` includes.
"""

import inspect
import typing
from collections.abc import Awaitable, Callable
from types import NoneType
from typing import Any, TypeAlias, TypeVar

import trio
from attrs import field, frozen

from tercet.gateway.protocol.shapes import Empty
from tercet.gateway.server.access import Caller
from tercet.gateway.server.subscriptions import Subscriptions
from tercet.schema.verbs import Kind, Verb


@frozen
class Context:
    """What a handler knows of its connection. Plain HTTP has no subscriptions."""

    caller: Caller
    subscriptions: Subscriptions | None
    waits: dict[str, trio.CancelScope] = field(factory=dict)
    """The requests that `rpc.cancel` can end, by id."""
    uploads: dict[str, bytearray] = field(factory=dict)
    """The pieces so far of a log that is being imported."""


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
            self[name] = Method(name, kind, _summary(handler), hints["params"], result or hints["return"], handler)
            return handler

        return declare

    def add_verb(self, verb: Verb) -> None:
        def handler(context: Context, params: object) -> Awaitable[object]:
            return in_object(context.caller.backend.start(verb, params))

        async def in_object(started: Awaitable[object]) -> object:
            result = await started
            return verb.wrapper(result) if verb.wrapper else Empty() if result is None else result

        result = verb.wrapper or (Empty if verb.result is NoneType else verb.result)
        self[verb.name] = Method(verb.name, verb.kind, _summary(verb.declaration), verb.params, result, handler)


def _summary(function: object) -> str:
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
