"""Threads for work that may block for long."""

from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


class Threads:
    """A share of threads, apart from Trio's default one, which storage must never have to queue for."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None](name, None)

    @property
    def running(self) -> int:
        limiter = self._limiter.get()
        return limiter.borrowed_tokens if limiter else 0

    async def run(self, function: Callable[[], T]) -> T:
        """Calls `function` in a thread. Cancellation abandons the thread, which counts until it ends."""
        limiter = self._limiter.get()
        if limiter is None:
            self._limiter.set(limiter := trio.CapacityLimiter(self._limit))
        return await trio.to_thread.run_sync(function, thread_name=self._name, abandon_on_cancel=True, limiter=limiter)
