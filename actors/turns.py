"""Fairness between owners: they take turns, so a newcomer waits behind at most one job of each other owner."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

import trio

from tercet.actors.request import protected

T = TypeVar("T")


def in_turns(jobs: Iterable[T], owner_of: Callable[[T], Hashable]) -> list[T]:
    """The first job of each owner, then the second of each, and so on."""
    counts = defaultdict[Hashable, "itertools.count[int]"](itertools.count)
    return sorted(jobs, key=lambda job: next(counts[owner_of(job)]))


@protected
class Turns:
    """A number of places. One that is given up goes to the owner that has waited longest since its last turn."""

    def __init__(self, places: int) -> None:
        self.free = places
        """Nobody waits while there is one."""
        self._queues = OrderedDict[Hashable, trio.lowlevel.ParkingLot]()

    async def take(self, owner: Hashable) -> None:
        """Cancelling this takes nothing."""
        if self.free:
            self.free -= 1
            return
        queue = self._queues.setdefault(owner, trio.lowlevel.ParkingLot())
        try:
            await queue.park()
        finally:
            if not queue and self._queues.get(owner) is queue:
                del self._queues[owner]

    def release(self) -> None:
        while self._queues:
            owner, queue = self._queues.popitem(last=False)
            if queue.unpark():
                if queue:
                    self._queues[owner] = queue
                return
        self.free += 1


class FewPlaces:
    """So few, and held so long, that an owner gets one at a time. The operator, who is none, gets all but one."""

    def __init__(self, places: int) -> None:
        self._places, self._turns = places, Turns(places)
        self._own = WeakValueDictionary[str | None, trio.Semaphore]()

    @property
    def is_in_use(self) -> bool:
        return self._turns.free < self._places

    @asynccontextmanager
    async def turn(self, owner: str | None) -> AsyncIterator[None]:
        async with self._own.setdefault(owner, trio.Semaphore(self._places - 1 if owner is None else 1)):
            await self._turns.take(owner)
            try:
                yield
            finally:
                self._turns.release()
