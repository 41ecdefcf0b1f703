"""The embedded engine: one SQLite file in WAL mode, with an fsync behind every commit."""

import contextlib
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import trio

from tercet.actors.storage import migrations
from tercet.actors.storage.engines.database import (
    SCANS,
    DatabaseUnavailable,
    Dialect,
    DiskFull,
    Sql,
    in_thread,
    in_thread_at_once,
)
from tercet.actors.storage.engines.reserve import Reserve
from tercet.actors.storage.engines.sqlite_files import OpenFiles, sibling
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.syncing import sync, sync_directories_above

T = TypeVar("T")

FILE_NAME = "tercet.sqlite3"
BUSY_TIMEOUT_SECONDS = 5
CHECKED_AT_OPEN_BYTES = 8 * 2**20
REWRITTEN_BYTES = 256 * 2**20
"""The largest file whose copy is made in memory."""
DAMAGE_REMEDY = "restore it from a backup, or move it away to start empty"
# How a file's header names its kind of journal.
_ROLLBACK, _WAL = b"\x01", b"\x02"
# A quota or a limit on the size of files shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    # An fsync is slower while the log still grows, so it is reused sooner than by default.
    "wal_autocheckpoint = 400",
    "journal_size_limit = 67108864",
    "secure_delete = ON",
    "temp_store = MEMORY",
    "cache_size = -16000",
    # The log and its index, which are guarded next, do not exist before the first read.
    "schema_version",
)


