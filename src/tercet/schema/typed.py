"""JSON as values of users' own types. msgspec does it, with a hook for paths and Pydantic models."""

from typing import Any, TypeVar

import msgspec

from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json

T = TypeVar("T")


def convert(value: Json, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind, dec_hook=decode_other)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidParams(f"the value is no {getattr(kind, '__name__', kind)}: {error}") from None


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
