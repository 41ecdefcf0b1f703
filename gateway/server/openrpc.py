"""The OpenRPC document, made from the methods' types."""

import functools
import inspect
import types
import typing
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import attrs

from tercet.gateway.protocol import rpc
from tercet.gateway.protocol.shapes import Ended
from tercet.gateway.server.table import Method
from tercet.schema import codec
from tercet.schema.json import SCALAR_NAMES, JsonObject
from tercet.schema.updates import Delta, Progress, Synced
from tercet.schema.values import Event

_NOTIFICATIONS = {"event": Event, "delta": Delta, "progress": Progress, "synced": Synced, "ended": Ended}


@functools.cache
def version() -> str:
    from importlib import metadata

    return metadata.version("tercet")


def document(methods: Iterable[Method]) -> JsonObject:
    schemas: JsonObject = {}
    errors = {
        "InvalidParams": {"code": rpc.INVALID_PARAMS, "message": "data.type is invalid_params"},
        "Refused": {
            "code": rpc.SERVER_ERROR,
            "message": "data.type is not_found, conflict, forbidden, limit_exceeded or unavailable",
        },
    }
    return {
        "openrpc": "1.3.2",
        "info": {"title": "Tercet", "version": version()},
        "methods": [
            {
                "name": method.name,
                "summary": method.summary,
                "paramStructure": "by-name",
                "params": _fields(method.params, schemas),
                "result": {"name": "result", "schema": _schema(method.result, schemas)},
                "errors": [{"$ref": f"#/components/errors/{name}"} for name in errors],
            }
            for method in methods
        ],
        "x-notifications": {name: _schema(kind, schemas) for name, kind in _NOTIFICATIONS.items()},
        "components": {"schemas": schemas, "errors": errors},
    }


def _fields(kind: type, schemas: JsonObject) -> list[JsonObject]:
    """OpenRPC's content descriptors, which list the required ones first."""
    described = []
    for field in attrs.fields(attrs.resolve_types(kind)):
        schema = _schema(field.type, schemas)
        if isinstance(field.default, str | int | tuple):
            schema = {**schema, "default": codec.dump(field.default)}
        described.append({"name": field.name, "required": field.default is attrs.NOTHING, "schema": schema})
    return sorted(described, key=lambda each: not each["required"])


def _schema(kind: Any, schemas: JsonObject) -> JsonObject:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return {}
    if kind is types.NoneType:
        return {"type": "object"}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        members = [_schema(member, schemas) for member in arguments if member is not types.NoneType]
        return members[0] if len(members) == 1 else {"anyOf": members}
    if origin in (tuple, list):
        return {"type": "array", "items": _schema(arguments[0], schemas)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], schemas)}
    if kind is datetime:
        return {"type": "string", "format": "date-time"}
    if kind is Decimal:
        return {"type": ["string", "number"], "description": "Money. Results give it as a decimal string."}
    if kind in SCALAR_NAMES:
        return {"type": SCALAR_NAMES[kind]}
    if kind.__name__ not in schemas:
        # Listed before its fields are, because one of them may refer back to it.
        schema = schemas[kind.__name__] = {"type": "object"}
        fields = _fields(kind, schemas)
        schemas[kind.__name__] = schema | {
            "description": inspect.cleandoc(kind.__doc__ or kind.__name__),
            "properties": {field["name"]: field["schema"] for field in fields},
            "required": [field["name"] for field in fields if field["required"]],
        }
    return {"$ref": f"#/components/schemas/{kind.__name__}"}
