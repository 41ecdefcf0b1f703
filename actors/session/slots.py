"""The right to make a request: a place in its model's line, and one of the runtime's slots.

A session takes both before its step starts, so waiting is never in doubt and reserves nothing. It gives them up when
the request ends. A line that has no limits, and has not been refused, is *free*, and only counts.
"""

import math
from collections.abc import Callable, Hashable

import trio

from tercet.actors.request import protected
from tercet.actors.turns import Turns
from tercet.models.model import Model, ModelError, pace_of

PATIENCE_SECONDS = 3600
"""How long an input waits out refusals."""
BRIEF_SECONDS = 2
"""A line that is closed for longer is waited for with a durable timer."""
LONGEST_BACKOFF_SECONDS = 60
CALM_SECONDS = 60
"""A line with no refusal for this long, and no queue, forgets its width."""
WIDENING = 0.5
HOOK_HOLD_SECONDS = 0.05
KEPT_LINES = 1024


def is_worth_waiting(error: ModelError) -> bool:
    return error.type == "rate_limit" and not error._is_lasting and (error.retry_after_seconds or 0) <= PATIENCE_SECONDS


def backoff_seconds(asked_seconds: float | None, waited_seconds: float) -> float:
    """After a rate limit. It grows while the refusals go on, and slowly if the provider names a time."""
    least, growth = (0.5, 0.5) if asked_seconds is None else (max(0.1, asked_seconds), 0.1)
    return max(least, min(growth * waited_seconds, LONGEST_BACKOFF_SECONDS))


@protected
class Line:
    """The requests to one model at one address. A refusal closes it and halves its width, and answers widen it."""

    def __init__(self, name: str, lines: "Lines") -> None:
        self.name, self._lines = name, lines
        self.is_free = True
        self.in_flight = 0
        self.max_concurrent = self.requests_per_minute = math.inf
        """Of all nodes together."""
        self.refused_seconds = 0.0
        """How long it has been closed since its last answer."""
        self.front = Turns(1)
        """Only the session at the front watches the line, and the others wait for that place."""
        self._width = math.inf
        self._opens_at = self._next_at = -math.inf
        self._latest: str | None = None
        self._changed = trio.lowlevel.ParkingLot()

    def closed_seconds(self) -> float:
        return 0 if self.is_free else max(self._opens_at - trio.current_time(), 0)

    def holds_back(self) -> bool:
        """Whether a newcomer would have to wait."""
        if self.is_free:
            return False
        if not self.front.free:
            return True
        if trio.current_time() > self._opens_at + CALM_SECONDS and not self.refused_seconds:
            self._width, self.is_free = math.inf, self.max_concurrent == self.requests_per_minute == math.inf
        return not self.has_room()

    def has_room(self) -> bool:
        is_time = trio.current_time() >= max(self._opens_at, self._next_at)
        return is_time and self.in_flight + 1 <= min(self._width, self._lines.share_of(self.max_concurrent))

    async def await_change(self) -> None:
        due_at = max(self._opens_at, self._next_at)
        with trio.move_on_at(due_at if due_at > trio.current_time() else math.inf):
            if not self.has_room():
                await self._changed.park()

    def notify(self) -> None:
        self._changed.unpark_all()

    def entered(self, session_id: str) -> None:
        self._next_at = trio.current_time() + 60 * self._lines.nodes / self.requests_per_minute
        self._latest = session_id

    def left(self, session_id: str, *, has_sent: bool) -> None:
        if not has_sent and self._latest == session_id:
            self._next_at = -math.inf
        self.notify()

    def answered(self) -> None:
        if not self.closed_seconds():
            self._width, self.refused_seconds = self._width + WIDENING, 0

    def refused(self, asked_seconds: float | None) -> None:
        was_closed_for = self.closed_seconds()
        # A request that was already under way says nothing new, unless it names a time.
        seconds = (asked_seconds or 0) if was_closed_for else backoff_seconds(asked_seconds, self.refused_seconds)
        self.close(seconds)
        self._width = max(min(self._width, self.in_flight - 1), 1)  # At most what the provider has accepted.
        if seconds > 1.1 * was_closed_for:
            self._lines.on_refused(self.name, seconds)

    def close(self, seconds: float) -> None:
        was_closed_for = self.closed_seconds()
        if not was_closed_for:
            self._width = max(min(self._width, self.in_flight) / 2, 1)
        if seconds > was_closed_for:
            self.is_free, self._opens_at = False, trio.current_time() + seconds
            self.refused_seconds += seconds - was_closed_for
            self.notify()


