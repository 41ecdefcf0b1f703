"""Turns what a model gave as a call's arguments into an object that can be stored."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tercet.models.schemas import referred_to
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import MAX_DEPTH, SCALAR_NAMES, Json, JsonObject, check_json, copy_json, valid_text
from tercet.tools.tool import ToolError

MAX_ARGUMENT_CHARACTERS = 8 * 1024 * 1024
MAX_COERCED_DEPTH = 16
MAX_CHOICES = 32
_WITHOUT_SECONDS = re.compile(r"\A((?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d)(?=(?:Z|[+-]\d\d:\d\d)?\Z)")
_KINDS: dict[type, tuple[str, ...]] = defaultdict(
    lambda: ("other",),
    {str: ("string",), int: ("integer", "number"), float: ("number",), bool: ("boolean",)}
    | {list: ("array",), dict: ("object",), type(None): ("null",)},
)


def read_arguments(given: JsonObject | str) -> JsonObject:
    """Raises `ToolError`, with words that help the model to try again."""
    arguments = _load(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict):
        raise ToolError(f"The arguments must be a JSON object of names and values, not {given!r:.200}")
    try:
        try:
            check_json(arguments, "the object")
        except InvalidParams:
            arguments = _with_valid_text(arguments, MAX_DEPTH + 1)
            check_json(arguments, "the object")
    except TercetError as error:
        raise ToolError(f"The arguments cannot be used: {error}") from None
    return arguments if isinstance(given, str) else dict(copy_json(arguments))


def coerced(arguments: JsonObject, schema: JsonObject) -> JsonObject:
    """Each value of the wrong type, that has one possible meaning under the schema, as that meaning."""
    if _are_plain_and_right(arguments, schema.get("properties")):
        return arguments
    result = _coerced(arguments, schema, _Choices(schema), MAX_COERCED_DEPTH)
    return result if isinstance(result, dict) else arguments


def _are_plain_and_right(arguments: JsonObject, properties: Json) -> bool:
    """Most calls have only strings and numbers of the declared types, and need no search of the schema."""
    try:
        return all(
            properties[name]["type"] == SCALAR_NAMES[type(value)] and "format" not in properties[name]
            for name, value in arguments.items()
        )
    except (LookupError, TypeError):
        return False


def without_defaults(arguments: JsonObject, schema: JsonObject) -> Json:
    """One spelling for all arguments that mean the same."""
    properties = schema.get("properties", {})
    if _are_plain_and_right(arguments, properties) and all(
        type(value) is not float and "default" not in properties[name] for name, value in arguments.items()
    ):
        return arguments
    return _without_defaults(arguments, schema, _Choices(schema), MAX_COERCED_DEPTH)


class _Choices(dict[int, tuple[list[tuple[JsonObject, set[str]]], set[str]]]):
    """For each part of a schema, its alternatives with their types, and all of those types. Each is found once."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root

    def of(self, schema: Json) -> tuple[list[tuple[JsonObject, set[str]]], set[str]]:
        if id(schema) not in self:
            found = list(islice(_choices(schema, self._root, 2), MAX_CHOICES + 1))
            typed = [(each, _types_of(each)) for each in (found if len(found) <= MAX_CHOICES else [{}])]
            self[id(schema)] = typed, {kind for _, kinds in typed for kind in kinds}
        return self[id(schema)]


def _without_defaults(value: Json, schema: Json, lookup: _Choices, depth: int) -> Json:
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if not (depth and isinstance(value, list | dict)):
        return value
    fitting = [choice for choice, kinds in lookup.of(schema)[0] if _KINDS[type(value)][0] in kinds]
    if isinstance(value, list):
        items = fitting[0].get("items") if len(fitting) == 1 else None
        return [_without_defaults(item, items, lookup, depth - 1) for item in value]
    listed = [found for choice in fitting if isinstance(found := choice.get("properties"), dict)]
    plain = {}
    for name, item in value.items():
        known = next((each[name] for each in listed if name in each), None)
        if not (isinstance(known, dict) and _is_default(item, known, lookup)):
            plain[name] = _without_defaults(item, known, lookup, depth - 1)
    return plain


