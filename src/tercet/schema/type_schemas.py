"""The JSON Schema of a user's type. msgspec leaves to us paths, Pydantic models, stand-ins and the types of enums."""

import pathlib
from typing import Any

import msgspec
from msgspec import inspect as kinds

from tercet.schema.json import SCALAR_NAMES, Json, JsonObject
from tercet.schema.stand_ins import Choice, Record, inner_types, is_pydantic, types_in

_STAND_IN = "$tercet-stand-in"


def schema_of(kind: object) -> JsonObject:
    """Raises `TypeError` for a type that JSON cannot carry."""
    hoisted: JsonObject = {}
    stand_ins = [each for each in types_in(kind) if inner_types(each)]
    described = [kind, *(inner for each in stand_ins for inner in inner_types(each))]

    def describe(other: Any) -> JsonObject:
        if isinstance(other, Choice | Record):
            return {_STAND_IN: stand_ins.index(other)}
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

    def filled_in(schema: Json) -> Json:
        if not isinstance(schema, dict):
            return [filled_in(each) for each in schema] if isinstance(schema, list) else schema
        rest = {key: filled_in(each) for key, each in schema.items() if key != _STAND_IN}
        if _STAND_IN not in schema:
            return rest
        inner = [filled_in(schemas[described.index(each)]) for each in inner_types(stand_ins[schema[_STAND_IN]])]
        return (inner[0] if len(inner) == 1 else {"anyOf": inner}) | rest

    # All at once, so that two classes of one name get a definition each.
    schemas, definitions = msgspec.json.schema_components(described, schema_hook=describe)
    seen: set[str] = set()
    for schema, info in zip(schemas, kinds.multi_type_info(described), strict=True):
        _mark_times(schema, info, definitions, seen)
    whole: JsonObject = filled_in(schemas[0] | {"$defs": definitions})
    _type_enums(whole)
    return {**whole, "$defs": whole["$defs"] | hoisted}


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
