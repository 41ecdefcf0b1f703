"""Checks of what callers pass to the session interface. Each error names the field."""

import re
from typing import Any, TypeVar, get_args

import orjson

from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import Json, JsonObject, check_json, check_text, copy_json

T = TypeVar("T")

MAX_PAGE = 1000
MAX_SEQ = 2**63 - 2
MAX_OWNER_BYTES = 256
MAX_METADATA_BYTES = 16_384
MAX_METADATA_DEPTH = 32
MAX_NAME_BYTES = 256
MAX_VALUE_BYTES = 4 * 2**20


def check_choice(value: T, field: str, choices: Any) -> T:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise InvalidParams(f"{field} must be {' or '.join(map(repr, get_args(choices)))}, not {value!r:.60}")
    return value


def check_flag(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidParams(f"{field} must be true or false, not {value!r:.60}")
    return value


def check_integer(value: object, field: str, least: int, most: int = MAX_SEQ) -> int:
    if type(value) is not int or not least <= value <= most:
        bounds = f"of at least {least}" if most == MAX_SEQ else f"from {least} to {most:,}"
        raise InvalidParams(f"{field} must be an integer {bounds}, not {value!r:.60}")
    return value


def check_name(value: object, field: str, max_bytes: int) -> str:
    """Text that is used as a key, in SQL or in a path."""
    name = check_text(value, field, max_bytes)
    if not name or "\0" in name:
        raise InvalidParams(f"{field} must be neither empty nor hold a NUL character")
    return name


def check_owner(value: object, field: str) -> str:
    return check_name(value, field, MAX_OWNER_BYTES)


def check_metadata(value: object, field: str = "metadata") -> JsonObject | None:
    """Returns a copy, so that the caller's later changes do not reach the session."""
    if value is None:
        return None
    if not isinstance(value, dict):
        raise InvalidParams(f"{field} must be a JSON object, not {type(value).__name__}")
    check_json(value, field, MAX_METADATA_DEPTH)
    if (size := len(orjson.dumps(value))) > MAX_METADATA_BYTES:
        raise LimitExceeded(f"{field} has {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}")
    return dict(copy_json(value))


def check_value(value: object, field: str) -> Json:
    """JSON that goes into the log: a step's result, a signal's value, a wait's request. Returns it as it reads back."""
    check_json(value, field)
    if len(encoded := orjson.dumps(value)) > MAX_VALUE_BYTES:
        raise LimitExceeded(f"{field} has {len(encoded):,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
    return orjson.loads(encoded)


def check_prompt(text: object, field: str, max_bytes: int) -> str:
    if not (checked := check_text(text, field, max_bytes)) or checked.isspace():
        raise InvalidParams(f"{field} must not be blank")
    return checked


def check_workspace_name(name: object, field: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name)):
        raise InvalidParams(f"{field} must be a letter or digit and up to 63 of A-Z a-z 0-9 _ . -, not {name!r:.80}")
    return name
