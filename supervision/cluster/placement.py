"""The placement of a node that shares PostgreSQL with others."""

import hashlib
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import TypeVar

import trio

from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries
from tercet.actors.storage.cache.copies import Copies
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import DatabaseUnavailable, Row, Sql, select_in
from tercet.actors.storage.engines.postgres import PostgresDatabase
from tercet.actors.storage.leases import lease
from tercet.actors.storage.leases.renewal import Renewal
from tercet.actors.storage.placement import Placement, Workload
from tercet.agents.location import Locations
from tercet.schema.errors import InvalidParams
from tercet.supervision.cluster.peers import Peers

T = TypeVar("T")

UNSHARED_DRAINS = 8
TOLERATED_RATIO = 1.25
LEFT_SECONDS, LEFT_ONCE_IN_SECONDS = 2, 30

_BLOB_LOCKS = 0x7465726365740100
_LOCK_ACCOUNTS = (
    "SELECT pg_advisory_xact_lock(CAST(payload AS BIGINT)) FROM json_array_elements_text(CAST(? AS json)) payload"
)
# Another node may make a feed at any time, and this learns of it with no round trip of its own.
_LOCK_HEADS = "SELECT id, state, EXISTS (SELECT 1 FROM feed) FROM session WHERE id IN ({keys}) ORDER BY id FOR UPDATE"
# Each transaction begins with the fence, which locks the table of migrations.
WRITERS = (
    "SELECT virtualtransaction FROM pg_locks WHERE relation = to_regclass('migration') AND mode = 'RowExclusiveLock' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


class Clustered(Placement):
    """A session runs where it was prompted, so that its caller gets live text, unless `pass_on` finds a reason."""

    database: PostgresDatabase
    is_alone = False
    sweep_seconds, first_refusal_seconds = 0.2, 0.5
    passing_faults = (DatabaseUnavailable,)

    def __init__(self, database: PostgresDatabase, hot: HotPlane, locations: Locations, lease_seconds: float) -> None:
        super().__init__(database, Copies(database, hot, is_current=False))
        self.may_claim = False
        self.renewal = Renewal(database, self, lease_seconds)
        self.peers = Peers(self.node)
        self._locations = locations
        self._left: dict[str, float] = {}
        self.now, self.ledger_name = database.now, self.node

    async def stop(self, stamp: str | None) -> None:
        await self.renewal.release()

    @property
    def renew_at(self) -> float:
        return self.renewal.due_at

    async def renew_if_due(self, workload: Workload) -> None:
        await self.renewal.renew_if_due(workload)

    async def renew_during_batches(self, workload: Workload, is_committing: Callable[[], bool]) -> None:
        await self.renewal.cover_long_batches(workload, is_committing)

    def lock_heads(self, sql: Sql, session_ids: Sequence[str]) -> list[Row]:
        # Every node locks rows in the same order, so that batches cannot deadlock.
        rows = select_in(sql, _LOCK_HEADS, sorted(session_ids))
        self.has_feeds = not rows or bool(rows[0][2])
        return [row[:2] for row in rows]

    def lock_blobs(self, sql: Sql, hashes: Sequence[str]) -> None:
        # Locks are few, so that a large deletion does not fill the server's table of them.
        for key in sorted({int(hash[:2], 16) for hash in hashes}):
            sql.execute("SELECT pg_advisory_xact_lock(?)", (_BLOB_LOCKS + key,))

    def lock_accounts(self, sql: Sql, ids: Collection[str]) -> None:
        # An account need have no row yet.
        keys = {int.from_bytes(hashlib.blake2b(id.encode(), digest_size=8).digest(), signed=True) for id in ids}
        sql.execute(_LOCK_ACCOUNTS, (str(sorted(keys)),))

    def foreign_owners(self, sql: Sql, heads: Iterable[Head]) -> Container[str | None]:
        if all(head.claim.owner in (None, self.node) for head in heads):
            return ()
        return lease.live_nodes(sql).keys() - {self.node}

    def announce(self, sql: Sql, session_ids: Collection[str], *, state_changed: bool) -> None:
        lease.announce(sql, self.node, list(session_ids), state_changed=state_changed)

    def peek(self, read: Callable[[Sql], T]) -> None:
        return None

    def other_writers(self, sql: Sql) -> set[str]:
        return {transaction for (transaction,) in sql.execute(WRITERS, ())}

    def running(self, sql: Sql, after: tuple[str, str], limit: int) -> list[tuple[str, str, str | None]]:
        return queries.running(sql, after, limit, self.node)

    def others_had_their_turn(self, session_id: str) -> bool:
        return session_id in self.unserved

    def leave_to_others(self, session_id: str) -> bool:
        now = trio.current_time()
        self._left = {id: since for id, since in self._left.items() if now < since + LEFT_ONCE_IN_SECONDS}
        if session_id in self._left or self.peers.lightest() is None:
            return False
        self._left[session_id] = self.unserved[session_id] = now
        return True

    def is_left_to_others(self, session_id: str) -> bool:
        return session_id in self._left and trio.current_time() < self._left[session_id] + LEFT_SECONDS

    def obstacle(self, head: Head, agent: str) -> str | None:
        chosen = self._locations.agent(agent)
        if chosen.uses_workspace and not self._locations.get(head.directory, head.workspace).is_here():
            place = f"workspace {head.workspace!r}" if head.workspace else f"directory {head.directory!r}"
            return f"its {place} is not within this node's reach"
        try:
            self._locations.model(chosen, head.pinned_model)
        except InvalidParams as error:
            return f"this node cannot use its model: {error}"
        return None

    def pass_on(self, head: Head, workload: Workload) -> bool:
        if workload.mode == "own" or (lightest := self.peers.lightest()) is None:
            return False
        is_busier = workload.working > max(UNSHARED_DRAINS, self.peers.loads[lightest] * TOLERATED_RATIO)
        if workload.stopping or workload.mode == "none" or not self.may_claim:
            self.peers.offer(lightest, head.id)
        elif head.id in self.unserved or self._locations.lack(head):
            self.peers.offer(lease.ANYONE, head.id)
        elif is_busier and head.id not in workload.drains:
            self.peers.offer(lightest, head.id)
        else:
            return False
        return True
