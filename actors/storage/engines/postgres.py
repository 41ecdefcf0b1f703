"""The shared engine: PostgreSQL, through blocking connections in worker threads.

A paused node must not keep the others from its sessions. The server ends a transaction that idles for a third of the
lease. It has no timeout for a client that stops in the middle of a statement, so `evict_stalled` ends those.
"""

import contextlib
import math
import queue
import re
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from tercet.actors.storage.engines.database import DatabaseUnavailable, Dialect, Sql
from tercet.actors.storage.engines.pipeline import Pipeline, Silent
from tercet.actors.storage.migrations import SUPERSEDED
from tercet.schema.errors import InvalidParams

T = TypeVar("T")

READERS = 3
SCANNERS = 2
MAX_RACES = 5
RECONNECT_SECONDS = 0.25
MAX_TIMEOUT_MS = 2**31 - 1
_FAULTS = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.InternalError,
    psycopg.errors.InsufficientPrivilege,
    psycopg.errors.InvalidSchemaName,
)
_RACES = (psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected)
_WRITE = ("BEGIN ISOLATION LEVEL READ COMMITTED",)
_SCAN = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL statement_timeout = '10min'",
    "SET LOCAL idle_in_transaction_session_timeout = '10min'",
    "SET LOCAL enable_seqscan = on",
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


class _Link:
    """A connection that is made when it is needed, and made again after it breaks."""

    def __init__(self, connect: Callable[[], Pipeline]) -> None:
        self._connect = connect
        self._pipeline: Pipeline | None = None

    def run(self, work: Callable[[Sql], T], begin: Sequence[str]) -> T:
        """Runs `work` again if it lost a race with another node, or lost an old connection before its commit."""
        races = 0
        while True:
            if self._pipeline is not None and not self._pipeline.is_sound:
                self.close()
            is_old = self._pipeline is not None
            try:
                self._pipeline = self._pipeline or self._connect()
                return self._pipeline.run(work, begin)
            except _RACES:
                if (races := races + 1) == MAX_RACES:
                    raise
            except _FAULTS as error:
                lost = self._pipeline is not None and not self._pipeline.is_sound
                in_doubt = lost and self._pipeline is not None and self._pipeline.commit_sent and begin is _WRITE
                self.close()
                if in_doubt or not (lost and is_old) or isinstance(error, Silent):
                    doubt = " (the write may have been committed)" if in_doubt else ""
                    raise DatabaseUnavailable(f"PostgreSQL is unavailable{doubt}: {_one_line(error)}") from error

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None


