"""Which event may follow which. Live work, import and `check` share this one judge."""

import pytest

from support.machine import Machine, judged
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.schema import events


@pytest.mark.parametrize(
    "misfit",
    [
        events.Created("agent", "model", "/"),
        events.PromptPromoted("msg_go"),
        events.StepEnded("msg_other", "stop"),
        events.ToolStarted("call_running"),
        events.ToolStarted("call_asking"),
        events.ToolSucceeded("call_asking", ""),
        events.ToolRetried("call_asking", 1),
        events.ToolFailed("call_asking", ""),
        events.ToolFailed("call_none", ""),
        events.PermissionAsked("per_2", "call_running", "running", {}),
        events.PermissionReplied("per_other", "call_asking", "once"),
        events.CompactionEnded("msg_summary", "", 6),
    ],
    ids=lambda data: data.tag,
)
def test_an_event_that_does_not_fit_is_refused(misfit):
    state = Machine().start(judged("running"), judged("asking", "ask")).state
    with pytest.raises(LookupError):
        Change(state, "").emit(misfit)


def test_a_log_starts_with_its_creation():
    with pytest.raises(LookupError, match="starts with"):
        Change(SessionState(id="ses_1"), "").emit(events.Updated("title"))


def test_a_call_follows_the_end_of_its_step_directly():
    session = Machine().start()
    session.answer("done")
    with pytest.raises(LookupError, match="must follow"):
        Change(session.state, "").emit(events.ToolCalled("call_a", "a", {}, 0))
