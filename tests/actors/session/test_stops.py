"""A stop leaves nothing half done in silence."""

import threading
from functools import partial

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, tags, tool_parts, until
from support.bodies import Bank, gather, on_both_loops, pause
from support.stores import problems
from support.waiting import eventually
from tercet.actors.session import calls
from tercet.tools import durable

WHERE = {
    "wait": lambda bank, context: context.wait_for("paid"),
    "sleep": lambda bank, context: context.sleep(600),
    "step": lambda bank, context: bank.take(context, "pay", "hang"),
}


def booking(bank, where, *undoing):
    async def body(context):
        await bank.take(context, "hold")
        try:
            return await WHERE[where](bank, context)
        except tercet.Interrupted:
            for each in undoing:
                await bank.take(context, *each)
            raise

    return body


async def test_two_stops_at_once_both_return(host, stage):
    stage.script = [hold := Hold(text="Half")]
    async with host.open([stage.agent()]) as session:
        receipt = await session.prompt("go")
        await hold.reached.wait()
        await gather(session.interrupt, session.interrupt)
        assert (await session.wait(receipt.id)).status == "interrupted"


async def reach(session, bank, where):
    await eventually(lambda: "pay" in bank.asked) if where == "step" else await until(session, "tool.parked")


@on_both_loops
@pytest.mark.parametrize("where", WHERE)
async def test_a_stopped_call_has_compensated_when_the_interrupt_returns(reopen, patient, where):
    bank = Bank()
    async with reopen() as runtime:
        session = await patient.start(runtime, booking(bank, where, ["free"], ["tell"]))
        await reach(session, bank, where)
        await session.prompt("never mind", delivery="queue")
        assert await session.interrupt()
        assert ((await session.get()).status, bank.asked[-2:], await runtime.waits()) == ("idle", ["free", "tell"], ())
        assert ((await session.wait("msg_go")).status, len(patient.stage.requests)) == ("interrupted", 1)
        assert ([each.held for each in await session.inputs()], await problems(runtime)) == ([True], [])
        [failed] = await data_of(session, "tool.failed")
        assert failed["error"] == "Tool execution interrupted\nThese steps had succeeded: 'hold', 'free', 'tell'."
        assert failed.get("unknown", False) == (where == "step")


@on_both_loops
@pytest.mark.parametrize("failure", ["step", "wait"])
async def test_a_stop_that_comes_between_a_failure_and_its_handler_lets_it_compensate(reopen, patient, failure):
    bank, handled = Bank(), []

    async def body(context):
        await bank.take(context, "pay")
        try:
            await bank.take(context, "ship", OSError()) if failure == "step" else await context.wait_for("a", timeout=0)
        except (OSError, tercet.WaitEnded, tercet.Interrupted):
            handled.append(True)
            await pause(600 * (len(handled) == 1))
            await bank.take(context, "refund")
            raise

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        await eventually(lambda: handled)
        await session.interrupt()
    assert (bank.asked.count("pay"), bank.asked[-1]) == (1, "refund")


@on_both_loops
async def test_a_stop_that_comes_after_a_handlers_last_step_knows_that_the_work_is_undone(reopen, patient):
    bank, handled = Bank(), []

    async def body(context):
        await bank.take(context, "pay")
        try:
            await bank.take(context, "ship", OSError())
        except OSError:
            await bank.take(context, "refund")
            handled.append(True)
            await pause(600 * (len(handled) == 1))
            raise

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        await eventually(lambda: handled)
        await session.interrupt()
        [failed] = await data_of(session, "tool.failed")
    assert (bank.asked, failed.get("undone"), failed.get("unknown")) == (["pay", "ship", "refund"], True, None)


@on_both_loops
async def test_a_crash_while_it_compensates_repeats_no_step(reopen, patient):
    bank = Bank()

    async def body(context):
        try:
            await context.wait_for("paid")
        finally:
            await bank.take(context, "free")
            await pause(600 * (not bank.requests[1:] and is_first))
            await bank.take(context, "tell")

    is_first = True
    async with reopen(crash=True) as runtime, trio.open_nursery() as nursery:
        await until(session := await patient.start(runtime, body), "tool.parked")
        nursery.start_soon(session.interrupt)
        await until(session, "tool.step_ended")
        nursery.cancel_scope.cancel()
    is_first = False
    async with reopen() as runtime:
        assert ((await runtime.session("ses_1").wait("msg_go")).status, bank.asked) == ("interrupted", ["free", "tell"])


@on_both_loops
async def test_each_of_its_tasks_compensates(reopen, patient):
    bank = Bank()

    async def body(context):
        async def book(what):
            try:
                await bank.take(context, f"book {what}", "hang")
            except tercet.Interrupted:
                await context.step(f"look {what}", pause, 0.05 * (what == "room"))
                await gather(*[partial(bank.take, context, f"{verb} {what}") for verb in ("free", "tell")])
                raise

        await gather(partial(book, "room"), partial(book, "seat"))

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        await eventually(lambda: len(bank.asked) == 2)
        await session.interrupt()
    assert sorted(bank.asked[2:]) == ["free room", "free seat", "tell room", "tell seat"]


@on_both_loops
async def test_a_body_that_is_in_no_step_is_cancelled_and_may_compensate(reopen, patient, monkeypatch):
    monkeypatch.setattr(durable, "IDLE_STOP_SECONDS", 0.01)
    bank = Bank()

    async def body(context):
        await bank.take(context, "hold")
        try:
            await pause(600)
        finally:
            await bank.take(context, "free")

    async with reopen() as runtime:
        await until(session := await patient.start(runtime, body), "tool.step_ended")
        await session.interrupt()
    assert bank.asked == ["hold", "free"]


