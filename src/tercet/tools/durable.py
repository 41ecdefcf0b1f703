"""One run of a durable tool's body: what its steps and waits do, and how a stop reaches it.

A stop cancels the run that is under way. The body then runs once more, and replays up to the step or wait that it was
in, which raises `Interrupted`. So a parked call, a running one and one that a crash cut off all compensate alike.
"""

import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any, NoReturn, Protocol, TypeVar

from attrs import evolve

from tercet.bridge.loops import Job, Loop, current_loop, run_on
from tercet.schema import events
from tercet.schema.arguments import MAX_NAME_BYTES, check_flag, check_name, check_value
from tercet.schema.calls import Ending, Parking, ToolResult, park_for_code
from tercet.schema.errors import Interrupted, InvalidParams, WaitEnded, sole_error
from tercet.schema.json import Json, copy_json
from tercet.schema.maps import Map
from tercet.schema.redaction import Redactor
from tercet.schema.times import check_seconds
from tercet.schema.values import Outcome
from tercet.tools import failures, steps
from tercet.tools.journal import Entry, Journal, Label, details_of
from tercet.tools.markers import marker_within
from tercet.tools.replay import CodeMismatch, Hold, Replay
from tercet.user_code import holds

T = TypeVar("T")

MAX_ENTRIES = 1000
IDLE_STOP_SECONDS = 1
"""A stopped body that is in no step or wait, and does not reach one in this time, is cancelled."""


class Suspended(BaseException):
    """Unwinds a body that is to go on later, or not at all. Catching it changes nothing."""


class Log(Protocol):
    """The call's log, on the runtime's own loop. An answer of `None` or false ends the run."""

    async def start_step(self, data: events.ToolStepStarted, entry: Entry | None) -> events.ToolStepStarted | None:
        """Gives it its index and, unless it is `entry` once more, its occurrence."""

    async def end_step(self, data: events.ToolStepEnded) -> bool: ...

    async def take_signal(self, parking: Parking) -> Entry | None:
        """Ends a wait with a signal that came earlier, if there is one."""

    async def describe_children(self, asked: Map) -> Parking: ...

    async def check_room(self, children: int) -> None:
        """Raises `LimitExceeded` if the tree cannot take so many more."""


