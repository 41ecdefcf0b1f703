"""A host's own database, behind the interface of the built-in engines."""

import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import trio

from tercet.actors.storage.engines.database import DatabaseUnavailable, Dialect, Row, Sql, SqlDriver, SqlValue

T = TypeVar("T")


class HostDatabase:
    dialect: Dialect = "sqlite"

    def __init__(self, driver: SqlDriver) -> None:
        self._driver = driver
        self._one_at_a_time = threading.Lock()
        self._threads = trio.CapacityLimiter(1)

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        return await trio.to_thread.run_sync(self.read_nowait, work, limiter=self._threads)

    read = scan = transaction

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        own_errors: list[Exception] = []

        def run(sql: Sql) -> T:
            try:
                return work(_HostSql(sql))
            except Exception as error:
                own_errors.append(error)
                raise

        with self._one_at_a_time:
            try:
                return self._driver.transaction(run)
            except Exception as error:
                # A host may wrap what `work` raised.
                raise (own_errors[-1] if own_errors else _fault(error)) from None

    async def scrub(self) -> None:
        """The files are the host's."""

    async def aclose(self) -> None:
        await trio.to_thread.run_sync(self._driver.close, limiter=self._threads)


class _HostSql:
    """Tells the host's errors from those of the work that it runs."""

    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def execute(self, statement: str, parameters: Sequence[SqlValue], /) -> Iterable[Row]:
        try:
            return list(self._sql.execute(statement, parameters))
        except sqlite3.IntegrityError:
            raise
        except Exception as error:
            raise _fault(error) from error


def _fault(error: Exception) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"the host's database failed: {type(error).__name__}: {error}")
