"""DBOS: one workflow that puts a step for each item on a queue, and gathers the results.

The queue polls a hundred times as often as by default, or its window would stand empty for most of the time.
"""

import asyncio
import time
from pathlib import Path

from dbos import DBOS

from benchmarks.peers.on_dbos import open_peer, perform
from benchmarks.workload import MAP_WINDOW, Figures, arguments, expect, prompt, report, result_of

POLL_SECONDS = 0.01


@DBOS.workflow()
async def work(items: int) -> list[str]:
    queue = await DBOS.retrieve_queue_async("items")
    handles = [await queue.enqueue_async(perform, prompt(number)) for number in range(items)]
    return [await handle.get_result(polling_interval_sec=POLL_SECONDS) for handle in handles]


async def measure(directory: Path, items: int) -> Figures:
    async with open_peer(directory / "peer.sqlite3"):
        await DBOS.register_queue_async("items", worker_concurrency=MAP_WINDOW, polling_interval_sec=POLL_SECONDS)
        await work(10)
        began = time.monotonic()
        results = await work(items)
        rate = items / (time.monotonic() - began)
    expect(results == [result_of(prompt(number)) for number in range(items)], "an item is missing")
    return {"rate": rate}


if __name__ == "__main__":
    report(asyncio.run(measure(**arguments())))
