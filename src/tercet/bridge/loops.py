"""An event loop as other threads reach it, and a job that runs on one loop while another waits for it."""

import abc
import contextlib
import contextvars
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import trio

from tercet.schema.errors import EffectUnknown, Unavailable

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

LOOK_SECONDS = 0.5
STOPPED_SECONDS = 5
"""How long an asyncio loop may stand still, as between a fixture and its test, before its jobs are given up."""
STOPPED = "the event loop that opened the runtime has stopped: keep it running for as long as the runtime is open"
ENDED = "the runtime has stopped, or the client is closed: use it inside its block"
FORKED = "this was opened before the process forked, and its threads are not here: open it in each worker"
_trio_loop = trio.lowlevel.RunVar["TrioLoop | None"]("loop", None)
host_loop = trio.lowlevel.RunVar["Loop | None"]("host", None)
"""The one that users' async code runs on, if that is not this Trio run's own."""
_Awaited: TypeAlias = "dict[Job[Any], tuple[asyncio.AbstractEventLoop, float]]"
_awaited = trio.lowlevel.RunVar["_Awaited | None"]("awaited", None)
"""The jobs on asyncio loops that this Trio run waits for, and when each one's loop was last seen to run."""
_this_thread = threading.local()


class Stopped(Unavailable):
    """The Trio run that a job was for has ended."""


