"""What Trio has to send through an ASGI server. All that a tick has written crosses to the server's loop at once."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

import trio

from tercet.bridge.loops import Loop, current_loop, run_on
from tercet.bridge.tick import Tick

Message: TypeAlias = MutableMapping[str, Any]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


class AsgiOutbox:
    """Each counter is changed by one thread only."""

    def __init__(self, loop: Loop, send: Send) -> None:
        self._loop, self._send, self._home, self._tick = loop, send, current_loop(), Tick.shared()
        self._queue: deque[tuple[Message, int]] = deque()
        self._put_bytes = self._sent_bytes = 0
        self._sleepers: deque[Callable[[], None]] = deque(maxlen=1)
        self._sent, self._is_awaited = trio.lowlevel.ParkingLot(), False
        self._writing = trio.CancelScope()

    @property
    def queued_bytes(self) -> int:
        return 0 if self.dropped else self._put_bytes - self._sent_bytes

    @property
    def dropped(self) -> bool:
        return self._writing.cancel_called

    def put(self, message: Message, size: int) -> None:
        if not self.dropped:
            self._put_bytes += size
            self._queue.append((message, size))
            if self._sleepers and not self._tick.hold(wake := self._sleepers.pop(), self._loop):
                self._loop.offer(wake)

    async def room(self, below_bytes: int) -> None:
        """Waits until less than that is queued. With room, it is no checkpoint."""
        while self.queued_bytes >= below_bytes:
            self._is_awaited = True
            if self.queued_bytes >= below_bytes:
                await self._sent.park()

    def drop(self) -> None:
        self._writing.cancel()
        self._sent.unpark_all()

    async def run_writer(self) -> None:
        # Each server has errors of its own for a peer that has gone.
        with self._writing, contextlib.suppress(Exception):
            await run_on(self._loop, self._send_all)
        self.drop()
        self._queue.clear()

    async def _send_all(self) -> None:
        """On the server's loop."""
        while True:
            filled = self._loop.new_event()
            self._sleepers.append(filled.set)
            if not self._queue:
                await filled.wait()
            while self._queue:
                message, size = self._queue.popleft()
                await self._send(message)
                self._sent_bytes += size
                if self._is_awaited:
                    self._is_awaited = False
                    self._home.offer(self._sent.unpark_all)
