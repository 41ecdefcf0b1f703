"""The stored format at the migration `accounts`. Every later release must pass with the sample unchanged."""

import pytest
import trio

from support.agents import ask
from support.bureau import Bureau
from support.stores import problems
from support.waiting import eventually


@pytest.fixture
def bureau(clock):
    clock.set("2027-01-01T09:00:00Z")  # An hour after the crash.
    return Bureau()


@pytest.fixture
def sample(either):
    return either.load(f"accounts/{either.dialect}.sql", "accounts/rows.sql")


async def test_its_notices_usage_and_owned_state_are_kept(sample, bureau):
    async with bureau.open(sample) as runtime:
        await runtime.session("ses_think").wait("msg_think")
        notices = await runtime.take_notices("crm")
        assert {each.input_id for each in notices if each.type == "outcome"} == {"msg_order", "msg_refund", "msg_think"}
        assert [each.wait.kind for each in notices if each.type == "wait"] == ["approval"]
        [row] = await runtime.usage(owner="ada")
        spent = sum(each.cost for each in await runtime.list_sessions())
        assert (row.steps, row.cost, await problems(runtime)) == (6, spent, [])
        assert runtime.state.get("plans", "ada") == "gold"
        await runtime.erase("ada")
        assert (runtime.state.get("plans", "ada"), list(await runtime.list_sessions())) == (None, [])


async def test_its_map_its_background_call_and_its_offer_go_on(sample, bureau):
    async with bureau.open(sample) as runtime:
        for _ in range(2):
            while not (waits := [each for each in await runtime.waits("ses_audit") if each.kind == "signal"]):
                await trio.sleep(0.01)
            await (item := runtime.session(waits[0].session_id)).signal("verdict", "sound")
            await item.wait()
        assert (await runtime.session("ses_audit").wait("msg_audit")).value == ["one is sound", "two is sound"]

        await ask(runtime.session("ses_order"), "order")
        assert bureau.effects == ["mail"]

        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        await eventually(lambda: bureau.effects == ["mail", "refund"])
        assert await problems(runtime) == []
