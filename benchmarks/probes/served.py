"""The CPU time of `tercet serve` for a turn with a streaming provider, and a subscriber in this process."""

import time
from pathlib import Path

import trio

import tercet
from benchmarks.probes.agent import perform, take_turn
from benchmarks.probes.answering import answering
from benchmarks.probes.processes import Server, tercet_serve
from benchmarks.workload import ANSWER, Figures, arguments, earlier_turns, expect, report

agent = tercet.Agent(model="openai/paced", tools=[perform])


def measure(directory: Path, history: int, turns: int) -> Figures:
    options = ("--app", "benchmarks.probes.served:agent", "--context-window", "10000000")
    with answering(history) as url, tercet_serve(directory, *options, "--base-url", url) as server:
        return trio.run(_drive, server, history, turns)


async def _drive(server: Server, history: int, turns: int) -> Figures:
    async with tercet.connect(server.url, token=server.token) as client:
        session = await client.create_session(history=earlier_turns(history))
        await take_turn(session, 0)
        async with session.subscribe(after=(await session.get()).seq) as updates:
            before, own_before = _cpu_seconds(server.pid), time.process_time()
            for number in range(1, turns + 1):
                await session.prompt(f"Do task {number}")
                text = ""
                async for update in updates:
                    if isinstance(update, tercet.Delta):
                        text += update.text
                    elif update.data.get("status") in ("idle", "failed"):
                        break
                expect(text == ANSWER, f"a turn streamed {text!r}")
            used, own = _cpu_seconds(server.pid) - before, time.process_time() - own_before
    return {"cpu_seconds": used / turns, "client_seconds": own / turns}


def _cpu_seconds(pid: int) -> float:
    """Linux numbers a process's CPU clock so. `/proc` counts in hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2)


if __name__ == "__main__":
    report(measure(**arguments()))
