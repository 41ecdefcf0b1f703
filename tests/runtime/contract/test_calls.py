"""Calls with no model."""

from datetime import UTC, datetime

import pytest

import tercet
from support.agents import ask, tool_parts, until


@tercet.tool
async def measure(text: str) -> dict:
    """Measures a text."""
    if not text:
        raise tercet.ToolError("it is empty")
    return {"length": len(text), "text": text}


class Passing:
    async def around_call(self, call, context, proceed):
        return await proceed()


@pytest.fixture
def agents(stage):
    return [
        stage.agent(tools=[*stage.agent().tools, measure]),
        stage.agent(name="hooked", tools=[measure], hooks=[Passing()], permissions={}),
    ]


async def called(session, tool, **arguments):
    return await session.wait((await session.call(tool, arguments)).id)


async def test_a_call_gives_its_value_and_the_model_later_reads_it(session, stage):
    first, again = [await session.call(measure, {"text": "abc"}, id="msg_1") for _ in range(2)]
    assert (first.duplicate, again.duplicate) == (False, True)
    assert (await session.wait("msg_1")).value == {"length": 3, "text": "abc"}
    assert (await called(session, "emit", text="12")).value == "12"
    assert (await called(session, measure, text="x" * 200_000)).value["length"] == 200_000
    with pytest.raises(tercet.Conflict):
        await session.call(measure, {"text": "other"}, id="msg_1")
    assert not stage.requests
    await ask(session, "What happened?")
    assert [message.role for message in stage.requests[0].messages] == ["user", "assistant"] * 3 + ["user"]


async def test_a_value_keeps_its_type_through_a_hook(sessions):
    assert (await called(await sessions.create_session(agent="hooked"), measure, text="a")).value["length"] == 1


async def test_a_failed_call_does_not_hold_those_behind_it(session, stage):
    stage.hold("slow")
    asked = [(measure, {"text": ""}), ("hasty", {"label": "slow"}), ("effect", {"label": "a"})]
    receipts = [await session.call(*each) for each in asked]
    outcomes = [await session.wait(receipt.id) for receipt in receipts]
    assert [(each.status, each.error and each.error.type) for each in outcomes] == [
        ("failed", "tool"),
        ("failed", "unknown"),
        ("completed", None),
    ]
    assert (outcomes[0].error.message, stage.requests) == ("it is empty", [])


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [("mesure", {}, "measure"), (measure, {"txt": "a"}, "txt"), ("forbidden", {"label": "a"}, "forbid")],
)
async def test_a_call_that_cannot_run_is_refused_and_not_saved(session, tool, arguments, cause):
    with pytest.raises(tercet.InvalidParams, match=cause):
        await session.call(tool, arguments)
    with pytest.raises(tercet.InvalidParams, match=cause):
        await session.schedule(id="a", cron="@daily", tool=tool, arguments=arguments)
    assert (await session.get()).seq == 1


async def test_a_call_is_approved_rejected_and_stopped_as_any_other(sessions, session, stage):
    outcomes = []
    for reply in ("once", "reject", None):
        receipt = await session.call("guarded", {"label": "a"})
        await until(session, "permission.asked", after=receipt.admitted_seq)
        [request] = await sessions.permission_requests()
        await (sessions.reply_permission(request.id, reply) if reply else session.interrupt())
        outcomes.append((await session.wait(receipt.id)).status)
    assert (outcomes, stage.effects, stage.requests) == (["completed", "failed", "interrupted"], ["a"], [])


async def test_a_prompt_that_comes_during_a_call_is_answered_after_it(session, stage):
    hold = stage.hold("a")
    receipt = await session.call("effect", {"label": "a"}, at=datetime.now(UTC))
    await hold.reached.wait()
    prompt = await session.prompt("And?")
    hold.release()
    assert [(await session.wait(each.id)).text for each in (receipt, prompt)] == ["did a", "done"]
    assert [part.output for part in await tool_parts(session)] == ["did a"]


async def test_a_schedule_takes_a_tool_in_place_of_text(session):
    await session.schedule(id="a", cron="@daily", tool=measure, arguments={"text": "a"})
    assert [(each.tool, each.arguments) for each in await session.schedules()] == [("measure", {"text": "a"})]
    with pytest.raises(tercet.InvalidParams, match="either text"):
        await session.schedule("text", id="a", cron="@daily", tool=measure)
