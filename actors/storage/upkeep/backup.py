"""Copies a SQLite store from one snapshot. It only reads, so it needs neither the directory lock nor the server."""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from tercet.actors.storage import migrations
from tercet.actors.storage.engines.sqlite import BUSY_TIMEOUT_SECONDS, FILE_NAME
from tercet.actors.storage.search import index
from tercet.schema.errors import Conflict, InvalidParams, NotFound, Unavailable

PAGES_AT_ONCE = 4096
STEPS_AT_ONCE = 100_000


def backup(data: Path, target: Path) -> int:
    """Writes the store in the directory `data` to a new file, whole or not at all, and returns its size. It blocks."""
    source = data.expanduser().resolve() / FILE_NAME
    try:
        _check_paths(source, target)
        descriptor, draft = tempfile.mkstemp(prefix=".tercet-backup-", dir=target.parent)
        try:
            _copy(source, draft)
            os.fsync(descriptor)
            _publish(draft, target)
            return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)
            Path(draft).unlink(missing_ok=True)
    except FileExistsError:
        raise Conflict(f"{target} exists, and a backup never replaces a file: choose another name") from None
    except OSError as error:
        raise Unavailable(f"cannot write {target} ({error.strerror}): choose another place") from None
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_INTERRUPT:
            raise KeyboardInterrupt from None  # Raised in the progress handler, which cannot pass it on.
        damaged = type(error) is sqlite3.DatabaseError
        remedy = "it is damaged, so keep your earlier backups" if damaged else "check free space and permissions"
        raise Unavailable(f"cannot copy {source} ({error}): {remedy}") from None


def _check_paths(source: Path, target: Path) -> None:
    if not source.is_file():
        raise NotFound(f"there is no store at {source}: check the data directory, or use pg_dump for PostgreSQL")
    place = target.parent.resolve() / target.name
    own = [source.with_name(FILE_NAME + suffix) for suffix in ("", "-wal", "-shm", "-journal")]
    if place in own or place.is_relative_to(source.with_name("hot")):
        raise InvalidParams(f"{target} is part of the store itself: choose another name")
    if os.path.lexists(target):
        raise FileExistsError


def _copy(source: Path, draft: str) -> None:
    address = f"{source.as_uri()}?mode=ro"
    with (
        contextlib.closing(
            sqlite3.connect(address, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True)
        ) as store,
        contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as copy,
    ):
        # Without a snapshot, each commit to the store would start the copy over.
        store.execute("BEGIN")
        if migrations.missing(store, "sqlite", str(source)) == list(migrations.MIGRATIONS):
            raise sqlite3.DatabaseError("the file is empty")
        copy.execute("PRAGMA journal_mode = OFF")
        # The callback lets Python handle Ctrl-C between steps.
        store.backup(copy, pages=PAGES_AT_ONCE, progress=lambda *_: None)
    with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as copy:
        # Pages were copied as they were, with whatever deleted rows have left in them.
        copy.set_progress_handler(lambda: None, STEPS_AT_ONCE)
        copy.execute("PRAGMA journal_mode = OFF")
        index.compact(copy)
        copy.execute("VACUUM")
        # Out of WAL mode the copy is one file, and a runtime can tell that a WAL beside it is another's.
        copy.execute("PRAGMA journal_mode = DELETE")
        [(verdict,)] = copy.execute("PRAGMA quick_check(1)")
        if verdict != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))


def _publish(draft: str, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError:
        # Some file systems have no hard links. Creating the name first still replaces nothing.
        os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o600))
        os.replace(draft, target)
    directory = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
