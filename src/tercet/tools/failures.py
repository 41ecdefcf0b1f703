"""What an exception in a tool means: its words for the model, its doubt, and how a step stores and raises it."""

import contextlib
import dataclasses
import re
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import NoneType
from uuid import UUID

import attrs

from tercet.schema.audience import is_for_model
from tercet.schema.errors import EffectUnknown, Unavailable, sole_error
from tercet.schema.json import JsonObject, valid_text
from tercet.schema.messages import Failure
from tercet.schema.redaction import Redactor
from tercet.schema.typed import to_json, to_json_text
from tercet.workspace.workspace import WorkspaceError

MAX_STORED_CHARACTERS = 100_000
MAX_DETAIL_CHARACTERS = 4000
_STEP = "_tercet_step"
_DATA = (NoneType, str, int, float, list, tuple, dict, set, Decimal, date, time, timedelta, UUID, Enum, PurePath)
_names_doubt = re.compile(
    "EffectUnknown|Timeout|TooSlow|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|RemoteProtocol"
).search


class ToolError(Exception):
    """Raise this in a tool to fail the call. The model sees the message as it is, and carries on."""


def leaves_doubt(error: BaseException) -> bool:
    """Whether it is, holds or was caused by a timeout or a lost connection. Each library has classes of its own."""
    return any(_names_doubt(kind.__name__) for each in causes(error) for kind in type(each).__mro__)


def causes(error: BaseException) -> list[BaseException]:
    """It, and all that it holds or was caused by."""
    found, waiting = dict[int, BaseException](), [error]
    while waiting:
        each = waiting.pop()
        found[id(each)] = each
        cause = each.__cause__ if each.__suppress_context__ else each.__context__
        inner = (cause, *(each.exceptions if isinstance(each, BaseExceptionGroup) else each.args))
        waiting += [other for other in inner if isinstance(other, BaseException) and id(other) not in found]
    return list(found.values())


def explain(error: BaseException, *, in_full: bool = False) -> str:
    """For the model, and so for its provider and the user. An exception that nobody wrote for them gives its class."""
    error = sole_error(error)
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(explain(inner, in_full=in_full) for inner in error.exceptions[:10])
    is_shown = in_full or isinstance(error, ToolError | WorkspaceError) or is_for_model(error)
    message = _message(error) if is_shown else ""
    if message and isinstance(error, ToolError | EffectUnknown | WorkspaceError | Unavailable):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def detail(error: BaseException, redactor: Redactor) -> str | None:
    """For the operator's log: the text that `explain` leaves out, if there is any."""
    error = sole_error(error)
    if isinstance(error, EffectUnknown) and error.__cause__:
        error = error.__cause__
    whole = explain(error, in_full=True)
    return None if whole == explain(error) else redactor.result(valid_text(whole))[:MAX_DETAIL_CHARACTERS]


def stored(error: Exception) -> Failure:
    sole = sole_error(error)
    message = explain(sole, in_full=True) if isinstance(sole, BaseExceptionGroup) else _message(sole)
    return Failure(_name_of(type(sole)), valid_text(message[:MAX_STORED_CHARACTERS]))


def attributes(error: Exception) -> JsonObject:
    """Those that JSON can carry, in their JSON form, as far as they fit `MAX_STORED_CHARACTERS`."""
    sole, found, room = sole_error(error), {}, MAX_STORED_CHARACTERS
    for name in dir(sole):
        with contextlib.suppress(Exception):
            if name.startswith("_") or not _is_data(value := getattr(sole, name)):
                continue
            if (name, value) != ("args", (_message(sole),)) and (size := len(to_json_text(value))) <= room:
                found[name], room = to_json(value), room - size
    return found


def revived(failure: Failure, attributes: JsonObject, step: str) -> Exception:
    """An exception with that message and those attributes, which `except` takes for one of that class."""
    module, _, name = failure.type.rpartition(":")
    arguments = attributes.pop("args", [failure.message])
    # On the class, where they also take the place of properties.
    members = {**attributes, "__module__": module, "__qualname__": name, "__str__": lambda self: failure.message}
    try:
        kind = type(name.rpartition(".")[2], (_class_named(failure.type),), members | {_STEP: step})
        error: Exception = kind.__new__(kind)  # type: ignore[call-overload]
        error.args = tuple(arguments)
    except Exception:
        error = RuntimeError(f"{name}: {failure.message}")
        vars(error).update(attributes, **{_STEP: step})
    return error


def step_of(error: BaseException) -> str | None:
    """The step whose stored error this is."""
    return getattr(error, _STEP, None)


def _is_data(value: object) -> bool:
    """A connection or a response would only become text."""
    is_record = dataclasses.is_dataclass(value) or attrs.has(type(value)) or hasattr(value, "model_dump")
    return isinstance(value, _DATA) or (is_record and not isinstance(value, type))


def _class_named(name: str) -> type[Exception]:
    """Only among the classes that are loaded: a log never causes an import."""
    level: list[type[Exception]] = [Exception]
    while level:
        for kind in reversed(level):
            if _name_of(kind) == name:
                return kind
        level = [below for kind in level for below in type.__subclasses__(kind) if _STEP not in vars(below)]
    raise LookupError(name)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
