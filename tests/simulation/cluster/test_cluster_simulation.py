import math
import os
import subprocess
import sys

import pytest
import trio

from simulation import world
from simulation.cluster import planted_bugs
from simulation.cluster import run as cluster_run
from simulation.cluster.freezer import frozen
from simulation.cluster.run import simulate_cluster
from simulation.cluster.world import FAULTS, ClusterWorld, running_on

QUICK_SEEDS = (8, 25, 16, 9, 13, 5, 14)
"""They only save time: if they stop covering everything, other seeds follow."""
MAX_SEEDS = 1000
OUTCOMES = {"takeovers", "lapsed leases", "stale writes and claims refused", "due rows delivered"}


def test_the_guarantees_hold_under_the_faults_of_a_cluster():
    unseen = (FAULTS.keys() - world.FAULTS.keys()) | {"handover", "commit succeeds without saying so"} | OUTCOMES
    for count, seed in enumerate(dict.fromkeys([*QUICK_SEEDS, *range(1, MAX_SEEDS + 1)]), 1):
        run = simulate_cluster(seed, 2 + seed % 2)
        assert not run.violations, run.report()
        unseen -= {*run.struck, *run.tallies}
        if not unseen and count >= len(QUICK_SEEDS):
            return
    pytest.fail(f"no run had {unseen}")


def test_a_lease_that_is_still_lapsed_when_the_run_ends_is_counted(monkeypatch):
    async def end_with_one_node_cut_off(world, clients, server):
        await settle(world, clients, server)
        assert world.tallies["lapsed leases"] == 0
        cut_off = world.nodes[1]
        cut_off._database.out_until, cut_off.runtime = math.inf, None
        await trio.sleep(world.lease_seconds)

    settle = cluster_run._settle
    monkeypatch.setattr(cluster_run, "_settle", end_with_one_node_cut_off)
    monkeypatch.setattr(ClusterWorld, "chances", {})
    monkeypatch.setattr(ClusterWorld, "timed_faults", {})
    run = simulate_cluster(1, 2)
    assert not run.violations, run.report()
    assert run.tallies["lapsed leases"] == run.ledger.crashes == 1


def test_a_seed_repeats_its_run_here_and_in_another_process():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "17"}
    command = [sys.executable, "-m", "simulation", "--nodes", "3", "--first", "9", "--runs", "1", "--trace"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    trace = simulate_cluster(9, 3).trace
    assert simulate_cluster(9, 3).trace == trace
    assert printed.startswith("\n".join(trace))


@pytest.mark.parametrize(
    ("plant", "check", "fault", "first_seed"),
    [
        (planted_bugs.no_epoch_fences_a_write, "no_stale_write_commits", "stale write", 13),
        (planted_bugs.a_takeover_settles_nothing, "only_the_starter_records", None, 5),
        (planted_bugs.a_takeover_ignores_a_live_lease, "live_leases_hold", None, 3),
        (planted_bugs.no_polling_backs_the_hints, "subscribers_see_the_log", "notification is lost", 43),
        (planted_bugs.due_rows_are_read_before_they_are_locked, "each_due_row_is_delivered_once", None, 5),
        (planted_bugs.rows_are_not_locked, "rows_are_locked_first", None, 1),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_found_by_its_check(plant, check, fault, first_seed, monkeypatch):
    """`first_seed` and the `fault` that the bug needs only shorten the search."""
    plant(monkeypatch)
    for seed in dict.fromkeys([first_seed, *range(1, MAX_SEEDS + 1)]):
        if fault in (None, *ClusterWorld(seed, 2).faults):
            run = simulate_cluster(seed, 2)
            if check in {violation.check for violation in run.violations}:
                assert f'make simulate FIRST={seed} RUNS=1 ARGS="--trace --nodes 2"' in run.report()
                return
    pytest.fail(f"{check} found nothing in {MAX_SEEDS} seeds")


async def test_a_paused_node_does_nothing_while_the_others_go_on(autojump_clock):
    ticks = {"paused": [], "other": []}

    async def tick(node):
        running_on.set(node)
        for _ in range(3):
            await trio.sleep(1)
            ticks[node].append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for node in ticks:
            nursery.start_soon(tick, node)
        await trio.sleep(1.5)
        with frozen("paused"):
            await trio.sleep(5)
    assert ticks == {"paused": [1, 6.5, 7.5], "other": [1, 2, 3]}
