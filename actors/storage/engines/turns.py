"""Shares a few places between owners."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import trio


class Turns:
    """Each owner queues for one place at a time, so a newcomer waits behind at most one job of each other owner.

    The operator, who is no owner, gets all places but one.
    """

    def __init__(self, places: int) -> None:
        self._places, self._free = places, trio.Semaphore(places)
        self._queues: WeakValueDictionary[str | None, trio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, owner: str | None) -> AsyncIterator[None]:
        own = self._queues.setdefault(owner, trio.Semaphore(self._places - 1 if owner is None else 1))
        async with own, self._free:
            yield
