"""Turns a second on one and two nodes that share PostgreSQL, and what each turn costs the nodes and the server.

    python -m benchmarks.cluster [--write]

It starts a private PostgreSQL with fsync on. Each node is a process with an embedded runtime and its own callers.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

import tercet
from benchmarks import workload
from tercet.testing import Call, ScriptedModel

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "benchmarks" / "README.md"
MARKERS = ("<!-- cluster benchmark -->", "<!-- /cluster benchmark -->")
SHAPES = ((1, 1), (1, 100), (2, 100))
"""Nodes, and sessions at work on each."""
TURNS_A_SESSION = 20
WARM_UP_SECONDS = 2
ESTIMATED_NODES = 100


@frozen
class Meter:
    """Running totals, or what they grew by."""

    seconds: float
    turns: float
    node_cpu: float
    server_cpu: float
    statements: float
    commits: float
    wal_bytes: float

    def since(self, start: "Meter") -> "Meter":
        return Meter(*(getattr(self, name) - getattr(start, name) for name in Meter.__annotations__))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=15, help="how long each row is measured (default: 15)")
    parser.add_argument("--write", action="store_true", help="put the tables in benchmarks/README.md")
    parser.add_argument("--node", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.node:
        trio.run(run_node, *options.node)
        return
    sys.path.insert(0, str(ROOT / "tests"))
    from support.postgres import Postgres, find_binaries

    if not find_binaries():
        sys.exit("PostgreSQL is not installed: this benchmark starts a server of its own")
    load = os.getloadavg()[0]
    with Postgres(fsync=True) as postgres:
        postgres.execute("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
        postgres.restart()
        postgres.execute("CREATE EXTENSION pg_stat_statements")
        [(version,)] = postgres.execute("SHOW server_version")
        idle = measure(postgres, 1, 0, options.seconds / 2)
        rows = {shape: measure(postgres, *shape, options.seconds) for shape in SHAPES}
    setting = (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({platform.machine()}) that the nodes and the server share, "
        f"with Python {platform.python_version()}\nand PostgreSQL {version.split()[0]}. "
        f"The load average before the run was {load:.1f}."
    )
    text = f"{table(rows)}\n\n{setting}\n\n{estimate(rows[SHAPES[-1]], idle)}"
    print(text)
    if options.write:
        page, count = re.subn("(?s)" + ".*".join(MARKERS), lambda _: f"\n{text}\n".join(MARKERS), PAGE.read_text())
        workload.expect(count == 1, f"{PAGE} has lost its markers")
        PAGE.write_text(page)


def measure(postgres: Any, count: int, sessions: int, seconds: float) -> Meter:
    url = postgres.create_database()
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(start_node(url, sessions)) for _ in range(count)]
        read_meter(postgres, nodes)
        time.sleep(WARM_UP_SECONDS)
        start = read_meter(postgres, nodes)
        time.sleep(seconds)
        end = read_meter(postgres, nodes)
        counts = "count(*) FILTER (WHERE ending = 1), count(*) FILTER (WHERE type = 'step.recovered')"
        [(answers, recoveries)] = postgres.execute(f"SELECT {counts} FROM event", url)
    workload.expect(not recoveries, f"{recoveries} steps were cut off and recovered")
    workload.expect(answers >= end.turns, f"{end.turns} turns were counted, and {answers} stored")
    postgres.drop_database(url)
    return end.since(start)


@contextlib.contextmanager
def start_node(url: str, sessions: int) -> Iterator["subprocess.Popen[str]"]:
    with tempfile.TemporaryDirectory(prefix="tercet-node-") as data:
        command = [sys.executable, "-m", "benchmarks.cluster", "--node", data, url, str(sessions)]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
            try:
                yield node
            finally:
                node.kill()


def read_meter(postgres: Any, nodes: list[Any]) -> Meter:
    for node in nodes:
        print(file=node.stdin, flush=True)
    lines = [node.stdout.readline() for node in nodes]
    workload.expect(all(lines), "a node has failed")
    turns, node_cpu = map(sum, zip(*map(json.loads, lines), strict=True))
    [(statements, commits, wal_bytes, folder)] = postgres.execute(
        "SELECT sum(calls), sum(calls) FILTER (WHERE query = 'COMMIT'), pg_current_wal_lsn() - '0/0', "
        "current_setting('data_directory') FROM pg_stat_statements"
    )
    server_cpu = cpu_of_family(Path(folder, "postmaster.pid").read_text().split()[0])
    return Meter(time.monotonic(), turns, node_cpu, server_cpu, int(statements), int(commits), int(wal_bytes))


def cpu_of_family(pid: str) -> float:
    """The seconds that a process and its children have used, those that have ended included."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if pid in (path.parent.name, fields[1]):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def table(rows: dict[tuple[int, int], Meter]) -> str:
    lines = [
        "| Nodes | Sessions at work | Turns a second | Cores used: nodes | Cores used: PostgreSQL "
        "| CPU a turn: nodes | CPU a turn: PostgreSQL | Statements a turn | Commits a turn | WAL a turn |",
        "|---:" * 10 + "|",
    ]
    for (nodes, sessions), used in rows.items():
        turns = used.turns
        lines.append(
            f"| {nodes} | {nodes * sessions} | {turns / used.seconds:,.0f} | {used.node_cpu / used.seconds:.2f} "
            f"| {used.server_cpu / used.seconds:.2f} | {1000 * used.node_cpu / turns:.2f} ms "
            f"| {1000 * used.server_cpu / turns:.2f} ms | {used.statements / turns:.1f} | {used.commits / turns:.2f} "
            f"| {used.wal_bytes / turns / 1000:.1f} kB |"
        )
    return "\n".join(lines)


