"""The calls that a durable tool makes on its context. They run on the tool's own loop, and ask a `Journal` on Trio."""

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

from attrs import evolve, field, frozen

from tercet.bridge.loops import Loop, run_on
from tercet.schema import events
from tercet.schema.arguments import MAX_NAME_BYTES, check_flag, check_name, check_value
from tercet.schema.calls import Parking
from tercet.schema.errors import EffectUnknown, InvalidParams, WaitEnded
from tercet.schema.json import Json, copy_json
from tercet.schema.redaction import Redactor
from tercet.schema.times import check_seconds
from tercet.schema.values import Outcome
from tercet.tools import failures
from tercet.tools.markers import marker_within, markers_in
from tercet.tools.threads import tool_threads

T = TypeVar("T")

_in_step: ContextVar[tuple[str, str] | None] = ContextVar("tercet step", default=None)
"""The call whose step this code is, and what the step adds to that call's key."""


class Suspended(BaseException):
    """Unwinds a body that is to go on later, or not at all. Catching it changes nothing."""


@frozen
class Begun:
    """A step whose start is committed. `occurrence` counts the call's earlier steps of that name."""

    index: int
    occurrence: int


@frozen
class Woken:
    reason: events.WakeReason
    value: Json = None
    outcomes: tuple[Outcome, ...] = ()
    markers: tuple[str, ...] = ()


class Journal(Protocol):
    """One run of a body against its call's log. An answer of `None` ends that run."""

    async def begin(self, name: str, idempotent: bool) -> Begun | events.ToolStepEnded | None: ...

    async def end(self, data: events.ToolStepEnded) -> bool: ...

    def give_up(self, index: int) -> None: ...

    async def wait(self, parking: Parking) -> Woken | None: ...

    async def run_agents(self, agent: object, texts: Sequence[str]) -> Woken | None: ...


def key_suffix(call_id: str) -> str:
    step = _in_step.get()
    return step[1] if step and step[0] == call_id else ""


@frozen
class Durable:
    call_id: str
    journal: Journal
    loop: Loop
    redactor: Redactor
    _markers: set[str] = field(factory=set, init=False)
    """What `redact` has put into the values that this run of the body was given."""

    async def step(self, name: str, function: Callable[..., Any], args: Sequence[object], idempotent: bool) -> Json:
        check_name(name, "a step's name", MAX_NAME_BYTES)
        if not callable(function):
            raise InvalidParams(f"step {name!r} needs a function, and then its arguments, not {function!r:.60}")
        if self._markers and (marker := marker_within((function, args), self._markers)) is not None:
            raise InvalidParams(
                f"step {name!r} was not run, because it was given {marker!r}, which redact had put in the place of a "
                "value: get the value and use it within one step"
            )
        found = await self._ask(partial(self.journal.begin, name, check_flag(idempotent, "idempotent")))
        cause: Exception | None = None
        if isinstance(found, Begun):
            index = found.index
            try:
                found, cause = await self._run(found, name, partial(function, *args))
                if not await self._ask(partial(self.journal.end, found)):
                    raise Suspended
            except BaseException:
                self.loop.offer(partial(self.journal.give_up, index))
                raise
        if found.error is None:
            self._markers.update(found.markers)
            return copy_json(found.result)
        # The first run gets what every later one will, so that they take the same path.
        raise failures.revived(found.error) from cause or (EffectUnknown() if found.unknown else None)

    async def sleep(self, seconds: float) -> None:
        parking = Parking(events.ToolParked(self.call_id, "time", seconds=check_seconds(seconds, "seconds")))
        await self._ask(partial(self.journal.wait, parking))

    async def wait_for(
        self, name: str, request: Json, timeout: float | None, interruptible: bool, from_user: bool
    ) -> Json:
        data = events.ToolParked(
            self.call_id,
            "signal",
            check_name(name, "a signal's name", MAX_NAME_BYTES),
            self.redactor.json(check_value(request, "request")),
            interruptible=check_flag(interruptible, "interruptible"),
            from_user=check_flag(from_user, "from_user"),
            seconds=None if timeout is None else check_seconds(timeout, "timeout"),
        )
        woken = await self._ask(partial(self.journal.wait, Parking(data)))
        if woken.reason != "signal":
            raise WaitEnded("prompt" if woken.reason == "prompt" else "timeout", name)
        self._markers.update(woken.markers)
        return copy_json(woken.value)

    async def run_agents(self, agent: object, texts: Sequence[str]) -> list[Outcome]:
        if not isinstance(texts, list | tuple):
            raise InvalidParams(f"texts must be a list of strings, not {type(texts).__name__}")
        outcomes = (await self._ask(partial(self.journal.run_agents, agent, tuple(texts)))).outcomes if texts else ()
        return [evolve(outcome, value=copy_json(outcome.value)) for outcome in outcomes]

    async def _ask(self, question: Callable[[], Awaitable[T | None]]) -> T:
        if key_suffix(self.call_id):
            raise InvalidParams("a step cannot wait, or take another step: do that in the tool's own body")
        if (answer := await run_on(self.loop, question)) is None:
            raise Suspended
        return answer

    async def _run(
        self, step: Begun, name: str, function: Callable[[], Any]
    ) -> tuple[events.ToolStepEnded, Exception | None]:
        digest = hashlib.blake2b(f"{step.occurrence}/{name}".encode(), digest_size=8).hexdigest()
        token = _in_step.set((self.call_id, f"-{digest}"))
        has_returned = False
        try:
            if inspect.iscoroutinefunction(function):
                result = function()
            else:
                # Boxed, since Trio refuses a coroutine from a thread, and a lambda may give one.
                in_thread = partial(tool_threads.run, lambda: [function()], f"the step {name}")
                [result] = await run_on(self.loop, in_thread)
            result = await result if inspect.isawaitable(result) else result
            has_returned = True
            value = check_value(result, f"the result of step {name!r}, which has run,")
            stored = self.redactor.json(value)
            return events.ToolStepEnded(self.call_id, step.index, stored, markers=markers_in(value, stored)), None
        except Exception as error:
            is_unknown = not has_returned and failures.leaves_doubt(error)
            failure = failures.stored(error)
            failure = evolve(failure, message=self.redactor.result(failure.message))
            return events.ToolStepEnded(self.call_id, step.index, None, failure, is_unknown), error
        finally:
            _in_step.reset(token)
