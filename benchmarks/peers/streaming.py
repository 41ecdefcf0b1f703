"""Measures a peer's CPU time for a turn with the streaming provider. Its deltas stay in its own process."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.probes.answering import answering
from benchmarks.workload import ANSWER, Figures, arguments, earlier_turns, expect, prompt, report

Turn: TypeAlias = Callable[[str], AsyncIterator[str]]
Opener: TypeAlias = Callable[[Path, str, list[dict[str, Any]]], AbstractAsyncContextManager[Turn]]
"""Takes a database's path, the provider's URL and the history."""


def main(open_peer: Opener) -> None:
    report(asyncio.run(_measure(open_peer, **arguments())))


async def _measure(open_peer: Opener, directory: Path, history: int, turns: int) -> Figures:
    with answering(history) as url:
        async with open_peer(directory / "peer.sqlite3", url, earlier_turns(history)) as turn:
            times = []
            for number in range(turns + 1):
                text = "".join([delta async for delta in turn(prompt(number))])
                expect(text == ANSWER, f"a turn streamed {text!r}")
                times.append(time.process_time())
    return {"cpu_seconds": (times[-1] - times[0]) / turns}
