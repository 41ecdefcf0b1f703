"""Every copy of what SQL holds: the hot plane, and the writer's own cache of session states.

Only the storage actor changes them, right after each commit. None may ever give an answer that SQL would not.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from tercet.actors.request import Request
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import Batch
from tercet.actors.storage.cache.hot import Entry, HotPlane, Untrusted
from tercet.actors.storage.engines.database import Database, DatabaseUnavailable
from tercet.actors.storage.engines.worker import in_thread
from tercet.schema import codec

CACHED_STATES = 4096
UNCLAIMED_SECONDS = 0.1
REBUILD_PAUSE_SECONDS = 5


class Copies:
    def __init__(self, database: Database, hot: HotPlane) -> None:
        self.hot = hot
        self.latest: dict[str, SessionState] = {}
        """The states of recently written sessions. It stays empty where other nodes write too."""
        self.known: dict[str, tuple[str, SessionState]] = {}
        """Where other nodes write too: the same states, each valid for as long as its row holds that text."""
        self.committing: set[str | None] = set()
        """Sessions for which SQL may be ahead of every copy."""
        self._database, self._shared = database, database.dialect == "postgres"
        self._unclaimed: dict[str, SessionState] = {}
        self._unclaimed_until = self._rebuild_at = -math.inf
        self._outdated_heads: set[str] = set()
        self._revision = 0
        self._state_is_behind = False

    @property
    def upkeep_at(self) -> float:
        return math.inf if self.hot.trusted else self._rebuild_at

    def head(self, session_id: str) -> SessionState | None:
        if self._shared or session_id in self.committing:
            return None
        if session_id in self._outdated_heads:
            return self.latest.get(session_id)
        with contextlib.suppress(Untrusted):
            if (head := self.hot.get("heads", session_id)) is not None:
                return codec.decode(head, SessionState)
        return None

    def take_unclaimed(self, session_id: str) -> SessionState | None:
        """Where other nodes write too: the state that the latest commit left waiting for a drain, once.

        It spares that drain a read. If another node has claimed the session since, the epoch refuses the claim.
        """
        state = self._unclaimed.pop(session_id, None)
        return state if state is not None and trio.current_time() < self._unclaimed_until else None

    def expect(self, requests: Sequence[Request[Any]]) -> None:
        self.committing = {getattr(request, "session_id", None) for request in requests}

    def follow(self, batch: Batch) -> None:
        """Takes in a batch that has been committed."""
        entries = batch.entries
        if self._shared:
            self._keep_known(batch)
        else:
            self._keep_latest(batch)
            entries = entries + self._heads_at_rest(batch)
        if entries and self.hot.trusted:
            self.hot.write(entries)
        self._state_is_behind |= batch.refreshes_state

    def forget(self) -> None:
        """A commit that failed may still have happened."""
        self.latest.clear()
        # Where nodes share the database, the hot plane may lag in any case, and catches up by revision.
        if not self._shared:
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
        if self._outdated_heads and self.hot.trusted:
            self.hot.write(("heads", session_id, None) for session_id in self._outdated_heads)
        return await in_thread(self.hot.close)

    def _heads_at_rest(self, batch: Batch) -> list[Entry]:
        """A running session's head changes with each commit, so it is copied only once the session stops running."""
        entries: list[Entry] = []
        for session_id, head in batch.heads.items():
            if head is not None and batch.states[session_id].status == "running":
                self._outdated_heads.add(session_id)
            else:
                self._outdated_heads.discard(session_id)
                entries.append(("heads", session_id, head))
        return entries

    def _keep_latest(self, batch: Batch) -> None:
        latest = self.latest
        for session_id in batch.deleted:
            latest.pop(session_id, None)
        for session_id, state in batch.states.items():
            latest.pop(session_id, None)
            latest[session_id] = state
        _drop_oldest(latest)

    def _keep_known(self, batch: Batch) -> None:
        states = batch.states
        self._unclaimed = {id: state for id, state in states.items() if state.status == "running" and not state.owner}
        self._unclaimed_until = trio.current_time() + UNCLAIMED_SECONDS
        for session_id, head in batch.heads.items():
            self.known.pop(session_id, None)
            if head is not None:
                self.known[session_id] = (head, states[session_id])
        _drop_oldest(self.known)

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


def _drop_oldest(cache: dict[str, Any]) -> None:
    while len(cache) > CACHED_STATES:
        del cache[next(iter(cache))]
