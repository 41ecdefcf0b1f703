"""What storage needs from a SQL engine."""

import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, cast

import trio

from tercet.schema.errors import Unavailable

T = TypeVar("T")
SqlValue: TypeAlias = str | int | float | None
Row: TypeAlias = Sequence[Any]
Dialect: TypeAlias = Literal["sqlite", "postgres"]

MAX_ROWS_PER_STATEMENT = 64
SCANS = 4
"""How many long reads run at once."""
_idle_pipes: list[tuple[int, int]] = []
os.register_at_fork(after_in_child=_idle_pipes.clear)


class DatabaseUnavailable(Unavailable):
    """The engine refused or failed for reasons of its own, and the same work may succeed later."""


class DiskFull(DatabaseUnavailable):
    """`in_reserve` is as `Database.transaction`, in space that was set aside for writes that free more."""

    def __init__(self, message: str, in_reserve: Callable[[Callable[["Sql"], Any]], Awaitable[Any]]) -> None:
        super().__init__(message)
        self.in_reserve = in_reserve


class Sql(Protocol):
    """A connection inside a transaction, as a `SqlDriver` passes it to Tercet. A `sqlite3.Connection` is one."""

    def execute(self, statement: str, parameters: Sequence[SqlValue], /) -> Iterable[Row]:
        """Runs one statement, and returns its rows.

        Args:
            statement: SQL in SQLite's dialect, with `?` for each parameter.
            parameters: Their values, in order.
        """


class SqlDriver(Protocol):
    """Your own SQLite-compatible database, to pass to `open_runtime` as `database`.

    Tercet calls it in worker threads, one call at a time. It never sends `BEGIN`, `COMMIT`, `ROLLBACK`, `SAVEPOINT` or
    `PRAGMA`, and never nests transactions.
    """

    def transaction(self, work: Callable[[Sql], T], /) -> T:
        """Runs a function in one transaction. If anything raises, none of its writes may remain.

        Args:
            work: Call it with a `Sql` for that transaction.

        Returns:
            What `work` returned, once its writes are durable.
        """

    def close(self) -> None:
        """Releases the database. It is called when the runtime closes."""


class Database(Protocol):
    """An engine, as the storage actor uses it. Its faults are `DatabaseUnavailable`; `work`'s own pass through."""

    dialect: Dialect

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        """Runs `work` and commits. Only the storage actor calls this, shielded from cancellation."""

    async def read(self, work: Callable[[Sql], T]) -> T:
        """Runs a few small indexed reads. It need not be a checkpoint."""

    async def scan(self, work: Callable[[Sql], T]) -> T:
        """Runs long reads on one snapshot, off the event loop. Cancelling it interrupts the query."""

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        """As `read`, blocking the calling thread, whichever that is."""

    async def scrub(self) -> None:
        """Clears what was deleted out of the engine's files, if those are Tercet's own. It fails if any may be left."""

    async def aclose(self) -> None: ...


async def in_thread(function: Callable[[], T], limiter: trio.CapacityLimiter | None = None) -> T:
    """Never queues behind the host's own threads, which may be waiting for the runtime."""
    return await trio.to_thread.run_sync(function, limiter=limiter or trio.CapacityLimiter(1))


@trio.lowlevel.enable_ki_protection
async def in_thread_at_once(function: Callable[[], T]) -> T:
    """For commits. It is `in_thread` with no limiter and no checkpoints, which a lone session would wait for."""
    results: list[Any] = []
    # A pipe wakes this task itself. Trio's own way would wake another task first, and cost a turn of the loop.
    try:
        reading, writing = pipe = _idle_pipes.pop()
    except IndexError:
        reading, writing = pipe = os.pipe()

    def deliver(result: object) -> None:
        results.append(result)
        os.write(writing, b".")

    trio.lowlevel.start_thread_soon(function, deliver)
    try:
        await trio.lowlevel.wait_readable(reading)
    except BaseException as error:
        with trio.CancelScope(shield=True):
            await trio.lowlevel.wait_readable(reading)
        if not isinstance(error, trio.Cancelled):
            raise
    os.read(reading, 1)
    _idle_pipes.append(pipe)
    return cast(T, results[0].unwrap())


def one(rows: Iterable[Row]) -> Row | None:
    """The only row, if there is one. It reads to the end, so that the statement holds no snapshot open."""
    return next(iter(list(rows)), None)


def insert(sql: Sql, head: str, rows: Sequence[Sequence[SqlValue]], tail: str = "") -> None:
    """Inserts many rows in few statements. Their sizes are powers of two, so that few need preparing."""
    if len(rows) == 1:
        sql.execute(_insert_statement(head, len(rows[0]), 1, tail), rows[0])
    elif rows:
        for statement, part in _insert_plan(head, len(rows[0]), len(rows), tail):
            sql.execute(statement, [*itertools.chain.from_iterable(rows[part])])


def or_update(key: str, columns: str) -> str:
    """The tail of an insert that may meet a row with its key."""
    return f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(f'{each} = excluded.{each}' for each in columns.split(', '))}"


def select_in(sql: Sql, statement: str, keys: Sequence[str], *values: SqlValue) -> list[Row]:
    """Runs `statement`, in which `{keys}` stands for a list of values, over all of `keys`. `values` follow it."""
    rows: list[Row] = []
    for start in range(0, len(keys), 256):
        chunk = list(keys[start : start + 256])
        chunk += chunk[-1:] * ((1 << (len(chunk) - 1).bit_length()) - len(chunk))
        marks = ",".join("?" * len(chunk))
        rows += sql.execute(statement.replace("{keys}", marks), [*chunk * statement.count("{keys}"), *values])
    return rows


@functools.lru_cache(maxsize=1024)
def _insert_plan(head: str, width: int, total: int, tail: str) -> list[tuple[str, slice]]:
    plan, start = [], 0
    while start < total:
        count = min(1 << (total - start).bit_length() - 1, MAX_ROWS_PER_STATEMENT)
        plan.append((_insert_statement(head, width, count, tail), slice(start, start + count)))
        start += count
    return plan


@functools.cache
def _insert_statement(head: str, width: int, count: int, tail: str) -> str:
    row = "(" + ",".join("?" * width) + ")"
    return f"{head} VALUES {','.join([row] * count)} {tail}"
