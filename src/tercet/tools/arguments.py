"""Turns what a model gave as a call's arguments into an object that can be stored."""

import json

from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import MAX_DEPTH, Json, JsonObject, check_json, copy_json, valid_text
from tercet.tools.tool import ToolError

MAX_ARGUMENT_CHARACTERS = 8 * 1024 * 1024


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


def _load(text: str) -> Json:
    if len(text) > MAX_ARGUMENT_CHARACTERS:
        raise ToolError(f"The arguments have more than {MAX_ARGUMENT_CHARACTERS:,} characters: send less at a time")
    if not text or text.isspace():
        return {}
    # Not orjson, which refuses half an emoji and silently rounds a long integer.
    try:
        return json.loads(text)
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