class Durable:
    """A `dry` run takes no step, and ends as `ToolPaused` as soon as the body has shown that it fits."""

    _replay: Replay

    def __init__(
        self, call_id: str, journal: Journal, log: Log, loop: Loop, redactor: Redactor, *, dry: bool = False
    ) -> None:
        self.ending: Ending | None = None
        """How the run ends, whatever the body makes of being unwound."""
        self.is_closed = False
        """The run is being cancelled, and can add nothing."""
        self.failed_steps: tuple[str, ...] = ()
        """Those whose errors ended the body."""
        self.has_raised = False
        """The body itself has, and not a hook around it."""
        self.is_undone = False
        """Its last step succeeded, and was taken because of what ended the body."""
        self._call_id, self._journal, self._log, self._loop, self._redactor = call_id, journal, log, loop, redactor
        self._is_dry, self.is_stopping, self._entries = dry, journal.is_stopping, len(journal.entries)
        self._running: list[tuple[str, str | None]] = []
        self._markers: set[str] = set()
        """What `redact` has put into the values that this run was given."""
        self._key: str | None = None
        """The call's own key, once the body has read it."""
        self._compensations: list[Job[Json]] = []
        self._handled_by_last_step: BaseException | None = None
        self._stopped_tasks: set[object] | None = None
        """The body's tasks when the stop was first raised. `_interrupted` are those that it has been raised in."""
        self._interrupted: set[object] = set()
        self._cancel_after: Callable[[float | None], None] = lambda seconds: None

    async def run(self, body: Callable[[], Awaitable[T]]) -> T:
        """On the body's own loop."""
        self._replay = replay = Replay(self._journal)
        try:
            running = replay.tasks.coroutine = self._run_stopped(body) if self.is_stopping else body()
            result = await running
        except BaseException as error:
            self._note_error(error)
            if not replay.tasks.is_cancellation(sole_error(error)):
                await self._await_steps()
            raise
        else:
            if left_out := replay.left_out():
                self._end(park_for_code(self._call_id, f"its code returns where its log has {left_out}"))
            await self._await_steps()
            return result
        finally:
            replay.end()

    def close(self) -> None:
        """From any thread."""
        self.is_closed = True
        for job in self._compensations:
            job.cancel()

    def read_key(self, first_key: str) -> str:
        attempt = self._journal.attempt
        self._key = first_key if attempt == 1 else f"{first_key}-{attempt}"
        return self._key

    async def step(
        self, name: str, function: Callable[..., Any], args: Sequence[object], idempotent: bool, caller: CodeType
    ) -> Json:
        check_name(name, "a step's name", MAX_NAME_BYTES)
        if not callable(function):
            raise InvalidParams(f"step {name!r} needs a function, and then its arguments, not {function!r:.60}")
        start = events.ToolStepStarted(self._call_id, 0, name, check_flag(idempotent, "idempotent"))
        if self._markers and (marker := marker_within((function, args), self._markers)) is not None:
            raise InvalidParams(
                f"step {name!r} was not run, because it was given {marker!r}, which redact had put in the place of a "
                "value: get the value and use it within one step"
            )
        await self._check_may_ask()
        if self._key and marker_within((function, args), [self._key]):
            start = evolve(start, has_key=True)
        if not self._replay.is_in_root:
            start = evolve(start, arguments=steps.arguments_digest(function, args), code=steps.code_digest(caller))
        handled, self._handled_by_last_step = sys.exception(), None
        details: list[Json] | None = None if start.arguments is None else [start.arguments]
        if self._is_compensating(handled):
            entry = self._replay.find_compensation(("step", name), details)
            result = await self._compensate(evolve(start, compensates=True), entry, partial(function, *args))
        else:
            entry = await self._find(("step", name), details, start.code)
            result = await self._take_step(start, entry, partial(function, *args))
        self._handled_by_last_step = handled
        return result

    async def sleep(self, seconds: float) -> None:
        await self._wait(events.ToolParked(self._call_id, "time", seconds=check_seconds(seconds, "seconds")))

    async def wait_for(
        self, name: str, request: Json, timeout: float | None, interruptible: bool, from_user: bool
    ) -> Json:
        data = events.ToolParked(
            self._call_id,
            "signal",
            check_name(name, "a signal's name", MAX_NAME_BYTES),
            self._redactor.json(check_value(request, "request")),
            interruptible=check_flag(interruptible, "interruptible"),
            from_user=check_flag(from_user, "from_user"),
            seconds=None if timeout is None else check_seconds(timeout, "timeout"),
        )
        entry = await self._wait(data)
        if entry.signal is None:
            await self._before_error(entry)
            raise WaitEnded("prompt" if entry.reason == "prompt" else "timeout", name)
        self._markers.update(entry.signal.markers)
        return copy_json(entry.signal.value)

    async def map(self, asked: Map) -> list[Outcome]:
        if not asked.items:
            return []
        await self._check_may_ask()
        parking = await self._record(self._log.describe_children, asked)
        entry = await self._find(("child", parking.data.name), [child.task for child in parking.children])
        if entry and len(entry.outcomes) != len(asked.items):
            why = f"its code asks for {len(asked.items):,} children where its log has {len(entry.outcomes):,}"
            await self._finish(park_for_code(self._call_id, why))
        if entry and entry.is_reopened:
            children = tuple([parking.children[number] for number in entry.unfinished_children])
            data = evolve(parking.data, occurrence=entry.occurrence, total=len(children))
            parking = evolve(parking, data=data, children=children)
        if entry is None or entry.is_reopened:
            await self._record(self._log.check_room, len(parking.children))
            await self._finish(parking)
        outcomes = [outcome or Outcome("cancelled") for outcome in entry.outcomes]
        return [evolve(outcome, value=copy_json(outcome.value)) for outcome in outcomes]

    # Entries

    async def _check_may_ask(self) -> None:
        if steps.key_suffix(self._call_id):
            raise InvalidParams("a step cannot wait, or take another step: do that in the tool's own body")
        if self.is_closed:
            raise Suspended
        if self._replay.is_over:
            await self._finish(None)

    async def _find(self, label: Label, details: list[Json] | None, code: str | None = None) -> Entry | None:
        """The logged entry, or `None` for a new one. It returns only if the body is to go on from there."""
        replay = self._replay
        try:
            entry = await replay.find(label, details, code)
        except CodeMismatch as error:
            await self._finish(park_for_code(self._call_id, str(error)))
        await self._check_may_ask()
        has_ended = entry is not None and (entry.end is not None or (entry.reason and not entry.is_stopped))
        if self.is_stopping and entry and self._journal.is_last_failure(entry):
            # The stop takes the error's place. Otherwise it would be raised within the handler that is to compensate.
            has_ended = False
        if (self.is_stopping or self._is_dry) and not has_ended:
            await self._reach_the_end(entry)
        elif self._is_dry and replay.has_caught_up():
            await self._finish(events.ToolPaused(self._call_id))
        elif self.is_stopping and replay.has_caught_up() and self._stopped_tasks is None:
            self._cancel_after(IDLE_STOP_SECONDS)
        elif entry is None and (entries := self._entries) >= MAX_ENTRIES:
            await self._fail(f"it has taken {entries:,} steps and waits, which is the limit of a call")
        self._entries += entry is None
        return entry

    async def _take_step(self, start: events.ToolStepStarted, entry: Entry | None, function: Callable[[], Any]) -> Json:
        if entry and entry.end:
            if entry.end.error:
                await self._before_error(entry)
            self._markers.update(entry.end.markers)
            return steps.result_of(entry.end, entry.id)
        if entry and entry.start and not entry.is_reopened and not self._may_run_again(entry.start, start):
            await self._before_error(entry)
            end = steps.cut_off(entry.start)
            if not (self._is_dry or entry.index is None or await self._record(self._log.end_step, end)):
                await self._finish(events.ToolPaused(self._call_id))
            return steps.result_of(end, entry.id)
        if (running := (start.name, start.arguments)) in self._running:
            # A later run could not tell whose result is whose.
            await self._fail(f"two of its steps named {start.name!r} overlap: give each its own name or arguments")
        self._running.append(running)
        try:
            if started := await self._record(self._log.start_step, start, entry):
                end, cause = await steps.run(started, function, self._loop, self._redactor)
            is_recorded = started is not None and await self._record(self._log.end_step, end)
        finally:
            self._running.remove(running)
            self._replay.notify()
        if not (started and is_recorded):
            await self._finish(events.ToolPaused(self._call_id))
        self._markers.update(end.markers)
        return steps.result_of(end, f"{started.occurrence}/{started.name}", cause)

    async def _before_error(self, entry: Entry) -> None:
        if not entry.compensates:
            await self._replay.let_others_catch_up(entry)
            await self._check_may_ask()

    def _may_run_again(self, logged: events.ToolStepStarted, asked: events.ToolStepStarted) -> bool:
        return logged.idempotent and asked.idempotent and (asked.compensates or not (self.is_stopping or self._is_dry))

    async def _wait(self, data: events.ToolParked) -> Entry:
        await self._check_may_ask()
        assert data.kind == "signal" or data.kind == "time"
        entry = await self._find((data.kind, data.name), details_of(data))
        if entry and not entry.is_reopened:
            return entry
        parking = Parking(evolve(data, occurrence=entry.occurrence) if entry else data)
        may_be_kept = data.kind == "signal" and not self._running
        if (entry := await self._record(self._log.take_signal, parking) if may_be_kept else None) is None:
            await self._finish(parking)
        return entry

    async def _record(self, write: Callable[..., Awaitable[T]], *arguments: object) -> T:
        return await run_on(self._loop, partial(write, *arguments))

    # Stops

    async def _run_stopped(self, body: Callable[[], Awaitable[T]]) -> T:
        try:
            async with self._replay.tasks.timeout() as self._cancel_after:
                return await body()
        finally:
            self._cancel_after = lambda seconds: None

    async def _reach_the_end(self, entry: Entry | None) -> None:
        """A stopped or dry run has come to where its log ends. It lets its other tasks get there too.

        It returns only for a step that the body itself once cancelled, and went on from.
        """
        replay = self._replay
        may_be_old = entry is not None and entry.start is not None and not entry.is_reopened
        await replay.hold(Hold.WAS_CUT_OFF if may_be_old else Hold.IS_AT_THE_END, self._has_reached_the_end, True)
        await self._check_may_ask()
        if may_be_old and not self._has_reached_the_end() and replay.is_anything_ahead():
            return
        if self._is_dry:
            await self._finish(events.ToolPaused(self._call_id))
        if self._stopped_tasks is None:
            self._stopped_tasks = replay.tasks.all()
            self._cancel_after(None)
            replay.notify()
        self._interrupted.add(replay.tasks.current())
        raise Interrupted

    def _has_reached_the_end(self) -> bool:
        return self._stopped_tasks is not None or self._replay.has_caught_up()

    def _is_compensating(self, handled: BaseException | None) -> bool:
        """Whether a step is asked for by a handler of the stop, or by a task that such a handler has started."""
        tasks = self._replay.tasks
        if self._stopped_tasks is not None:
            return handled is not None or tasks.current() not in self._stopped_tasks
        return self.is_stopping and tasks.is_cancellation(handled) and self._replay.has_caught_up()

    async def _compensate(
        self, start: events.ToolStepStarted, entry: Entry | None, function: Callable[[], Any]
    ) -> Json:
        """In a task of its own, since the stop of one of the body's tasks cancels the others."""
        self._compensations.append(job := Job(current_loop(), partial(self._take_step, start, entry, function)))
        try:
            await job.outlast()
        finally:
            self._compensations = [each for each in self._compensations if each is not job]
            self._replay.notify()
        if self.is_closed:
            raise Suspended
        result = job.unwrap()
        self.is_undone = True
        return result

    # Endings

    def _note_error(self, error: BaseException) -> None:
        self.has_raised, causes = True, failures.causes(error)
        self.failed_steps = tuple([id for each in causes if (id := failures.step_of(each))])
        self.is_undone |= self._stopped_tasks is None and any(each is self._handled_by_last_step for each in causes)
        if self.is_closed or self.failed_steps or holds(error, (Interrupted, failures.ToolError)):
            return
        if left_out := self._replay.left_out():
            raised = f"its code raises {type(sole_error(error)).__name__} where its log has {left_out}"
            self._end(park_for_code(self._call_id, self._replay.undecided or raised))

    async def _await_steps(self) -> None:
        """Those of tasks that the body has left behind. If it was stopped, such tasks may still compensate."""
        if self.is_stopping:
            await self._replay.tasks.sleep(0)
            await self._replay.tasks.join(self._interrupted)
        else:
            self._replay.end()
        await self._replay.until(lambda: not (self._running or self._compensations))

    def _end(self, ending: Ending | None) -> None:
        """The first ending stands."""
        if not self._replay.is_over:
            self.ending = ending
            self._replay.end()

    async def _finish(self, ending: Ending | None) -> NoReturn:
        """Unwinding the body would cut off the steps that still run, so it waits for those."""
        self._end(ending)
        await self._replay.until(lambda: self.is_closed or not self._running)
        raise Suspended

    async def _fail(self, why: str) -> NoReturn:
        await self._finish(ToolResult(f"The tool cannot go on: {why}.", failed=True))
