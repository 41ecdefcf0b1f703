"""A drain's inbox. The drain alone writes for its session, so all that its tasks have to record comes through here."""

from collections.abc import Awaitable, Callable

import trio

from tercet.actors.request import protected
from tercet.actors.session.machine.commands import CallsEnded, Report, Stale, StepNews, is_overtaken
from tercet.actors.session.machine.state import SessionState
from tercet.schema import events
from tercet.schema.calls import Ending


class Answer:
    """The state after the commit of a report, or `None` if the drain has ended first."""

    _is_given = False
    _given: trio.Event | None = None
    _state: SessionState | None = None

    async def wait(self) -> SessionState | None:
        if not self._is_given:
            self._given = trio.Event() if self._given is None else self._given
            await self._given.wait()
        return self._state

    def give(self, state: SessionState | None) -> None:
        self._is_given, self._state = True, self._state or state
        if self._given is not None:
            self._given.set()


@protected
class Inbox:
    """All that reaches a drain while it waits: its calls' news, a compaction's reports, nudges and a handover."""

    def __init__(self) -> None:
        self.is_handing_over = False
        self.compaction: trio.CancelScope | None = None
        """That of one that runs beside the calls."""
        self._results: dict[str, Ending] = {}
        self._steps: list[StepNews] = []
        self._posted: list[tuple[Report, Answer]] = []
        self._next = self._last = Answer()
        self._news: trio.Event | None = None
        self._is_awake = False
        self._waiting: trio.CancelScope | None = None

    def wake(self) -> None:
        self._is_awake = True
        if self._news is not None:
            self._news.set()

    async def wait(self) -> None:
        if not (self._is_awake or self._posted):
            self._news = trio.Event()
            await self._news.wait()

    def hand_over(self) -> None:
        self.is_handing_over = True
        self.wake()
        if self._waiting:
            self._waiting.cancel()

    async def unless_handing_over(self, wait: Callable[[], Awaitable[None]]) -> None:
        if not self.is_handing_over:
            with trio.CancelScope() as self._waiting:
                await wait()

    def add_result(self, call_id: str, ending: Ending) -> None:
        self._results[call_id] = ending
        self.wake()

    async def record_step(self, step: StepNews) -> bool:
        """Returns whether the body is to go on."""
        if self.is_handing_over and not isinstance(step, events.ToolStepEnded):
            return False
        self._steps.append(step)
        self.wake()
        state = await self._next.wait()
        return state is not None and state.claim.owner is not None and not is_overtaken(step, state)

    async def post(self, report: Report) -> SessionState:
        self._posted.append((report, answer := Answer()))
        self.wake()
        if (state := await answer.wait()) is None:
            raise Stale
        return state

    def take(self) -> tuple[Report, Answer]:
        """The next report to commit."""
        if self._posted:
            return self._posted.pop(0)
        report, self._last = CallsEnded(self._results, tuple(self._steps)), self._next
        self._results, self._steps, self._next, self._is_awake = {}, [], Answer(), False
        return report, self._last

    def take_results(self) -> CallsEnded | None:
        """What has ended. A step that was still to start has not, and must not become unknown."""
        if not (self._results or self._steps):
            return None
        ended = [each for each in self._steps if isinstance(each, events.ToolStepEnded)]
        return CallsEnded(self._results, tuple(ended))

    def close(self) -> None:
        """Once the drain makes no more writes for them, no body may wait for one."""
        self._last.give(None)
        self._next.give(None)
