"""A database that outlives a simulated crash."""

import sqlite3
import threading
from collections.abc import Callable
from typing import TypeVar

from tercet.actors.storage.engines.database import Dialect, Sql

T = TypeVar("T")


class MemoryDatabase:
    """Real SQLite, in memory and on the calling thread. Closing it keeps its contents for the next runtime."""

    dialect: Dialect = "sqlite"

    def __init__(self) -> None:
        self._connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()

    def transaction_nowait(self, work: Callable[[Sql], T]) -> T:
        with self._lock, self._connection:
            self._connection.execute("BEGIN")
            return work(self._connection)

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        with self._lock:
            return work(self._connection)

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        return self.transaction_nowait(work)

    async def read(self, work: Callable[[Sql], T]) -> T:
        return self.read_nowait(work)

    async def scan(self, work: Callable[[Sql], T]) -> T:
        return self.read_nowait(work)

    async def scrub(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    def discard(self) -> None:
        self._connection.close()
