"""The turns of `turns`, in an asyncio host. The callers and the tool run on its loop."""

import asyncio
import time
from pathlib import Path

import tercet
from benchmarks.probes.agent import agent, converse, take_turn, verify
from benchmarks.workload import WARM_UP, Figures, arguments, report


async def measure(directory: Path, sessions: int, turns: int) -> Figures:
    async with tercet.open_runtime(directory, [agent]) as runtime:
        await take_turn(await runtime.create_session(f"ses_{WARM_UP}"), 0)
        handles = [await runtime.create_session(f"ses_{index}") for index in range(sessions)]
        began = time.monotonic()
        await asyncio.gather(*(converse(session, turns) for session in handles))
        seconds = time.monotonic() - began
        for session in handles:
            await verify(session, turns)
    return {"rate": sessions * turns / seconds}


if __name__ == "__main__":
    report(asyncio.run(measure(**arguments())))
