"""Every copy of what SQL holds: the hot plane, and the writer's own cache of session states.

Only the storage actor changes them, right after each commit. None may ever give an answer that SQL would not.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from tercet.actors.request import Request
from tercet.actors.session.machine.remembered import Remembered
from tercet.actors.session.machine.state import Head, SessionState
from tercet.actors.storage import keyed_state, queries
from tercet.actors.storage.batch import Batch
from tercet.actors.storage.cache.hot import Entry, HotPlane, Untrusted
from tercet.actors.storage.cache.recent import Recent
from tercet.actors.storage.engines.database import Database, DatabaseUnavailable, in_thread

CACHED_SESSIONS = 4096
UNCLAIMED_SECONDS = 0.1
REBUILD_PAUSE_SECONDS = 5


class Copies:
    is_current = False
    """Whether the copies have every commit, or may lag behind other nodes'."""

    def __init__(self, database: Database, hot: HotPlane) -> None:
        self.hot = hot
        self.recent: dict[str, Recent] = {}
        self.last_remembered: Remembered | None = None
        self.committing: set[str | None] = set()
        """Sessions for which SQL may be ahead of every copy."""
        self._database = database
        self._rebuild_at = -math.inf
        self._revision = 0
        self._state_is_behind = False

    @property
    def upkeep_at(self) -> float:
        return math.inf if self.hot.trusted else self._rebuild_at

    def current(self, session_id: str) -> Recent | None:
        """A session as of the last commit that was published, if that is at hand."""
        return self.recent.get(session_id) if self.is_current else None

    def head(self, session_id: str) -> Head | None:
        return None

    def to_claim(self, session_id: str) -> SessionState | None:
        """A state that is good enough to claim on. If it is outdated, the epoch refuses the claim."""
        return recent.state if (recent := self.current(session_id)) else None

    def expect(self, requests: Sequence[Request[Any]]) -> None:
        self.committing = {getattr(request, "session_id", None) for request in requests}

    def follow(self, batch: Batch) -> None:
        """Takes in a batch that has been committed."""
        for change, _ in batch.committed:
            id = change.state.id
            recent = self.recent.pop(id, None)
            if id in batch.states:
                self.recent[id] = recent = recent if recent and recent.leads_to(change) else Recent(change)
                recent.follow(change)
                recent.row = batch.heads.get(id) or batch.heads_read.get(id)
        for id in batch.deleted:
            if id not in batch.states:
                self.recent.pop(id, None)
        while len(self.recent) > CACHED_SESSIONS:
            del self.recent[next(iter(self.recent))]
        if (entries := batch.entries + self._follow_heads(batch)) and self.hot.trusted:
            self.hot.write(entries)
        self.last_remembered = batch.last_remembered
        self._state_is_behind |= batch.refreshes_state

    def forget(self) -> None:
        """A commit that failed may still have happened. Copies that may lag in any case catch up by revision."""
        self.recent.clear()
        self.last_remembered = None
        if self.is_current:
            self.hot.trusted = False

    async def keep_up(self, between_pages: Callable[[], Awaitable[None]]) -> None:
        """Rebuilds the hot plane if it is not trusted, or brings other nodes' keyed state into it."""
        now = trio.current_time()
        if now >= self.upkeep_at:
            self._rebuild_at, self._revision = now + REBUILD_PAUSE_SECONDS, 0
            # Heads are copied as sessions are written, so a rebuild does not grow with the number of sessions.
            self.hot.trusted = self.hot.start_empty() and await self._copy_keyed_state(between_pages)
        elif self.hot.trusted and self._state_is_behind:
            self._state_is_behind = not await self._copy_keyed_state(between_pages)

    async def close(self) -> str | None:
        """Returns the stamp by which the hot plane can be trusted next time."""
        return await in_thread(self.hot.close)

    def _follow_heads(self, batch: Batch) -> list[Entry]:
        """Returns those for the hot plane."""
        raise NotImplementedError

    async def _copy_keyed_state(self, between_pages: Callable[[], Awaitable[None]]) -> bool:
        try:
            while True:
                entries, revision = await self._database.read(
                    lambda sql: keyed_state.changed_since(sql, self._revision)
                )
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


class SoloCopies(Copies):
    is_current = True

    def __init__(self, database: Database, hot: HotPlane) -> None:
        super().__init__(database, hot)
        self._outdated_heads: set[str] = set()

    def head(self, session_id: str) -> Head | None:
        if session_id in self.committing:
            return None
        if session_id in self._outdated_heads:
            return self.to_claim(session_id)
        with contextlib.suppress(Untrusted):
            if (row := self.hot.get("heads", session_id)) is not None:
                return queries.read_head(session_id, row, Head)
        return None

    async def close(self) -> str | None:
        if self._outdated_heads and self.hot.trusted:
            self.hot.write(("heads", session_id, None) for session_id in self._outdated_heads)
        return await super().close()

    def _follow_heads(self, batch: Batch) -> list[Entry]:
        """A running session's head changes with each commit, so it is copied only once the session stops running."""
        entries: list[Entry] = []
        for session_id, row in batch.heads.items():
            if row is not None and batch.states[session_id].status == "running":
                self._outdated_heads.add(session_id)
            else:
                self._outdated_heads.discard(session_id)
                entries.append(("heads", session_id, row))
        return entries


class SharedCopies(Copies):
    """Other nodes write too, so a state is valid only for as long as its row holds the same text."""

    def __init__(self, database: Database, hot: HotPlane) -> None:
        super().__init__(database, hot)
        self._unclaimed: dict[str, SessionState] = {}
        self._unclaimed_until = -math.inf

    def to_claim(self, session_id: str) -> SessionState | None:
        """The state that the latest commit left waiting for a drain, once."""
        state = self._unclaimed.pop(session_id, None)
        return state if state is not None and trio.current_time() < self._unclaimed_until else None

    def _follow_heads(self, batch: Batch) -> list[Entry]:
        running = (state for state in batch.states.values() if state.status == "running")
        self._unclaimed = {state.id: state for state in running if not state.claim.owner}
        self._unclaimed_until = trio.current_time() + UNCLAIMED_SECONDS
        return []
