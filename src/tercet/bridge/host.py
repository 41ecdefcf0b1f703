"""The host's loop: the one that a user's async code runs on."""

import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, TypeAlias, TypeVar

import trio

from tercet.bridge.loops import AsyncioLoop, Flag, Loop, current_loop, run_on

T = TypeVar("T")
LoopName: TypeAlias = Literal["trio", "asyncio"]

JOIN_SECONDS = 1
_host = trio.lowlevel.RunVar[Loop | None]("host", None)


def use(loop: Loop) -> None:
    """For the rest of this Trio run."""
    _host.set(loop)


def other_loop() -> Loop | None:
    """The host's, if that is not this one."""
    return _host.get() if trio.lowlevel.in_trio_task() else None


def is_elsewhere() -> bool:
    return other_loop() is not None


def on_host(function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return function() if (loop := other_loop()) is None else run_on(loop, function)


@contextlib.contextmanager
def named(name: LoopName) -> Iterator[None]:
    """Where Tercet itself starts Trio: gives users' code a loop of that kind for the rest of the run."""
    with asyncio_thread() if name == "asyncio" else contextlib.nullcontext() as loop:
        _host.set(loop)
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
