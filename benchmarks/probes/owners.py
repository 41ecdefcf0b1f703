"""Listing one owner's sessions, which are spread evenly among those of others."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.workload import Figures, arguments, expect, report

BUILDERS = 250
OWNED = 10
LISTINGS = 1000


async def build(directory: Path, sessions: int) -> Figures:
    async def fill(indexes: Iterator[int]) -> None:
        for index in indexes:
            await runtime.create_session(owner=f"owner-{index % (sessions // OWNED)}")

    async with tercet.open_runtime(directory) as runtime, trio.open_nursery() as nursery:
        shared = iter(range(sessions))
        for _ in range(BUILDERS):
            nursery.start_soon(fill, shared)
    return {}


async def measure(directory: Path, sessions: int) -> Figures:
    times = []
    async with tercet.open_runtime(directory) as runtime:
        for index in range(LISTINGS):
            owner, began = f"owner-{index * 7 % (sessions // OWNED)}", time.perf_counter()
            page = await runtime.list_sessions(owner=owner)
            times.append(time.perf_counter() - began)
            expect([each.owner for each in page] == [owner] * OWNED, f"{owner} has {len(page)} sessions")
    return {"seconds": statistics.median(times)}


if __name__ == "__main__":
    given = arguments()
    report(trio.run(partial({"build": build, "measure": measure}[given.pop("stage")], **given)))
