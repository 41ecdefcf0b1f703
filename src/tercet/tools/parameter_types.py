"""What msgspec leaves to us in a tool's parameters: paths, Pydantic models, enums' types, and unknown nested names."""

import pathlib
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
    _mark_times(whole, kinds.type_info(kind), whole.get("$defs", {}), set())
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


def _mark_times(schema: JsonObject, kind: kinds.Type, definitions: JsonObject, seen: set[str]) -> None:
    """msgspec gives a time a format only if its zone is constrained, and a model then writes anything."""
    is_record = isinstance(kind, kinds.DataclassType | kinds.TypedDictType | kinds.StructType)
    if is_record and (reference := schema.get("$ref", "")) and reference not in seen:
        seen.add(reference)
        schema = definitions.get(reference.rpartition("/")[2], {})
    inner: list[tuple[Json, kinds.Type]] = []
    match kind:
        case kinds.DateTimeType() | kinds.TimeType() if schema.get("type") == "string":
            schema.setdefault("format", "date-time" if isinstance(kind, kinds.DateTimeType) else "time")
        case kinds.Metadata():
            inner = [(schema, kind.type)]
        case kinds.UnionType():
            inner = [(each, choice) for each in schema.get("anyOf", ()) for choice in kind.types]
        case kinds.CollectionType():
            inner = [(schema.get("items"), kind.item_type)]
        case kinds.DictType():
            inner = [(schema.get("additionalProperties"), kind.value_type)]
        case kinds.TupleType():
            inner = list(zip(schema.get("prefixItems", ()), kind.item_types, strict=False))
        case kinds.DataclassType() | kinds.TypedDictType() | kinds.StructType():
            inner = [(schema.get("properties", {}).get(field.encode_name), field.type) for field in kind.fields]
    for each, of_type in inner:
        if isinstance(each, dict):
            _mark_times(each, of_type, definitions, seen)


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