class SqliteDatabase:
    """Long reads go through sqlite-anyio, which interrupts them. A batch must not be, and takes a hop of its own."""

    dialect: Dialect = "sqlite"

    def __init__(self, path: Path) -> None:
        """Refuses the file untouched if it is damaged, foreign or newer. It blocks."""
        if sqlite3.sqlite_version_info < (3, 35):
            raise InvalidParams(
                f"Tercet needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}: "
                "use a newer Python build, or PostgreSQL"
            )
        self.path = path
        self._inspect()
        self._sync_what_was_left()
        self._reserve = Reserve.of(path.resolve().parent)
        self._writer, self._reader = self._connect("rw"), self._connect("ro")
        self._files = OpenFiles()
        self._reading = threading.Lock()
        self._scans = trio.CapacityLimiter(SCANS)

    @classmethod
    async def open(cls, directory: Path, *, doubles_locks: bool = True) -> Self:
        path, database = directory / FILE_NAME, None
        try:
            database = await in_thread(lambda: cls(path))
            await in_thread(partial(database._writer.executescript, "".join(f"PRAGMA {each};" for each in _PRAGMAS)))
            database._files.watch(path)
            if doubles_locks:
                database._files.lock(path)
        except BaseException as error:
            if database is not None:
                await database.aclose()
            if isinstance(error, sqlite3.DatabaseError | OSError):
                raise _fault(path, error) from error
            raise
        return database

    async def transaction(self, work: Callable[[Sql], T]) -> T:
        return await in_thread_at_once(lambda: self.transaction_nowait(work))

    def transaction_nowait(self, work: Callable[[Sql], T]) -> T:
        connection = self._writer
        if connection.in_transaction:
            raise RuntimeError("transactions do not nest")
        self._files.check()
        try:
            connection.execute("BEGIN IMMEDIATE")
            result = work(connection)
            connection.execute("COMMIT")
        except BaseException as error:
            with contextlib.suppress(sqlite3.Error):
                connection.rollback()
            if getattr(error, "sqlite_errorcode", None) in _NO_ROOM:
                raise DiskFull(str(_fault(self.path, error)), self._transaction_in_reserve) from error
            if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise _fault(self.path, error) from error
            raise
        self._files.check()
        return result

    async def _transaction_in_reserve(self, work: Callable[[Sql], T]) -> T:
        def run() -> T:
            with self._reserve.lent(self.path.resolve().parent):
                try:
                    self._empty_log()
                    result = self._delete_in_little_room(work)
                    self._empty_log()
                    self._shrink()
                    return result
                finally:
                    self._empty_log()

        return await in_thread(run)

    def _delete_in_little_room(self, work: Callable[[Sql], T]) -> T:
        with contextlib.suppress(DiskFull):
            return self.transaction_nowait(work)
        # Overwriting takes as much room in the log as it frees.
        self._writer.execute("PRAGMA secure_delete = FAST").fetchall()
        try:
            return self.transaction_nowait(work)
        finally:
            self._writer.execute("PRAGMA secure_delete = ON").fetchall()

    def _shrink(self) -> None:
        """Gives free pages back to the disk, if they are many and there is room for a copy of the others."""
        sizes = "page_count * page_size, freelist_count * page_size"
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        with contextlib.suppress(sqlite3.Error, OSError):
            [(size, unused)] = self._writer.execute(f"SELECT {sizes} FROM {pragmas}")
            if unused > size / 10 and size - unused < min(REWRITTEN_BYTES, shutil.disk_usage(self.path).free):
                self._writer.execute("VACUUM")

    def _empty_log(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    async def read(self, work: Callable[[Sql], T]) -> T:
        return self.read_nowait(work)

    def read_nowait(self, work: Callable[[Sql], T]) -> T:
        try:
            with self._reading:
                return work(self._reader)
        except sqlite3.DatabaseError as error:
            raise _fault(self.path, error) from error

    async def scan(self, work: Callable[[Sql], T]) -> T:
        """All of `work` runs inside one statement. So it takes one hop, and an interrupt also stops its next query."""
        import sqlite_anyio  # With anyio it takes a tenth of a start, and a short run may make no long read.

        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work(connection))
            except BaseException as error:  # SQLite would put an error of its own in its place.
                result.set_exception(error)

        try:
            async with self._scans:
                with contextlib.closing(self._connect("ro")) as connection:
                    connection.create_function("work", 0, run)
                    connection.execute("BEGIN")
                    await sqlite_anyio.Connection(connection).execute("SELECT work()")
            await trio.lowlevel.checkpoint_if_cancelled()
            return result.result()
        except sqlite3.DatabaseError as error:
            raise _fault(self.path, error) from error

    async def scrub(self) -> None:
        """`secure_delete` overwrites a row, but not a copy that was left in a page when the row moved to another."""

        def rewrite() -> None:
            self._files.check()
            if self.path.stat().st_size > REWRITTEN_BYTES:
                self._writer.execute("PRAGMA temp_store = FILE")
            try:
                self._writer.execute("VACUUM")
            finally:
                self._writer.execute("PRAGMA temp_store = MEMORY")
            [(is_busy, _, _)] = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if is_busy:
                raise DatabaseUnavailable(f"a backup or another long read keeps the log of {self.path} in use")

        try:
            await in_thread(rewrite)
        except sqlite3.DatabaseError as error:
            raise _fault(self.path, error) from error

    async def aclose(self) -> None:
        with self._reading:
            self._reader.close()
        self._files.unlock()
        try:
            with trio.CancelScope(shield=True):
                await in_thread(self._writer.close)
        finally:
            self._files.close()
            del self._reserve

    def _inspect(self) -> None:
        if not self.path.exists():
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            return
        size = self.path.stat().st_size
        if size == 0 and (self.path.parent / "hot" / "data.mdb").exists():
            raise sqlite3.DatabaseError("the file is empty")
        if 0 < size < 512:
            raise sqlite3.DatabaseError("the file is truncated")
        self._refuse_foreign_log()
        # A crash in the switch to WAL mode leaves a journal, and nothing can be read until a writer rolls that back.
        mode = "rw" if sibling(self.path, "-journal").exists() else "ro"
        with contextlib.closing(self._connect(mode)) as connection:
            migrations.missing(connection, "sqlite", str(self.path))
            # Checking a large file would make every start slow. `tercet check` reads all of it.
            if size <= CHECKED_AT_OPEN_BYTES:
                [(verdict,)] = connection.execute("PRAGMA quick_check(1)")
                if verdict != "ok":
                    raise sqlite3.DatabaseError(" ".join(verdict.split()))

    def _sync_what_was_left(self) -> None:
        """What every later acknowledgement rests on, and SQLite does not sync."""
        # A new or restored store's directories may be as new as it is.
        if self._write_version() != _WAL:
            sync_directories_above(self.path)
        # A process may have died before its last commit's sync, and a retry of that request writes nothing.
        if self._has_log():
            sync(sibling(self.path, "-wal"))

    def _has_log(self) -> bool:
        log = sibling(self.path, "-wal")
        return log.exists() and log.stat().st_size > 0

    def _write_version(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(19)[18:]

    def _refuse_foreign_log(self) -> None:
        """A backup is not in WAL mode and a live store always is, so a log beside a backup is the old store's."""
        if self._write_version() == _ROLLBACK and self._has_log():
            log = sibling(self.path, "-wal")
            raise Unavailable(
                f"{log} belongs to the store that {self.path.name} has replaced, and would damage it: "
                "move it and the -shm file away"
            )

    def _connect(self, mode: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        # By default one damaged value fails its whole statement, with other sessions' rows.
        connection.text_factory = partial(str, encoding="utf-8", errors="replace")
        return connection


def _fault(path: Path, error: BaseException) -> DatabaseUnavailable:
    if type(error) is sqlite3.DatabaseError:
        return DatabaseUnavailable(f"{path} is damaged or is no database ({error}): {DAMAGE_REMEDY}")
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    remedies = {
        sqlite3.SQLITE_BUSY: "another program holds its write lock, so close that program or try again",
        sqlite3.SQLITE_FULL: "free some disk space",
        sqlite3.SQLITE_IOERR: "check the disk and its free space",
    }
    return DatabaseUnavailable(f"cannot use {path} ({error}): {remedies.get(code, 'check its permissions')}")
