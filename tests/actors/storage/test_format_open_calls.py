"""Calls that release 0.2 left open go on, and can be stopped. Every later release must pass with the same sample."""

import pytest

from support.agency import Agency
from support.agents import ask, data_of, tool_parts, until
from support.stores import FORMAT, problems, until_status

PAY = "-96ddc580b195aa19"
"""What the first step named `pay` adds to its call's key."""


@pytest.fixture
def agency(clock):
    clock.set("2027-01-01T09:00:00Z")  # An hour after the crash, when no timer is due yet.
    return Agency()


@pytest.fixture
def sample(either):
    return either.load(f"compact_rows/{either.dialect}.sql", "compact_rows/calls.sql")


async def answer_to(runtime, name):
    return await runtime.session(f"ses_{name}").wait(f"msg_{name}")


async def first_call(session):
    return (await tool_parts(session))[0].id


async def test_each_call_goes_on_and_takes_no_step_again(sample, agency, clock):
    async with agency.open(sample) as runtime:
        assert "'pay' was cut off" in (await answer_to(runtime, "step")).text
        assert (await problems(runtime), agency.effects) == ([], [])
        waits = await runtime.waits()
        assert sorted(each.kind for each in waits) == ["approval", "child", *["signal"] * 3, "time", "unknown"]

        for wait in waits:
            session = runtime.session(wait.session_id)
            if wait.kind == "signal":
                assert await session.signal("confirmed", call_id=wait.call_id)
            elif wait.kind == "unknown":
                await session.resolve_call(wait.call_id, retry=True)
                await answer_to(runtime, "unknown")
                assert wait.call_id + PAY in agency.keys
        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        clock.set("2027-01-01T10:30:00Z")
        for name in ("signal", "sleep", "children", "unknown"):
            assert (await answer_to(runtime, name)).text == "booked"
        assert (await runtime.session("ses_approval").wait("msg_queued")).text == "done"
        assert sorted(agency.effects) == ["charge", *["pay"] * 6]

        parent, children = (
            await runtime.session("ses_children").get(),
            await runtime.list_sessions(parent="ses_children"),
        )
        assert parent.total_cost == parent.cost + sum(each.cost for each in children) > parent.cost
        assert await problems(runtime) == []


async def test_each_parked_call_compensates_when_it_is_stopped(sample, agency):
    async with agency.open(sample) as runtime:
        for name, calls in {"signal": 1, "sleep": 1, "children": 3, "approval": 0}.items():
            agency.effects.clear()
            assert await runtime.session(f"ses_{name}").interrupt()
            assert ((await answer_to(runtime, name)).status, agency.effects) == ("interrupted", ["release"] * calls)

        await runtime.session("ses_unknown").interrupt()
        [wait] = await runtime.waits()
        await runtime.session("ses_unknown").resolve_call(wait.call_id, error="It did not go through")
        assert ((await answer_to(runtime, "unknown")).status, await problems(runtime)) == ("interrupted", [])


async def test_a_repeat_gets_the_old_key(sample, agency):
    async with agency.open(sample) as runtime:
        offer, step = runtime.session("ses_offer"), runtime.session("ses_step")
        await answer_to(runtime, "step")
        assert [(await ask(offer, "charge timeout")).text, (await ask(step, "book step")).text] == ["charge", "booked"]
        assert agency.effects == ["charge", "pay"]
        assert agency.keys == [await first_call(offer), await first_call(step) + PAY]
        assert await problems(runtime) == []


async def test_its_kept_signal_its_held_prompt_and_its_schedule_still_act(sample, agency, clock):
    async with agency.open(sample) as runtime:
        session = runtime.session("ses_timers")
        assert (await session.prompt("hello", id="msg_timers")).duplicate
        assert [(each.id, each.held) for each in await session.inputs()] == [("msg_held", True)]
        assert (await ask(session, "book signal")).text == "booked"
        assert await session.signal("confirmed", "early", id="hook-1")
        assert len(await data_of(session, "signal.received")) == 1
        clock.set("2027-01-02T08:30:00Z")
        await until(session, "schedule.fired")
        await until_status(session, "idle")
        prompts = [each.text for each in await session.messages() if each.role == "user"]
        assert (prompts, await problems(runtime)) == (["hello", "later", "book signal", "report"], [])


async def test_its_export_of_waiting_work_is_imported_and_goes_on(either, agency):
    async with agency.open(either) as runtime:
        assert (await runtime.import_log((FORMAT / "compact_rows" / "ses_approval.jsonl").read_bytes())).interrupted
        session = runtime.session("ses_approval")
        assert (await session.resume()).status == "completed"
        assert ((await session.wait("msg_queued")).text, agency.effects) == ("done", [])
        assert await problems(runtime) == []
