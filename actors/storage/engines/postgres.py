"""The shared engine: PostgreSQL, through blocking connections in worker threads.

A paused node must not keep the others from its sessions. The server ends a transaction that idles for a third of the
lease. It has no timeout for a client that stops in the middle of a statement, so `evict_stalled` ends those.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self, TypeVar

import psycopg
import trio

from tercet.actors.storage.engines.database import SCANS, DatabaseUnavailable, Dialect, Sql
from tercet.actors.storage.engines.links import FAULTS, WRITE, Link, Links
from tercet.actors.storage.engines.pipeline import Pipeline
from tercet.actors.storage.engines.postgres_url import milliseconds, parameters
from tercet.actors.storage.engines.schemas import find_schema, search_path
from tercet.actors.storage.migrations import SUPERSEDED
from tercet.schema.errors import InvalidParams
from tercet.schema.events import timestamp

T = TypeVar("T")
logger = logging.getLogger("tercet.storage")

READERS = 3
RECONNECT_SECONDS = 0.25
STUCK_COMMIT_SECONDS = 1.5
CLOCK_SECONDS = 1
_SCAN = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL statement_timeout = '10min'",
    "SET LOCAL idle_in_transaction_session_timeout = '10min'",
)
# Every statement is written to go from index to index, and must do so also where the statistics are missing or stale.
_BY_INDEX = {"enable_seqscan": "off", "enable_hashjoin": "off", "enable_mergejoin": "off", "jit": "off"}
# Short ones are planned once. Only a search, which is a long read, needs a bitmap.
_PLANNED_ONCE = {"plan_cache_mode": "force_generic_plan", "enable_bitmapscan": "off"}
_STUCK_COMMITS = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'tercet%' "
    "AND wait_event = 'SyncRep' AND query_start < clock_timestamp() - make_interval(secs => ?) LIMIT 1"
)
# It fails, with no round trip of its own, if there is a later migration. Its lock keeps one from starting meanwhile.
_FENCE = "UPDATE migration SET id = NULL WHERE id > ?"
_EVICT = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename = current_user AND application_name LIKE 'tercet%' AND backend_xid IS NOT NULL "
    "AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => ?) AND pid IN ("
    "SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity "
    "WHERE wait_event_type = 'Lock' AND application_name LIKE 'tercet%')"
)


class _Clock:
    """The server's time, kept between readings by a clock that nobody can set."""

    def __init__(self) -> None:
        self._offset = self._read_at = -math.inf

    def now(self) -> str:
        return timestamp(datetime.fromtimestamp(time.monotonic() + self._offset, UTC))

    def read_if_due(self, sql: Sql) -> None:
        if (asked_at := time.monotonic()) >= self._read_at + CLOCK_SECONDS:
            [(seconds,)] = sql.execute("SELECT date_part('epoch', clock_timestamp())", ())
            self._read_at = time.monotonic()
            # It moves only as far as this reading proves it wrong, so a slow answer does not turn time back.
            self._offset = min(max(self._offset, seconds - self._read_at), seconds - asked_at)


