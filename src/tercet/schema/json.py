"""JSON values, and what it takes for one to be storable."""

import math
from typing import Any, TypeAlias

from tercet.schema.errors import InvalidParams, LimitExceeded

# What users and models put in JSON has no shape that a type could state.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

MAX_DEPTH = 64
SCALAR_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
"""What JSON Schema calls these types."""


def valid_text(text: str) -> str:
    """`text` as valid Unicode: split surrogate pairs are joined, and lone halves become U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def copy_json(value: Json) -> Json:
    """A copy that shares nothing which can be changed."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else copy_json(item) for key, item in value.items()}
    return [copy_json(item) for item in value] if isinstance(value, list | tuple) else value


def check_text(value: object, field: str, max_bytes: int) -> str:
    """Returns `value` if it is valid Unicode text of at most `max_bytes` in UTF-8."""
    if not isinstance(value, str):
        raise InvalidParams(f"{field} must be a string, not {type(value).__name__}")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        raise InvalidParams(f"{field} is not valid Unicode: it holds a lone surrogate") from None
    if size > max_bytes:
        raise LimitExceeded(f"{field} has {size:,} bytes, and the limit is {max_bytes:,}")
    return value


def check_json(value: object, field: str, max_depth: int = MAX_DEPTH) -> None:
    """Raises unless `value` would come back from storage as the same JSON."""
    level = [value]
    for _ in range(max_depth + 1):
        below: dict[int, object] = {}
        for item in level:
            if isinstance(item, dict):
                for key in item:
                    if type(key) is not str:
                        raise InvalidParams(f"a key in {field} must be a string, not {type(key).__name__}")
                    check_text(key, f"a key in {field}", 2**31)
                below.update((id(child), child) for child in item.values())
            elif isinstance(item, list) or type(item) is tuple:
                below.update((id(child), child) for child in item)
            else:
                _check_scalar(item, field)
        if not below:
            return
        level = list(below.values())
    raise LimitExceeded(f"{field} is nested more than {max_depth} levels deep")


def _check_scalar(item: object, field: str) -> None:
    if isinstance(item, str):
        check_text(item, field, 2**31)
    elif isinstance(item, int):
        if not -(2**63) <= item < 2**64:
            raise InvalidParams(f"{field} holds an integer of more than 64 bits: use a string")
    elif type(item) is float:
        if not math.isfinite(item):
            raise InvalidParams(f"{field} holds {item}, which JSON cannot express")
    elif item is not None:
        raise InvalidParams(f"{field} holds a {type(item).__name__}, which is not a JSON value")
