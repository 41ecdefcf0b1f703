"""Keeps a durable step from acting on what `redact` has put in the place of a value.

A step's result and a signal's value are redacted before they are stored, and the tool's body gets what is stored. The
markers in them are stored too. A later step that can reach one through its arguments or variables does not run.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType

from tercet.schema.json import Json

MAX_MARKERS = 64
MAX_MARKER_CHARACTERS = 200
MAX_OBJECTS = 1_000_000
_OWN = "tercet."


def markers_in(original: Json, redacted: Json) -> tuple[str, ...]:
    if original is redacted:
        return ()
    found = {marker[:MAX_MARKER_CHARACTERS] for marker in _changes(original, redacted)}
    return tuple(sorted(found, key=lambda marker: (len(marker), marker))[:MAX_MARKERS])


def marker_within(given: object, markers: Collection[str]) -> str | None:
    """Looks through containers, closures and objects' attributes, nearest first. It does not look at globals."""
    queue, seen = [given], {id(given)}
    for each in queue:
        if isinstance(each, str | bytes):
            text = each if isinstance(each, str) else each.decode(errors="replace")
            # A value that was removed whole has the empty marker.
            if (found := next((one for one in markers if (one in text if one else not text)), None)) is not None:
                return found
        elif len(queue) < MAX_OBJECTS:
            for inner in _parts(each):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    queue.append(inner)
    return None


def _changes(original: Json, redacted: Json) -> Iterator[str]:
    if isinstance(original, dict) and isinstance(redacted, dict):
        original, redacted = list(map(list, original.items())), list(map(list, redacted.items()))
    if isinstance(original, list) and isinstance(redacted, list):
        for pair in zip(original, redacted, strict=True):
            yield from _changes(*pair)
    elif original != redacted:
        yield from _new_words(str(original), str(redacted))


def _new_words(original: str, redacted: str) -> Iterator[str]:
    """Each word that is new, without the label or the punctuation that stood around the value."""
    old = original.split()
    known, new = set(old), redacted.split()
    gone = list(known - set(new))[:MAX_MARKERS]
    for word in (changed := [word for word in new if word not in known][:MAX_MARKERS]):
        yield min((_without_common_ends(word, other) or word for other in gone), key=len, default=word)
    if not changed:
        yield _without_common_ends(redacted, original) or redacted


def _without_common_ends(text: str, other: str) -> str:
    text = text[_common_length(text, other) :]
    return text[: len(text) - _common_length(text[::-1], other[::-1])]


def _common_length(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _parts(value: object) -> list[object]:
    match value:
        case dict():
            return [*value, *value.values()]
        case list() | tuple() | set() | frozenset():
            return list(value)
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case FunctionType():
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        case MethodType():
            return [value.__self__, value.__func__]
        case CellType():
            with suppress(ValueError):
                return [value.cell_contents]
    return list(_attributes(value).values())


def _attributes(value: object) -> Mapping[str, object]:
    """Only those of records. A client or a connection holds much text of its own, and none of the call's."""
    kind = type(value)
    if isinstance(value, type | ModuleType) or kind.__module__.startswith(_OWN):
        return {}
    for table in ("__dataclass_fields__", "__pydantic_fields__", "__struct_fields__"):
        if names := getattr(kind, table, None):
            return {name: getattr(value, name, None) for name in names}
    if fields := getattr(kind, "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name, None) for each in fields}
    own = getattr(value, "__dict__", {})
    return {name: each for name, each in own.items() if isinstance(each, str) and not name.startswith("_")}
