"""The recovery table, row by row. A crash is a drain that writes no more, and recovery is the next one's claim."""

import pytest

from support.machine import Machine, judged
from tercet.actors.session.machine.commands import Stale
from tercet.actors.session.machine.fold import Change
from tercet.schema import events

CONTINUED = "step.recovered prompt.admitted prompt.promoted step.started"


def test_an_input_that_asks_for_execution_just_runs():
    session = Machine()
    session.prompt("go")
    assert session.claim() == "prompt.promoted step.started"


def test_a_continuation_whose_step_never_started_just_runs():
    session = Machine().start(judged("a"))
    session.finish("a", plan=False)
    assert session.claim() == "step.started"


def test_a_call_that_was_recorded_and_not_started_just_runs():
    assert Machine().start(judged("a"), proceed=False).claim() == "tool.started"


def test_a_call_that_was_approved_and_not_started_just_runs():
    session = Machine().start(judged("a", "ask"))
    session.reply("a", "once")
    assert session.claim() == "tool.started"


def test_a_held_input_starts_nothing():
    session = Machine()
    session.prompt("later", held=True)
    assert (session.claim(), session.state.status, session.state.claim.owner) == ("", "idle", None)


def test_a_call_that_waits_for_approval_keeps_waiting_and_holds_no_claim():
    session = Machine().start(judged("a", "ask"))
    assert (session.claim(), session.state.status, session.state.claim.owner) == ("", "waiting", None)
    assert session.state.calls[0].wait.name == "per_a"


def test_a_step_that_did_not_end_is_unknown_and_gets_a_continue():
    session = Machine().start()
    assert session.claim() == f"step.interrupted {CONTINUED}"
    cut = session.last(events.StepInterrupted)
    assert (cut.error.type, cut.error.message) == ("unknown", "Provider Step outcome unknown after server restart")
    assert [(part.id, part.text) for part in cut.parts] == [("recovery:execution", cut.error.message)]
    assert session.last(events.PromptAdmitted).synthetic


def test_a_started_call_fails_as_unknown_and_is_not_run_again():
    session = Machine().start(judged("a"))
    assert session.claim() == f"tool.failed {CONTINUED}"
    failed = session.last(events.ToolFailed)
    assert (failed.error, failed.unknown) == ("Tool execution interrupted", True)


def test_an_idempotent_call_runs_again_under_its_key_with_no_continue():
    session = Machine().start(judged("a", idempotent=True))
    assert session.claim("a") == "tool.retried"
    assert [(call.status, call.idempotency_key) for call in session.state.calls] == [("running", "call_a")]


@pytest.mark.parametrize(("then", "now"), [(True, ()), (False, ("a",))])
def test_a_call_runs_again_only_if_its_tool_was_and_is_idempotent(then, now):
    assert Machine().start(judged("a", idempotent=then)).claim(*now) == f"tool.failed {CONTINUED}"


def test_work_behind_a_newer_step_is_superseded():
    change = Change(Machine().start(judged("a"), judged("b", "ask")).state, "")
    change.emit(events.StepStarted("msg_newer", "model", 1))
    assert (change.state.calls, change.extras.replied) == ((), [("per_b", "withdrawn")])


def test_several_unknown_calls_get_one_continue():
    assert Machine().start(judged("a"), judged("b")).claim() == f"tool.failed tool.failed {CONTINUED}"


def test_a_step_that_is_abandoned_twice_gets_one_continue():
    session = Machine().start(judged("a"), judged("b", "ask"))
    session.claim()
    session.reply("b", "once")
    session.claim()
    assert session.claim() == "tool.failed step.recovered prompt.promoted step.started"


def test_only_the_first_repeat_of_an_unknown_call_gets_its_key():
    session = Machine().start(judged("a"))
    session.claim()
    session.answer(judged("b"), judged("a", id="call_again"), judged("a", id="call_third"))
    assert [call.idempotency_key for call in session.state.calls] == ["call_b", "call_a", "call_third"]


def test_a_write_that_is_sent_again_changes_nothing():
    session = Machine().start()
    session.claim()
    assert session.apply(session.last_write) == ""


def test_a_write_under_a_past_epoch_is_refused():
    session = Machine().start()
    session.claim()
    with pytest.raises(Stale):
        session.answer("late", epoch=1)


def test_a_claim_that_another_node_holds_is_refused():
    session = Machine().start()
    session.is_claimed_elsewhere = True
    with pytest.raises(Stale):
        session.claim()


def test_past_the_bound_the_session_fails_and_holds_its_inputs():
    session = Machine(max_recoveries=1).start()
    session.claim()
    session.prompt("next", "queue")
    assert session.claim() == "step.interrupted recovery.exhausted"
    assert (session.state.status, session.state.error.type, session.held) == ("failed", "recovery_exhausted", ["next"])


def test_an_idempotent_rerun_spends_the_budget():
    session = Machine(max_recoveries=1).start(judged("a", idempotent=True))
    assert [session.claim("a"), session.claim("a")] == ["tool.retried", "tool.failed recovery.exhausted"]


def test_a_real_input_resets_the_budget_and_a_continue_does_not():
    session = Machine().start()
    session.claim()
    assert session.state.recoveries == 1
    session.prompt("real")
    session.claim()
    assert session.state.recoveries == 0


def test_a_clean_finish_resets_the_budget():
    session = Machine().start()
    session.claim()
    session.answer("done")
    assert session.state.recoveries == 0
