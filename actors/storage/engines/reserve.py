"""Disk space that is set aside, because SQLite must write to its log before it can delete anything.

It is a file with no name, so it goes with the process. The stores of one process share one for each disk.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

RESERVE_BYTES = 32 * 2**20
LOG_BYTES = 2 * 2**20
"""What the log needs for ordinary writes to go on, into the pages that a deletion has freed."""

_by_disk: WeakValueDictionary[int, "Reserve"] = WeakValueDictionary()


class Reserve:
    """Everything here blocks."""

    def __init__(self, directory: Path) -> None:
        disk = shutil.disk_usage(directory)
        self._wanted = min(RESERVE_BYTES, disk.total // 4)
        self._lock = threading.Lock()
        self._descriptor = -1
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=directory) as file:
            self._descriptor = os.dup(file.fileno())
            self._take(disk.free // 2)

    def __del__(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            os.close(self._descriptor)

    @classmethod
    def of(cls, directory: Path) -> "Reserve":
        disk = directory.stat().st_dev
        return _by_disk.get(disk) or _by_disk.setdefault(disk, cls(directory))

    @contextlib.contextmanager
    def lent(self, directory: Path) -> Iterator[None]:
        """Gives the space up for the block. If that succeeds, it leaves room for the log, out of at most half of it."""
        with self._lock:
            left = 0
            try:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._descriptor, 0)
                yield
                left = LOG_BYTES
            finally:
                with contextlib.suppress(OSError):
                    free = shutil.disk_usage(directory).free
                    self._take(max(free - left, min(free, self._wanted // 2)))

    def _take(self, most_bytes: int) -> None:
        size = min(self._wanted, most_bytes)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, size)
        else:
            os.pwrite(self._descriptor, bytes(size), 0)
