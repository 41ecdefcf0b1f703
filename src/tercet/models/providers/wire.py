"""JSON as providers write it: any field may be absent, null or of the wrong type."""

import json

import orjson

from tercet.schema.errors import TercetError
from tercet.schema.json import Json, JsonObject, check_json, valid_text


def dumps(value: Json) -> bytes:
    """`value` as valid UTF-8, even if it holds a lone surrogate or a huge integer."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return valid_text(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def loads(data: bytes | str) -> Json:
    """The value, or `None` if `data` is not JSON. Half a surrogate pair is kept, for its other half may follow."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            return json.loads(data if isinstance(data, str) else data.decode(errors="replace"), strict=False)
        except (ValueError, RecursionError):
            return None


def as_object(value: Json) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_objects(value: Json) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else ""


def as_index(value: Json) -> int | None:
    return value if type(value) is int else None


def as_count(value: Json) -> int:
    return value if type(value) is int and 0 <= value < 2**32 else 0


def as_arguments(value: Json) -> str:
    """A call's arguments as text, although some servers send the object itself."""
    return value if isinstance(value, str) else "" if value is None else dumps(value).decode()


def storable(fields: JsonObject) -> JsonObject | None:
    """The fields that have a value, as a part's `opaque`."""
    try:
        kept = orjson.loads(dumps({name: value for name, value in fields.items() if value}))
        check_json(kept, "provider data", max_depth=16)
    except (TercetError, ValueError, RecursionError):
        return None
    return as_object(kept) or None
