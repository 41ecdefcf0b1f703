"""The checks of calls, maps and background calls can fail: each has to find a bug that is planted for it."""

import pytest
from attrs import evolve

from simulation.run import simulate
from tercet.actors.session.machine import children, direct, rules, sends

SEEDS = range(4, 800, 4)
"""Those whose runs have plans."""


def a_failed_call_is_left_to_the_model(patch):
    patch.setattr(direct, "fail", lambda change: None)


def a_window_does_not_slide(patch):
    def reported(change, report):
        children.reported(change, evolve(report, next_child=None))

    patch.setitem(rules.DELIVERIES, sends.ChildReport, reported)


def an_unknown_call_is_retried(patch):
    fail = direct.fail

    def fail_as_if_idempotent(change):
        change.settled = change.settled and evolve(change.settled, idempotent=True)
        fail(change)

    patch.setattr(direct, "fail", fail_as_if_idempotent)


def no_background_call_is_like_another(patch):
    patch.setattr(children, "sameness", lambda state, call: call.id)


@pytest.mark.parametrize(
    ("plant", "check", "first_to_try"),
    [
        (a_failed_call_is_left_to_the_model, "a_call_asks_no_model", 60),
        (a_window_does_not_slide, "a_map_keeps_its_window", 40),
        (an_unknown_call_is_retried, "retries_are_bounded_and_safe", 252),
        (no_background_call_is_like_another, "a_background_call_runs_once_and_is_told", 72),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_found_by_its_check(plant, check, first_to_try, monkeypatch):
    plant(monkeypatch)
    found = (violation.check for seed in (first_to_try, *SEEDS) for violation in simulate(seed).violations)
    assert check in found
