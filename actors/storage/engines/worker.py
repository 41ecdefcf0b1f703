"""The thread hop of a commit.

A lone session waits for four commits a turn, and on a fast disk getting to the thread and back costs as much as the
fsync. So sqlite-anyio's thread is kept for a moment after each job. And while jobs are quick, an event loop that has
nothing else to run waits for the job in place, for `IN_PLACE_SECONDS` at most.
"""

import contextlib
import math
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import sqlite_anyio
import trio

T = TypeVar("T")

LINGER_SECONDS = 0.05
IN_PLACE_SECONDS = 0.002


async def in_thread(function: Callable[[], T], limiter: trio.CapacityLimiter | None = None) -> T:
    """Never queues behind the host's own threads, which may be waiting for the runtime."""
    if _clock_jumps():
        await trio.lowlevel.checkpoint()
        return function()
    return await trio.to_thread.run_sync(function, limiter=limiter or trio.CapacityLimiter(1))


def _clock_jumps() -> bool:
    """A test's clock that jumps when every task waits would fire each timeout while a thread works."""
    return getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf) < math.inf


class _Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.value: Any = None
        self.error: BaseException | None = None
        self.running = threading.Lock()
        self.running.acquire()
        self.wake: Callable[[], None] | None = None


class Worker:
    """Runs one job at a time in the thread of a sqlite-anyio connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = sqlite_anyio.Connection(connection)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._serving = False
        self._last_seconds = 0.0

    async def run(self, function: Callable[[], T]) -> T:
        """Cannot be cancelled, and need not be a checkpoint."""
        if _clock_jumps():
            return function()
        job = _Job(function)
        with self._lock:
            was_serving, self._serving = self._serving, True
            self._jobs.put(job)
        if not was_serving:
            trio.lowlevel.spawn_system_task(self._borrow_thread, name="tercet commits")
        quick = was_serving and self._last_seconds < IN_PLACE_SECONDS
        in_place = quick and not trio.lowlevel.current_statistics().tasks_runnable
        if not (in_place and job.running.acquire(timeout=IN_PLACE_SECONDS)):
            await self._wait(job)
        if job.error is not None:
            raise job.error
        return job.value  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        self._jobs.put(None)
        await self._connection.close()

    async def _wait(self, job: _Job) -> None:
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        with self._lock:
            if not job.running.locked():
                return
            job.wake = lambda: token.run_sync_soon(trio.lowlevel.reschedule, task)
        await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)

    async def _borrow_thread(self) -> None:
        try:
            # sqlite-anyio calls a cursor factory in its thread, which is its way to run any code there.
            await self._connection.cursor(self._serve)
        except Exception as error:
            self._serving = False
            with contextlib.suppress(queue.Empty):
                while job := self._jobs.get_nowait():
                    job.error = error
                    self._finish(job)

    def _serve(self, connection: sqlite3.Connection) -> sqlite3.Cursor:
        while job := self._next_job():
            began = time.perf_counter()
            try:
                job.value = job.function()
            except BaseException as error:
                job.error = error
            self._last_seconds = time.perf_counter() - began
            self._finish(job)
        return connection.cursor()

    def _next_job(self) -> _Job | None:
        with contextlib.suppress(queue.Empty):
            if job := self._jobs.get(timeout=LINGER_SECONDS):
                return job
        with self._lock:
            job = None if self._jobs.empty() else self._jobs.get()
            self._serving = job is not None
            return job

    def _finish(self, job: _Job) -> None:
        with self._lock:
            job.running.release()
            if job.wake is not None:
                job.wake()
