import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.run import crash_at_every_commit, simulate
from simulation.world import FAULTS
from support.ledger import kind
from tercet.schema.events import EVENT_TYPES

QUICK_SEEDS = (*range(1, 21), 60, 83, 104, 116, 134, 154)
SWEPT_SEED = 17


def test_the_guarantees_hold_under_every_kind_of_fault():
    struck, events = Counter(), set()
    for seed in QUICK_SEEDS:
        run = simulate(seed)
        assert not run.violations, run.report()
        struck += run.struck
        events.update(kind(event) for log in run.logs for event in log.events)
    assert struck.keys() == FAULTS.keys()
    assert events == {tag for tag, _ in EVENT_TYPES if not tag.startswith("probe.")}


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
