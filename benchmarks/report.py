"""The results as Markdown, which also reads well in a terminal."""

import os
import platform
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.environments import Peer
from benchmarks.launch import ROOT, BenchmarkError, is_isolated
from benchmarks.results import TITLES, Results, duration, megabytes, number
from benchmarks.targets import judge

PAGE = ROOT / "docs" / "performance.md"
TARGETS = ROOT / "contributing" / "targets.md"
CHART = PAGE.with_suffix(".svg")
BEGIN, END = "<!-- figures: `make bench ARGS=--write` rewrites this part -->", "<!-- end of figures -->"
_OUTCOMES = {True: "held", False: "**missed**", None: "not judged"}


def render(results: Results, peers: Sequence[Peer], scratch: Path) -> tuple[str, str]:
    """The table of targets, and the figures."""
    lines = [(each.measure, each.result, each.target, _OUTCOMES[each.held]) for each in judge(results)]
    figures = [*_sections(results), "### Conditions", _conditions(results, peers, scratch)]
    return _table(("Measure", "Result", "Target", "Outcome"), lines), "\n\n".join(figures)


def split(page: Path) -> tuple[str, str]:
    """What comes before and after the generated part."""
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchmarkError(f"{page} has lost a marker: restore the lines {BEGIN} and {END}")
    return before, after


def write_pages(results: Results, targets: str, figures: str) -> None:
    CHART.write_text(draw(results), encoding="utf-8")
    chart = f"![Users on a core, and turns a second, for Tercet and its peers]({CHART.name})"
    for page, text in ((TARGETS, targets), (PAGE, f"{chart}\n\n{figures}")):
        before, after = split(page)
        page.write_text(f"{before}{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")


def _sections(results: Results) -> Iterator[str]:
    if "capacity" in results.rounds:
        yield from ("### Users on a core", _capacity(results))
    for row in ("single", "many"):
        if row in results.rounds:
            yield from (f"### {results.shape(row)}", _race(results, row), _cost(results, row))
    if "actors" in results.rounds:
        lines = [
            (TITLES[name], *(duration(results.median("actors", name, f"{verb}_seconds")) for verb in ("tell", "ask")))
            for name in results.subjects("actors")
        ]
        yield from ("### Bare messages", _table(("System", "Tell", "Ask and reply"), lines))


def _capacity(results: Results) -> str:
    lines = []
    for name in results.subjects("capacity"):
        users, figure = results.samples("capacity", name, "users"), partial(results.median, "capacity", name)
        carried = f"{figure('users'):.0f} ({min(users):.0f} to {max(users):.0f})"
        lines.append((TITLES[name], carried, duration(figure("cpu_seconds")), megabytes(figure("megabytes"))))
    return _table(("System", "Users (range)", "CPU a token, with its share of the turn", "Peak memory"), lines)


def _race(results: Results, row: str) -> str:
    columns = {"cpu_seconds": duration, "bytes": number, "launch_seconds": duration, "megabytes": megabytes}
    lines = []
    for name in results.subjects(row):
        if name != "floor":
            rates = results.samples(row, name, "rate")
            rate = f"{number(results.median(row, name, 'rate'))} ({number(min(rates))} to {number(max(rates))})"
            lines.append((TITLES[name], rate, *(write(results.median(row, name, x)) for x, write in columns.items())))
    return _table(("System", "Turns/s (range)", "CPU a turn", "Bytes a turn", "First answer", "Peak memory"), lines)


def _cost(results: Results, row: str) -> str:
    rate, floor = (results.median(row, name, "rate") for name in ("tercet", "floor"))
    return (
        f"Tercet makes {number(results.median(row, 'tercet', 'commits'))} commits a turn, each with an fsync. "
        f"The floor is {number(floor)} turns/s:\n"
        f"bare commits account for {duration(1 / floor)} of the {duration(1 / rate)} that a turn takes."
    )


def _conditions(results: Results, peers: Sequence[Peer], scratch: Path) -> str:
    rounds = len(next(iter(results.rounds.values())))
    network = "only loopback reachable" if is_isolated() else "the network not cut off"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    ours = [f"{name} {version(name)}" for name in ("tercet", "trio", "lmdb", "sqlite-anyio")]
    facts = [
        f"Medians of {rounds} round{'s' * (rounds > 1)} on {datetime.now(UTC):%Y-%m-%d}, with {network}.",
        f"{_processor()}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB of memory, "
        f"{_filesystem(scratch)}, Linux {platform.release().partition('-')[0]}.",
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {', '.join(ours)}.",
    ]
    if peers:
        facts.append(f"Peers: {', '.join(dict.fromkeys(each for peer in peers for each in peer.versions()))}.")
    return "\n".join(f"- {fact}" for fact in facts)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} (virtual)" if any(" hypervisor" in line for line in lines) else name


def _filesystem(directory: Path) -> str:
    mounts = {fields[1]: fields[2] for fields in map(str.split, Path("/proc/mounts").read_text().splitlines())}
    return mounts[max((point for point in mounts if directory.is_relative_to(point)), key=len)]


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, rule, *lines))