@protected
class Lines:
    """Those of one process, which its tenants share."""

    def __init__(self) -> None:
        self.nodes, self._rank = 1, 0
        self.on_refused: Callable[[str, float], None] = lambda name, seconds: None
        """Tells other nodes to close a line."""
        self._by_name: dict[str, Line] = {}

    def of(self, model: Model) -> Line:
        """Where aliases of one model have different limits, the lowest hold."""
        pace = pace_of(model)
        line = self._by_name.get(pace.line) or self.named(pace.line)
        if pace.max_concurrent or pace.requests_per_minute:
            line.max_concurrent = min(line.max_concurrent, pace.max_concurrent or math.inf)
            line.requests_per_minute = min(line.requests_per_minute, pace.requests_per_minute or math.inf)
            line.is_free = False
        return line

    def named(self, name: str) -> Line:
        if name not in self._by_name:
            if len(self._by_name) >= KEPT_LINES:
                self._by_name = {key: line for key, line in self._by_name.items() if line.in_flight or not line.is_free}
            self._by_name[name] = Line(name, self)
        return self._by_name[name]

    def share_with(self, nodes: int, rank: int) -> None:
        """This node is at `rank`, from 0, among the `nodes` that are alive."""
        if (nodes, rank) != (self.nodes, self._rank):
            self.nodes, self._rank = nodes, rank
            for line in self._by_name.values():
                line.notify()

    def share_of(self, places: float) -> float:
        """A node with no place at all would hold its sessions for ever."""
        return places if places == math.inf else max(places // self.nodes + (self._rank < places % self.nodes), 1)


@protected
class StepSlots:
    """Owners take turns, both in a line and for a slot. A session goes to the back after each request."""

    def __init__(self, limit: int, lines: Lines | None = None) -> None:
        self.lines = lines or Lines()
        self._slots = Turns(limit)
        self._held: dict[str, Line] = {}
        self._waits: dict[str, trio.CancelScope] = {}

    def take_nowait(self, session_id: str, line: Line) -> bool:
        if session_id in self._held:
            if self._held[session_id] is line and (line.is_free or not line.closed_seconds()):
                return True
            self.release(session_id)
        if not self._slots.free or (not line.is_free and line.holds_back()):
            return False
        self._slots.free -= 1
        self._enter(session_id, line)
        return True

    async def take(self, session_id: str, owner: Hashable, line: Line, patience_seconds: float) -> bool:
        """Gives up if the line is closed for more than `patience_seconds`, or its wait there is ended."""
        if self.take_nowait(session_id, line):
            return True
        if line.is_free:
            await self._slots.take(owner)
            if not line.holds_back():
                self._enter(session_id, line)
                return True
            self._slots.release()
        with trio.CancelScope() as self._waits[session_id]:
            try:
                return await self._queue(session_id, owner, line, patience_seconds)
            finally:
                del self._waits[session_id]
        return False

    def end_wait(self, session_id: str) -> None:
        if session_id in self._waits:
            self._waits[session_id].cancel()

    def release(self, session_id: str, *, has_sent: bool = False) -> None:
        if line := self._held.pop(session_id, None):
            line.in_flight -= 1
            if self._slots.free:  # Then nobody waits.
                self._slots.free += 1
            else:
                self._slots.release()
            if not line.is_free:
                line.left(session_id, has_sent=has_sent)

    def release_soon(self, session_id: str) -> trio.CancelScope:
        """For a hook, which may wait for a session that needs this very slot. Cancel the scope to keep it."""

        async def release() -> None:
            with scope:
                await trio.sleep(HOOK_HOLD_SECONDS)
                if not scope.cancel_called:
                    self.release(session_id)

        scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(release)
        return scope

    async def _queue(self, session_id: str, owner: Hashable, line: Line, patience_seconds: float) -> bool:
        if line.closed_seconds() > patience_seconds:
            return False
        await line.front.take(owner)
        try:
            while line.closed_seconds() <= patience_seconds:
                if not line.has_room():
                    await line.await_change()
                    continue
                await self._slots.take(owner)
                if line.has_room():
                    self._enter(session_id, line)
                    return True
                self._slots.release()
            return False
        finally:
            line.front.release()

    def _enter(self, session_id: str, line: Line) -> None:
        self._held[session_id] = line
        line.in_flight += 1
        if not line.is_free:
            line.entered(session_id)
