"""An answer reaches its question, and an approval covers what it was given for."""

import pytest

import tercet
from support.agents import ask, call, data_of, tool_parts, until
from support.stores import problems


async def test_a_signal_with_a_call_id_ends_that_calls_wait_and_no_other(reopen, patient):
    async with reopen() as runtime:
        patient.body, patient.stage.script = lambda context: context.wait_for("answer"), [[call("work")] * 2]
        await (session := runtime.session("ses_1")).prompt("go")
        await until(session, "status", status="waiting")
        first, second = await runtime.waits()
        for _ in range(2):
            assert await session.signal("answer", "yes", id="once", call_id=second.call_id)
        for name, wait in (("answer", second), ("other", first)):
            with pytest.raises(tercet.Conflict, match="is not waiting"):
                await session.signal(name, "yes", call_id=wait.call_id)
        await until(session, "tool.succeeded", call_id=second.call_id)
        assert await runtime.waits() == (first,)


@pytest.mark.parametrize("ending", ["timeout", "stop", "in the call"])
async def test_a_late_signal_does_not_end_the_next_calls_wait(reopen, patient, ending):
    async def body(context):
        try:
            await context.wait_for("parcel", timeout=None if ending == "stop" else 0)
        except tercet.WaitEnded:
            if ending == "in the call":
                await session.signal("parcel", "late")

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        if ending == "stop":
            await until(session, "tool.parked")
            await session.interrupt()
        await session.wait("msg_go")
        with pytest.raises(tercet.Conflict, match="late answer"):
            await session.signal("parcel", "late")
        patient.body, patient.stage.script = lambda context: context.wait_for("parcel"), [call("work", amount=2)]
        receipt = await session.prompt("another")
        await until(session, "tool.parked", after=receipt.admitted_seq)
        assert await session.signal("parcel", "its own")
        await session.wait()
        assert ((await tool_parts(session))[-1].output, await problems(runtime)) == ("its own", [])
        assert await session.signal("parcel", "early") is False


async def test_a_parents_waits_include_its_childs(reopen, patient):
    patient.body, patient.helper.script = lambda context: context.wait_for("parcel"), [call("work")]
    patient.stage.script = [call("helper", task="Order.")]
    async with reopen() as runtime:
        await (session := runtime.session("ses_1")).prompt("go")
        await until(session, "child.started")
        while len(waits := await runtime.waits("ses_1")) < 2:
            pass
        assert [wait.kind for wait in waits] == ["child", "signal"]


async def test_a_request_that_nobody_answers_is_rejected_and_the_model_goes_on(host, stage, clock):
    stage.script = [call("guarded", label="a")]
    async with host.open([stage.agent(approval_timeout=60)]) as _:
        session = await host.runtime.create_session(owner="customer-1")
        await session.prompt("go")
        asked = await until(session, "permission.asked")
        [request] = await host.runtime.permission_requests()
        assert (request.owner, request.asked_at, request.until > asked.time) == ("customer-1", asked.time, True)
    clock.jump(61)
    async with host.open():
        session = host.runtime.session(session.id)
        assert ((await session.wait()).text, stage.effects) == ("done", [])
        assert "Nobody approved" in (await tool_parts(session))[0].error
        prompt, step, answer = [message.created_at for message in await session.messages()]
        assert prompt <= step == asked.time < answer and await problems(host.runtime) == []


async def test_with_no_time_to_approve_nobody_is_asked(host, stage):
    stage.script = [call("guarded", label="a")]
    async with host.open([stage.agent(approval_timeout=0)]) as session:
        assert ((await ask(session)).text, await data_of(session, "permission.asked")) == ("done", [])
        assert "needs an approval" in (await tool_parts(session))[0].error


async def test_always_under_a_function_covers_only_the_same_arguments(host, stage):
    stage.script = [call("effect", label=label) for label in ("1100", "1100", "9000000")]
    async with host.open([stage.agent(permissions={"effect": lambda arguments, context: "ask"})]) as session:
        await session.prompt("go")
        first = await until(session, "permission.asked")
        await host.runtime.reply_permission(first.data["id"], "always")
        assert (await until(session, "permission.asked", after=first.seq)).data["arguments"] == {"label": "9000000"}
    assert stage.effects == ["1100", "1100"]
