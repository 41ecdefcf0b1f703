"""Runs many seeds: `make simulate`."""

import argparse
import gc
import sys
import time
from collections import Counter

from simulation.cluster.run import simulate_cluster
from simulation.run import crash_at_every_commit, simulate
from simulation.world import CrashPoint

MAX_FAILURES = 10
SWEPT_ONE_IN = 1000


def main():
    parser = argparse.ArgumentParser(prog="simulation")
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--runs", type=int, default=10_000, help="how many seeds")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--crash", type=_crash_point, help="the only fault, such as before:12 or after:12")
    kind.add_argument("--nodes", type=int, choices=(2, 3), help="run this many nodes on one database")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()

    # A run leaves many cycles, and nearly all of them live until it ends.
    gc.freeze()
    gc.set_threshold(100_000)
    started, totals, struck = time.monotonic(), Counter(), Counter()
    for run in _runs(options):
        if options.trace:
            print(*run.trace, sep="\n")
        if run.violations:
            print(run.report(), flush=True)
        struck += run.struck
        totals["runs with one placed crash" if run.crash_point else "runs with random faults"] += 1
        totals.update(run.tallies)
        totals["commits"] += run.commits
        totals["acknowledged prompts"] += len({receipt.id for receipt in run.ledger.receipts})
        totals["tool runs"] += len(run.ledger.effects)
        totals["requests billed under a budget"] += len(run.ledger.bills)
        errors = [event.data.get("error", {}).get("type") for log in run.logs for event in log.of("status")]
        totals["stops at a budget"] += errors.count("budget_exhausted")
        totals["failed runs"] += bool(run.violations)
        if totals["failed runs"] == MAX_FAILURES:
            break
    for name, count in [*struck.most_common(), *totals.items()]:
        print(f"{count:12,}  {name}")
    print(f"{time.monotonic() - started:12,.0f}  seconds")
    return bool(totals["failed runs"])


def _runs(options):
    for seed in range(options.first, options.first + options.runs):
        if options.nodes:
            yield simulate_cluster(seed, options.nodes)
            continue
        yield simulate(seed, options.crash)
        if seed % SWEPT_ONE_IN == 0 and options.runs > 1:
            yield from crash_at_every_commit(seed)


def _crash_point(text):
    side, _, commit = text.partition(":")
    if side not in ("before", "after") or not commit.isdigit():
        raise argparse.ArgumentTypeError("give before:N or after:N")
    return CrashPoint(int(commit), side)


if __name__ == "__main__":
    sys.exit(main())
