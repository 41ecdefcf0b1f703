"""What is taken for a loop, for a turn's start, and for a waiter's own."""

import pytest
import trio

import tercet
from support.agents import Hold, ask, call
from tercet.gateway.front_ends.turns import latest_turn, transcript


@pytest.fixture
def clock(monkeypatch):
    """The time that the loop's check sees, which passes only when a test says so."""

    class Clock:
        now = 0

        def current_time(self):
            return self.now

    monkeypatch.setattr("tercet.actors.session.step.trio", clock := Clock())
    return clock


@pytest.mark.parametrize("seconds", [[5] * 9, [5, 5, 5, 5, 5, 0, 5, 0, 5]])
async def test_a_model_that_waits_between_failing_calls_is_neither_told_nor_stopped(host, stage, clock, seconds):
    pauses = iter(seconds)

    async def is_up() -> str:
        """Waits, and fails."""
        clock.now += next(pauses)
        raise tercet.ToolError("connection refused")

    stage.script = [call("is_up")] * 9
    async with host.open([stage.agent(tools=[is_up], permissions={})]) as session:
        assert (await ask(session)).text == "done"
    assert {each.reminder for each in stage.requests} == {None}


async def test_a_failing_call_with_another_call_in_between_is_no_loop(host, stage, clock):
    stage.script = [call("broken"), call("emit", text="slept")] * 7
    async with host.open() as session:
        assert (await ask(session)).text == "done"


async def test_a_callers_id_does_not_make_a_prompt_synthetic(host, stage):
    stage.script = ["first", hold := Hold()]
    async with host.open() as session:
        await ask(session)
    await host.crash_at(hold, prompt="continue-mine")
    async with host.open() as session:
        await session.wait()
        assert [each.synthetic for each in await session.messages() if each.role == "user"] == [False, False, True]
        assert (await latest_turn(session)).input_id == "msg_continue-mine"
        assert [each.text for each in await transcript(session)] == ["go", "first", "continue-mine", "done"]


async def test_two_waiters_of_a_typed_answer_each_have_their_own(host, stage):
    stage.script, values = [hold := Hold(call("final_answer", value={"items": ["a"]}))], []

    async def wait(id):
        values.append((await session.wait(id)).value)

    async with host.open([stage.agent(output=dict[str, list[str]])]) as session, trio.open_nursery() as nursery:
        receipt = await session.prompt("go")
        await hold.reached.wait()
        for _ in range(2):
            nursery.start_soon(wait, receipt.id)
        await trio.testing.wait_all_tasks_blocked()
        hold.release()
    values[0]["items"].append("b")
    assert values[1] == {"items": ["a"]}
