"""Placement: whether this process has the store to itself, or shares it with other nodes.

All that differs between the two is asked of a `Placement`. `Solo` is here; `Clustered` is in `supervision/cluster`.
"""

import math
import secrets
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar

import trio
from cachetools import FIFOCache

from tercet.actors.hub import Follower, Hub
from tercet.actors.session.machine.commands import PartialOutput
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries
from tercet.actors.storage.account_lines import AccountLines
from tercet.actors.storage.cache.copies import Copies
from tercet.actors.storage.cache.hot import HotPlane
from tercet.actors.storage.engines.database import (
    SCANS,
    Database,
    Row,
    Sql,
    in_thread,
    one,
    select_in,
)
from tercet.actors.storage.search import index
from tercet.actors.turns import FewPlaces
from tercet.schema.events import EventData, timestamp
from tercet.schema.money import Budget
from tercet.schema.owners import OwnerLimits

MAX_UNSERVED = 10_000
T = TypeVar("T")
Executes: TypeAlias = Literal["all", "own", "none"]
"""Every session with work, only those that this runtime's callers wake, or none."""


class Workload(Protocol):
    """What this process is executing."""

    mode: Executes

    @property
    def stopping(self) -> bool: ...

    @property
    def working(self) -> int: ...

    @property
    def drains(self) -> Collection[str]: ...


class Placement:
    """Each default is the answer for a process that has no peers."""

    is_alone = True
    """No other process can execute a session."""
    sweep_seconds: float = 5
    first_refusal_seconds: float = 0
    """How long a sweep leaves an unclaimed session to the node that took its prompt, or was offered it."""
    passing_faults: tuple[type[Exception], ...] = ()
    """The faults of a read that are worth waiting out."""

    def __init__(self, database: Database, copies: Copies) -> None:
        self.database, self.copies = database, copies
        self.node = f"node-{secrets.token_hex(6)}"
        """This runtime's name, as the owner of claims."""
        self.may_claim = True
        self.may_have_remnants = True
        """Whether the files may still hold something that has been deleted."""
        self.redact: Callable[[EventData], EventData] | None = None
        """What each new event passes through."""
        self.agent_budgets: Mapping[str, Budget | None] = {}
        self.has_agent_budgets = False
        self.owner_limits: OwnerLimits | None = None
        """Of each owner who has none of their own."""
        self.account_lines = AccountLines()
        self.used_so_far: Callable[[Head], PartialOutput | None] = lambda _: None
        """What an open request has shown and cost. The writer's thread calls it."""
        self.ledger_name = ""
        """Which rows of the usage ledger it adds to."""
        self.unserved = FIFOCache[str, float](MAX_UNSERVED)
        """Sessions that this process cannot execute, and when that was last found."""
        self.has_feeds: bool | None = None
        """It spares a store with none all work for them. `None` has the next transaction look."""
        self.takers = Hub[Follower]()
        """Those who wait for a notice."""
        self.scans, self.searches = FewPlaces(SCANS), FewPlaces(SCANS // 2)
        self.now: Callable[[], str] = timestamp
        """The clock that sets timers and finds them due. Any thread may call it."""

    # The storage actor's life

    async def start(self, *, is_first: bool) -> None:
        """Before the first batch of each run of the actor."""

    async def stop(self, stamp: str | None) -> None:
        """`stamp` is that of a hot plane which may be trusted next time."""

    @property
    def renew_at(self) -> float:
        return math.inf

    async def renew_if_due(self, workload: Workload) -> None:
        """Keeps this node's right to execute, between batches."""

    async def renew_during_batches(self, workload: Workload, is_committing: Callable[[], bool]) -> None:
        """Runs beside the storage actor."""

    # Inside a transaction

    def lock_heads(self, sql: Sql, session_ids: Sequence[str]) -> list[Row]:
        return select_in(sql, queries.HEADS, session_ids)

    def note_deletion(self, sql: Sql) -> None:
        """Has the next clean stop clear away what is left of it."""

    def lock_blobs(self, sql: Sql, hashes: Sequence[str]) -> None:
        """Keeps another node from deleting a blob that this one is about to use."""

    def lock_accounts(self, sql: Sql, ids: Collection[str]) -> None:
        """Keeps other nodes from these accounts until the transaction ends."""

    def foreign_owners(self, sql: Sql, heads: Iterable[Head]) -> Container[str | None]:
        """Other nodes whose claims on these sessions still hold."""
        return ()

    def announce(self, sql: Sql, session_ids: Collection[str], *, state_changed: bool) -> None:
        """Tells other nodes what a batch has changed."""

    # Reading

    def peek(self, read: Callable[[Sql], T]) -> T | None:
        """Reads on the calling thread, unless that would wait for a server."""
        return self.database.read_nowait(read)

    def other_writers(self, sql: Sql) -> set[str]:
        """The transactions that nodes have under way."""
        return set()

    def running(self, sql: Sql, after: tuple[str, str], limit: int) -> list[tuple[str, str, str | None]]:
        """As `queries.running`, without the sessions that another live node holds."""
        return queries.running(sql, after, limit, None)

    # Who executes a session

    def others_had_their_turn(self, session_id: str) -> bool:
        return True

    def leave_to_others(self, session_id: str) -> bool:
        """For a session whose call this node's code does not fit. Says whether other nodes are now to try theirs."""
        return False

    def is_left_to_others(self, session_id: str) -> bool:
        return False

    def obstacle(self, head: Head, agent: str) -> str | None:
        """What this node lacks and another may have. With no other, the step or the tool fails and says so."""
        return None

    def pass_on(self, head: Head, workload: Workload) -> bool:
        """Offers a session that has work and no owner to another node, and says whether it did."""
        return False


class Solo(Placement):
    """The only writer, which can therefore trust its copies: across a restart too, by a stamp."""

    def __init__(self, database: Database, hot: HotPlane) -> None:
        super().__init__(database, Copies(database, hot, is_current=True))

    async def start(self, *, is_first: bool) -> None:
        if is_first:
            # The stamp is spent before any other write, so that after a crash no copy of the map matches it.
            with trio.CancelScope(shield=True):
                row = await self.database.transaction(self._spend_stamp)
            if row is not None:
                await in_thread(lambda: self.copies.hot.reopen(row[0]))

    async def stop(self, stamp: str | None) -> None:
        put = "INSERT INTO meta (name, value) VALUES ('hot_stamp', ?) ON CONFLICT (name) DO NOTHING"
        if stamp is not None:
            await self.database.transaction(lambda sql: one(sql.execute(put, (stamp,))))
        if self.may_have_remnants:
            await self.database.transaction(index.compact)
            await self.database.scrub()
            await self.database.transaction(
                lambda sql: one(sql.execute("DELETE FROM meta WHERE name = 'remnants'", ()))
            )

    def note_deletion(self, sql: Sql) -> None:
        self.may_have_remnants = True
        sql.execute("INSERT INTO meta (name, value) VALUES ('remnants', '') ON CONFLICT (name) DO NOTHING", ())

    def _spend_stamp(self, sql: Sql) -> Row | None:
        self.may_have_remnants = one(sql.execute("SELECT 1 FROM meta WHERE name = 'remnants'", ())) is not None
        return one(sql.execute("DELETE FROM meta WHERE name = 'hot_stamp' RETURNING value", ()))
