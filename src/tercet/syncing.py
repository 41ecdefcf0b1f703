"""Makes names last through a power cut. An fsync of a file does not: its name is part of its directory."""

import contextlib
import os
from pathlib import Path


def sync_directory(directory: str | Path) -> None:
    """Does nothing where the file system cannot, or the directory may not be read. It blocks."""
    with contextlib.suppress(OSError):
        sync(directory)


def sync_directories_above(path: str | Path) -> None:
    """All of them, since another thread or program may have made one and not synced it. It blocks."""
    for directory in Path(os.path.realpath(path)).parents:
        sync_directory(directory)


def sync(path: str | Path) -> None:
    """It closes a descriptor of the file, which drops the process's POSIX locks on it. It blocks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
