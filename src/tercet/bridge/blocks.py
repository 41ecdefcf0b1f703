"""An `async with` that is Trio's, entered from any loop."""

import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, TypeVar

import trio

from tercet.bridge.loops import LOOK_SECONDS, AsyncioLoop, Flag, Job, Loop, Stopped, current_loop, host_loop

T = TypeVar("T")

THREAD_END_SECONDS = 1
logger = logging.getLogger("tercet.bridge")


class Block(Generic[T]):
    """Holds `open()` open in a task on `loop`. Unlike a nursery, it may be left by another task than entered it.

    Leaving it by an exception leaves the inner block normally. Leaving it by cancellation or Ctrl-C cancels that.
    """

    _job: Job[None]

    def __init__(self, loop: Loop, open: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._loop, self._open = loop, open
        self._direct: AbstractAsyncContextManager[T] | None = None
        self._opened, self._left = Flag(), Flag()
        self._value: tuple[T] | None = None

    async def __aenter__(self) -> T:
        if self._loop is (here := current_loop()):
            self._direct = self._open()
            return await self._direct.__aenter__()
        self._job = Job(self._loop, lambda: self._hold(here), self._opened.set)
        try:
            await self._opened.wait()
        except BaseException:
            self._job.cancel()
            await self._job.outlast()
            raise
        if self._value is None:
            self._job.unwrap()
        assert self._value is not None
        return self._value[0]

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        if self._direct is not None:
            return await self._direct.__aexit__(kind, error, trace)
        if error is None or isinstance(error, Exception | SystemExit):
            self._left.set()
            with contextlib.suppress(Stopped):
                await self._job.result()
        else:
            self._job.cancel()
            await self._job.outlast()
        return None

    async def _hold(self, outer: Loop) -> None:
        try:
            with trio.CancelScope() as scope:
                async with self._open() as value:
                    self._value = (value,)
                    self._opened.set()
                    while not self._left.is_set:
                        with trio.move_on_after(LOOK_SECONDS):
                            await self._left.wait()
                        if isinstance(outer, AsyncioLoop) and outer.loop.is_closed():
                            scope.cancel()
        except Exception as error:
            if self._value is not None and not self._left.is_set:
                logger.error("The runtime has failed, and leaving its block will raise this: %r", error)
            raise


class OnAnyLoop(Generic[T]):
    """On Trio, `open()` itself. On asyncio, `open()` in a Trio thread of its own, with this loop as its host."""

    _inner: AbstractAsyncContextManager[T]

    def __init__(self, open: Callable[[], AbstractAsyncContextManager[T]], *, calls_back: bool = False) -> None:
        self._open, self._calls_back, self._thread_ended = open, calls_back, Flag()
        self._is_bridged = False

    async def __aenter__(self) -> T:
        if trio.lowlevel.in_trio_task():
            self._inner = self._open()
            return await self._inner.__aenter__()
        self._is_bridged, self._stop = True, Flag()
        try:
            self._inner = Block(await self._start_thread(current_loop()), self._open)
            return await self._inner.__aenter__()
        except BaseException:
            self._stop.set()
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        if not self._is_bridged:
            return await self._inner.__aexit__(kind, error, trace)
        import asyncio

        try:
            return await self._inner.__aexit__(kind, error, trace)
        finally:
            self._stop.set()
            # Code that was abandoned may keep the thread for longer.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._thread_ended.wait(), THREAD_END_SECONDS)

    async def _start_thread(self, outer: Loop) -> Loop:
        started, found = Flag(), list[Loop]()

        async def main() -> None:
            host_loop.set(outer)
            outer.hosted_runtimes += self._calls_back
            found.append(current_loop())
            started.set()
            await self._stop.wait()

        def run(main: Callable[[], Awaitable[None]]) -> None:
            try:
                trio.run(main)
            finally:
                outer.hosted_runtimes -= self._calls_back
                started.set()
                self._thread_ended.set()

        # An interpreter that exits without leaving the block is a crash like any other.
        threading.Thread(target=run, args=(main,), name="tercet", daemon=True).start()
        await started.wait()
        return found[0]
