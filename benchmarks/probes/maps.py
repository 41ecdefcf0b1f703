"""A map of one tool over many items: its time, and the process's peak memory."""

import time
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.workload import MAP_WINDOW, Figures, arguments, expect, peak_megabytes, prompt, report, result_of


async def perform(task: str) -> str:
    return result_of(task)


@tercet.tool(durable=True)
async def work(items: int, context: tercet.ToolContext) -> bool:
    tasks = [prompt(number) for number in range(items)]
    outcomes = await context.map(perform, [{"task": task} for task in tasks], concurrency=MAP_WINDOW)
    return [each.value for each in outcomes] == [result_of(task) for task in tasks]


async def measure(directory: Path, items: int) -> Figures:
    async with tercet.open_runtime(directory, [tercet.Agent(tools=[work, perform])]) as runtime:
        for count in (10, items):
            session, began = await runtime.create_session(), time.monotonic()
            outcome = await session.wait((await session.call(work, {"items": count})).id)
            seconds = time.monotonic() - began
            expect(outcome.value is True, "an item is missing")
    return {"rate": items / seconds, "seconds": seconds, "megabytes": peak_megabytes()}


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