class PostgresDatabase:
    dialect: Dialect = "postgres"

    def __init__(self, url: str, lease_seconds: float) -> None:
        self._parameters = parameters(url, lease_seconds)
        self._lease_seconds = lease_seconds
        self._stall_seconds = lease_seconds / 3
        self._writer = Link(self._open_pipeline)
        self._spare_writer = Link(self._open_pipeline)
        self._writing_since = math.inf
        self._readers = Links(self._open_pipeline, READERS)
        self._scanners = Links(partial(self._open_pipeline, for_scans=True), SCANS)
        self._writing, self._writing_aside, self._listening = (trio.CapacityLimiter(1) for _ in range(3))
        self._schema: str | None = None
        self._clock = _Clock()
        self._may_lack_standby = True
        self._fence: tuple[str, Callable[[], None]] | None = None

    def fence(self, migration: str, on_superseded: Callable[[], None]) -> None:
        """From now on, refuses each write if the database has a later migration than this one."""
        self._fence = migration, on_superseded

    @classmethod
    async def open(cls, url: str, lease_seconds: float) -> Self:
        database = cls(url, lease_seconds)
        try:
            await trio.to_thread.run_sync(database._survey, limiter=database._writing, abandon_on_cancel=True)
        except BaseException as error:
            await database.aclose()
            if isinstance(error, DatabaseUnavailable):
                remedy = "check the database URL, that the server runs, and that the database has been created"
                raise DatabaseUnavailable(f"{error} ({remedy})") from None
            raise
        return database

    def _survey(self) -> None:
        with contextlib.closing(Link(self._open_pipeline)) as link:
            [(encoding,)] = link.run(lambda sql: list(sql.execute("SHOW server_encoding", ())), ())
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise InvalidParams(f"the database's encoding is {encoding}: create it with ENCODING 'UTF8'")
            # A pooler that allows no transaction refuses this one, before anything has been written.
            self._schema = link.run(find_schema, ("BEGIN READ ONLY",))
            link.run(self._clock.read_if_due, ())

    def now(self) -> str:
        """By the server's clock. Any thread may call this."""
        return self._clock.now()

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        self._writing_since = trio.current_time()
        try:
            return await self._write(self._writer, work, self._writing)
        finally:
            self._writing_since = math.inf

    async def transaction_aside(self, work: Callable[[Sql], T]) -> T:
        """As `transaction`, and alongside one."""
        return await self._write(self._spare_writer, work, self._writing_aside)

    async def _write(self, link: Link, work: Callable[[Sql], T], limiter: trio.CapacityLimiter) -> T:
        def fenced(sql: Sql) -> T:
            if self._may_lack_standby:
                self._refuse_without_standby(sql)
            self._clock.read_if_due(sql)
            if self._fence:
                sql.execute(_FENCE, self._fence[:1])
            return work(sql)

        try:
            return await trio.to_thread.run_sync(link.run, fenced, WRITE, limiter=limiter)
        except DatabaseUnavailable:
            self._may_lack_standby = True
            raise
        except psycopg.errors.NotNullViolation as error:
            if not (self._fence and "migration" in str(error)):
                raise
            self._fence[1]()
            raise DatabaseUnavailable(SUPERSEDED) from None

    def _refuse_without_standby(self, sql: Sql) -> None:
        """A commit waits for its standby even once its client has gone, so each new try would use up a connection.

        Ending that wait is no remedy: it would show everyone a commit that a failover loses.
        """
        if list(sql.execute(_STUCK_COMMITS, (STUCK_COMMIT_SECONDS,))):
            raise DatabaseUnavailable(
                "PostgreSQL is waiting for a synchronous standby: bring one back, or change synchronous_standby_names"
            )
        self._may_lack_standby = False

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await trio.to_thread.run_sync(
            self.read_nowait, work, limiter=self._readers.limiter, abandon_on_cancel=True
        )

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        return self._readers.run(work, ())

    async def scan(self, work: Callable[[Sql], T]) -> T:
        run = partial(self._scanners.run, work, _SCAN, trio.from_thread.check_cancelled)
        return await trio.to_thread.run_sync(run, limiter=self._scanners.limiter, abandon_on_cancel=True)

    async def listen(self, channel: str, deliver: Callable[[str], None]) -> None:
        """Passes on notifications until it is cancelled. Those sent while the connection is down are lost."""
        while True:
            with contextlib.suppress(*FAULTS):
                connection = await trio.to_thread.run_sync(
                    self._open_listener, channel, limiter=self._listening, abandon_on_cancel=True
                )
                if connection is None:
                    logger.info("The pooler shares its sessions, so this node polls for other nodes' changes")
                    return
                with contextlib.closing(connection):
                    while True:
                        while notification := connection.pgconn.notifies():
                            deliver(notification.extra.decode(errors="replace"))
                        await trio.lowlevel.wait_readable(connection.fileno())
                        connection.pgconn.consume_input()
            await trio.sleep(RECONNECT_SECONDS)

    async def evict_stalled(self) -> None:
        """Until it is cancelled, ends the transactions of silent nodes that keep this one's writer waiting."""
        while True:
            await trio.sleep(min(self._stall_seconds / 4, 0.25))
            if trio.current_time() - self._writing_since > self._stall_seconds / 4:
                with contextlib.suppress(DatabaseUnavailable):
                    await self.read(lambda sql: sql.execute(_EVICT, (self._stall_seconds,)))

    async def scrub(self) -> None:
        """The files are the server's."""

    async def aclose(self) -> None:
        for links in (self._writer, self._spare_writer, self._readers, self._scanners):
            links.close()

    def _connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(**self._parameters, autocommit=True, prepare_threshold=None)

    def _open_pipeline(self, *, for_scans: bool = False) -> Pipeline:
        lease = self._lease_seconds
        settings = {
            "idle_in_transaction_session_timeout": str(milliseconds(self._stall_seconds)),
            "lock_timeout": str(milliseconds(lease * 0.7)),
            "statement_timeout": str(milliseconds(lease * 0.75)),
            "client_min_messages": "warning",
            **_BY_INDEX,
            **({} if for_scans else _PLANNED_ONCE),
            **({"search_path": search_path(self._schema)} if self._schema else {}),
        }
        pipeline = Pipeline(self._connect(), max(lease, 2))
        try:
            pipeline.configure(settings, prepares=not for_scans)
        except BaseException:
            pipeline.close()
            raise
        return pipeline

    def _open_listener(self, channel: str) -> psycopg.Connection[Any] | None:
        """Gives none where the server's session would be lent to other clients."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(self._connect()))
            if _process_of(connection) != connection.pgconn.backend_pid and not self._keeps_sessions(connection):
                return None
            # The server keeps every notification until the slowest listener has it, so it must drop a dead one.
            connection.execute(f"SET tcp_user_timeout = '60s'; LISTEN {channel}".encode())
            stack.pop_all()
            return connection

    def _keeps_sessions(self, pooled: psycopg.Connection[Any]) -> bool:
        """A pooler does not tell its mode. Only in session mode do two clients each keep a process of their own."""
        with contextlib.closing(self._connect()) as other:
            seen = {(each is other, _process_of(each)) for each in (pooled, pooled, other) * 10}
        return len(seen) == len({process for _, process in seen}) == 2


def _process_of(connection: psycopg.Connection[Any]) -> int:
    [(process,)] = connection.execute("SELECT pg_backend_pid()")
    return int(process)
