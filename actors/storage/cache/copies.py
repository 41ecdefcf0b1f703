"""Every copy of what SQL holds: keyed state in the hot plane, and the states of the sessions that were written last.

Only the storage actor changes them, right after each commit. None may ever give an answer that SQL would not.
"""

import math
from collections.abc import Awaitable, Callable, Collection

import trio

from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import Batch
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import Database, DatabaseUnavailable, in_thread

CACHED_SESSIONS = 4096
UNCLAIMED_SECONDS = 0.1
REBUILD_PAUSE_SECONDS = 5


class Copies:
    """If they are not `current`, other nodes write too. A state is then valid for as long as its row is unchanged."""

    def __init__(self, database: Database, hot: HotPlane, *, is_current: bool) -> None:
        self.hot, self.is_current = hot, is_current
        self.states: dict[str, SessionState] = {}
        """As of the last commit that was published, the latest last."""
        self.rows: dict[str, str] = {}
        """The text that each is stored as, where other nodes write too."""
        self.current = self.states if is_current else {}
        self.last_model: str | None = None
        """The one that this writer last put first among the recent models."""
        self.committing: Collection[object] = ()
        """The requests for which SQL may be ahead of every copy."""
        self._database = database
        self._rebuild_at, self._revision, self._state_is_behind = -math.inf, 0, False
        self._unclaimed: dict[str, SessionState] = {}
        self._unclaimed_until = -math.inf

    @property
    def upkeep_at(self) -> float:
        return math.inf if self.hot.trusted else self._rebuild_at

    def latest(self, session_id: str) -> SessionState | None:
        """A state that no read of SQL can be ahead of."""
        is_committing = any(getattr(request, "session_id", session_id) == session_id for request in self.committing)
        return None if is_committing else self.current.get(session_id)

    def to_claim(self, session_id: str) -> SessionState | None:
        """A state that is good enough to claim on. If it is outdated, the epoch refuses the claim."""
        unclaimed = self._unclaimed.pop(session_id, None) if trio.current_time() < self._unclaimed_until else None
        return self.current.get(session_id, unclaimed)

    def follow(self, batch: Batch) -> None:
        """Takes in a batch that has been committed."""
        for id in batch.deleted:
            self._drop(id)
        for id, state in batch.states.items():
            self.states.pop(id, None)
            self.states[id] = state
        if not self.is_current:
            self.rows |= {id: batch.heads[id] for id in batch.states if id in batch.heads}
            waiting = (state for state in batch.states.values() if state.status == "running" and not state.claim.owner)
            self._unclaimed = {state.id: state for state in waiting}
            self._unclaimed_until = trio.current_time() + UNCLAIMED_SECONDS
        while len(self.states) > CACHED_SESSIONS:
            self._drop(next(iter(self.states)))
        if batch.entries:
            if keyed_state.tells_of_erasure(batch.entries):
                self._start_over()
            elif self.hot.trusted:
                self.hot.write(batch.entries)
        self.last_model = batch.last_model
        self._state_is_behind |= batch.refreshes_state

    def forget(self) -> None:
        """A commit that failed may still have happened. Copies that may lag in any case catch up by revision."""
        self.states.clear()
        self.rows.clear()
        self.last_model = None
        if self.is_current:
            self.hot.trusted = False

    async def keep_up(self, between_pages: Callable[[], Awaitable[None]]) -> None:
        """Rebuilds the hot plane if it is not trusted, or brings other nodes' keyed state into it."""
        now = trio.current_time()
        if now >= self.upkeep_at:
            self._rebuild_at, self._revision = now + REBUILD_PAUSE_SECONDS, 0
            self.hot.trusted = self.hot.start_empty() and await self._copy_keyed_state(between_pages)
        elif self.hot.trusted and self._state_is_behind:
            self._state_is_behind = not await self._copy_keyed_state(between_pages)

    async def close(self) -> str | None:
        """Returns the stamp by which the hot plane can be trusted next time."""
        return await in_thread(self.hot.close)

    def _start_over(self) -> None:
        self.states.clear()
        self.rows.clear()
        self.hot.trusted, self._rebuild_at = False, -math.inf

    def _drop(self, session_id: str) -> None:
        self.states.pop(session_id, None)
        self.rows.pop(session_id, None)

    async def _copy_keyed_state(self, between_pages: Callable[[], Awaitable[None]]) -> bool:
        try:
            while True:
                entries, revision = await self._database.read(
                    lambda sql: keyed_state.changed_since(sql, self._revision)
                )
                if self.hot.trusted and keyed_state.tells_of_erasure(entries):
                    self._start_over()
                    return True
                if not entries or not self.hot.write(entries):
                    return not entries
                self._revision = revision
                # Other nodes may write for ever, so an empty page need never come.
                if len(entries) < keyed_state.PAGE:
                    return True
                await between_pages()
                await trio.lowlevel.checkpoint()
        except DatabaseUnavailable:
            return False
