"""LMDB, the hot plane: a copy of keyed state, read straight from the map.

It holds nothing that SQL lacks, so the answer to any doubt is to stop trusting it until it has been rebuilt. A damaged
map kills the process that reads it, so the file is checked from outside: by a digest across a clean close, and by its
size and time while it is open.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import lmdb

Entry: TypeAlias = tuple[str, str | None]

LAYOUT = 2
"""Part of the stamp, so that a file of another layout is never trusted."""
FIRST_MAP_BYTES = 16 * 2**20
MAX_KEY_BYTES = 511
logger = logging.getLogger("tercet.storage")


class Untrusted(Exception):
    """Ask SQL instead."""


class HotPlane:
    """Only the storage actor writes. Any thread may read."""

    def __init__(self, directory: Path) -> None:
        self.trusted = False
        self._directory, self._file = directory, directory / "data.mdb"
        self._lock = threading.Lock()
        self._environment: lmdb.Environment | None = None
        self._descriptor = -1
        self._signature = (0, 0)

    def get(self, key: str) -> bytes | None:
        """The value, or `None` if the plane has none. Raises `Untrusted`."""
        raw_key = _key(key)
        with self._lock:
            if not self.trusted or self._environment is None:
                raise Untrusted
            try:
                self._check_file()
                with self._environment.begin() as transaction:
                    stored: bytes | None = transaction.get(raw_key)
                if stored is not None and stored[:4] != _checksum(raw_key, stored[4:]):
                    raise lmdb.CorruptedError("a value does not match its checksum")
            except (lmdb.Error, OSError) as error:
                self._distrust(error)
                raise Untrusted from error
        return None if stored is None else stored[4:]

    def write(self, entries: Iterable[Entry]) -> bool:
        """Puts entries, or deletes those whose value is `None`, in one transaction. It never raises."""
        rows = [(_key(key), None if value is None else value.encode()) for key, value in entries]
        with self._lock:
            if self._environment is None:
                return False
            try:
                self._check_file()
                for _ in range(16):
                    try:
                        self._put(self._environment, rows)
                        break
                    except lmdb.MapFullError:
                        self._environment.set_mapsize(2 * self._environment.info()["map_size"])
                else:
                    raise lmdb.MapFullError("the map cannot grow")
                self._signature = self._read_signature()
            except (lmdb.Error, OSError) as error:
                self._distrust(error)
                return False
        return True

    def reopen(self, stamp: str | None) -> None:
        """Trusts the file if it is exactly the one that a clean close stamped. It blocks."""
        with self._lock, contextlib.suppress(lmdb.Error, OSError):
            if stamp is not None and stamp == self._digest():
                self._open()
                self.trusted = True

    def start_empty(self) -> bool:
        """Replaces the file with an empty one. The caller fills it, and then sets `trusted`."""
        with self._lock:
            self._close()
            try:
                if self._directory.is_dir():
                    shutil.rmtree(self._directory)
                self._directory.unlink(missing_ok=True)
                self._directory.mkdir(mode=0o700)
                self._open()
            except (lmdb.Error, OSError) as error:
                self._distrust(error)
                return False
        return True

    def close(self) -> str | None:
        """Closes the environment, and returns the stamp by which it can be trusted next time. It blocks."""
        with self._lock:
            try:
                sound = self.trusted and self._signature == self._read_signature()
                same_file = sound and os.path.samestat(os.fstat(self._descriptor), self._file.stat())
                return self._digest() if same_file else None
            except OSError:
                return None
            finally:
                self._close()

    def _put(self, environment: lmdb.Environment, rows: list[tuple[bytes, bytes | None]]) -> None:
        with environment.begin(write=True) as transaction:
            for key, value in rows:
                if value is None:
                    transaction.delete(key)
                else:
                    transaction.put(key, _checksum(key, value) + value)

    def _open(self) -> None:
        # The directory lock and `_lock` do the work of LMDB's own lock file.
        self._environment = lmdb.open(
            os.fsencode(self._directory), map_size=FIRST_MAP_BYTES, sync=False, lock=False, mode=0o700
        )
        self._descriptor = os.open(self._file, os.O_RDONLY)
        self._signature = self._read_signature()

    def _close(self) -> None:
        self.trusted = False
        if self._environment is not None:
            self._environment.close()
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._environment, self._descriptor = None, -1

    def _distrust(self, error: Exception) -> None:
        logger.warning("Reading from SQL until %s has been rebuilt: %s", self._directory, error)
        self._close()

    def _check_file(self) -> None:
        if self._read_signature() != self._signature:
            raise lmdb.CorruptedError("another program changed the file")

    def _read_signature(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _digest(self) -> str:
        with self._file.open("rb") as file:
            return f"{LAYOUT}-{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _key(key: str) -> bytes:
    raw = key.encode()
    return raw if len(raw) <= MAX_KEY_BYTES else b"\xff" + hashlib.sha256(raw).digest()


def _checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)
