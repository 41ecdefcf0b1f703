"""How methods are declared. A handler's annotations and docstring drive parsing, dispatch and `rpc.discover`.

Each verb of the session interface is a method too.
"""

import inspect
import typing
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
from attrs import field, frozen

from tercet.actors.storage.store import Store
from tercet.gateway.server.access import Caller
from tercet.gateway.server.subscriptions import Subscriptions
from tercet.schema.verbs import Kind, Verb, parameters_of


@frozen
class Context:
    """What a handler knows of its connection. Plain HTTP has no subscriptions."""

    caller: Caller
    subscriptions: Subscriptions | None
    waits: dict[str, trio.CancelScope] = field(factory=dict)
    """The requests that `rpc.cancel` can end, by id."""
    uploads: dict[str, bytearray] = field(factory=dict)
    """The pieces so far of a log that is being imported."""

    @property
    def store(self) -> Store:
        return self.caller.backend.core.store


H = TypeVar("H", bound=Callable[..., Awaitable[object]])


@frozen
class Method:
    name: str
    kind: Kind
    summary: str
    params: type
    result: Any
    start: Callable[[Context, Any], Awaitable[object]]
    """Takes an instance of `params`. A result of `None` is sent as an empty object."""


class Table(dict[str, Method]):
    def method(self, name: str, kind: Kind) -> Callable[[H], H]:
        """Declares `handler(context, **parameters)`. A user is shown of its result what `audience` allows."""

        def declare(handler: H) -> H:
            async def start(context: Context, given: object) -> object:
                return context.caller.backend.shown(await handler(context, **vars(given)))

            result, params = typing.get_type_hints(handler)["return"], parameters_of(handler, {})
            self[name] = Method(name, kind, _summary(handler), params, result, start)
            return handler

        return declare

    def add_verb(self, verb: Verb) -> None:
        def start(context: Context, params: object) -> Awaitable[object]:
            return wrapped(context.caller.backend.start(verb, params))

        async def wrapped(started: Awaitable[object]) -> object:
            return verb.to_wire(await started)

        self[verb.name] = Method(verb.name, verb.kind, _summary(verb.declaration), verb.params, verb.wire_result, start)


def _summary(function: object) -> str:
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
