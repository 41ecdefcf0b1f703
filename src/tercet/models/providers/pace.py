"""Reads a fast stream a frame at a time.

Waking for a delta, and passing it to each subscriber, costs ten times what parsing it does. So a reader whose deltas
come less than a frame apart rests for a frame, and then takes all that have come.
"""

import math

import trio

FRAME_SECONDS = 1 / 30
_BUFFERED_SECONDS = 0.0003
"""A chunk that comes sooner had already been read from the socket."""


class Pace:
    def __init__(self) -> None:
        self._asked_at, self._woke_at, self._has_rested = trio.current_time(), -math.inf, False
        self._is_due = False

    def arrived(self) -> None:
        now = trio.current_time()
        self._is_due = False
        if self._has_rested:
            self._woke_at, self._has_rested = now, False
        elif now - self._asked_at > _BUFFERED_SECONDS:
            self._is_due, self._woke_at = now - self._woke_at < FRAME_SECONDS / 2, now

    async def before_asking(self) -> None:
        if self._is_due:
            self._has_rested = True
            await trio.sleep(FRAME_SECONDS)
        self._asked_at = trio.current_time()
