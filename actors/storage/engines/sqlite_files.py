"""Guards the files of an open SQLite store against two things that SQLite itself does not notice.

It goes on committing to a file that has been deleted, and all of that is lost. And a process loses its POSIX locks on a
file when it closes any descriptor of it, as the `read` tool or a host's `shutil.copy` does. The next program to open
the store then takes itself for the only user, resets the log's index, and deletes the log when it closes.
"""

import contextlib
import fcntl
import itertools
import os
import struct
import sys
import time
from pathlib import Path

from tercet.actors.storage.engines.database import DatabaseUnavailable

COMPARE_SECONDS = 0.05
# The bytes on which each of SQLite's users holds a read lock for as long as it has the store open.
_SHARED_BYTES = {"": (0x40000002, 510), "-shm": (128, 1)}


def sibling(path: Path, suffix: str) -> Path:
    """SQLite keeps its other files beside a link's target."""
    return Path(os.path.realpath(path) + suffix)


class OpenFiles:
    def __init__(self) -> None:
        self._inodes: dict[str, int] = {}
        self._descriptors: list[int] = []
        self._compare_at = 0.0

    def watch(self, path: Path) -> None:
        self._inodes = {str(file): file.stat().st_ino for file in (path, sibling(path, "-wal"))}

    def check(self) -> None:
        """Sees at once that a file is gone, and soon that it is another.

        After a `stat`, Linux gives the file's next write an exact time, and its fsync then has to write the inode too.
        """
        now = time.monotonic()
        if now < self._compare_at and all(map(os.access, self._inodes, itertools.repeat(os.F_OK))):
            return
        self._compare_at = now
        for name, inode in self._inodes.items():
            with contextlib.suppress(OSError):
                if os.stat(name).st_ino == inode:
                    continue
            raise DatabaseUnavailable(f"{name} was moved, deleted or replaced while in use: put it back, or restart")
        self._compare_at = now + COMPARE_SECONDS

    def lock(self, path: Path) -> None:
        """Doubles SQLite's read locks with ones that belong to a descriptor, where the system has those."""
        for suffix, (start, length) in _SHARED_BYTES.items():
            self._descriptors.append(descriptor := os.open(sibling(path, suffix), os.O_RDONLY))
            _set_lock(descriptor, fcntl.F_RDLCK, start, length)

    def unlock(self) -> None:
        """Before SQLite closes, or it would take these locks for another user's and leave its log behind."""
        for descriptor in self._descriptors:
            _set_lock(descriptor, fcntl.F_UNLCK, 0, 0)

    def close(self) -> None:
        """After SQLite has closed, since this drops its locks."""
        while self._descriptors:
            os.close(self._descriptors.pop())


def _set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
