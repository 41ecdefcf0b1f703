"""Threads for work that may block for long."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import trio

from tercet.schema.errors import Unavailable

T = TypeVar("T")

MAX_ABANDONED_EACH = 256
MAX_ABANDONED = 1024

started_for: ContextVar[object] = ContextVar("tercet threads", default=None)
"""On whose behalf this code starts threads."""


class _Share:
    def __init__(self, limit: int) -> None:
        self.awaited = trio.CapacityLimiter(limit)
        self.abandoned: list[tuple[str, object, trio.CapacityLimiter]] = []
        """Each with a limiter of its own, which Trio releases when the thread ends."""

    def hanging(self) -> Counter[str]:
        self.abandoned = [each for each in self.abandoned if each[2].borrowed_tokens]
        return Counter(what for what, _, _ in self.abandoned)


class Threads:
    """A share of threads, apart from Trio's default one, which storage must never have to queue for.

    Cancellation abandons a thread. It then no longer counts against `limit`, so work that hangs starves no other.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._share = trio.lowlevel.RunVar[_Share | None](name, None)

    @property
    def running(self) -> int:
        share = self._share.get()
        return share.awaited.borrowed_tokens + share.hanging().total() if share else 0

    @trio.lowlevel.enable_ki_protection
    async def run(self, function: Callable[[], T], what: str = "this operation") -> T:
        """Calls `function` in a thread. Raises `Unavailable` at once if too many were abandoned and still run."""
        if (share := self._share.get()) is None:
            self._share.set(share := _Share(self._limit))
        async with share.awaited:
            if len(share.abandoned) >= MAX_ABANDONED_EACH:
                _check_room(share.hanging(), what)
            thread = trio.CapacityLimiter(1)
            try:
                return await trio.to_thread.run_sync(
                    function, thread_name=self._name, abandon_on_cancel=True, limiter=thread
                )
            except trio.Cancelled:
                share.abandoned.append((what, started_for.get(), thread))
                raise

    async def outlast(self, whose: object, seconds: float) -> bool:
        """Waits for the abandoned threads that were `started_for` someone. Returns whether all have ended."""
        share = self._share.get()
        if not (share and share.abandoned and share.hanging()):
            return True
        with trio.move_on_after(seconds) as patience:
            for thread in [thread for _, its, thread in share.abandoned if its == whose]:
                async with thread:
                    pass
        return not patience.cancelled_caught


def _check_room(hanging: Counter[str], what: str) -> None:
    if hanging[what] >= MAX_ABANDONED_EACH or hanging.total() >= MAX_ABANDONED:
        worst = what if hanging[what] >= MAX_ABANDONED_EACH else hanging.most_common(1)[0][0]
        raise Unavailable(f"Not run: {hanging[worst]} earlier calls of {worst} still hang in their threads")
