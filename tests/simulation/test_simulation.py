import os
import subprocess
import sys
from pathlib import Path

import pytest

from simulation.run import crash_at_every_commit, simulate
from simulation.world import FAULTS
from support.ledger import kind
from tercet.schema.events import EVENT_TYPES

QUICK_SEEDS = (*range(1, 11), 12, 13, 15, 16, 18, 22, 30, 33, 56, 59, 1177)
"""They only save time: if they stop covering everything, other seeds follow."""
MAX_SEEDS = 3000
SWEPT_SEED = 17


@pytest.mark.parametrize("seed", range(101, 113))
def test_the_guarantees_hold(seed):
    run = simulate(seed)
    assert not run.violations, run.report()


@pytest.mark.slow
def test_the_guarantees_hold_under_every_kind_of_fault():
    unseen = FAULTS.keys() | {tag for tag, _ in EVENT_TYPES if not tag.startswith("probe.")}
    for count, seed in enumerate(dict.fromkeys([*QUICK_SEEDS, *range(1, MAX_SEEDS + 1)]), 1):
        run = simulate(seed)
        assert not run.violations, run.report()
        unseen -= {*run.struck, *(kind(event) for log in run.logs for event in log.events)}
        if not unseen and count >= len(QUICK_SEEDS):
            return
    pytest.fail(f"no run had {unseen}")


@pytest.mark.slow
def test_the_guarantees_hold_with_a_crash_before_and_after_every_commit():
    recovered = 0
    for run in crash_at_every_commit(SWEPT_SEED):
        assert not run.violations, run.report()
        assert run.ledger.crashes == 1
        recovered += any(log.of("step.recovered") for log in run.logs)
    assert recovered


@pytest.mark.parametrize("seed", [2, 3])
def test_a_seed_repeats_its_run(seed):
    assert simulate(seed).trace == simulate(seed).trace


def test_a_seed_repeats_its_run_in_another_process():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "PYTHONHASHSEED": "17"}
    command = [sys.executable, "-m", "simulation", "--first", "5", "--runs", "2", "--trace"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("\n".join(line for seed in (5, 6) for line in simulate(seed).trace))
