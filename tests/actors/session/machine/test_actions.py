"""What a drain does next, when it retries, and what it mends: all of it follows from the state."""

import pytest

from support.machine import Machine, judged
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.actions import Action, next_action, refusal_to_mend, retry_seconds
from tercet.schema import events
from tercet.schema.messages import Failure, Message
from tercet.schema.money import Budget, Quote


def action_of(session, proceeds=True):
    return next_action(session.state, proceeds, session.change.step_needs)


def test_a_turn_is_a_step_its_calls_and_another_step():
    session = Machine().start()
    actions = [action_of(session)]
    for write in (
        lambda: session.answer(judged("a")),
        lambda: session.finish("a", plan=False),
        lambda: session.write(None),
        lambda: session.answer("Done."),
    ):
        write()
        actions.append(action_of(session))
    assert actions == [Action.RUN_STEP, Action.RUN_CALLS, Action.START_STEP, Action.RUN_STEP, None]


def test_what_has_started_is_carried_out_before_a_handover_or_a_compaction():
    session = Machine().start()
    session.apply(commands.RequestCompaction(session.state.id))
    assert action_of(session, proceeds=False) == Action.RUN_STEP
    session.answer("Done.")
    assert [action_of(session, proceeds) for proceeds in (True, False)] == [Action.COMPACT, Action.HAND_OVER]


@pytest.mark.parametrize(
    ("tokens", "has_other", "action"),
    [(10, False, Action.RUN_STEP), (999, True, Action.QUOTE_STEP), (999, False, None)],
)
def test_under_a_budget_a_step_starts_only_with_a_quote_that_fits(tokens, has_other, action):
    session = Machine()
    session.apply(commands.Update(session.state.id, events.Updated(budget=Budget(tokens=100))))
    assert (action_of(session.start()), session.promoted) == (Action.QUOTE_STEP, ["go"])
    plan = commands.Plan("agent", None, "model", 5, "msg_1", None, None, has_other, Quote("m", tokens, 50, None))
    session.apply(commands.Execute(session.state.id, "node", session.state.claim.epoch, 99, None, plan, True))
    assert action_of(session) == action


def test_retries_back_off_honour_the_provider_and_end():
    assert [retry_seconds(count, 0, 0) for count in range(5)] == [0.5, 1, 2, 4, None]
    assert (retry_seconds(0, 0, 1), retry_seconds(0, 30, 1)) == (0.625, 30.001)


@pytest.mark.parametrize(
    ("errors", "changes", "is_mended"),
    [
        (["invalid_request"], {}, True),
        (["context_overflow", "server"], {}, True),
        (["server"], {}, False),
        (["invalid_request"], {"retries": 0}, False),
        (["invalid_request", "server"], {"withheld_seq": 11}, False),
    ],
)
def test_a_refusal_is_mended_once_and_only_by_its_own_retry(errors, changes, is_mended):
    state = Machine().state
    vars(state).update({"retries": len(errors)} | changes)
    steps = [
        Message("msg_a", 10 + 2 * number, "assistant", (), error=Failure(error, ""), model="m")
        for number, error in enumerate(errors)
    ]
    assert (bool(refusal_to_mend(state, steps, "m")), refusal_to_mend(state, steps, "other")) == (is_mended, None)