@on_both_loops
async def test_a_body_that_swallows_the_stop_takes_no_further_step(reopen, patient):
    bank = Bank()

    async def body(context):
        with pytest.raises(tercet.Interrupted):
            await context.wait_for("confirmed")
        await bank.take(context, "pay")

    async with reopen() as runtime:
        await until(session := await patient.start(runtime, body), "tool.parked")
        await session.interrupt()
        assert (await patient.result(session), bank.asked) == ("Tool execution interrupted", [])


@on_both_loops
async def test_a_session_is_not_deleted_while_its_call_still_compensates(reopen, patient, monkeypatch):
    monkeypatch.setattr("tercet.runtime.stops.CLEANUP_TIMEOUT_SECONDS", 0.05)
    async with reopen() as runtime:
        session = await patient.start(runtime, booking(bank := Bank(), "wait", ["free", "hang"]))
        await reach(session, bank, "wait")
        with pytest.raises(tercet.Conflict, match="is undoing its steps"):
            await session.delete()


@on_both_loops
async def test_compensation_has_a_limit(reopen, patient, monkeypatch):
    monkeypatch.setattr(calls, "COMPENSATION_SECONDS", 0.2)
    async with reopen() as runtime:
        await until(session := await patient.start(runtime, booking(Bank(), "wait", ["free", "hang"])), "tool.parked")
        await session.interrupt()
        assert ((await session.get()).status, (await data_of(session, "tool.failed"))[0]["unknown"]) == ("idle", True)


async def test_it_compensates_only_once_the_thread_of_its_step_has_ended(reopen, patient):
    release, done = threading.Event(), []

    def pay():
        done.append("paying")
        release.wait(20)
        done.append("paid")

    async def body(context):
        try:
            await context.step("pay", pay)
        except tercet.Interrupted:
            await context.step("void", done.append, "voided")

    async with reopen() as runtime, trio.open_nursery() as nursery:
        session = await patient.start(runtime, body)
        await eventually(lambda: done)
        nursery.start_soon(session.interrupt)
        await until(session, "tool.resumed")
        await trio.sleep(0.05)
        release.set()
    assert done == ["paying", "paid", "voided"]


async def test_an_uninterruptible_call_runs_to_its_end_and_the_stop_applies_to_all_else(reopen, patient):
    bank, hold = Bank(), patient.stage.hold("beside")

    async def body(context):
        await context.wait_for("confirmed")
        return await bank.take(context, "record")

    patient.body, patient.stage.script = body, [[call("firm"), call("effect", label="beside")]]
    agent = patient.agent(tools=[*patient.agent().tools, *patient.stage.agent().tools])
    async with reopen(agents=[agent]) as runtime:
        await (session := runtime.session("ses_1")).prompt("go", id="msg_go")
        await hold.reached.wait()
        assert await session.interrupt() and hold.cancelled.is_set()
        with pytest.raises(tercet.Conflict, match="cannot be interrupted"):
            await session.delete()
        await session.prompt("afterwards", id="msg_next")
        await session.signal("confirmed")
        assert [(await session.wait(id)).status for id in ("msg_go", "msg_next")] == ["interrupted", "completed"]
        assert [part.status for part in await tool_parts(session)] == ["succeeded", "failed"]
        assert await problems(runtime) == []


@pytest.mark.parametrize("tool", ["pay", "both"])
@pytest.mark.parametrize("stop", ["interrupt", "delete"])
async def test_an_outcome_that_a_stop_leaves_unknown_waits_for_a_person(reopen, patient, tool, stop):
    hold = Hold()
    body = (lambda context: context.step("pay", hold.wait)) if tool == "both" else lambda context: hold.wait()
    async with reopen() as runtime:
        session = await patient.start(runtime, body, tool)
        await hold.reached.wait()
        await session.interrupt() if stop == "interrupt" else None
        for _ in range(2):
            with pytest.raises(tercet.Conflict, match="waits for a person"):
                await session.delete()
            await session.interrupt()
        [wait] = await runtime.waits(kind="unknown")
        hold.release()
        await session.resolve_call(wait.call_id, retry=True)
        assert (await session.wait("msg_go")).status == "interrupted"
        assert ((await tool_parts(session))[0].status, len(patient.stage.requests)) == ("succeeded", 1)
        await session.delete()


async def test_a_parent_is_stopped_once_its_child_has_compensated(reopen, patient):
    bank = Bank()
    patient.helper.script = [call("work")]
    async with reopen() as runtime:
        patient.body, patient.stage.script = booking(bank, "step", ["free"]), [call("helper", task="Book.")]
        await (session := runtime.session("ses_1")).prompt("go")
        await reach(session, bank, "step")
        await session.interrupt()
        assert (bank.asked, (await session.get()).status) == (["hold", "pay", "free"], "idle")
        assert (await tags(session))[-8:].count("child.ended") == 1
        assert ((await ask(session)).text, await problems(runtime)) == ("done", [])


@pytest.mark.parametrize("then", ["the agent comes back", "delete"])
async def test_a_stop_waits_for_a_missing_agent_to_compensate(reopen, patient, stage, then):
    bank = Bank()
    async with reopen(crash=True) as runtime:
        await patient.start(runtime, booking(bank, "step", ["free"]))
        await eventually(lambda: "pay" in bank.asked)
    async with reopen(agents=[stage.agent(name="other")]) as runtime:
        await until(session := runtime.session("ses_1"), "status", status="waiting")
        for _ in range(2):
            await session.interrupt()
        assert (await session.get()).error.type == "agent_missing"
        if then == "delete":
            await session.delete()
            assert (await runtime.list_sessions()).sessions == ()
            return
    async with reopen() as runtime:
        assert (await runtime.session("ses_1").wait("msg_go")).status == "interrupted"
    assert bank.asked[-1] == "free"
