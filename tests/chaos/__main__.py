"""Many faults in a cluster of three: `make chaos`."""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import trio

from chaos.run import LEASE_SECONDS, run_chaos
from support.postgres import find_binaries


def main():
    parser = argparse.ArgumentParser(prog="cluster")
    parser.add_argument("--faults", type=int, default=100)
    faults = parser.parse_args().faults
    if not find_binaries():
        return "PostgreSQL is not installed: the chaos test starts a server of its own"
    folder = Path(tempfile.mkdtemp(prefix="tercet-chaos-"))
    print(f"The ledger and the nodes' logs are in {folder}. They are kept if a check fails.", flush=True)
    result = trio.run(run_chaos, folder, faults)
    for violation in result.violations:
        print(violation)
    for name, count in [*result.counts.items(), ("violations", len(result.violations))]:
        print(f"{count:12,}  {name}")
    for name, seconds in (("takeovers", result.takeovers), ("staggered takeovers", result.staggered_takeovers)):
        if seconds:
            times = f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
            print(f"{len(seconds):12,}  {name}: {times}, with a lease of {LEASE_SECONDS} s")
    if not result.violations:
        shutil.rmtree(folder)
    return bool(result.violations)


if __name__ == "__main__":
    sys.exit(main())
