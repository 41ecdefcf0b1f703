"""One process owns a data directory, by an OS lock on the directory itself."""

import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from tercet.schema.errors import Unavailable

_held: set[int] = set()


class StoreInUse(Unavailable):
    """Another runtime owns the data directory."""


@asynccontextmanager
async def own_directory(directory: Path, wait_seconds: float) -> AsyncIterator[None]:
    """Creates the directory if need be, and holds its lock. The OS lets go of it when the process dies."""
    _held.add(descriptor := _open(directory))
    try:
        deadline = trio.current_time() + wait_seconds
        while not _try_lock(descriptor, directory):
            if trio.current_time() >= deadline:
                raise StoreInUse(
                    f"the store in {directory} is in use by another Tercet: stop it, or use another directory"
                )
            await trio.sleep(0.05)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            # A child that `subprocess` has forked shares the lock until its exec, so closing is not enough.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _let_go_in_child() -> None:
    """A forked worker must neither release its parent's lock, nor keep it once the parent has died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


def _open(directory: Path) -> int:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            raise PermissionError(13, "it is not writable")
        return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise Unavailable(f"cannot use {directory} for data ({cause}): choose a writable directory") from None


def _try_lock(descriptor: int, directory: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise Unavailable(f"cannot lock {directory} ({error.strerror}): choose a directory on a local disk") from None
    return True
