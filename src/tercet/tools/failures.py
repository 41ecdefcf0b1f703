"""What an exception in a tool means: its words for the model, its doubt, and how a step stores and raises it."""

import contextlib
import re

from tercet.schema.audience import is_for_model
from tercet.schema.errors import EffectUnknown, Unavailable, sole_error
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure
from tercet.schema.redaction import Redactor
from tercet.workspace.workspace import WorkspaceError

MAX_STORED_CHARACTERS = 100_000
MAX_DETAIL_CHARACTERS = 4000
_REVIVED = "_tercet_revived"
_names_doubt = re.compile(
    "EffectUnknown|Timeout|TooSlow|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|RemoteProtocol"
).search


class ToolError(Exception):
    """Raise this in a tool to fail the call. The model sees the message as it is, and carries on."""


def leaves_doubt(error: BaseException) -> bool:
    """Whether it is, holds or was caused by a timeout or a lost connection. Each library has classes of its own."""
    found, seen = [error], set[int]()
    while found:
        each = found.pop()
        if any(_names_doubt(kind.__name__) for kind in type(each).__mro__):
            return True
        seen.add(id(each))
        cause = each.__cause__ if each.__suppress_context__ else each.__context__
        inner = (cause, *(each.exceptions if isinstance(each, BaseExceptionGroup) else each.args))
        found += [other for other in inner if isinstance(other, BaseException) and id(other) not in seen]
    return False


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


def revived(failure: Failure) -> Exception:
    """An exception with that message, which `except` takes for one of that class. It has no other attributes."""
    module, _, name = failure.type.rpartition(":")
    members = {"__module__": module, "__qualname__": name, "__str__": lambda self: failure.message, _REVIVED: True}
    with contextlib.suppress(Exception):
        kind = type(name.rpartition(".")[2], (_class_named(failure.type),), members)
        error: Exception = kind.__new__(kind)  # type: ignore[call-overload]
        error.args = (failure.message,)
        return error
    return RuntimeError(f"{name}: {failure.message}")


def _class_named(name: str) -> type[Exception]:
    """Only among the classes that are loaded: a log never causes an import."""
    level: list[type[Exception]] = [Exception]
    while level:
        for kind in reversed(level):
            if _name_of(kind) == name:
                return kind
        level = [below for kind in level for below in type.__subclasses__(kind) if _REVIVED not in vars(below)]
    raise LookupError(name)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
