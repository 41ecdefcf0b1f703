"""What `chat` asks a person, and what becomes of their answer."""

import pytest
import trio

import tercet
from support.agents import call, tool_parts
from tercet.cli.asking import first_need


async def next_need(runtime):
    while (need := await first_need(runtime, "ses_1", None)) is None:
        await trio.sleep(0.01)
    return need


async def test_a_late_answer_to_a_childs_question_does_not_reach_the_next(reopen, stage, patient):
    patient.body = lambda context: context.wait_for("colour", request="Which?", from_user=True)
    stage.script, patient.helper.script = [call("helper", task="x")], [call("work", amount=1), call("work", amount=2)]
    async with reopen() as runtime:
        await (session := await runtime.create_session("ses_1")).prompt("go")
        await (first := await next_need(runtime)).answer(runtime, "red")
        second = await next_need(runtime)
        with pytest.raises(tercet.Conflict, match="too late"):
            await first.answer(runtime, "green")
        await second.answer(runtime, "blue")
        await session.wait()
        assert [part.output for part in await tool_parts(runtime.session(first.wait.session_id))] == ["red", "blue"]


async def test_a_call_whose_code_has_changed_is_put_to_the_user(reopen, patient):
    async def body(context, step="pay"):
        await context.step(step, int)
        return await context.wait_for("parcel")

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        while not await runtime.waits():
            await trio.sleep(0.01)
        patient.body = lambda context: body(context, "charge")
        await session.signal("parcel", "here")
        need = await next_need(runtime)
        assert "go on with this code" in need.choices
        await need.answer(runtime, "r")
        assert await patient.result(session) == "here"
