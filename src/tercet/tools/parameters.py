"""Reads a function's signature and docstring into a schema for the model and a check of its arguments."""

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import docstring_parser
import msgspec

from tercet.models.model import ToolSpec
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import JsonObject, check_json, valid_text
from tercet.schema.stand_ins import decodable, types_in
from tercet.schema.type_schemas import schema_of
from tercet.schema.typed import decode_other, overlooked
from tercet.tools.tool import Scope, ToolContext, ToolError


class Parameters:
    """A function's parameters: those that the model fills, and those that Tercet does. Raises `InvalidParams`."""

    def __init__(self, function: Callable[..., object], name: str) -> None:
        self._name = name
        self._supplied: dict[str, type] = {}
        self._defaults: dict[str, Any] = {}
        definition = _definition_of(function)
        documented = docstring_parser.parse(inspect.getdoc(definition) or "")
        fields = self._read_signature(function, definition)

        struct = msgspec.defstruct(
            "_Arguments",
            [
                (each.name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else msgspec.UNSET)
                for each in fields
            ],
            kw_only=True,
            forbid_unknown_fields=True,
        )
        self._decode = msgspec.json.Decoder(struct, dec_hook=decode_other).decode
        self._names = tuple(each.name for each in fields)
        self._usage = ", ".join(each.name if each.default is each.empty else f"{each.name}?" for each in fields)
        notes = {each.arg_name: each.description for each in documented.params}
        description = valid_text((documented.description or "").strip())
        self.spec = ToolSpec(name, description, _schema_of(struct, fields, notes))
        needs_second_look = "$defs" in self.spec.parameters or any(each is Decimal for each in types_in(struct))
        self._kind = msgspec.inspect.type_info(struct) if needs_second_look else None

    def parse(self, arguments: JsonObject) -> dict[str, Any]:
        """The keyword arguments that a call gives. They share nothing with `arguments`, so a tool may change them."""
        try:
            parsed = self._decode(msgspec.json.encode(arguments))
        except msgspec.ValidationError as error:
            raise self._invalid(str(error).replace("`$.", "`")) from None
        if self._kind is not None and (problem := next(overlooked(arguments, self._kind), None)):
            raise self._invalid(problem)
        return {name: value for name in self._names if (value := getattr(parsed, name)) is not msgspec.UNSET}

    def complete(self, parsed: dict[str, Any], context: ToolContext, scope: Scope) -> dict[str, Any]:
        """Adds what Tercet supplies to what `parse` returned."""
        for name, default in self._defaults.items():
            parsed.setdefault(name, default.get_default(call_default_factory=True))
        for name, kind in self._supplied.items():
            parsed[name] = context if kind is ToolContext else scope
        return parsed

    def _read_signature(self, function: Callable[..., object], definition: object) -> list[inspect.Parameter]:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InvalidParams(f"tool {self._name} has no signature: wrap it in a function of your own") from None
        bound = function.keywords if isinstance(function, functools.partial) else {}
        fields = []
        for parameter in signature.parameters.values():
            if parameter.name in bound:
                continue
            kind = self._type_of(parameter, definition)
            if kind is Scope or _is_context(kind):
                self._supplied[parameter.name] = Scope if kind is Scope else ToolContext
                continue
            if hasattr(given := parameter.default, "is_required"):  # A Pydantic `Field`, as a default.
                kind, parameter = typing.Annotated[kind, given], parameter.replace(default=parameter.empty)
                if not given.is_required():
                    self._defaults[parameter.name] = given
                    parameter = parameter.replace(default=None)
            try:
                schema_of(kind := decodable(kind))
            except (TypeError, NameError, RecursionError) as error:
                raise self._refusal(
                    parameter,
                    f"has a type that JSON cannot carry ({str(error).splitlines()[0]}): "
                    "use plain types, enums, dataclasses, attrs classes, TypedDicts or Pydantic models",
                ) from None
            fields.append(parameter.replace(annotation=kind))
        return fields

    def _type_of(self, parameter: inspect.Parameter, definition: object) -> Any:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise self._refusal(parameter, f"is {parameter.kind.description}: a model gives each argument by name")
        annotation = parameter.annotation
        if annotation is parameter.empty:
            if parameter.name == "context":
                return ToolContext
            if parameter.name in ("self", "cls"):
                raise self._refusal(parameter, "shows a method: pass the bound one, as in tool(service.method)")
            raise self._refusal(parameter, "has no type: annotate it")
        # It may have been imported for type checking only.
        if isinstance(annotation, str) and re.fullmatch(r"(\w+\.)*ToolContext(\[.*\])?( \| None)?", annotation):
            return ToolContext
        # One at a time, so that a return type which cannot be resolved does no harm.
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        try:
            names = _names_around(definition)
            return typing.get_type_hints(holder, getattr(definition, "__globals__", {}), names, True)["it"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise self._refusal(
                parameter, f"has a type that cannot be resolved ({error}): define or import it before the tool"
            ) from None

    def _invalid(self, cause: str) -> ToolError:
        return ToolError(f"Invalid arguments for {self._name}({self._usage}): {cause:.500}")

    def _refusal(self, parameter: inspect.Parameter, problem: str) -> InvalidParams:
        return InvalidParams(f"tool {self._name}: parameter {parameter.name!r} {problem}")


def _is_context(kind: Any) -> bool:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return all(member is types.NoneType or _is_context(member) for member in typing.get_args(kind))
    return (typing.get_origin(kind) or kind) is ToolContext


def _definition_of(function: Callable[..., object]) -> object:
    """The function that holds the docstring and the globals, below partials, decorators and callable objects."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) else type(function).__call__


def _names_around(definition: object) -> dict[str, Any]:
    """The locals of the function that is defining a tool: a postponed annotation may name one of them."""
    enclosing, nested, _ = getattr(definition, "__qualname__", "").rpartition(".<locals>.")
    frame = sys._getframe() if nested else None
    while frame is not None:
        if frame.f_code.co_qualname == enclosing and frame.f_globals is getattr(definition, "__globals__", None):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _schema_of(struct: type, fields: list[inspect.Parameter], notes: dict[str, str | None]) -> JsonObject:
    definitions: JsonObject = schema_of(struct)["$defs"]
    schema: JsonObject = definitions.pop("_Arguments")
    # `parse` refuses unknown names, and no request asks for a strict schema, so the keyword would only cost tokens.
    del schema["title"], schema["additionalProperties"]
    for parameter in fields:
        described = schema["properties"][parameter.name]
        described.pop("default", None)
        annotated = (each for each in getattr(parameter.annotation, "__metadata__", ()) if isinstance(each, str))
        if note := notes.get(parameter.name) or next(annotated, None):
            described.setdefault("description", valid_text(note))
        if parameter.default is not parameter.empty and parameter.default is not None:
            described.update(_default_of(parameter.default))
    return {**schema, "$defs": definitions} if definitions else schema


def _default_of(value: object) -> JsonObject:
    try:
        check_json(msgspec.to_builtins(value), "a default")
        return {"default": msgspec.json.decode(msgspec.json.encode(value))}
    except (TypeError, TercetError):
        return {}
