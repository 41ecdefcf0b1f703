"""Types that msgspec does not take, rewritten as types that it does.

msgspec calls a hook for a class that it does not know. So what it would refuse or pass over, such as a union of two
dataclasses or a Pydantic constraint, is replaced by an empty class that says how to load the value.
"""

import contextlib
import dataclasses
import functools
import inspect
import operator
import types
import typing
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec
from typing_extensions import get_type_hints, is_typeddict


class StandIn(type):
    """msgspec checks that its hook returns an instance of the class, which any value is."""

    def __instancecheck__(cls, instance: object) -> bool:
        return True


class Choice(StandIn):
    """A union. Its value is of the first member that fits."""

    members: tuple[Any, ...]


class Record(StandIn):
    """A class with a stand-in among its fields. `struct` has the same fields, and `original` is made from them."""

    original: Any
    struct: Any


def decodable(kind: Any) -> Any:
    """`kind`, or what takes its place. Raises `TypeError` or `NameError` if nothing can."""
    found = list(types_in(kind))
    models = [each for each in found if is_pydantic(each)]
    if any(_is_constraint(each) or _is_choice_of(each, models) for each in found):
        return _left_to_pydantic(kind)
    return _rewritten(kind, {})


def is_pydantic(kind: object) -> bool:
    """Without importing it: it is no dependency."""
    return hasattr(kind, "model_validate_json") and hasattr(kind, "model_json_schema")


def types_in(root: Any) -> Iterator[Any]:
    """Down to Pydantic's models, and not inside them."""
    waiting, seen = [root], {}
    while waiting:
        kind = waiting.pop()
        if id(kind) in seen or typing.get_origin(kind) is typing.ClassVar:
            continue
        seen[id(kind)] = kind
        yield kind
        if isinstance(kind, StandIn):
            waiting += inner_types(kind)
        elif not is_pydantic(kind):
            waiting += (*typing.get_args(kind), typing.get_origin(kind))
            waiting += (getattr(kind, alias, None) for alias in ("__value__", "__supertype__"))
            if isinstance(kind, type):
                waiting += (each.default for each in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
                with contextlib.suppress(NameError, TypeError):
                    waiting += typing.get_type_hints(kind, include_extras=True).values()


def inner_types(kind: object) -> tuple[Any, ...]:
    return kind.members if isinstance(kind, Choice) else (kind.struct,) if isinstance(kind, Record) else ()


def _rewritten(kind: Any, records: dict[Any, Record]) -> Any:
    """`records` are those met so far, since a class may contain itself."""
    if _is_taken(kind):
        return kind
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return typing.Annotated[_rewritten(arguments[0], records), *arguments[1:]]
    if _is_union(kind):
        members = tuple([_rewritten(each, records) for each in arguments])
        joined = functools.reduce(operator.or_, members)
        return joined if _is_taken(joined) else Choice("value", (), {"members": members})
    if _is_record(origin or kind):
        return records.get(kind) or _record(kind, records)
    if arguments and isinstance(origin, type):
        return types.GenericAlias(
            origin, tuple([each if each is ... else _rewritten(each, records) for each in arguments])
        )
    aliased = getattr(kind, "__value__", None) or getattr(kind, "__supertype__", None)
    return kind if aliased is None else _rewritten(aliased, records)


def _record(kind: Any, records: dict[Any, Record]) -> Record:
    original = typing.get_origin(kind) or kind
    record = records[kind] = Record(original.__name__, (), {"original": original})
    variables = dict(zip(getattr(original, "__parameters__", ()), typing.get_args(kind), strict=False))
    fields = [
        (name, _rewritten(_filled_in(hint, variables), records), msgspec.NODEFAULT if is_required else msgspec.UNSET)
        for name, hint, is_required in _fields_of(original)
    ]
    record.struct = msgspec.defstruct(
        original.__name__, fields, module=original.__module__, kw_only=True, forbid_unknown_fields=True
    )
    return record


def _fields_of(record: Any) -> Iterator[tuple[str, Any, bool]]:
    """The name and type of each, and whether it is required."""
    hints = get_type_hints(record, include_extras=True)
    if not is_typeddict(record):
        for name, each in inspect.signature(record).parameters.items():
            yield name, hints.get(name, each.annotation), each.default is each.empty
        return
    for name, hint in hints.items():
        mark: object = typing.get_origin(hint)
        if mark in (typing.Required, typing.NotRequired):
            yield name, typing.get_args(hint)[0], mark is typing.Required
        else:
            yield name, hint, name in record.__required_keys__


def _filled_in(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return variables.get(hint, Any)
    open_ones = () if isinstance(hint, type) else getattr(hint, "__parameters__", ())
    return hint[tuple([variables.get(each, Any) for each in open_ones])] if open_ones else hint


def _left_to_pydantic(kind: Any) -> StandIn:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError as error:
        raise TypeError(str(error)) from None
    methods = {"model_validate_json": adapter.validate_json, "model_json_schema": adapter.json_schema}
    return StandIn("value", (), methods)


def _is_taken(kind: Any) -> bool:
    try:
        msgspec.json.Decoder(kind)
    except TypeError:
        return False
    return True


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


def _is_record(kind: Any) -> bool:
    is_tuple = hasattr(kind, "_fields") or hasattr(kind, "__struct_fields__")
    return isinstance(kind, type) and (
        is_tuple or attrs.has(kind) or is_typeddict(kind) or dataclasses.is_dataclass(kind)
    )


def _is_choice_of(kind: Any, models: list[Any]) -> bool:
    members = [each for each in typing.get_args(kind) if each is not types.NoneType]
    return _is_union(kind) and len(members) > 1 and any(each in models for each in members)


def _is_constraint(kind: Any) -> bool:
    """Outside a model, msgspec would pass over it."""
    is_pydantics = type(kind).__module__.startswith(("pydantic", "annotated_types"))
    has_hook = hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__get_pydantic_core_schema__")
    return not is_pydantic(kind) and (is_pydantics or has_hook)
