"""JSON as values of users' own types. msgspec does it, with a hook for paths and Pydantic models."""

import contextlib
import dataclasses
import types
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json

T = TypeVar("T")


def convert(value: Json, kind: type[T]) -> T:
    try:
        decoded: T = msgspec.json.decode(msgspec.json.encode(value), type=decodable(kind), dec_hook=decode_other)
        return decoded
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidParams(f"the value is no {getattr(kind, '__name__', kind)}: {error}") from None


def decodable(kind: Any) -> Any:
    """A type that msgspec takes. What only Pydantic understands becomes a stand-in that behaves as a model does."""
    found = list(_types_in(kind))
    models = [each for each in found if is_pydantic(each)]
    if not any(_is_constraint(each) or _is_choice_of(each, models) for each in found):
        return kind
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError as error:
        raise TypeError(str(error)) from None
    methods = {"model_validate_json": adapter.validate_json, "model_json_schema": adapter.json_schema}
    return _Anything("value", (), methods)


class _Anything(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return True


def _is_choice_of(kind: Any, models: list[Any]) -> bool:
    members = [each for each in typing.get_args(kind) if each is not types.NoneType]
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return is_union and len(members) > 1 and any(each in models for each in members)


def _is_constraint(kind: Any) -> bool:
    """Outside a model, msgspec would pass over it."""
    is_pydantics = type(kind).__module__.startswith(("pydantic", "annotated_types"))
    return not is_pydantic(kind) and (is_pydantics or hasattr(kind, "__pydantic_validator__"))


def _types_in(root: Any) -> Iterator[Any]:
    """Down to Pydantic's models, and not inside them."""
    waiting, seen = [root], {}
    while waiting:
        kind = waiting.pop()
        if id(kind) in seen or typing.get_origin(kind) is typing.ClassVar:
            continue
        seen[id(kind)] = kind
        yield kind
        if is_pydantic(kind):
            continue
        waiting += (*typing.get_args(kind), typing.get_origin(kind))
        waiting += (getattr(kind, alias, None) for alias in ("__value__", "__supertype__"))
        if isinstance(kind, type):
            waiting += (field.default for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
            with contextlib.suppress(NameError, TypeError):
                waiting += typing.get_type_hints(kind, include_extras=True).values()


def decode_other(kind: Any, value: Json) -> object:
    """msgspec's hook. It adds the place to a `TypeError` or `ValueError`."""
    if is_pydantic(kind):
        import pydantic

        try:
            return kind.model_validate_json(msgspec.json.encode(value))
        except pydantic.ValidationError as error:
            causes = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
            raise ValueError("; ".join(f"`{at}`: {why}" if at else why for at, why in causes)) from None
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return kind(value)


def is_pydantic(kind: object) -> bool:
    """Without importing it: it is no dependency."""
    return hasattr(kind, "model_validate_json") and hasattr(kind, "model_json_schema")
