"""Gives users' async code a loop of its own, where Tercet itself starts Trio."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Literal, TypeAlias

from tercet.bridge.loops import AsyncioLoop, Flag, Loop, current_loop, host_loop

LoopName: TypeAlias = Literal["trio", "asyncio"]

JOIN_SECONDS = 1


@contextlib.contextmanager
def named(name: LoopName) -> Iterator[None]:
    """For the rest of this Trio run."""
    with asyncio_thread() if name == "asyncio" else contextlib.nullcontext() as loop:
        host_loop.set(loop)
        yield


@contextlib.contextmanager
def asyncio_thread() -> Iterator[AsyncioLoop]:
    import asyncio

    started, stop = queue.SimpleQueue[Loop](), Flag()

    async def main() -> None:
        started.put(current_loop())
        await stop.wait()

    thread = threading.Thread(target=lambda: asyncio.run(main()), name="tercet asyncio", daemon=True)
    thread.start()
    try:
        loop = started.get()
        assert isinstance(loop, AsyncioLoop)
        yield loop
    finally:
        stop.set()
        thread.join(JOIN_SECONDS)
