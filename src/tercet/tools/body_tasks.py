"""The tasks of a durable tool's body, on Trio or asyncio: which there are, and whether any can go on by itself."""

import gc
import re
import sys
from collections.abc import AsyncIterator, Callable, Container, Iterable, Iterator
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, Literal, TypeAlias

import trio

Standstill: TypeAlias = Literal["complete", "blocked"]
"""No task can go on. If `blocked`, some wait for a lock or the like, which another may yet release."""

owner: ContextVar["BodyTasks | None"] = ContextVar("tercet body", default=None)
_LIBRARIES = ("trio.", "asyncio.", "anyio.")
_is_join = re.compile(r"_wait|TaskGroup\.(__aexit__|_aexit)").fullmatch
_is_lock = re.compile(r"_?(Lock|StrictFIFO|Semaphore|CapacityLimiter|Event|Condition|Queue|Memory\w+)").match


class BodyTasks:
    """Made in the body's first task."""

    def __init__(self) -> None:
        self._on_trio = trio.lowlevel.in_trio_task()
        self._library: Any = trio if self._on_trio else sys.modules["asyncio"]
        self.root = self.current()
        self.coroutine: object = None
        """The body's own. The first task's frames do not always lead to it."""
        owner.set(self)

    def current(self) -> Any:
        return trio.lowlevel.current_task() if self._on_trio else self._library.current_task()

    def all(self) -> set[Any]:
        if self._on_trio:
            return set(_with_descendants(self.root))
        # Before Python 3.12 a task does not tell its context.
        return {
            task
            for task in self._library.all_tasks()
            if any(type(each) is Context and each.get(owner) is self for each in gc.get_referents(task))
        }

    def standstill(self, held: Container[object]) -> Standstill | None:
        """Of the tasks that are not `held`. One that has just been woken looks as it did before."""
        tasks = self.all()
        states = {self._state(task, tasks) for task in tasks if task not in held}
        return None if "free" in states else "blocked" if "blocked" in states else "complete"

    def is_cancellation(self, error: BaseException | None) -> bool:
        return isinstance(error, trio.Cancelled if self._on_trio else self._library.CancelledError)

    async def sleep(self, seconds: float) -> None:
        await self._library.sleep(seconds)

    async def join(self, tasks: Iterable[Any]) -> None:
        """On asyncio, a task can outlast the one that started it."""
        if not self._on_trio and (others := [task for task in tasks if task is not self.root]):
            await self._library.wait(others)

    @asynccontextmanager
    async def timeout(self) -> AsyncIterator[Callable[[float | None], None]]:
        """Gives a function that sets in how many seconds the block is cancelled. It then raises `TimeoutError`."""
        if self._on_trio:
            with trio.CancelScope() as scope:
                yield lambda seconds: setattr(scope, "relative_deadline", float("inf") if seconds is None else seconds)
            if scope.cancelled_caught:
                raise TimeoutError
            return
        now = self._library.get_running_loop().time
        async with self._library.timeout(None) as timer:
            yield lambda seconds: timer.expired() or timer.reschedule(None if seconds is None else now() + seconds)

    def _state(self, task: Any, tasks: Container[object]) -> Literal["free", "joins", "blocked"]:
        if self._on_trio and any(nursery._parent_waiting_in_aexit for nursery in task.child_nurseries):
            return "joins"
        frames = _frames(self.coroutine if task is self.root else task.coro if self._on_trio else task.get_coro())
        names = [
            each.f_code.co_qualname for each in frames if each.f_globals.get("__name__", "").startswith(_LIBRARIES)
        ]
        if any(map(_is_join, names)):
            return "joins"
        if any(map(_is_lock, names)):
            return "blocked"
        awaited = None if self._on_trio else task._fut_waiter
        return "joins" if awaited and _is_waiting_for(awaited, tasks) else "free"


def _with_descendants(task: trio.lowlevel.Task) -> Iterator[trio.lowlevel.Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _with_descendants(child)


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _is_waiting_for(future: Any, tasks: Container[object]) -> bool:
    """Whether it is one of the tasks, or a `gather` of them."""
    if future in tasks:
        return True
    unfinished = [child for child in getattr(future, "_children", ()) if not child.done()]
    return bool(unfinished) and all(_is_waiting_for(child, tasks) for child in unfinished)
