"""The time for N of something in one session, and for ten times as many. Each load gives what it wants timed."""

import time
from functools import partial
from pathlib import Path
from statistics import median

import trio

import tercet
from benchmarks.probes.agent import agent, converse
from benchmarks.workload import ANSWER, Figures, arguments, expect, prompt, report
from tercet.testing import Call, ScriptedModel


@tercet.tool(durable=True)
async def delegate(count: int, context: tercet.ToolContext) -> int:
    outcomes = await context.run_agents(agent, [prompt(number) for number in range(count)])
    return sum(outcome.text == ANSWER for outcome in outcomes)


@tercet.tool(durable=True)
async def collect(count: int, context: tercet.ToolContext) -> int:
    return sum([await context.wait_for("part") for _ in range(count)])


def decide(request: tercet.ModelRequest) -> str | Call:
    if (last := request.messages[-1]).role != "user":
        return last.parts[0].output or last.parts[0].error
    name, count = last.text.split()
    return Call(name, {"count": int(count)})


lead = tercet.Agent(name="lead", model=ScriptedModel(decide), tools=[delegate, collect])


async def queued(runtime: tercet.Runtime, count: int) -> None:
    async def ask(number: int) -> None:
        outcome = await session.wait((await session.prompt(prompt(number), delivery="queue")).id)
        expect(outcome.text == ANSWER, f"a prompt gave {outcome}")

    session = await runtime.create_session()
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(ask, number)


async def subscribers(runtime: tercet.Runtime, count: int) -> None:
    async def follow() -> None:
        answers = 0
        async with session.subscribe() as updates:
            while answers < 5:
                answers += isinstance(update := await anext(updates), tercet.Event) and "final" in update.data

    session = await runtime.create_session()
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(follow)
        await converse(session, 5)


async def children(runtime: tercet.Runtime, count: int) -> None:
    await _count_with(await runtime.create_session(agent="lead"), "delegate", count)


async def signals(runtime: tercet.Runtime, count: int) -> None:
    session = await runtime.create_session(agent="lead")
    for _ in range(count):
        await session.signal("part", 1)
    await _count_with(session, "collect", count)


async def schedules(runtime: tercet.Runtime, count: int) -> None:
    session = await runtime.create_session()
    for number in range(count):
        await session.schedule("Report", id=f"yearly-{number}", cron="@yearly")
    expect(len(await session.schedules()) == count, "a schedule is missing")


async def _count_with(session: tercet.SessionHandle, tool: str, count: int) -> None:
    outcome = await session.wait((await session.prompt(f"{tool} {count}")).id)
    expect(outcome.text == str(count), f"{tool} gave {outcome}")


async def measure(directory: Path, load: str, count: int) -> Figures:
    async def timed(count: int) -> float:
        began = time.monotonic()
        await globals()[load](runtime, count)
        return time.monotonic() - began

    async with tercet.open_runtime(directory, [agent, lead]) as runtime:
        await timed(2)
        return {"few_seconds": median([await timed(count // 10) for _ in range(3)]), "seconds": await timed(count)}


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
