"""Forking a long session, searching among many messages, and what indexing takes from the turn rate."""

import contextlib
import statistics
import time
from functools import partial
from pathlib import Path
from unittest import mock

import trio

import tercet
from benchmarks.probes.agent import agent, time_turns
from benchmarks.workload import ANSWER, Figures, arguments, expect, prompt, report, result_of

SESSION_MESSAGES = 100
RARE_WORDS = 10
SEARCHES = 300
BLOCKS = 8


def turn(number: int) -> list[dict[str, object]]:
    call = {"id": "a", "function": {"name": "perform", "arguments": {"task": prompt(number)}}}
    return [
        {"role": "user", "content": prompt(number)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result_of(prompt(number))},
        {"role": "assistant", "content": ANSWER},
    ]


async def fork(directory: Path, turns: int) -> Figures:
    async with tercet.open_runtime(directory, [agent]) as runtime:
        source = await runtime.create_session(history=[each for number in range(turns) for each in turn(number)])
        times = []
        for _ in range(3):
            began = time.perf_counter()
            made = await source.fork()
            times.append(time.perf_counter() - began)
            expect((await made.get()).seq == 3 * turns + 1, "the fork is not whole")
    return {"seconds": statistics.median(times)}


async def search(directory: Path, messages: int) -> Figures:
    def message(number: int) -> dict[str, str]:
        rare = " quince" * (number % (messages // RARE_WORDS) == 0)
        return {"role": ("user", "assistant")[number % 2], "content": f"Order {number} of {number % 977} pears{rare}"}

    async with tercet.open_runtime(directory, [agent]) as runtime:
        for first in range(0, messages, SESSION_MESSAGES):
            await runtime.create_session(history=[message(first + each) for each in range(SESSION_MESSAGES)])
        times = []
        for _ in range(SEARCHES):
            began = time.perf_counter()
            found = await runtime.search("quince")
            times.append(time.perf_counter() - began)
            expect(len(found) == RARE_WORDS, f"the search found {len(found)}")
    return {"seconds": statistics.median(times), "first_seconds": times[0]}


async def indexing(directory: Path, sessions: int, turns: int) -> Figures:
    """Blocks of turns with no index alternate with blocks that end in a search, which indexes all that they wrote."""
    seconds = {"plain_seconds": 0.0, "indexed_seconds": 0.0}
    async with tercet.open_runtime(directory, [agent]) as runtime:
        for block in range(BLOCKS):
            is_indexed = block % 4 in (1, 2)
            unmarked = mock.patch("tercet.actors.storage.projections.FOLLOWED", frozenset())
            with contextlib.nullcontext() if is_indexed else unmarked:
                handles = [await runtime.create_session() for _ in range(sessions)]
                began = time.perf_counter()
                await time_turns(handles, turns)
                expect(not is_indexed or bool(await runtime.search(ANSWER, limit=1)), "an answer was not found")
                seconds["indexed_seconds" if is_indexed else "plain_seconds"] += time.perf_counter() - began
    return seconds


if __name__ == "__main__":
    given = arguments()
    report(trio.run(partial({"fork": fork, "search": search, "indexing": indexing}[given.pop("stage")], **given)))
