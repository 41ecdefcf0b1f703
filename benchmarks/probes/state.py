"""`runtime.state.get`, from LMDB and by the path that it takes without LMDB: a read of SQLite on the calling thread."""

import time
from functools import partial
from pathlib import Path
from unittest import mock

import trio

import tercet
from benchmarks.probes.agent import agent
from benchmarks.workload import Figures, arguments, expect, report

NAMESPACE = "orders"
PASSES = 20


async def measure(directory: Path, keys: int) -> Figures:
    values = {f"order-{index}": {"id": index, "status": "shipped", "cents": 1999} for index in range(keys)}
    async with tercet.open_runtime(directory, [agent]) as runtime:
        async with trio.open_nursery() as nursery:
            for key, value in values.items():
                nursery.start_soon(runtime.state.set, NAMESPACE, key, value)

        def seconds_a_read() -> float:
            began = time.monotonic()
            for _ in range(PASSES):
                found = {key: runtime.state.get(NAMESPACE, key) for key in values}
            expect(found == values, "a read did not give what was written")
            return (time.monotonic() - began) / PASSES / keys

        hot_seconds = seconds_a_read()
        with mock.patch.object(runtime._core.services.placement.copies.hot, "trusted", False):
            return {"hot_seconds": hot_seconds, "sql_seconds": seconds_a_read()}


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