def estimate(busy: Meter, idle: Meter) -> str:
    node_ms, server_ms = round(1000 * busy.node_cpu / busy.turns, 2), round(1000 * busy.server_cpu / busy.turns, 2)
    wal_kb, idle_cores = round(busy.wal_bytes / busy.turns / 1000, 1), round(idle.server_cpu / idle.seconds, 4)
    commits, nodes = round(busy.commits / busy.turns, 2), ESTIMATED_NODES
    each = round(500 / node_ms)
    total = nodes * each
    idle_statements = round(idle.statements / idle.seconds)
    return f"""**An estimate for {nodes} nodes, not a measurement.** It scales the last row to half a core a node:

| | Arithmetic | Estimate |
|---|---|---:|
| Turns a second, one node | 500 ms / {node_ms} ms | {each:,} |
| Turns a second, all nodes | {nodes} x {each:,} | {total:,} |
| PostgreSQL cores for turns | {total:,} x {server_ms} ms | {total * server_ms / 1000:.1f} |
| PostgreSQL cores for polling | {nodes} x {idle_cores} (an idle node's {idle_statements} statements a second) \
| {nodes * idle_cores:.1f} |
| WAL | {total:,} x {wal_kb} kB | {total * wal_kb / 1000:,.0f} MB/s |
| Commits a second | {total:,} x {commits} | {total * commits:,.0f} |
| Notifications delivered a second | {total * commits:,.0f} x {nodes} | {total * commits * nodes:,.0f} |"""


@tercet.tool
async def work(task: str) -> str:
    """Does a task."""
    return workload.result_of(task)


def answer(request: tercet.ModelRequest) -> str | Call:
    last = request.messages[-1]
    return Call("work", {"task": last.text}) if last.role == "user" else workload.ANSWER


async def run_node(data: str, url: str, sessions: str) -> None:
    """Answers each line of its input with the turns that it has finished and the CPU that it has used."""
    turns = 0

    async def converse(runtime: tercet.Runtime) -> None:
        nonlocal turns
        for number in itertools.count():
            if number % TURNS_A_SESSION == 0:
                session = await runtime.create_session()
            outcome = await session.wait((await session.prompt(workload.prompt(number))).id)
            workload.expect(outcome.text == workload.ANSWER, f"a turn ended as {outcome}")
            turns += 1

    agent = tercet.Agent(model=ScriptedModel(answer), tools=[work])
    async with tercet.open_runtime(data, [agent], database=url) as runtime, trio.open_nursery() as nursery:
        for _ in range(int(sessions)):
            nursery.start_soon(converse, runtime)
        async for _ in trio.lowlevel.FdStream(os.dup(sys.stdin.fileno())):
            print(json.dumps([turns, time.process_time()]), flush=True)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    main()
