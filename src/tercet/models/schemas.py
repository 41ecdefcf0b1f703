"""Mends a tool's schema into the part of JSON Schema that every provider takes. One odd tool fails a whole request.

The result allows at least what the original does. The tool itself judges a call. A schema may come from a
user, so the work and the result stay within a small multiple of its size.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from urllib.parse import unquote

from tercet.schema.json import Json, JsonObject

MAX_DEPTH = 24
MAX_INLINED_REFERENCES = 500
MAX_BRANCHES = 256
MAX_REFERENCE_CHARACTERS = 512
INLINED_FACTOR, INLINED_CHARACTERS = 4, 16_000
"""What references are replaced by may take so many times the schema's size, and so many characters more."""
COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_NESTING = {*COMBINATORS, *_DEFINITIONS, "properties", "additionalProperties", "items", "prefixItems"}
_is_plain_name = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch


def referred_to(schema: Json, root: JsonObject) -> JsonObject:
    """The schema, or what its `$ref` leads to. Whatever cannot be followed allows anything."""
    for _ in range(MAX_DEPTH):
        if not (isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str)):
            return schema if isinstance(schema, dict) else {}
        if len(reference) > MAX_REFERENCE_CHARACTERS:
            return {}
        found: Json = root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            name, inside, found = unquote(step).replace("~1", "/").replace("~0", "~"), found, None
            with suppress(LookupError, TypeError, ValueError):
                found = inside[int(name) if isinstance(inside, list) else name]
        found = found if isinstance(found, dict) else {}
        schema = found | {k: v for k, v in schema.items() if k != "$ref"} if len(schema) > 1 else found
    return {}


def plain_object(root: JsonObject) -> JsonObject:
    """An object with `properties`, and with no alternatives at its top."""
    schema, characters_left = referred_to(root, root), 2 * len(str(root))
    branches = [branch.get("properties") for branch in islice(_branches(schema, root, 3), MAX_BRANCHES)]
    choices: dict[str, dict[str, Json]] = {}
    for members in {id(each): each for each in branches if isinstance(each, dict)}.values():
        if (characters_left := characters_left - len(str(members))) < 0:
            break
        for name, value in members.items():
            choices.setdefault(name, {})[str(value)] = value
    properties = {name: _any_of(list(each.values())) for name, each in choices.items()}
    properties |= own if isinstance(own := schema.get("properties"), dict) else {}
    kept = {key: value for key, value in schema.items() if key not in (*COMBINATORS, "not", "enum", "const")}
    return kept | {"type": "object", "properties": properties}


class Mended:
    """With `inlines`, references are replaced by what they lead to, for a server that drops them."""

    def __init__(self, root: JsonObject, *, inlines: bool = False) -> None:
        self._root, self._inlines_left, self._inlines = root, MAX_INLINED_REFERENCES, inlines
        self._characters_left = INLINED_FACTOR * len(str(root)) + INLINED_CHARACTERS
        self._originals: dict[str, str] = {}
        self.schema = self._mend(plain_object(root), ())

    @property
    def renames(self) -> bool:
        return bool(self._originals)

    def restore(self, value: Json, depth: int = MAX_DEPTH) -> Json:
        """A model's arguments, under the names that the tool knows."""
        if depth and isinstance(value, dict):
            return {self._originals.get(key, key): self.restore(item, depth - 1) for key, item in value.items()}
        if isinstance(value, str) and value.startswith(("[", "{")):  # Which may yet be read as JSON.
            for plain, name in self._originals.items():
                value = value.replace(f'"{plain}"', json.dumps(name))
        return [self.restore(item, depth - 1) for item in value] if depth and isinstance(value, list) else value

    def _mend(self, given: Json, path: tuple[Json, ...]) -> JsonObject:
        """`path` has an entry for each level above: the reference that was followed there, if any."""
        if not isinstance(given, dict) or len(path) > MAX_DEPTH:
            return {}
        reference = given.get("$ref")
        if reference is not None and (self._inlines or not self._is_definition(reference)):
            given = {} if reference in path else self._inlined(given)
        schema, path = {key: value for key, value in given.items() if key != "$schema"}, (*path, reference)
        for key in ("properties", *_DEFINITIONS):
            members = schema.get(key)
            if isinstance(members, dict) and (key == "properties" or not self._inlines):
                rename = self._plain_name if key == "properties" else str
                schema[key] = {rename(name): self._mend(each, path) for name, each in members.items()}
                for name in schema[key].keys() & self._originals.keys():
                    schema[key][name].setdefault("description", self._originals[name])
            else:
                schema.pop(key, None)
        for key in (*COMBINATORS, "prefixItems"):
            if isinstance(choices := schema.pop(key, None), list) and choices:
                schema[key] = [self._mend(each, path) for each in choices]
        if isinstance(schema.get("additionalProperties"), dict):
            schema["additionalProperties"] = self._mend(schema["additionalProperties"], path)
        if isinstance(required := schema.pop("required", None), list):
            schema["required"] = [self._plain_name(name) for name in required if isinstance(name, str)]
        if "array" in str(schema.get("type")) or "items" in schema:
            schema["items"] = self._items(schema, path)
        return schema

    def _inlined(self, reference: JsonObject) -> JsonObject:
        if self._inlines_left <= 0 or self._characters_left <= 0:
            return {}
        found = referred_to(reference, self._root)
        self._inlines_left -= 1
        self._characters_left -= len(str(found))
        return found if self._characters_left >= 0 else {}

    def _items(self, schema: JsonObject, path: tuple[Json, ...]) -> JsonObject:
        items, schema_of_rest = schema.get("items"), schema.pop("additionalItems", None)
        if isinstance(items, list):
            schema["prefixItems"], items = [self._mend(each, path) for each in items], schema_of_rest
        first, rest = schema.pop("prefixItems", []), [self._mend(items, path)] if isinstance(items, dict) else []
        if not first:
            return _any_of(rest)
        schema["prefixItems"] = first
        # Some providers read only `items`. To repeat nested members there would double the size at each level.
        if any(each.keys() & _NESTING for each in first):
            return {}
        return _any_of([*{str(each): each for each in first}.values(), *(each for each in rest if each not in first)])

    def _is_definition(self, reference: Json) -> bool:
        found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(reference))
        return reference == "#" or bool(
            found and isinstance(known := self._root.get(found[1]), dict) and found[2] in known
        )

    def _plain_name(self, name: str) -> str:
        if _is_plain_name(name):
            return name
        digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=2).hexdigest()
        plain = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:59]}_{digest}"
        self._originals[plain] = name
        return plain


def _any_of(choices: list[Json]) -> JsonObject:
    return {"anyOf": choices} if len(choices) > 1 else choices[0] if choices else {}


def _branches(schema: JsonObject, root: JsonObject, depth: int) -> Iterator[JsonObject]:
    for key in COMBINATORS if depth else ():
        for each in listed if isinstance(listed := schema.get(key), list) else ():
            yield from _branches(branch := referred_to(each, root), root, depth - 1)
            yield branch
