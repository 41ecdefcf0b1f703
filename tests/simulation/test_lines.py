"""The simulator finds each of these bugs in the models' lines."""

import pytest

from simulation.cluster.run import simulate_cluster
from simulation.cluster.world import ClusterWorld
from simulation.pace import is_limited
from simulation.run import simulate
from tercet.actors.session import step_failures
from tercet.actors.session.slots import Line, Lines
from tercet.supervision.cluster.lines import SharedLines

SEEDS = [seed for seed in range(1, 3000) if is_limited(seed)]


def a_refusal_closes_nothing(patch):
    patch.setattr(Line, "refused", lambda *_: None)


def a_limit_is_ignored(patch):
    patch.setattr(Lines, "share_of", lambda *_: 1000)


def a_refusal_is_not_waited_out(patch):
    patch.setattr(step_failures, "PATIENCE_SECONDS", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (a_refusal_closes_nothing, "a_closed_line_sends_nothing"),
        (a_limit_is_ignored, "lines_keep_their_limits"),
        (a_refusal_is_not_waited_out, "a_rate_limit_fails_nothing"),
    ],
)
def test_a_planted_bug_is_found_by_its_check(plant, check, monkeypatch):
    plant(monkeypatch)
    assert any(violation.check == check for seed in SEEDS for violation in simulate(seed).violations)


@pytest.mark.slow
def test_a_node_that_keeps_a_refusal_to_itself_is_found(monkeypatch):
    """Most faults may delay the news, and so excuse a node that has not heard."""

    def is_found(seed):
        return "a_line_closes_on_every_node" in {violation.check for violation in simulate_cluster(seed, 2).violations}

    monkeypatch.setattr(ClusterWorld, "chances", {"notification is lost": 0.3})
    with monkeypatch.context() as patch:
        patch.setattr(SharedLines, "_tell_others", lambda *_: None)
        seed = next(filter(is_found, SEEDS))
    assert not (run := simulate_cluster(seed, 2)).violations, run.report()
