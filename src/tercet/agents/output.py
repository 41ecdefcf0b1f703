"""A typed answer: the tool through which a model gives it, and the check of its calls."""

import re
from collections.abc import Callable
from typing import Any

import orjson

from tercet.models.model import ToolSpec
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams
from tercet.schema.events import AnswersWith
from tercet.schema.json import Json, JsonObject, check_json, copy_json
from tercet.tools.parameters import Parameters
from tercet.tools.tool import ToolError

DESCRIPTION = "Give your final answer. This ends your work, and is the only way to answer: plain text is not read."
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", *_DEFINITIONS}


class TypedOutput:
    """Providers take only an object as a tool's arguments, so any other value goes under the name `value`."""

    def __init__(self, given: object) -> None:
        schema, self._check = _of_schema(given) if isinstance(given, dict) else _of_type(given)
        definitions = {key: schema.pop(key) for key in _DEFINITIONS if key in schema}
        is_object = schema.get("type", "object") == "object" and "properties" in schema
        self.answers_with: AnswersWith = "arguments" if is_object else "value"
        root = schema if is_object else {"properties": {"value": schema}, "required": ["value"]}
        self.spec = ToolSpec(FINAL_ANSWER, DESCRIPTION, {"type": "object"} | root | definitions)

    def check(self, arguments: JsonObject) -> None:
        """Raises `ToolError`, with words that help the model to try again."""
        if self.answers_with == "value" and arguments.keys() != {"value"}:
            raise _invalid("give exactly one argument, named `value`")
        self._check(arguments["value"] if self.answers_with == "value" else arguments)


def _of_type(kind: object) -> tuple[JsonObject, Callable[[Json], None]]:
    def holder(value: Any) -> None: ...

    def check(value: Json) -> None:
        try:
            parameters.parse({"value": value})
        except ToolError as error:
            cause = str(error).partition("): ")[2].removesuffix(" - at `value`")
            raise _invalid(cause.replace("`value.", "`")) from None

    holder.__annotations__["value"] = kind
    try:
        if isinstance(kind, str | int | float | list | tuple):
            raise InvalidParams(f"is {kind!r:.60}")
        parameters = Parameters(holder, FINAL_ANSWER)
    except InvalidParams as error:
        cause = str(error).rpartition("'value' ")[2]
        raise InvalidParams(f"output must be a type, or a JSON Schema as a dict, and it {cause}") from None
    schema, definitions = parameters.spec.parameters["properties"]["value"], parameters.spec.parameters.get("$defs", {})
    if reference := schema.get("$ref"):
        schema = definitions[name := reference.removeprefix("#/$defs/")]
        if orjson.dumps(reference) not in orjson.dumps(definitions):
            del definitions[name]
    return schema | ({"$defs": definitions} if definitions else {}), check


def _of_schema(given: JsonObject) -> tuple[JsonObject, Callable[[Json], None]]:
    import jsonschema
    import referencing
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def check(value: Json) -> None:
        if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            raise _invalid(f"{error.message:.500} - at `{error.json_path}`")

    check_json(given, "output")
    kind = jsonschema.validators.validator_for(given, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(given)
    except jsonschema.SchemaError as error:
        raise InvalidParams(f"output is no valid JSON Schema: {error.message:.300}, at {error.json_path}") from None
    if given.keys().isdisjoint(kind.VALIDATORS) and (unknown := given.keys() - _ANNOTATIONS):
        raise InvalidParams(f"output is no JSON Schema, in which {min(unknown)!r:.60} would go under 'properties'")
    # With a registry of its own, it fetches nothing.
    validator = kind(copy_json(given), registry=referencing.Registry())
    resolver = referencing.Registry().resolver_with_root(DRAFT202012.create_resource(given))
    for reference in map(orjson.loads, re.findall(rb'"\$ref":("(?:[^"\\]|\\.)*")', orjson.dumps(given))):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise InvalidParams(
                f"output refers to {reference!r:.200}, which it lacks and which is never fetched: put that under $defs"
            ) from None
    return {key: copy_json(value) for key, value in given.items() if key != "$schema"}, check


def _invalid(cause: str) -> ToolError:
    return ToolError(f"The answer is not valid: {cause}. Call {FINAL_ANSWER} again, with that corrected.")
