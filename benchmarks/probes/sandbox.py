"""A command that does nothing, in a warm sandbox and outside one."""

import statistics
import time
from functools import partial
from pathlib import Path

import trio

import tercet
from benchmarks.workload import Figures, arguments, expect, report
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Access, Command, Workspace


async def measure(directory: Path, commands: int) -> Figures:
    directory.mkdir(exist_ok=True)  # noqa: ASYNC240
    outside = LocalWorkspace(str(directory))
    inside = outside.under(Access(sandbox=tercet.Sandbox()))
    cold_seconds = await _seconds(inside)
    pairs = [(await _seconds(inside), await _seconds(outside)) for _ in range(commands)]
    outside.close()
    warm, plain = map(statistics.median, zip(*pairs, strict=True))
    return {"cold_seconds": cold_seconds, "inside_seconds": warm, "outside_seconds": plain}


async def _seconds(workspace: Workspace) -> float:
    began = time.monotonic()
    expect((await workspace.run(Command("echo ran", 20))).output == "ran\n", "the command did not run")
    return time.monotonic() - began


if __name__ == "__main__":
    report(trio.run(partial(measure, **arguments())))
