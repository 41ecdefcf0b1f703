"""Steps a second in one durable tool, one after another."""

import time
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.workload import Figures, arguments, expect, prompt, report, result_of
from tercet.testing import Call, ScriptedModel


async def perform(task: str) -> str:
    return result_of(task)


@tercet.tool(durable=True)
async def work(steps: int, context: tercet.ToolContext) -> bool:
    tasks = [prompt(number) for number in range(steps)]
    results = [await context.step("perform", partial(perform, task)) for task in tasks]
    return results == [result_of(task) for task in tasks]


def decide(request: tercet.ModelRequest) -> str | Call:
    last = request.messages[-1]
    return Call("work", {"steps": int(last.text)}) if last.role == "user" else last.parts[0].output


async def measure(directory: Path, steps: int) -> Figures:
    async with tercet.open_runtime(directory, [tercet.Agent(model=ScriptedModel(decide), tools=[work])]) as runtime:
        for count in (10, steps):
            session, began = await runtime.create_session(), time.monotonic()
            outcome = await session.wait((await session.prompt(str(count))).id)
            rate = count / (time.monotonic() - began)
            expect(outcome.text == "true", "a step is missing")
    return {"rate": rate}


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
