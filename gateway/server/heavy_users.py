"""Keeps a user who floods the gateway from filling every queue behind it, at the others' cost.

While others are about, such a user's requests are let in one at a time, whenever the server has caught up. So the
user still gets the capacity that is spare, and another's request finds little ahead of it.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import trio

WINDOW_SECONDS = 2
HEAVY_REQUESTS = 100
"""In this window and the last."""
BYTES_A_REQUEST = 2**14
"""A large request counts as several."""
COMPANY_SECONDS = 60
LOOK_SECONDS = 0.001
IDLE_SHARE = 0.3
"""A process that uses less of a core than this has caught up."""
LONGEST_WAIT_SECONDS = 2 * WINDOW_SECONDS / HEAVY_REQUESTS
"""For each request that it counts as. So a server that is never idle gives a heavy user what a light one may have."""
MOST_COUNTED = 16


class HeavyUsers:
    def __init__(self, cpu_seconds: Callable[[], float] = time.process_time) -> None:
        self._cpu_seconds = cpu_seconds
        self._counts, self._earlier, self._window = Counter[Hashable](), Counter[Hashable](), 0
        self._latest: Hashable = None
        self._latest_at = self._other_at = -math.inf
        """When the latest light user was last heard, and when the one before."""
        self._doors = WeakValueDictionary[Hashable, trio.Lock]()

    async def admit(self, user: Hashable, size: int, is_storage_busy: Callable[[], bool]) -> None:
        """It has no checkpoint for a user who need not wait."""
        now, weight = trio.current_time(), min(1 + size // BYTES_A_REQUEST, MOST_COUNTED)
        if (window := int(now // WINDOW_SECONDS)) != self._window:
            self._earlier = self._counts if window == self._window + 1 else Counter()
            self._counts, self._window = Counter(), window
        self._counts[user] += weight
        if self._counts[user] + self._earlier[user] <= HEAVY_REQUESTS:
            if user != self._latest:
                self._other_at = self._latest_at
            self._latest, self._latest_at = user, now
        elif now < (self._other_at if user == self._latest else self._latest_at) + COMPANY_SECONDS:
            async with self._doors.setdefault(user, trio.Lock()):
                with trio.move_on_after(weight * LONGEST_WAIT_SECONDS) as patience:
                    await self._catch_up(is_storage_busy)
            # Being held back must not make a user look light.
            self._counts[user] += 2 * weight * patience.cancelled_caught

    async def _catch_up(self, is_storage_busy: Callable[[], bool]) -> None:
        """CPU time shows the loop's work. Storage's is in threads, and may wait for a disk or a server."""
        while True:
            began, used = trio.current_time(), self._cpu_seconds()
            await trio.sleep(LOOK_SECONDS)
            if self._cpu_seconds() - used < IDLE_SHARE * (trio.current_time() - began) and not is_storage_busy():
                return
