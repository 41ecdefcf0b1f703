"""The one converter between JSON and users' own types, for parameters, results, steps and typed answers.

msgspec does the work. Its hooks add paths, Pydantic's models and the stand-ins of `stand_ins.py`.
"""

import contextlib
import functools
import itertools
import json
import math
import reprlib
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as kinds

from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.json import MAX_DEPTH, Json, check_json, valid_text
from tercet.schema.stand_ins import Choice, Record, decodable, is_pydantic

T = TypeVar("T")

MAX_ITEMS = 100_000
"""Of a result that makes its items as they are asked for, and so may never end."""


def drained(result: Any) -> Any:
    """A generator or a cursor as a list. Call it where the function ran, since taking an item runs more of its code."""
    return _listed(result) if isinstance(result, Iterator) else result


def to_json(value: object) -> Json:
    """Any value that a tool may return, as JSON that can be stored. It never raises, since the effect has happened.

    An integer of more than 64 bits, and whatever has no JSON form, becomes text.
    """
    try:
        result = msgspec.json.decode(_encoded(value))
    except (RecursionError, ValueError):
        return _described(value)
    try:
        check_json(result, "a value", MAX_DEPTH // 2)
    except TercetError:
        return _storable(result, MAX_DEPTH // 2)
    return result


def to_json_text(value: object) -> str:
    """The same as text, for a model to read."""
    try:
        return _encoded(value)
    except (RecursionError, ValueError):
        return _described(value)


def convert(value: Json, kind: type[T]) -> T:
    try:
        loaded: T = _decode(msgspec.json.encode(value), decodable(kind))
        return loaded
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidParams(f"the value is no {getattr(kind, '__name__', kind)}: {error}") from None


def decode_other(kind: Any, value: Json) -> object:
    """msgspec's hook. It adds the place to a `TypeError` or `ValueError`."""
    if isinstance(kind, Choice):
        return _first_that_fits(kind, value)
    if isinstance(kind, Record):
        fields = msgspec.structs.asdict(_decode_exactly(value, kind.struct))
        return kind.original(**{name: each for name, each in fields.items() if each is not msgspec.UNSET})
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


def overlooked(value: Json, kind: kinds.Type, path: str = "") -> Iterator[str]:
    """What is wrong in `value` though msgspec takes it: a field that it drops, or a `Decimal` that is no number."""
    match kind, value:
        case kinds.DecimalType(), str() if _is_not_finite(value):
            yield f"Expected a finite number, got {value!r:.40}" + (f" - at `{path.lstrip('.')}`" if path else "")
        case kinds.Metadata(type=inner), _:
            yield from overlooked(value, inner, path)
        case kinds.UnionType(types=choices), _:
            for choice in choices:
                yield from overlooked(value, choice, path)
        case kinds.DictType(key_type=key, value_type=inner), dict():
            for name, item in value.items():
                yield from overlooked(name, key, path)
                yield from overlooked(item, inner, f"{path}.{name}")
        case kinds.StructType(tag_field=str(tag_field), tag=tag), dict() if value.get(tag_field, tag) != tag:
            pass
        case (kinds.DataclassType() | kinds.TypedDictType() | kinds.StructType()) as record, dict():
            fields = {field.encode_name: field.type for field in record.fields}
            for name, item in value.items():
                if name in fields:
                    yield from overlooked(item, fields[name], f"{path}.{name}")
                elif name != getattr(kind, "tag_field", None):
                    yield "Object contains unknown field `" + f"{path}.{name}`".removeprefix(".")
        case _, list():
            for index, (item, inner) in enumerate(zip(value, _item_types(kind, len(value)), strict=False)):
                yield from overlooked(item, inner, f"{path}[{index}]")


def _is_not_finite(text: str) -> bool:
    try:
        return not Decimal(text).is_finite()
    except ArithmeticError:  # msgspec refuses this by itself.
        return False


def _item_types(kind: kinds.Type, count: int) -> tuple[kinds.Type, ...]:
    match kind:
        case kinds.CollectionType():
            return (kind.item_type,) * count
        case kinds.TupleType():
            return kind.item_types
        case kinds.NamedTupleType():
            return tuple(field.type for field in kind.fields)
    return ()


def _decode(data: bytes, kind: Any) -> Any:
    return msgspec.json.decode(data, type=kind, dec_hook=decode_other)


def _decode_exactly(value: Json, kind: Any) -> Any:
    if (problem := next(overlooked(value, _type_info(kind)), None)) is not None:
        raise ValueError(problem)
    try:
        return _decode(msgspec.json.encode(value), kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace(" - at `$.", " in `")) from None


def _first_that_fits(choice: Choice, value: Json) -> object:
    causes = []
    for member in choice.members:
        try:
            return _decode_exactly(value, member)
        except ValueError as error:
            causes.append(f"as {getattr(member, '__name__', member)}: {error!s:.200}")
    raise ValueError(f"It fits none of the choices ({'; '.join(causes)})")


@functools.lru_cache(1024)
def _cached_type_info(kind: Any) -> kinds.Type:
    return kinds.type_info(kind)


def _type_info(kind: Any) -> kinds.Type:
    try:
        return _cached_type_info(kind)
    except TypeError:  # An annotation may hold what cannot be hashed.
        return kinds.type_info(kind)


def _encoded(value: object) -> str:
    """Raises `ValueError` or `RecursionError` if it has no JSON form."""
    # msgspec would write a Pydantic dataclass by itself, without its aliases.
    if hasattr(value, "__pydantic_serializer__"):
        value = _encode_other(value)
    try:
        with contextlib.suppress(UnicodeEncodeError):
            return msgspec.json.encode(value, enc_hook=_encode_other).decode()
        plain = msgspec.to_builtins(value, enc_hook=_encode_other, str_keys=True)
        return json.dumps(_storable(plain, MAX_DEPTH), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise
    except Exception as error:
        raise ValueError(str(error)) from None


def _encode_other(value: Any) -> object:
    """A Pydantic model is shown by its aliases, which are the names that it is written with."""
    if (serializer := getattr(value, "__pydantic_serializer__", None)) and not isinstance(value, type):
        dump = getattr(value, "model_dump", None) or functools.partial(serializer.to_python, value)
        with contextlib.suppress(ValueError):
            return dump(mode="json", by_alias=True)
        return dump(by_alias=True)
    for method in ("model_dump", "tolist", "_asdict"):
        if hasattr(value, method) and not isinstance(value, type):
            return getattr(value, method)()
    if isinstance(value, SimpleNamespace):
        return vars(value)
    # A database's row is a sequence that also has the names of its columns.
    if isinstance(value, Mapping) or (isinstance(value, Sequence) and hasattr(value, "keys")):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, str | bytes | UserString):
        return _listed(value)
    return str(value)


def _listed(items: Iterable[object]) -> list[object]:
    found = list(itertools.islice(items, MAX_ITEMS + 1))
    if len(found) > MAX_ITEMS:
        found[-1] = f"[The items after the first {MAX_ITEMS:,} are left out.]"
    return found


def _storable(value: Json, depth: int) -> Json:
    if isinstance(value, dict | list | tuple) and not depth:
        return _described(value)
    if isinstance(value, dict):
        return {valid_text(key): _storable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item, depth - 1) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return valid_text(value) if isinstance(value, str) else value


def _described(value: object) -> str:
    with contextlib.suppress(Exception):
        return valid_text(repr(value))
    with contextlib.suppress(Exception):
        return valid_text(reprlib.repr(value))
    return f"<{type(value).__name__}>"
