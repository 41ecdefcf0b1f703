"""The tick at which streams are read when there are many.

Waking for a stream, reading it and writing to its subscriber costs ten times what parsing a token does. So a process
allows itself a number of reads a second. Within it, text is read as it comes. Beyond it, a stream that has been read
waits for the next tick, and then takes all that has gathered.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import trio

from tercet.bridge.loops import Loop

SECONDS_A_READ = 0.0005
MAX_TICK_SECONDS = 0.1
BURST_SECONDS = 0.005
"""How much of the allowance can be saved up."""
STREAMS_A_TURN = 8
_tick = trio.lowlevel.RunVar["Tick | None"]("tick", None)


class Tick:
    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()
        self._paid_at, self._is_running = -math.inf, False
        self._held: defaultdict[Loop | None, list[Callable[[], object]]] | None = None

    @staticmethod
    def shared() -> "Tick":
        if (tick := _tick.get()) is None:
            _tick.set(tick := Tick())
        return tick

    async def wait(self) -> bool:
        """Counts a read, and waits if there are too many. Returns whether it has waited."""
        now = trio.current_time()
        self._paid_at = min(max(self._paid_at, now - BURST_SECONDS) + SECONDS_A_READ, now + MAX_TICK_SECONDS)
        if self._paid_at <= now:
            return False
        if not self._is_running:
            self._is_running = True
            trio.lowlevel.spawn_system_task(self._run)
        await self._waiting.park()
        return True

    def hold(self, write: Callable[[], object], loop: Loop | None = None) -> bool:
        """During a tick, keeps a call until its end, and returns true. Those for another loop then cross together."""
        if self._held is not None:
            self._held[loop].append(write)
        return self._held is not None

    async def _run(self) -> None:
        began = trio.current_time()
        while self._waiting:
            await trio.sleep_until(min(self._paid_at, began + MAX_TICK_SECONDS))
            began, self._held = trio.current_time(), defaultdict(list)
            # A few at a time, so that an admission, a commit or a stop never queues behind all of them.
            for left in range(len(self._waiting), 0, -STREAMS_A_TURN):
                self._waiting.unpark(count=min(left, STREAMS_A_TURN))
                await trio.lowlevel.checkpoint()
            # The last streams are read, and their subscribers write.
            for _ in range(2):
                await trio.lowlevel.checkpoint()
            held, self._held = self._held, None
            _call_all(held.pop(None, []))
            for loop, functions in held.items():
                assert loop is not None
                loop.offer(partial(_call_all, functions))
        self._is_running = False


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
