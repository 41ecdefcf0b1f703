"""A host whose sessions are stopped at a chosen commit, as by a user who presses Stop."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from tercet.actors.session.machine.commands import Interrupt
from tercet.actors.storage.engines.database import Sql
from tercet.runtime.runtime import Runtime
from tercet.runtime.settings import Settings
from tercet.testing.host import CrashingHost

T = TypeVar("T")

_AT_WORK = "SELECT id FROM session WHERE parent_id IS NULL AND status IN ('running', 'waiting') ORDER BY id"
_BUSY = "SELECT 1 FROM session WHERE status = 'running' UNION ALL SELECT 1 FROM send WHERE due_at < '1971'"


class StoppingHost(CrashingHost):
    def __init__(self, settings: Settings, point: int) -> None:
        """Point 1 is just after the first commit that leaves a session at work, 2 after the second, and so on."""
        super().__init__(settings, 0)
        self.interrupted = trio.Event()
        self.database.on_commit = self._count
        self._commits_to_go, self._stopped = point, list[str]()

    async def call_until_stop(self, operation: Callable[[Runtime], Awaitable[T]]) -> T:
        """A scenario expects its work to end well, so from the stop on it gets no answer. What it opened stays open."""
        try:
            await self._hold_if_interrupted()
            return await self.call(operation)
        finally:
            await self._hold_if_interrupted()

    async def settle(self) -> None:
        """Returns once each stopped call has ended, or waits for something outside."""
        for id in self._stopped:
            await self.runtime.session(id).interrupt()
        while self.database.read_nowait(lambda sql: list(sql.execute(_BUSY, ()))):  # noqa: ASYNC110
            await trio.sleep(0.001)

    async def _hold_if_interrupted(self) -> None:
        if self.interrupted.is_set():
            await trio.sleep_forever()

    def _count(self, sql: Sql) -> None:
        at_work = [id for (id,) in sql.execute(_AT_WORK, ())]
        self._commits_to_go -= bool(at_work)
        if at_work and self._commits_to_go == 0:
            self.database.story = f"The session was stopped just after: {self.database.latest_events}"
            self._stopped = at_work
            # Queued at once, so that it comes before whatever this commit leads to.
            for id in at_work:
                self.core.store.submit(Interrupt(id))
            self.interrupted.set()
