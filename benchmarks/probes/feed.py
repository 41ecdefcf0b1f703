"""The turns of `turns.py`, while the same process takes and acknowledges a notice for each."""

import time
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.probes.agent import agent, take_turn, time_turns
from benchmarks.workload import ANSWER, WARM_UP, Figures, arguments, expect, report


async def measure(directory: Path, sessions: int, turns: int) -> Figures:
    async def read() -> None:
        async for notice in runtime.feed("bench", batch=1000):
            expect(notice.outcome is not None and notice.outcome.text == ANSWER, f"the feed told {notice}")
            told.add(notice.input_id)
            if len(told) == sessions * turns:
                return

    told: set[str | None] = set()
    async with tercet.open_runtime(directory, [agent]) as runtime:
        await take_turn(await runtime.create_session(f"ses_{WARM_UP}"), 0)
        handles = [await runtime.create_session(f"ses_{index}") for index in range(sessions)]
        await runtime.create_feed("bench")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            seconds = await time_turns(handles, turns)
            ended_at, behind = time.monotonic(), sessions * turns - len(told)
        return {"rate": sessions * turns / seconds, "behind": behind, "lag_seconds": time.monotonic() - ended_at}


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
