"""Keeps a user who floods the gateway from filling every queue behind it, at the others' cost.

While others are about, such a user's requests are let in one at a time, whenever the server has caught up. So the
user still gets the capacity that is spare, and another's request finds little ahead of it.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable

import trio

from tercet.actors.turns import Turns

WINDOW_SECONDS = 2
HEAVY_REQUESTS = 100
"""In this window and the last."""
BYTES_A_REQUEST = 2**14
"""A large request counts as several."""
COMPANY_SECONDS = 60
LOOK_SECONDS = 0.001
LONGEST_WAIT_SECONDS = 0.02
"""For each request that it counts as, so that a server which never catches up still serves heavy users."""
MOST_COUNTED = 16


class HeavyUsers:
    def __init__(self) -> None:
        self._counts, self._earlier, self._window = Counter[Hashable](), Counter[Hashable](), 0
        self._latest: Hashable = None
        self._latest_at = self._other_at = -math.inf
        """When the latest light user was last heard, and when the one before."""
        self._door = Turns(1)

    async def admit(self, user: Hashable, size: int, is_writing: Callable[[], bool]) -> None:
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
            await self._door.take(user)
            try:
                with trio.move_on_after(weight * LONGEST_WAIT_SECONDS):
                    await _catch_up(is_writing)
            finally:
                self._door.release()


async def _catch_up(is_writing: Callable[[], bool]) -> None:
    """A loop that has other work wakes a sleeper late."""
    while True:
        due_at = trio.current_time() + LOOK_SECONDS
        await trio.sleep_until(due_at)
        if trio.current_time() < due_at + LOOK_SECONDS and not is_writing():
            return
