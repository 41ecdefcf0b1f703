"""A turn under an owner's cap and rate, among many owners who all have limits and usage."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.workload import Figures, arguments, expect, report
from tercet.testing import ScriptedModel

BUILDERS = 250
TURNS = 300
LIMITS = tercet.OwnerLimits(budget=tercet.Budget(cost=1000), prompts_per_minute=1000)
ANSWER = tercet.Answer((tercet.TextPart("Done."),), usage=tercet.Usage(100, 10))


def _agents() -> list[tercet.Agent]:
    return [tercet.Agent(model=ScriptedModel(lambda request: ANSWER, price=tercet.Price(3, 15)))]


async def _turn(runtime: tercet.Runtime, owner: str) -> None:
    session = await runtime.create_session(owner=owner)
    outcome = await session.wait((await session.prompt("Work")).id)
    expect(outcome.status == "completed", f"a turn of {owner} ended as {outcome.status}")


async def build(directory: Path, owners: int) -> Figures:
    async def fill(indexes: Iterator[int]) -> None:
        for index in indexes:
            await runtime.set_limits(f"owner-{index}", LIMITS)
            await _turn(runtime, f"owner-{index}")

    async with tercet.open_runtime(directory, agents=_agents()) as runtime, trio.open_nursery() as nursery:
        shared = iter(range(owners))
        for _ in range(BUILDERS):
            nursery.start_soon(fill, shared)
    return {}


async def measure(directory: Path, owners: int) -> Figures:
    times = []
    async with tercet.open_runtime(directory, agents=_agents()) as runtime:
        for index in range(min(TURNS, owners)):
            owner, began = f"owner-{index * 7919 % owners}", time.perf_counter()
            await _turn(runtime, owner)
            used = await runtime.usage(owner=owner)
            times.append(time.perf_counter() - began)
            expect(sum(row.steps for row in used) > 1, f"the ledger has lost a step of {owner}")
    return {"seconds": statistics.median(times)}


if __name__ == "__main__":
    given = arguments()
    report(trio.run(partial({"build": build, "measure": measure}[given.pop("stage")], **given)))
