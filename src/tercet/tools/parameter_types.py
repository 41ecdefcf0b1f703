"""What msgspec leaves to us in a tool's parameters: paths, Pydantic models, enums' types, and unknown nested names."""

import contextlib
import dataclasses
import pathlib
import typing
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect as kinds

from tercet.schema.json import SCALAR_NAMES, Json, JsonObject
from tercet.schema.typed import is_pydantic


def schema_of(kind: object) -> JsonObject:
    """Raises `TypeError` for a type that JSON cannot carry."""
    hoisted: JsonObject = {}

    def describe(other: Any) -> JsonObject:
        if isinstance(other, type) and issubclass(other, pathlib.PurePath):
            return {"type": "string"}
        if not is_pydantic(other):
            raise TypeError(getattr(other, "__name__", other))
        # References start from the root, where two models' definitions must not meet under one name.
        prefix = f"{len(hoisted)}."
        try:
            schema: JsonObject = other.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        except Exception as error:
            raise TypeError(f"{other.__name__}: {error}") from None
        hoisted.update({prefix + name: each for name, each in schema.pop("$defs", {}).items()})
        return schema

    whole = msgspec.json.schema(kind, schema_hook=describe)
    _type_enums(whole)
    return {**whole, "$defs": whole.get("$defs", {}) | hoisted}


def _type_enums(schema: Json) -> None:
    """Gemini refuses a request in which an `enum` has no `type`, and msgspec writes none."""
    if not isinstance(schema, dict):
        return
    types = {SCALAR_NAMES.get(type(choice)) for choice in schema.get("enum", ())}
    if len(types) == 1 and None not in types:
        schema.setdefault("type", types.pop())
    for inner in (
        *schema.get("properties", {}).values(),
        *schema.get("$defs", {}).values(),
        *schema.get("anyOf", ()),
        *schema.get("prefixItems", ()),
        *(schema.get(key) for key in ("items", "additionalProperties", "propertyNames")),
    ):
        _type_enums(inner)


def has_unchecked_constraint(*roots: object) -> bool:
    """Whether a Pydantic constraint or dataclass occurs outside a model, where msgspec would pass over it."""
    waiting, seen = list(roots), {}
    while waiting:
        kind = waiting.pop()
        if id(kind) in seen or is_pydantic(kind) or typing.get_origin(kind) is typing.ClassVar:
            continue
        seen[id(kind)] = kind
        if type(kind).__module__.startswith(("pydantic", "annotated_types")) or hasattr(kind, "__pydantic_validator__"):
            return True
        waiting += (*typing.get_args(kind), typing.get_origin(kind))
        waiting += (getattr(kind, alias, None) for alias in ("__value__", "__supertype__"))
        if isinstance(kind, type):
            waiting += (field.default for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
            with contextlib.suppress(NameError, TypeError):
                waiting += typing.get_type_hints(kind, include_extras=True).values()
    return False


def unknown_names(value: Json, kind: kinds.Type, path: str = "") -> Iterator[str]:
    """The paths of what decoding `value` would drop without a word."""
    match kind, value:
        case kinds.Metadata(type=inner), _:
            yield from unknown_names(value, inner, path)
        case kinds.UnionType(types=choices), _:
            for choice in choices:
                yield from unknown_names(value, choice, path)
        case kinds.DictType(value_type=inner), dict():
            for name, item in value.items():
                yield from unknown_names(item, inner, f"{path}.{name}")
        case kinds.StructType(tag_field=str(tag_field), tag=tag), dict() if value.get(tag_field, tag) != tag:
            pass
        case (kinds.DataclassType() | kinds.TypedDictType() | kinds.StructType()) as record, dict():
            fields = {field.encode_name: field.type for field in record.fields}
            for name, item in value.items():
                if name in fields:
                    yield from unknown_names(item, fields[name], f"{path}.{name}")
                elif name != getattr(kind, "tag_field", None):
                    yield f"{path}.{name}".removeprefix(".")
        case _, list():
            for index, (item, inner) in enumerate(zip(value, _item_types(kind, len(value)), strict=False)):
                yield from unknown_names(item, inner, f"{path}[{index}]")


def _item_types(kind: kinds.Type, count: int) -> tuple[kinds.Type, ...]:
    match kind:
        case kinds.CollectionType():
            return (kind.item_type,) * count
        case kinds.TupleType():
            return kind.item_types
        case kinds.NamedTupleType():
            return tuple(field.type for field in kind.fields)
    return ()
