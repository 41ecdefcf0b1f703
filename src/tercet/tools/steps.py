"""Running one step of a durable tool, and giving its stored end back to the body."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType
from typing import Any

import orjson
from attrs import evolve

from tercet.bridge.loops import Loop, run_on
from tercet.schema import events
from tercet.schema.arguments import check_value
from tercet.schema.errors import EffectUnknown
from tercet.schema.json import Json, copy_json
from tercet.schema.redaction import Redactor
from tercet.schema.typed import drained, to_json
from tercet.tools import body_tasks, failures
from tercet.tools.markers import markers_in
from tercet.tools.threads import tool_threads

_in_step: ContextVar[tuple[str, str] | None] = ContextVar("tercet step", default=None)
"""The call whose step this code is, and what the step adds to that call's key."""


def key_suffix(call_id: str) -> str:
    step = _in_step.get()
    return step[1] if step and step[0] == call_id else ""


async def run(
    start: events.ToolStepStarted, function: Callable[[], Any], loop: Loop, redactor: Redactor
) -> tuple[events.ToolStepEnded, Exception | None]:
    """`loop` is the runtime's own, which has the threads."""
    in_step = _in_step.set((start.call_id, f"-{_digest(f'{start.occurrence}/{start.name}'.encode())}"))
    # A task that a step starts, such as that of a pool of connections, is not the body's.
    in_body, has_returned = body_tasks.owner.set(None), False
    try:
        if inspect.iscoroutinefunction(function):
            result = function()
        else:
            # Boxed, since Trio refuses a coroutine from a thread, and a lambda may give one.
            in_thread = partial(tool_threads.run, lambda: [drained(function())], f"the step {start.name}")
            [result] = await run_on(loop, in_thread)
        result = drained(await result if inspect.isawaitable(result) else result)
        has_returned = True
        value = check_value(to_json(result), f"the result of step {start.name!r}, which has run,")
        stored = redactor.json(value)
        return events.ToolStepEnded(start.call_id, start.index, stored, markers=markers_in(value, stored)), None
    except Exception as error:
        is_unknown, failure = not has_returned and failures.leaves_doubt(error), failures.stored(error)
        failure, attributes = evolve(failure, message=redactor.result(failure.message)), failures.attributes(error)
        attributes = {name: redactor.json(value) for name, value in attributes.items()}
        end = events.ToolStepEnded(start.call_id, start.index, None, failure, is_unknown, attributes=attributes or None)
        return end, error
    finally:
        _in_step.reset(in_step)
        body_tasks.owner.reset(in_body)


def cut_off(start: events.ToolStepStarted) -> events.ToolStepEnded:
    doubt = EffectUnknown(f"The step {start.name!r} was cut off. Its effect may still have happened.")
    return events.ToolStepEnded(start.call_id, start.index, error=failures.stored(doubt), unknown=True)


def result_of(end: events.ToolStepEnded, id: str, cause: Exception | None = None) -> Json:
    """The first run gets what every later one will, so that they take the same path."""
    if end.error is None:
        return copy_json(end.result)
    error = failures.revived(end.error, copy_json(end.attributes or {}), id)
    raise error from cause or (EffectUnknown() if end.unknown else None)


def arguments_digest(function: Callable[..., Any], arguments: Sequence[object]) -> str:
    """Tells apart the steps of one name that several tasks take, by what each is given or has captured."""
    captured = [*(getattr(function, "__defaults__", None) or ())]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            captured.append(cell.cell_contents)
    bound = (function.args, function.keywords) if isinstance(function, partial) else ()
    given = [arguments, bound, [each for each in captured if isinstance(each, str | int | float)]]
    with suppress(TypeError):
        options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
        return _digest(orjson.dumps(given, default=lambda each: type(each).__name__, option=options))
    return ""


def code_digest(code: CodeType) -> str:
    return _digest(code.co_code + repr([each for each in code.co_consts if isinstance(each, str)]).encode())


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
