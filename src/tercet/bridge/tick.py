"""The tick at which streams are read when there are many.

Waking for a stream, reading it and writing to its subscriber costs ten times what parsing a token does. So a process
allows itself a number of reads a second. Within it, text is read as it comes. Beyond it, a stream that has been read
is left to the tick, which takes all that has gathered, passes it on and writes it, and wakes no task for that.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import outcome
import trio

from tercet.bridge.loops import Loop

SECONDS_A_READ = 0.0005
MAX_TICK_SECONDS = 0.1
BURST_SECONDS = 0.005
"""How much of the allowance can be saved up."""
STREAMS_A_TURN = 16
_tick = trio.lowlevel.RunVar["Tick | None"]("tick", None)


class Tick:
    def __init__(self) -> None:
        self.is_on = False
        """Whether streams are being read now."""
        self._streams: dict[trio.lowlevel.Task, Callable[[], bool]] = {}
        self._writes: list[Callable[[], object]] = []
        self._crossings: defaultdict[Loop, list[Callable[[], object]]] = defaultdict(list)
        self._paid_at, self._is_running = -math.inf, False

    @staticmethod
    def shared() -> "Tick":
        if (tick := _tick.get()) is None:
            _tick.set(tick := Tick())
        return tick

    @trio.lowlevel.enable_ki_protection
    async def repeat(self, read: Callable[[], bool]) -> None:
        """Counts a read. While there are too many, calls `read` at each tick, until it returns false or raises."""
        if not self._count_read():
            return
        if not self._is_running:
            self._is_running = True
            trio.lowlevel.spawn_system_task(self._run)
        self._streams[task := trio.lowlevel.current_task()] = read

        def abort(_: object) -> trio.lowlevel.Abort:
            del self._streams[task]
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)

    def hold(self, write: Callable[[], object], loop: Loop | None = None) -> bool:
        """While streams are being read, keeps a call until after them, and returns true.

        The calls for another loop cross together, at the tick's end.
        """
        if self.is_on:
            (self._writes if loop is None else self._crossings[loop]).append(write)
        return self.is_on

    def _count_read(self) -> bool:
        """Returns whether the next one must wait."""
        now = trio.current_time()
        self._paid_at = min(max(self._paid_at, now - BURST_SECONDS) + SECONDS_A_READ, now + MAX_TICK_SECONDS)
        return self._paid_at > now

    async def _run(self) -> None:
        began = trio.current_time()
        while self._streams:
            await trio.sleep_until(min(self._paid_at, began + MAX_TICK_SECONDS))
            began, tasks = trio.current_time(), list(self._streams)
            # A few at a time, so that an admission, a commit or a stop never queues behind all of them.
            for start in range(0, len(tasks), STREAMS_A_TURN):
                self.is_on = True
                for task in tasks[start : start + STREAMS_A_TURN]:
                    self._read(task)
                self.is_on = False
                _call_all(self._writes)
                await trio.lowlevel.checkpoint()
            while self._crossings:
                loop, calls = self._crossings.popitem()
                loop.offer(partial(_call_all, calls))
        self._is_running = False

    def _read(self, task: trio.lowlevel.Task) -> None:
        try:
            if (read := self._streams.get(task)) is None or (task.context.run(read) and self._count_read()):
                return
            result: outcome.Outcome[None] = outcome.Value(None)
        except BaseException as error:
            result = outcome.Error(error)
        # The read may have cancelled its own task.
        if self._streams.pop(task, None):
            trio.lowlevel.reschedule(task, result)


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
    functions.clear()
