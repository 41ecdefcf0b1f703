"""DBOS: one workflow of many steps, one after another."""

import asyncio
import time
from pathlib import Path

from dbos import DBOS

from benchmarks.peers.on_dbos import open_peer, perform
from benchmarks.workload import Figures, arguments, expect, prompt, report, result_of


@DBOS.workflow()
async def work(steps: int) -> list[str]:
    return [await perform(prompt(number)) for number in range(steps)]


async def measure(directory: Path, steps: int) -> Figures:
    async with open_peer(directory / "peer.sqlite3"):
        await work(10)
        began = time.monotonic()
        results = await work(steps)
        rate = steps / (time.monotonic() - began)
    expect(results == [result_of(prompt(number)) for number in range(steps)], "a step is missing")
    return {"rate": rate}


if __name__ == "__main__":
    report(asyncio.run(measure(**arguments())))