class Loop(abc.ABC):
    def __init__(self) -> None:
        self._posted: deque[Callable[[], object]] = deque()
        self._lock, self._thread = threading.Lock(), threading.get_ident()
        self._process = os.getpid()
        self.hosted_runtimes = 0
        """How many runtimes in other threads run their users' code here."""

    @property
    def is_inherited(self) -> bool:
        """In a forked child it still looks alive."""
        return os.getpid() != self._process

    def post(self, function: Callable[[], object]) -> None:
        """Has the loop call `function` soon, in order. Calls that gather share one wake-up. Raises `Unavailable`."""
        if self.is_inherited:
            raise Unavailable(FORKED)
        with self._lock:
            if not self._posted:
                self._wake(self._run_posted)
            self._posted.append(function)

    def offer(self, function: Callable[[], object]) -> None:
        """As `post`, for what does not matter once the loop is gone."""
        with contextlib.suppress(Unavailable):
            self.post(function)

    def call(self, function: Callable[[], object]) -> None:
        """As `offer`, but at once if the caller is a task of this Trio run."""
        if trio.lowlevel.in_trio_task() and _trio_loop.get() is self:
            function()
        else:
            self.offer(function)

    def look(self, function: Callable[[], T]) -> T:
        """Calls a quick function on the loop's thread, and waits for it. Once the loop is gone, calls it here."""
        answers = queue.SimpleQueue[T]()
        with contextlib.suppress(Unavailable):
            if threading.get_ident() != self._thread:
                self.post(lambda: answers.put(function()))
                return answers.get()
        return function()

    @abc.abstractmethod
    def _wake(self, function: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def spawn(self, job: "Job[Any]") -> None:
        """On the loop's own thread."""

    @abc.abstractmethod
    def new_event(self) -> "trio.Event | asyncio.Event": ...

    def _run_posted(self) -> None:
        with self._lock:
            posted, self._posted = self._posted, deque()
        for function in posted:
            function()


class TrioLoop(Loop):
    def __init__(self) -> None:
        super().__init__()
        self._token = trio.lowlevel.current_trio_token()

    def _wake(self, function: Callable[[], None]) -> None:
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            raise Stopped(ENDED) from None

    def spawn(self, job: "Job[Any]") -> None:
        async def main() -> None:
            try:
                with trio.CancelScope() as scope:
                    await job.run(scope.cancel)
            except BaseException as error:
                is_shutdown = trio.current_effective_deadline() < 0
                job.fail(Stopped(ENDED) if is_shutdown else error)
            job.end()

        try:
            trio.lowlevel.spawn_system_task(main, context=job.context)
        except RuntimeError:
            job.fail(Stopped(ENDED))

    def new_event(self) -> trio.Event:
        return trio.Event()


class AsyncioLoop(Loop):
    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        super().__init__()
        self.loop = loop
        self._tasks: set[object] = set()

    def _wake(self, function: Callable[[], None]) -> None:
        try:
            self.loop.call_soon_threadsafe(function)
        except RuntimeError:
            raise Unavailable(STOPPED) from None

    def spawn(self, job: "Job[Any]") -> None:
        async def main() -> None:
            try:
                await job.run(task.cancel)
            except BaseException as error:
                if not (isinstance(error, sys.modules["asyncio"].CancelledError) and task.cancelling()):
                    job.fail(error)
                elif not job.is_cancelled:
                    job.is_cancelled_by_its_loop = True
                    job.fail(EffectUnknown("The host's event loop cancelled it. Its effect may still have happened."))
            self._tasks.discard(task)
            job.end()

        task = self.loop.create_task(main(), context=job.context)
        self._tasks.add(task)

    def new_event(self) -> "asyncio.Event":
        event: asyncio.Event = sys.modules["asyncio"].Event()
        return event


def current_loop() -> Loop:
    if trio.lowlevel.in_trio_task():
        if (found := _trio_loop.get()) is None:
            _trio_loop.set(found := TrioLoop())
        return found
    import asyncio

    running, known = asyncio.get_running_loop(), getattr(_this_thread, "loop", None)
    if known is None or known.loop is not running:
        known = _this_thread.loop = AsyncioLoop(running)
    return known


def other_loop() -> Loop | None:
    """The host's, if that is not this one."""
    return host_loop.get() if trio.lowlevel.in_trio_task() else None


class Flag:
    """Any thread may set it, and a task on any loop may wait for it."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[tuple[Loop, Callable[[], None]]] = []

    def set(self) -> None:
        self.is_set = True
        for loop, wake in self._waiters:
            loop.call(wake)

    async def wait(self) -> None:
        loop = current_loop()
        event = loop.new_event()
        # Listed before the look, so that no `set` falls in between.
        self._waiters.append(waiter := (loop, event.set))
        try:
            if not self.is_set:
                await event.wait()
        finally:
            self._waiters = [other for other in self._waiters if other is not waiter]


class Job(Generic[T]):
    """Starts `function` on `loop`, in a copy of the caller's context. It is in no nursery, so it can be left."""

    is_cancelled = is_cancelled_by_its_loop = False
    _cancel: Callable[[], object] | None = None
    _result: tuple[T] | BaseException | None = None

    def __init__(self, loop: Loop, function: Callable[[], Awaitable[T]], on_end: Callable[[], object] = bool) -> None:
        self.ended, self.context = Flag(), contextvars.copy_context()
        self._loop, self._function, self._on_end = loop, function, on_end
        if trio.lowlevel.in_trio_task() and _trio_loop.get() is loop:
            loop.spawn(self)
        else:
            loop.post(partial(loop.spawn, self))

    async def run(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel
        if not self.is_cancelled:
            self._result = (await self._function(),)

    def fail(self, error: BaseException) -> None:
        self._result = error
        self.end()

    def end(self) -> None:
        self.ended.set()
        self._on_end()

    def cancel(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            self._loop.call(lambda: self._cancel and self._cancel())

    async def result(self) -> T:
        """Cancelling this cancels the job, and waits for its clean-up. One that ends anyway has the last word."""
        try:
            await self.wait()
        except BaseException:
            self.cancel()
            await self.outlast()
            # On asyncio a cancellation comes only once, so it must not be swallowed.
            if not self.has_result or not trio.lowlevel.in_trio_task():
                raise
        return self.unwrap()

    async def outlast(self) -> None:
        """Waits for the end, through any cancellation."""
        if trio.lowlevel.in_trio_task():
            with trio.CancelScope(shield=True):
                await self.wait()
        while not self.ended.is_set:
            with contextlib.suppress(sys.modules["asyncio"].CancelledError):
                await self.ended.wait()

    @property
    def has_result(self) -> bool:
        return self._result is not None

    def unwrap(self) -> T:
        result, self._result = self._result, None
        if isinstance(result, tuple):
            return result[0]
        try:
            raise result or Stopped(ENDED)
        finally:
            del result  # Its traceback holds this frame.

    async def wait(self) -> None:
        if not (isinstance(self._loop, AsyncioLoop) and trio.lowlevel.in_trio_task()):
            await self.ended.wait()
            return
        if (awaited := _awaited.get()) is None:
            _awaited.set(awaited := {})
            trio.lowlevel.spawn_system_task(_give_up_on_stopped_loops, awaited)
        awaited[self] = self._loop.loop, time.monotonic()
        try:
            await self.ended.wait()
        finally:
            del awaited[self]

    def give_up(self) -> None:
        self.cancel()
        self.fail(Unavailable(STOPPED) if self._cancel is None else EffectUnknown(STOPPED))


async def _give_up_on_stopped_loops(awaited: _Awaited) -> None:
    try:
        while True:
            with trio.CancelScope(shield=bool(awaited)):
                await trio.sleep(LOOK_SECONDS)
            if not awaited:
                return
            now = time.monotonic()
            for job, (loop, seen_running) in list(awaited.items()):
                if loop.is_running():
                    awaited[job] = loop, now
                elif (loop.is_closed() or now > seen_running + STOPPED_SECONDS) and not job.ended.is_set:
                    job.give_up()
    finally:
        _awaited.set(None)


def on_host(function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return function() if (loop := other_loop()) is None else run_on(loop, function)


async def run_on(loop: Loop, function: Callable[[], Awaitable[T]]) -> T:
    """Returns `await function()` on `loop`, from whichever loop this is. Errors and cancellation cross unchanged."""
    return await (function() if loop is current_loop() else Job(loop, function).result())
