"""A quiet user's turns through `tercet serve`: alone, and while another user does everything as fast as it can."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from statistics import median, quantiles

import trio

import tercet
from benchmarks.probes.agent import take_turn
from benchmarks.probes.processes import Server, tercet_serve
from benchmarks.workload import Figures, arguments, expect, peak_megabytes, report

PAUSE_SECONDS = 0.1
LONG_PROMPT = "needle " + "hay " * 250_000
TOOLS = [
    {"name": "t", "parameters": {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(300)}}}
]


def measure(directory: Path, sessions: int, turns: int) -> Figures:
    with tercet_serve(directory, "--app", "benchmarks.probes.agent:agent") as server:
        quiet, noisy = (trio.run(_token_for, server, user) for user in ("quiet", "noisy"))
        alone = trio.run(_time_turns, server.url, quiet, turns)
        # Its own process, so that the quiet user's client is not what waits.
        processes = multiprocessing.get_context("spawn")
        done = processes.Value("i", 0)
        noise = processes.Process(target=trio.run, args=(_make_noise, server.url, noisy, sessions, done))
        noise.start()
        try:
            while done.value < sessions and noise.is_alive():
                time.sleep(0.05)
            before, began = done.value, time.monotonic()
            beside = trio.run(_time_turns, server.url, quiet, turns)
            expect(noise.is_alive(), "the noisy user gave up")
            rate = (done.value - before) / (time.monotonic() - began)
        finally:
            noise.kill()
            noise.join()
        figures = {"noisy_rate": rate, "megabytes": peak_megabytes(server.pid)}
    for name, delays in (("alone", alone), ("beside", beside)):
        figures |= {
            f"{name}_p50_seconds": median(delays),
            f"{name}_seconds": quantiles(delays, n=100, method="inclusive")[98],
        }
    return figures


async def _token_for(server: Server, user: str) -> str:
    async with tercet.connect(server.url, token=server.token) as client:
        return await client.create_token(user)


async def _time_turns(url: str, token: str, turns: int) -> list[float]:
    async with tercet.connect(url, token=token) as client:
        session, delays = await client.create_session(), []
        for number in range(turns + 1):
            began = time.monotonic()
            await take_turn(session, number)
            delays.append(time.monotonic() - began)
            await trio.sleep(PAUSE_SECONDS)
    return delays[1:]


async def _make_noise(url: str, token: str, sessions: int, done: "Synchronized[int]") -> None:
    async def repeat(act: Callable[[], Awaitable[object]]) -> None:
        while True:
            with contextlib.suppress(tercet.LimitExceeded, tercet.Conflict):
                await act()
            done.value += 1

    async with tercet.connect(url, token=token) as client, trio.open_nursery() as nursery:
        numbers, long = itertools.count(), await client.create_session()
        await long.wait((await long.prompt(LONG_PROMPT)).id)

        async def store_and_delete() -> None:
            session = await client.create_session()
            await session.prompt(LONG_PROMPT, resume=False)
            await session.delete()

        async def fork_and_delete() -> None:
            await (await long.fork()).delete()

        async def set_timer() -> None:
            await (await client.create_session()).prompt("later", at=datetime.now(UTC) + timedelta(seconds=1))

        async def declare_tools() -> None:
            await (await client.create_session()).prompt("now", tools=TOOLS)

        async def follow() -> None:
            async with long.subscribe() as updates:
                for _ in range(4):
                    await anext(updates)

        async def search() -> None:
            await client.search("needle")

        for act in (store_and_delete, fork_and_delete, set_timer, declare_tools, follow, search, long.messages):
            for _ in range(max(sessions // 50, 1)):
                nursery.start_soon(repeat, act)
        for _ in range(sessions):
            session = await client.create_session()
            nursery.start_soon(repeat, lambda session=session: take_turn(session, next(numbers)))


if __name__ == "__main__":
    report(measure(**arguments()))
