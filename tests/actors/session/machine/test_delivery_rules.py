"""Admission, delivery, approvals and stops, with no I/O."""

import pytest

import tercet
from support.machine import ID, Machine, judged
from tercet.actors.session.machine.commands import CancelInput
from tercet.schema import events


def test_an_exact_retry_writes_nothing_and_wakes_again():
    session = Machine()
    session.prompt("go")
    assert (session.prompt("go"), session.result.duplicate, session.change.wake) == ("", True, True)


def test_an_id_cannot_be_used_with_another_delivery():
    session = Machine()
    session.prompt("go")
    with pytest.raises(tercet.Conflict):
        session.prompt("go", "queue")


def test_all_pending_steers_are_promoted_together_in_order():
    session = Machine()
    session.prompt("a"), session.prompt("b")
    assert (session.claim(), session.promoted) == ("prompt.promoted prompt.promoted step.started", ["a", "b"])


def test_a_steer_waits_until_every_call_has_settled():
    session = Machine().start(judged("a"), judged("b"))
    session.prompt("steer")
    assert session.finish("a") == "tool.succeeded"
    assert session.finish("b") == "tool.succeeded prompt.promoted step.started"


def test_a_queued_input_waits_until_the_session_would_go_idle():
    session = Machine().start(judged("a"))
    session.prompt("queued", "queue")
    assert session.finish("a") == "tool.succeeded step.started"
    assert session.answer("done") == "step.ended prompt.promoted step.started"


def test_queued_inputs_go_one_at_a_time_and_after_steers():
    session = Machine()
    session.prompt("q1", "queue"), session.prompt("q2", "queue"), session.prompt("steer")
    session.claim()
    session.answer("done")
    assert session.promoted == ["steer", "q1"]


def test_a_later_drain_takes_a_held_input_along():
    session = Machine()
    session.prompt("note", held=True)
    assert session.start().promoted == ["note", "go"]


def test_the_last_allowed_step_is_final_and_its_calls_fail_unrun():
    session = Machine(max_steps=1).start()
    assert session.state.step.last
    assert (session.answer(judged("a")), session.state.status) == ("step.ended tool.called tool.failed", "idle")


def test_a_users_input_resets_the_allowance_and_a_continue_does_not():
    session = Machine().start()
    session.claim()
    assert session.state.steps == 2
    session.prompt("steer")
    session.answer("done")
    assert session.state.steps == 1


def test_a_retry_is_a_new_step_that_spends_no_allowance():
    session = Machine().start()
    assert (session.fail(0.5), session.state.steps) == ("step.failed retry.scheduled step.started", 1)


def test_a_failure_holds_the_inputs_from_before_its_drain_and_no_later_ones():
    session = Machine()
    session.prompt("go"), session.prompt("early", "queue")
    session.claim()
    session.prompt("late", "queue")
    session.fail()
    assert (session.outcome.status, session.held, session.state.status) == ("failed", ["early"], "running")


def test_an_interrupt_fails_open_calls_withdraws_requests_and_holds_inputs():
    session = Machine().start(judged("a"), judged("b", "ask"))
    session.prompt("steer")
    assert session.interrupt() == "tool.failed permission.replied tool.failed"
    assert [failed.unknown for failed in session.all(events.ToolFailed)] == [True, False]
    assert (session.outcome.status, session.held, session.claim()) == ("interrupted", ["steer"], "")


def test_an_interrupt_at_rest_does_nothing():
    session = Machine()
    assert (session.interrupt(), session.result) == ("", None)


def test_an_interrupt_on_another_node_is_left_to_the_owner():
    session = Machine().start()
    session.is_claimed_elsewhere = True
    assert (session.interrupt(), session.state.status) == ("", "running")
    session.is_claimed_elsewhere = False
    assert session.interrupt(relayed=True) == "step.interrupted"


def test_a_resume_continues_unanswered_history_and_nothing_else():
    session = Machine().start()
    session.interrupt(), session.resume()
    assert session.claim() == "step.started"
    session.answer("done"), session.resume()
    assert session.claim() == ""


def test_only_a_pending_input_can_be_cancelled():
    session = Machine().start()
    session.prompt("next")
    assert session.apply(CancelInput(ID, "msg_next")) == "prompt.cancelled"
    for id, error in (("msg_go", tercet.Conflict), ("msg_none", tercet.NotFound)):
        with pytest.raises(error):
            session.apply(CancelInput(ID, id))


def test_the_first_reply_wins():
    session = Machine().start(judged("a", "ask"))
    session.reply("a", "once")
    with pytest.raises(tercet.Conflict):
        session.reply("a", "reject")


@pytest.mark.parametrize(("answer", "saved"), [("once", []), ("always", [("a@:/", ("*",))])])
def test_only_always_is_remembered_for_the_location(answer, saved):
    session = Machine().start(judged("a", "ask", resources=("*",)))
    session.reply("a", answer)
    assert [(each.key, each.items) for each in filter(None, [session.change.grant])] == saved


@pytest.mark.parametrize(("message", "status"), [("Try another", "running"), (None, "idle")])
def test_after_a_rejection_the_model_goes_on_only_if_it_is_told_why(message, status):
    session = Machine().start(judged("a", "ask"))
    assert (session.reply("a", "reject", message), session.state.status) == ("permission.replied tool.failed", status)


def test_a_handover_starts_nothing_and_releases_the_claim():
    session = Machine().start(judged("a"))
    assert session.finish("a", proceed=False) == "tool.succeeded"
    assert (session.state.status, session.state.claim.owner) == ("running", None)
