"""Connections to PostgreSQL that mend themselves. Everything here blocks its thread."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import TypeVar

import psycopg
import trio

from tercet.actors.storage.engines.database import DatabaseUnavailable, Sql
from tercet.actors.storage.engines.pipeline import Pipeline, Silent

T = TypeVar("T")

MAX_RACES = 5
FAULTS = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.InternalError,
    psycopg.errors.InsufficientPrivilege,
    psycopg.errors.InvalidSchemaName,
)
_RACES = (psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected)
WRITE = ("BEGIN ISOLATION LEVEL READ COMMITTED",)


class Link:
    """A connection that is made when it is needed, and made again after it breaks."""

    def __init__(self, connect: Callable[[], Pipeline]) -> None:
        self._connect = connect
        self._pipeline: Pipeline | None = None

    def run(
        self, work: Callable[[Sql], T], begin: Sequence[str], check_cancelled: Callable[[], None] | None = None
    ) -> T:
        """Runs `work` again if it lost a race with another node, or lost an old connection before its commit."""
        races = 0
        while True:
            if self._pipeline is not None and not self._pipeline.is_sound:
                self.close()
            is_old = self._pipeline is not None
            try:
                self._pipeline = self._pipeline or self._connect()
                return self._pipeline.run(work, begin, check_cancelled)
            except _RACES:
                if (races := races + 1) == MAX_RACES:
                    raise
            except FAULTS as error:
                lost = self._pipeline is not None and not self._pipeline.is_sound
                in_doubt = lost and self._pipeline is not None and self._pipeline.commit_sent and begin is WRITE
                self.close()
                if in_doubt or not (lost and is_old) or isinstance(error, Silent):
                    doubt = " (the write may have been committed)" if in_doubt else ""
                    raise DatabaseUnavailable(f"PostgreSQL is unavailable{doubt}: {_one_line(error)}") from error

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None


class Links:
    """Connections for reads. It keeps as many as its limiter lets run at once."""

    def __init__(self, connect: Callable[[], Pipeline], count: int) -> None:
        self.limiter = trio.CapacityLimiter(count)
        self._connect, self._kept = connect, count
        self._idle: queue.LifoQueue[Link] = queue.LifoQueue()

    def run(
        self, work: Callable[[Sql], T], begin: Sequence[str], check_cancelled: Callable[[], None] | None = None
    ) -> T:
        try:
            link = self._idle.get_nowait()
        except queue.Empty:
            link = Link(self._connect)
        try:
            return link.run(work, begin, check_cancelled)
        finally:
            self._idle.put(link)
            self._trim()

    def close(self) -> None:
        """One that is in use is closed when it comes back."""
        self._kept = 0
        self._trim()

    def _trim(self) -> None:
        with contextlib.suppress(queue.Empty):
            while self._idle.qsize() > self._kept:
                self._idle.get_nowait().close()


def _one_line(error: Exception) -> str:
    """The cause, without libpq's hints and its list of every address that it tried."""
    return " ".join(str(error).strip().partition("\n")[0].split())
