"""The limit on model requests. A session takes a slot before its step starts, so waiting for one is never in doubt."""

import trio


class StepSlots:
    """Sessions get them in the order asked, and go to the back after each step."""

    def __init__(self, limit: int) -> None:
        self._limiter = trio.CapacityLimiter(limit)
        self._holders: set[str] = set()

    def take_nowait(self, session_id: str) -> bool:
        if session_id not in self._holders:
            try:
                self._limiter.acquire_on_behalf_of_nowait(session_id)
            except trio.WouldBlock:
                return False
            self._holders.add(session_id)
        return True

    async def take(self, session_id: str) -> None:
        if not self.take_nowait(session_id):
            await self._limiter.acquire_on_behalf_of(session_id)
            self._holders.add(session_id)

    def release(self, session_id: str) -> None:
        if session_id in self._holders:
            self._holders.remove(session_id)
            self._limiter.release_on_behalf_of(session_id)