def _is_default(value: Json, schema: JsonObject, lookup: _Choices) -> bool:
    """A schema does not state a default of `None`, or one that a factory makes."""
    if "default" not in schema:
        return value is None if "null" in lookup.of(schema)[1] else value in ([], {})
    # In Python, `True` would equal 1.
    return (value, isinstance(value, bool)) == (schema["default"], isinstance(schema["default"], bool))


def _coerced(value: Json, schema: Json, lookup: _Choices, depth: int) -> Json:
    choices, allowed = lookup.of(schema)
    if "any" in allowed or not depth:
        return value
    if allowed.isdisjoint(_KINDS[type(value)]):
        value = next((each for each in _meanings(value) if not allowed.isdisjoint(_KINDS[type(each)])), value)
    fitting = [choice for choice, kinds in choices if _KINDS[type(value)][0] in kinds]
    if (
        isinstance(value, str)
        and fitting
        and all(each.get("format") in ("date", "date-time", "time") for each in fitting)
    ):
        return _WITHOUT_SECONDS.sub(r"\1:00", value)
    if len(fitting) == 1 and isinstance(value, list):
        return [_coerced(item, fitting[0].get("items"), lookup, depth - 1) for item in value]
    if (
        len(fitting) != 1
        or not isinstance(value, dict)
        or not isinstance(known := fitting[0].get("properties", {}), dict)
    ):
        return value
    required, other = fitting[0].get("required"), fitting[0].get("additionalProperties")
    return {
        name: _coerced(item, known.get(name, other), lookup, depth - 1)
        for name, item in value.items()
        # Many models send null for what they mean to leave out.
        if item is not None
        or (isinstance(required, list) and name in required)
        or not lookup.of(known.get(name))[1].isdisjoint(("null", "any"))
    }


def _choices(schema: Json, root: JsonObject, depth: int) -> Iterator[JsonObject]:
    schema = referred_to(schema, root)
    listed = schema.get("anyOf") or schema.get("oneOf")
    if "type" in schema or not (depth and isinstance(listed, list)):
        yield schema
        return
    for each in listed[: MAX_CHOICES + 1] or [{}]:
        yield from _choices(each, root, depth - 1)


def _types_of(schema: JsonObject) -> set[str]:
    kind = schema.get("type", "any")
    kinds = {str(each) for each in (kind[:8] if isinstance(kind, list) else [kind])}
    return kinds | {"null"} if schema.get("nullable") else kinds


def _meanings(value: Json) -> Iterator[Json]:
    if type(value) is int:
        yield str(value)
    elif type(value) is float and value.is_integer() and abs(value) < 2**53:
        yield int(value)
    elif isinstance(value, str):
        with suppress(ValueError, RecursionError, TercetError):
            meant = json.loads(value.lower() if value.isalpha() else value, strict=False)
            check_json(meant, "it")
            yield from (meant, *_meanings(meant)) if type(meant) is float else (meant,)


def _load(text: str) -> Json:
    if len(text) > MAX_ARGUMENT_CHARACTERS:
        raise ToolError(f"The arguments have more than {MAX_ARGUMENT_CHARACTERS:,} characters: send less at a time")
    if not text or text.isspace() or text == "null":
        return {}
    # Not orjson, which refuses half an emoji and silently rounds a long integer.
    try:
        value = json.loads(text, strict=False)
        # Some models encode the object twice.
        return json.loads(value, strict=False) if isinstance(value, str) and value.startswith("{") else value
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 60) : error.pos + 60]
        raise ToolError(
            f"The arguments are not valid JSON, or were cut short: {error}, near {near!r}. "
            "The tool did not run. Call it again with one whole JSON object."
        ) from None
    except RecursionError:
        raise ToolError(f"The arguments cannot be used: they are nested more than {MAX_DEPTH} levels deep") from None
    except ValueError:
        raise ToolError("The arguments cannot be used: they hold an integer of more than 64 bits") from None


def _with_valid_text(value: Json, depth: int) -> Json:
    if isinstance(value, str):
        return valid_text(value)
    if depth and isinstance(value, dict):
        return {_with_valid_text(key, 0): _with_valid_text(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_with_valid_text(item, depth - 1) for item in value]
    return value
