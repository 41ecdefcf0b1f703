"""The command line of the benchmarks."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import click

from benchmarks import report
from benchmarks.launch import ROOT, BenchmarkError, Launcher, isolate
from benchmarks.results import Results
from benchmarks.rows import ROWS, TINY, Bench, Sizes
from benchmarks.targets import judge

LEAST_ROUNDS = 3


@click.command(epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--rounds", type=click.IntRange(1), default=LEAST_ROUNDS, show_default=True, help="Runs of each row.")
@click.option("--no-peers", is_flag=True, help="Measure Tercet alone, and install nothing.")
@click.option("--tiny", is_flag=True, help="Use sizes that only show that the benchmarks work.")
@click.option("--write", is_flag=True, help="Rewrite docs/performance.md and contributing/targets.md.")
@click.option("--json", "raw", type=click.File("w", lazy=False), help="Also save the figures of every round here.")
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True, path_type=Path),
    help="A directory on the disk to measure.  [default: build/]",
)
def main(
    rows: Sequence[str], rounds: int, no_peers: bool, tiny: bool, write: bool, raw: TextIO | None, scratch: Path | None
) -> None:
    """Measures Tercet beside its peers: every row, or those named. Exits with 1 if a target is missed."""
    if sys.platform != "linux":
        raise BenchmarkError("the benchmarks read /proc: run them on Linux")
    if write and (rows or no_peers or tiny or rounds < LEAST_ROUNDS):
        raise click.UsageError(f"--write needs every row, the peers, full sizes and at least {LEAST_ROUNDS} rounds")
    if write:
        for page in (report.PAGE, report.TARGETS):
            report.split(page)
    names = [name for name in ROWS if name in rows or not rows]
    peers = () if no_peers else tuple(dict.fromkeys(peer for name in names for peer in ROWS[name].peers))
    for peer in peers:
        peer.install()
    isolate()

    # The system's temporary directory is often in memory, where an fsync costs nothing.
    scratch = scratch or ROOT / "build"
    scratch.mkdir(exist_ok=True)
    results = Results(TINY if tiny else Sizes())
    with tempfile.TemporaryDirectory(prefix="bench-", dir=scratch) as directory:
        failed = _measure(Bench(Launcher(Path(directory)), results.sizes, peers), names, rounds, results)
    if raw:
        json.dump(results.rounds, raw, indent=2)
    if results.rounds:
        targets, figures = report.render(results, peers, scratch)
        click.echo(f"{targets}\n\n{figures}")
    if failed:
        raise BenchmarkError(f"could not measure {', '.join(failed)}: the cause is above")
    if write:
        report.write_pages(results, targets, figures)
    sys.exit(not tiny and any(verdict.held is False for verdict in judge(results)))


def _measure(bench: Bench, names: Sequence[str], rounds: int, results: Results) -> list[str]:
    """Fills `results`, and returns the rows that failed. One failure does not cost the other rows their figures."""
    failed: list[str] = []
    for index in range(rounds):
        for name in [name for name in names if name not in failed]:
            click.echo(f"Round {index + 1} of {rounds}: {name}", nl=False, err=True)
            began = time.monotonic()
            try:
                results.rounds.setdefault(name, []).append(ROWS[name].run(bench))
                click.echo(f" ({time.monotonic() - began:.1f} s)", err=True)
            except BenchmarkError as error:
                click.echo(f" failed: {error}", err=True)
                del results.rounds[name]
                failed.append(name)
    return failed


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