class PostgresDatabase:
    dialect: Dialect = "postgres"

    def __init__(self, url: str, lease_seconds: float) -> None:
        self._parameters = _parameters(url, lease_seconds)
        self._lease_seconds = lease_seconds
        self._stall_seconds = lease_seconds / 3
        self._writer = _Link(self._open_pipeline)
        self._spare_writer = _Link(self._open_pipeline)
        self._writing_since = math.inf
        self._readers: queue.SimpleQueue[_Link] = queue.SimpleQueue()
        self._writing, self._reading, self._scanning = (trio.CapacityLimiter(n) for n in (1, READERS, SCANNERS))
        self._listening, self._writing_aside = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
        self._closed = False
        self._fence: tuple[str, Callable[[], None]] | None = None

    def fence(self, migration: str, on_superseded: Callable[[], None]) -> None:
        """From now on, refuses each write if the database has a later migration than this one."""
        self._fence = migration, on_superseded

    @classmethod
    async def open(cls, url: str, lease_seconds: float) -> Self:
        database = cls(url, lease_seconds)
        try:
            [(encoding,)] = await database.read(lambda sql: list(sql.execute("SHOW server_encoding", ())))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise InvalidParams(f"the database's encoding is {encoding}: create it with ENCODING 'UTF8'")
        except BaseException as error:
            await database.aclose()
            if isinstance(error, DatabaseUnavailable):
                remedy = "check the database URL, that the server runs, and that the database has been created"
                raise DatabaseUnavailable(f"{error} ({remedy})") from None
            raise
        return database

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        self._writing_since = trio.current_time()
        try:
            return await self._write(self._writer, work, self._writing)
        finally:
            self._writing_since = math.inf

    async def transaction_aside(self, work: Callable[[Sql], T]) -> T:
        """As `transaction`, and alongside one."""
        return await self._write(self._spare_writer, work, self._writing_aside)

    async def _write(self, link: _Link, work: Callable[[Sql], T], limiter: trio.CapacityLimiter) -> T:
        def fenced(sql: Sql) -> T:
            if self._fence:
                sql.execute(_FENCE, self._fence[:1])
            return work(sql)

        try:
            return await trio.to_thread.run_sync(link.run, fenced, _WRITE, limiter=limiter)
        except psycopg.errors.NotNullViolation as error:
            if not (self._fence and "migration" in str(error)):
                raise
            self._fence[1]()
            raise DatabaseUnavailable(SUPERSEDED) from None

    async def read(self, work: Callable[[Sql], T]) -> T:
        return await trio.to_thread.run_sync(self.read_nowait, work, limiter=self._reading, abandon_on_cancel=True)

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        try:
            link = self._readers.get_nowait()
        except queue.Empty:
            link = _Link(self._open_pipeline)
        try:
            return link.run(work, ())
        finally:
            self._readers.put(link)
            self._close_readers(keep=0 if self._closed else READERS)

    async def scan(self, work: Callable[[Sql], T]) -> T:
        def run() -> T:
            with contextlib.closing(_Link(self._open_pipeline)) as link:
                return link.run(work, _SCAN)

        return await trio.to_thread.run_sync(run, limiter=self._scanning, abandon_on_cancel=True)

    async def listen(self, channel: str, deliver: Callable[[str], None]) -> None:
        """Passes on notifications until it is cancelled. Those sent while the connection is down are lost."""
        while True:
            with contextlib.suppress(*_FAULTS):
                connection = await trio.to_thread.run_sync(
                    self._open_listener, channel, limiter=self._listening, abandon_on_cancel=True
                )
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
        self._closed = True
        self._writer.close()
        self._spare_writer.close()
        self._close_readers(keep=0)

    def _close_readers(self, keep: int) -> None:
        with contextlib.suppress(queue.Empty):
            while self._readers.qsize() > keep:
                self._readers.get_nowait().close()

    def _open_pipeline(self) -> Pipeline:
        lease = self._lease_seconds
        settings = {
            "idle_in_transaction_session_timeout": _milliseconds(self._stall_seconds),
            "lock_timeout": _milliseconds(lease * 0.7),
            "statement_timeout": _milliseconds(lease * 0.75),
            # Every statement is written for an index, and a plan made while a table was small would outlive that.
            "plan_cache_mode": "force_generic_plan",
            "enable_seqscan": "off",
            "enable_bitmapscan": "off",
            "jit": "off",
        }

        def configure(sql: Sql) -> None:
            for name, value in settings.items():
                sql.execute(f"SET {name} = {value}", ())
            sql.execute(
                "SELECT set_config('synchronous_commit', 'on', false) "
                "WHERE current_setting('synchronous_commit') = 'off'",
                (),
            )

        pipeline = Pipeline(psycopg.connect(**self._parameters, autocommit=True), max(lease, 2))
        try:
            pipeline.run(configure, ())
        except BaseException:
            pipeline.close()
            raise
        return pipeline

    def _open_listener(self, channel: str) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._parameters, autocommit=True)
        try:
            # The server keeps every notification until the slowest listener has it, so it must drop a dead one.
            connection.execute(f"SET tcp_user_timeout = '60s'; LISTEN {channel}".encode())
        except BaseException:
            connection.close()
            raise
        return connection


def _parameters(url: str, lease_seconds: float) -> dict[str, Any]:
    """No error may repeat any of the URL: a mistake can put the password in any part of it."""
    advice = "database must be a URL such as postgresql://USER:PASSWORD@HOST:5432/NAME"
    authority, _, path = url.partition("://")[2].partition("/")
    if authority.count("@") > 1 or "@" in path.partition("?")[0]:
        raise InvalidParams(f"{advice}, with @ and / in the password written as %40 and %2F")
    try:
        given = {} if "\0" in url else conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        given = {}
    if not given or not re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
        raise InvalidParams(advice)
    if not re.fullmatch(r"[0-9]{1,6}", str(given.get("connect_timeout", 5))):
        raise InvalidParams("connect_timeout in the database URL must be a whole number of seconds")
    defaults = {
        "connect_timeout": 5,
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "tcp_user_timeout": _milliseconds(max(lease_seconds, 2)),
    }
    name = f"tercet {given.get('application_name', '')}".strip()
    return defaults | given | {"client_encoding": "UTF8", "application_name": name}


def _milliseconds(seconds: float) -> int:
    return int(min(seconds * 1000, MAX_TIMEOUT_MS))


def _one_line(error: Exception) -> str:
    """The cause, without libpq's hints and its list of every address that it tried."""
    return " ".join(str(error).strip().partition("\n")[0].split())
