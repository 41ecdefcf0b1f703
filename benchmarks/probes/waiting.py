"""Stores of parked calls: a start on one, its idle cost, and all of its timers due at once."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.probes.agent import STORE, take_turn
from benchmarks.workload import ANSWER, arguments, ask_sqlite, expect, peak_megabytes, report_and_die
from tercet.testing import Call, ScriptedModel

BUILDERS = 250
PARK = "Park"
YEAR_SECONDS = 365 * 86_400


@tercet.tool(durable=True)
async def park(context: tercet.ToolContext) -> None:
    """Wait for a parcel."""
    await context.wait_for("parcel", timeout=YEAR_SECONDS)


agent = tercet.Agent(
    model=ScriptedModel(lambda request: Call("park", {}) if request.messages[-1].text == PARK else ANSWER), tools=[park]
)


async def build(directory: Path, calls: int) -> None:
    async def fill(indexes: Iterator[int]) -> None:
        for index in indexes:
            session = await runtime.create_session(f"ses_{index}")
            await session.prompt(PARK, id=f"msg_{index}")
            async with session.subscribe() as stream:
                async for item in stream:
                    if isinstance(item, tercet.Event) and item.data.get("status") == "waiting":
                        break

    async with tercet.open_runtime(directory, [agent]) as runtime:
        shared = iter(range(calls))
        async with trio.open_nursery() as nursery:
            for _ in range(BUILDERS):
                nursery.start_soon(fill, shared)
        report_and_die({})


async def start(directory: Path, calls: int, idle_seconds: float) -> None:
    async with tercet.open_runtime(directory, [agent]) as runtime:
        await take_turn(await runtime.create_session(), 0)
        answered_at, before = time.monotonic(), time.process_time()
        await trio.sleep(idle_seconds)
        figures = {"idle_cpu": (time.process_time() - before) / idle_seconds, "megabytes": peak_megabytes()}
        expect(ask_sqlite(directory / STORE, "SELECT count(*) FROM wait") == calls, "a call is no longer parked")
        report_and_die({"answered_at": answered_at, **figures})


async def fire(directory: Path, calls: int) -> None:
    """The clock is put forward past every timeout, and the time runs until every session has answered."""
    from datetime import datetime, timedelta
    from unittest import mock

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):  # type: ignore[no-untyped-def]
            return datetime.now(tz) + timedelta(seconds=2 * YEAR_SECONDS)

    open_runtime = tercet.open_runtime  # Loads the runtime's modules, whose fixed cost would hide a poor ratio.
    began = time.monotonic()
    with mock.patch("tercet.schema.events.datetime", Later):
        async with open_runtime(directory, [agent]) as runtime:
            outcomes = [await runtime.session(f"ses_{index}").wait(f"msg_{index}") for index in range(calls)]
            seconds = time.monotonic() - began
            expect(all(outcome.text == ANSWER for outcome in outcomes), "a session did not reach its answer")
            woken = ask_sqlite(directory / STORE, "SELECT count(*) FROM event WHERE type = 'tool.woken'")
            expect(woken == calls, f"{calls} timers fired {woken} times")
            report_and_die({"seconds": seconds})


if __name__ == "__main__":
    given = arguments()
    trio.run(partial({"build": build, "start": start, "fire": fire}[given.pop("stage")], **given))
