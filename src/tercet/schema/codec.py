"""Turns attrs values into JSON and back.

A field at its default is left out, unless it is declared with `always`. `parse` reads what comes from outside, and
coerces nothing. `load` and `decode` read what Tercet wrote, and pass over fields that they do not know.
"""

import functools
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, TypeVar

import attrs
import cattrs
import orjson
from cattrs.gen import make_dict_unstructure_fn, override

from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import Json
from tercet.schema.money import read_amount, write_amount

T = TypeVar("T")

ALWAYS = {"always": True}
"""Field metadata: write this field even when it has its default."""

TRANSIENT = {"transient": True}
"""Field metadata: never write this field."""


def dump(value: object) -> Json:
    """`value` as plain dicts, lists and scalars."""
    return orjson.loads(orjson.dumps(value, default=fields_of))


def to_json(value: object) -> Json:
    """Turns Tercet's values into plain JSON data, in the form that the gateway sends.

    Args:
        value: Any of Tercet's values or errors, or lists and dicts of them.

    Returns:
        Dicts, lists and scalars. Absent fields are left out, money is a decimal string, and an error has a `type` and a
        `message`.

    Raises:
        InvalidParams: `value` holds something else.
    """
    try:
        return orjson.loads(orjson.dumps(value, default=_public_fields))
    except TypeError as error:
        raise InvalidParams(f"to_json takes Tercet's values and JSON data: {error}") from None


def encode(value: object) -> str:
    """`value` as JSON text."""
    return orjson.dumps(value, default=fields_of).decode()


def load(data: Json, kind: type[T]) -> T:
    """Rebuilds a value that Tercet dumped."""
    return _trusted.structure(data, kind)


def decode(text: str | bytes, kind: type[T]) -> T:
    """Rebuilds a value that Tercet encoded."""
    return _trusted.structure(orjson.loads(text), kind)


def parse(data: object, kind: type[T], name: str = "") -> T:
    """Reads a value from outside. Raises `InvalidParams`, naming each wrong field by its path below `name`."""
    try:
        return _strict.structure(data, kind)
    except (cattrs.BaseValidationError, _Mismatch) as error:
        raise InvalidParams("; ".join(list(_explain(error, name))[:5])) from None


class _Mismatch(Exception):
    def __init__(self, wanted: str, value: object) -> None:
        found = repr(value[:40]) if isinstance(value, str) else _JSON_NAMES.get(type(value), type(value).__name__)
        super().__init__(f"must be {wanted}, not {found}")


_JSON_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
    types.NoneType: "null",
}


def _explain(error: BaseException, path: str) -> Iterator[str]:
    if isinstance(error, cattrs.ClassValidationError):
        fields, others = error.group_exceptions()
        for inner, note in fields:
            yield from _explain(inner, f"{path}.{note.name}".lstrip("."))
        for inner in others:
            yield from _explain(inner, path)
    elif isinstance(error, cattrs.IterableValidationError):
        for inner, item in error.group_exceptions()[0]:
            yield from _explain(inner, f"{path}[{item.index!r:.40}]")
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = ", ".join(field.name for field in attrs.fields(error.cl)) or "none"
        unknown = ", ".join(f"{key!r:.40}" for key in sorted(error.extra_fields)[:5])
        yield f"unknown field {unknown}{f' in {path}' if path else ''} (known: {known})"
    elif isinstance(error, KeyError):
        yield f"{path} is required"
    elif isinstance(error, InvalidParams):
        yield f"{path}: {error}".removeprefix(": ")
    else:
        yield f"{path or 'the value'} {error}"


def fields_of(value: object) -> Any:
    """One level of a value. orjson walks the containers below it, which is much faster than doing so in Python."""
    return _unstructurer(type(value))(value)  # type: ignore[arg-type]


def _public_fields(value: object) -> Any:
    if isinstance(value, TercetError):
        return {"type": value.type, "message": str(value)}
    return list(value) if isinstance(value, tuple) else fields_of(value)


@functools.cache
def _unstructurer(kind: type) -> Callable[[Any], Any]:
    if kind is Decimal:
        return write_amount
    overrides: dict[str, Any] = {
        field.name: override(
            omit=field.metadata.get("transient", False),
            omit_if_default=not field.metadata.get("always"),
            unstruct_hook=cattrs.fns.identity,
        )
        for field in attrs.fields(kind)
    }
    return make_dict_unstructure_fn(kind, _trusted, **overrides)


def _made_of(*origins: object) -> Callable[[Any], bool]:
    return lambda kind: typing.get_origin(kind) in origins


def _strict_union(kind: Any, converter: cattrs.Converter) -> Callable[[Any, Any], Any]:
    """`None` in a union means that the field may be absent, never that it may be null."""
    members = [member for member in typing.get_args(kind) if member is not types.NoneType]
    if len(members) == 1:
        return lambda value, _: converter.structure(value, members[0])
    by_tag = {attrs.fields(member).type.default: member for member in members}

    def structure(value: Any, _: Any) -> Any:
        tag = value.get("type") if isinstance(value, dict) else None
        if not isinstance(tag, str) or tag not in by_tag:
            raise _Mismatch(f"an object whose type is one of {', '.join(by_tag)}", value)
        return converter.structure(value, by_tag[tag])

    return structure


def _strict_choice(value: Any, kind: Any) -> Any:
    choices = typing.get_args(kind)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise _Mismatch(" or ".join(map(repr, choices)), value)
    return value


def _strict_scalar(value: Any, kind: type) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise _Mismatch(_JSON_NAMES[kind], value)


def _strict_time(value: Any, _: type) -> datetime:
    with suppress(ValueError, TypeError):
        return datetime.fromisoformat(value.upper() if isinstance(value, str) else value)
    raise _Mismatch("a time with its offset, such as 2026-01-31T08:00:00Z", value)


def _strict_amount(value: Any, _: type) -> Decimal:
    with suppress(InvalidParams):
        return read_amount(value)
    raise _Mismatch("a number of 0 or more, such as 2.50", value)


def _shaped(shape: type, hook: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def structure(value: Any, kind: Any) -> Any:
        if not isinstance(value, shape):
            raise _Mismatch(_JSON_NAMES[shape], value)
        return hook(value, kind)

    return structure


def _strict_converter() -> cattrs.Converter:
    strict = cattrs.Converter(forbid_extra_keys=True)
    for scalar in (str, int, float, bool):
        strict.register_structure_hook(scalar, _strict_scalar)
    strict.register_structure_hook(datetime, _strict_time)
    strict.register_structure_hook(Decimal, _strict_amount)
    strict.register_structure_hook_func(_made_of(Literal), _strict_choice)
    strict.register_structure_hook_factory(_made_of(typing.Union, types.UnionType), _strict_union)
    strict.register_structure_hook_factory(
        attrs.has, lambda kind: _shaped(dict, strict.gen_structure_attrs_fromdict(kind))
    )
    strict.register_structure_hook_factory(
        _made_of(dict), lambda kind: _shaped(dict, cattrs.cols.mapping_structure_factory(kind, strict))
    )
    strict.register_structure_hook_factory(
        _made_of(tuple),
        lambda kind: _shaped(list, cattrs.cols.homogenous_tuple_structure_factory(kind, strict)),
    )
    return strict


_strict = _strict_converter()
_trusted = cattrs.Converter(detailed_validation=False)
_trusted.register_structure_hook(Decimal, lambda text, _: Decimal(text))
_trusted.register_structure_hook_func(lambda kind: kind == dict[str, Any], lambda value, _: value)
