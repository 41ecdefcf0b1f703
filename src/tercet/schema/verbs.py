"""Verbs: the calls of the session interface, each declared once by a signature, a docstring and `@verb`.

The embedded handle, the client, the gateway's method and its OpenRPC schema are all made from that declaration.
"""

import functools
import inspect
import os
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from decimal import Decimal
from types import GenericAlias, NoneType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, cast

import attrs

from tercet.schema import codec
from tercet.schema.errors import InvalidParams
from tercet.schema.ids import IdType
from tercet.schema.json import Json, JsonObject
from tercet.schema.money import write_amount
from tercet.schema.updates import Update
from tercet.schema.values import Listing, Receipt, Session

if TYPE_CHECKING:
    from tercet.schema.maintenance import Imported

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])
_CURSOR: Any = str | None

Kind: TypeAlias = Literal["read", "write", "writes", "prompt", "subscription", "wait", "work"]
"""How a gateway orders, counts and ends a request.

| Kind         | Starts                                  | Counts against | When the connection ends |
|--------------|-----------------------------------------|----------------|--------------------------|
| read         | after earlier writes to its subject     | requests       | cancelled                |
| subscription | the same, and holds up later reads      | requests       | cancelled                |
| wait         | after earlier writes to its subject     | waits          | cancelled                |
| write        | before the next request is read         | requests       | finished                 |
| writes       | the same, and holds up later writes     | requests       | finished                 |
| prompt       | as write: calling its handler queues it | requests       | finished                 |
| work         | before the next request is read         | waits          | cancelled                |
"""


@attrs.frozen(slots=False, eq=False)
class Verb:
    name: str
    kind: Kind
    declaration: Callable[..., object]
    repeatable: bool
    new_id: IdType | None
    result_field: str | None

    @functools.cached_property
    def params(self) -> type:
        """The class of its arguments. A verb of one session has `session_id` first."""
        is_of_session = self.declaration.__qualname__.startswith("SessionHandle.")
        return parameters_of(self.declaration, {"session_id": attrs.field(type=str)} if is_of_session else {})

    @functools.cached_property
    def result(self) -> Any:
        """What a transport answers. A handle travels as its `Session`."""
        return Session if self.gives_handle else typing.get_type_hints(self.declaration)["return"]

    @functools.cached_property
    def gives_handle(self) -> bool:
        return "SessionHandle" in str(self.declaration.__annotations__["return"])

    @functools.cached_property
    def wire_result(self) -> Any:
        """The type of its result on the wire."""
        if self.result_field is None:
            return self.result
        fields = {self.result_field: attrs.field(type=self.result)}
        if self._is_paged:
            items: Any = GenericAlias(tuple, (*typing.get_args(self.result), ...))
            fields = {self.result_field: attrs.field(type=items), "cursor": attrs.field(type=_CURSOR, default=None)}
        return attrs.make_class(self.result_field.title(), fields)

    def to_wire(self, result: Any) -> object:
        if self.result_field is None:
            return result
        return self.wire_result(tuple(result), result.cursor) if self._is_paged else self.wire_result(result)

    def from_wire(self, answer: Json) -> Any:
        loaded = None if self.result is NoneType else codec.load(answer, self.wire_result)
        if self.result_field is None:
            return loaded
        value = getattr(loaded, self.result_field)
        return Listing.of(value, answer.get("cursor")) if self._is_paged else value

    @property
    def _is_paged(self) -> bool:
        return typing.get_origin(self.result) is Listing

    def wire_params(self, params: object) -> JsonObject:
        """What is left at its default is left out, so a gateway need not know a parameter that is not used."""
        fields = attrs.fields_dict(self.params)
        given = {name: value for name, value in vars(params).items() if value is not fields[name].default}
        return {name: _plain(value, fields[name].type, name) for name, value in given.items()}

    async def send_repeatably(self, params: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        """For a `send` that may go out more than once: what the verb creates gets its id beforehand."""
        if self.new_id is None or params.id is not None:
            return await send(params)
        result = await send(attrs.evolve(params, id=self.new_id.create()))
        # Under an id that was made here, only this call's own resending can be a duplicate.
        return attrs.evolve(result, duplicate=False) if isinstance(result, Receipt) else result


class Named(Protocol):
    """A tool. Only its name travels."""

    @property
    def name(self) -> str: ...


class Transport(Protocol):
    """Carries verbs to wherever the sessions are."""

    async def call(self, verb: Verb, params: Any) -> Any: ...

    def subscribe(
        self, session_id: str, after: int, progress: bool
    ) -> AbstractAsyncContextManager[AsyncIterator[Update]]: ...

    async def import_log(self, log: bytes) -> "Imported": ...


VERBS: dict[str, Verb] = {}


def verb(
    name: str, kind: Kind, *, repeatable: bool = False, new_id: IdType | None = None, result_field: str | None = None
) -> Callable[[F], F]:
    """Declares a verb under its name on the wire, and gives the method its body.

    A client sends a read again after a lost connection, and so it does any verb that is `repeatable`, or that makes an
    `id` of the type `new_id`. On the wire, a result that is no object goes in one, under `result_field`.
    """

    def declare(declaration: F) -> F:
        is_repeatable = repeatable or kind == "read" or new_id is not None
        declared = VERBS[name] = Verb(name, kind, declaration, is_repeatable, new_id, result_field)

        @functools.wraps(declaration)
        async def method(self: Any, /, *arguments: object, **options: object) -> object:
            result = await self._transport.call(declared, declared.params(*self._subject, *arguments, **options))
            return self._handle(result.id) if declared.gives_handle else result

        return cast(F, method)

    return declare


def parameters_of(function: Callable[..., object], fields: dict[str, Any]) -> type:
    """A class with `fields`, and then one for each of the function's parameters after its first."""
    hints: dict[str, Any] = typing.get_type_hints(function)
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        kind, default = hints[name], attrs.NOTHING if parameter.default is parameter.empty else parameter.default
        if typing.get_origin(kind) is Sequence:
            kind = GenericAlias(tuple, (*typing.get_args(kind), ...))
        converter = _name_of if Named in typing.get_args(kind) else None
        if converter:
            kind = str if default is attrs.NOTHING else str | None
        is_named = parameter.kind is parameter.KEYWORD_ONLY
        fields[name] = attrs.field(type=kind, default=default, kw_only=is_named, converter=converter)
    made: Any = attrs.make_class(function.__name__, fields, repr=False)
    made.__init__.__qualname__ = function.__qualname__
    return cast(type, made)


def _name_of(value: object) -> Any:
    """A function that an agent was given as it is, is the tool of its own name."""
    return getattr(value, "name", None) or getattr(value, "__name__", value)


def _plain(value: object, kind: Any, name: str) -> Json:
    if typing.get_origin(kind) is tuple and isinstance(value, list | tuple):
        return [_plain(item, typing.get_args(kind)[0], f"{name}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, datetime):
        return value.isoformat()
    kind = next(filter(attrs.has, typing.get_args(kind)), kind)
    if not attrs.has(kind):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, kind):
        raise InvalidParams(f"{name} must be of the type {kind.__name__}, not {type(value).__name__}")
    return {
        key: write_amount(each) if isinstance(each, Decimal) else each for key, each in codec.fields_of(value).items()
    }
