"""Which calls of an answer run, in what order and under which key; why work ends; and compaction."""

import pytest

from support.machine import ID, Machine, judged
from tercet.actors.session.machine.commands import AwaitAgent, Compacting, RequestCompaction
from tercet.schema import events
from tercet.schema.calls import ToolResult
from tercet.schema.messages import Failure, Usage


@pytest.mark.parametrize("finish", ["length", "max_tokens", "something_new"])
def test_the_calls_of_a_cut_answer_fail_unrun_and_the_model_is_told(finish):
    session = Machine().start()
    assert session.answer(judged("a"), finish=finish) == "step.ended tool.called tool.failed step.started"
    assert session.last(events.ToolFailed).error.startswith("Not run")


@pytest.mark.parametrize("finish", ["content_filter", "refusal", "content_filter: SAFETY"])
def test_a_refusal_ends_the_work(finish):
    session = Machine().start(judged("a"), finish=finish)
    assert (session.all(events.ToolStarted), session.state.status) == ([], "idle")
    assert session.outcome.reason == "content_filter"


@pytest.mark.parametrize("finish", ["stop", "tool_calls", "tool_use", "STOP"])
def test_the_calls_of_a_whole_answer_run(finish):
    assert Machine().start(judged("a"), finish=finish).calls == {"a": "running"}


def test_three_cut_answers_in_a_row_end_the_work():
    session = Machine().start()
    for name in "abc":
        session.answer(judged(name), finish="length")
    assert (session.state.status, session.outcome.reason) == ("idle", "length")


@pytest.mark.parametrize(
    ("max_steps", "part", "finish", "reason"),
    [
        (9, "done", "stop", "answer"),
        (9, "", "length", "length"),
        (1, "So far", "stop", "step_limit"),
        (1, judged("a"), "tool_calls", "step_limit"),
    ],
)
def test_an_outcome_says_why_the_work_ended(max_steps, part, finish, reason):
    assert Machine(max_steps=max_steps).start(part, finish=finish).outcome.reason == reason


def test_a_sequential_call_waits_for_those_before_it_and_holds_up_those_after_it():
    session = Machine().start(judged("a"), judged("b"), judged("write", sequential=True), judged("c"), judged("d"))
    running = []
    for names in (["a"], ["b"], ["write"], []):
        running.append([name for name, status in session.calls.items() if status == "running"])
        session.finish(*names)
    assert running == [["a", "b"], ["b"], ["write"], ["c", "d"]]


def test_calls_behind_one_that_waits_for_approval_hold_no_claim():
    session = Machine().start(judged("write", "ask", sequential=True), judged("read"))
    assert (session.calls, session.state.status) == ({"write": "parked", "read": "ready"}, "waiting")


@pytest.mark.parametrize(("now", "key"), [("2027-01-07T23:59:00", "call_pay"), ("2027-01-08T00:01:00", "call_again")])
def test_an_unknown_calls_key_is_on_offer_for_a_week_across_final_answers(now, key):
    session = Machine().start(judged("pay"))
    session.finish("pay", result=ToolResult("timed out", failed=True, unknown=True))
    session.answer("Try again?")
    session.now = f"{now}.000000Z"
    session.prompt("yes"), session.claim(), session.answer(judged("pay", id="call_again"))
    assert session.state.calls[0].idempotency_key == key


def test_a_session_that_lacks_its_agent_goes_on_under_a_process_that_has_it():
    session = Machine().start()
    session.apply(AwaitAgent(ID, session.state.seq, "agent"))
    assert (session.state.status, session.state.error.type) == ("waiting", "agent_missing")
    assert session.claim().endswith("step.started") and session.state.error is None


def compacting(session):
    session.apply(RequestCompaction(ID)), session.claim()
    session.write(Compacting(events.CompactionStarted("model")))
    return session


def test_a_compaction_is_work_that_an_interrupt_stops():
    session = compacting(Machine())
    assert (session.state.status, session.interrupt(), session.state.status) == ("running", "compaction.failed", "idle")


def test_a_compaction_takes_no_held_input_along_unless_it_is_resumed():
    session = Machine()
    session.prompt("later", held=True)
    assert compacting(session).write(Compacting(events.CompactionSkipped())) == "compaction.skipped"
    compacting(session).resume()
    assert session.write(Compacting(events.CompactionSkipped())).endswith("prompt.promoted step.started")


def test_a_failed_summary_is_counted_and_fails_no_session():
    session = compacting(Machine())
    session.write(Compacting(events.CompactionFailed(Failure("server", "empty"), Usage(7, 1))))
    assert (session.state.status, session.state.usage) == ("idle", Usage(7, 1))


def test_a_compaction_goes_on_after_a_crash_within_the_bound():
    session = compacting(Machine(max_recoveries=1))
    assert (session.claim(), session.state.compaction_requested) == ("compaction.continued", True)
    session.write(Compacting(events.CompactionStarted("model")))
    assert session.claim() == "compaction.failed recovery.exhausted"
