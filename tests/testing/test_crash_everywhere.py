import runpy
import threading
import time
from pathlib import Path

import pytest
import trio

import tercet
from tercet.testing import Call, ScriptedModel, crash_everywhere

EXAMPLE = Path(__file__).parents[2] / "examples" / "double_charge.py"


def agent_calling(*tools, **options):
    """Calls each tool once, whatever comes of it, and then answers."""

    def script(request):
        called = any(isinstance(part, tercet.ToolPart) for message in request.messages for part in message.parts)
        return "Done." if called or not tools else [Call(tool.__name__) for tool in tools]

    return tercet.Agent(model=ScriptedModel(script), tools=tools, **options)


async def ask(runtime):
    session = await runtime.create_session()
    receipt = await session.prompt("Go")
    assert not receipt.duplicate
    assert (await session.wait(receipt.id)).text == "Done."
    return session


def test_the_example_finds_the_double_charge_and_its_key_fixes_it(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output, errors = capsys.readouterr()
    assert "the charges are [1200, 1200]" in output
    assert "lost with the crash: tool.succeeded (charge)" in output
    assert "charged once in each" in output
    assert errors == ""


def test_crashes_fall_before_a_tool_runs_and_before_its_result_is_stored():
    ledger, endings = [], set()

    async def send() -> str:
        ledger.append("sent")
        return "sent"

    async def scenario(runtime):
        ledger.clear()
        messages = await (await ask(runtime)).messages()
        [call] = [part for message in messages for part in message.parts if isinstance(part, tercet.ToolPart)]
        endings.add((len(ledger), call.status))

    assert crash_everywhere([agent_calling(send)], scenario) >= 8
    assert endings == {(1, "succeeded"), (0, "failed"), (1, "failed")}


def test_a_scenario_with_no_ids_makes_one_session_and_one_prompt():
    async def scenario(runtime):
        session = await ask(runtime)
        assert [each.id for each in await runtime.list_sessions()] == [session.id]
        assert [m.text for m in await session.messages() if m.role == "user" and not m.synthetic] == ["Go"]

    assert crash_everywhere([agent_calling()], scenario) > 0


def test_a_subscriber_can_approve_a_call_across_any_crash():
    ledger = []

    def refund() -> str:
        ledger.append("refunded")
        return "refunded"

    async def scenario(runtime):
        ledger.clear()
        session, seen = await runtime.create_session(), []
        await session.prompt("Go")
        async with session.subscribe() as stream:
            async for item in stream:
                if isinstance(item, tercet.Event):
                    seen.append(item)
                    if item.type == "session.permission.asked":
                        assert ledger == []
                        await runtime.reply_permission(item.data["id"], "once")
                    if item.data.get("status") == "idle":
                        break
        assert seen == list(await session.events())
        assert len(ledger) <= 1

    assert crash_everywhere([agent_calling(refund, permissions={"refund": "ask"})], scenario) >= 10


def test_a_plain_tool_cut_off_by_a_crash_never_strays_into_a_later_run():
    running = set()

    def slow() -> str:
        running.add(threading.get_ident())
        time.sleep(0.03)
        running.remove(threading.get_ident())
        return "slow"

    def quick() -> str:
        return "quick"

    async def scenario(runtime):
        assert not running
        await ask(runtime)
        assert not running

    crash_everywhere([agent_calling(slow, quick)], scenario)


def test_keyed_state_starts_empty_and_the_scenarios_own_writes_happen_once():
    async def count(context: tercet.ToolContext) -> str:
        await context.state.update("shop", "orders", lambda orders: orders + 1)
        return "counted"

    async def scenario(runtime):
        await runtime.state.update("shop", "orders", lambda orders: (orders or 0) + 10)
        await ask(runtime)
        totals.add(runtime.state.get("shop", "orders"))

    totals = set()
    crash_everywhere([agent_calling(count)], scenario)
    assert totals == {10, 11}


def test_a_session_can_be_deleted_across_any_crash():
    async def scenario(runtime):
        await (await runtime.create_session()).delete()
        assert list(await runtime.list_sessions()) == []

    assert crash_everywhere([agent_calling()], scenario) == 4


async def test_it_can_be_called_from_an_async_test():
    assert crash_everywhere([agent_calling()], ask) > 0


def test_a_failure_that_needs_no_crash_says_so():
    async def scenario(runtime):
        pytest.fail("always wrong")

    with pytest.raises(pytest.fail.Exception, match="always wrong") as caught:
        crash_everywhere([agent_calling()], scenario)
    assert caught.value.__notes__ == ["There was no crash in this run."]


def test_a_scenario_that_hangs_is_told_what_it_waits_for():
    async def refund() -> str:
        return "refunded"

    with pytest.raises(TimeoutError, match="is waiting: answer what"):
        crash_everywhere([agent_calling(refund, permissions={"refund": "ask"})], ask, timeout_seconds=2)


def test_cancelling_a_wait_in_the_scenario_works_as_it_does_elsewhere():
    async def scenario(runtime):
        session = await runtime.create_session()
        async with session.subscribe(after=1) as stream:
            with trio.move_on_after(0.001) as waiting:
                await anext(stream)
        assert waiting.cancelled_caught

    assert crash_everywhere([agent_calling()], scenario) == 2


@pytest.mark.parametrize(
    ("agents", "scenario", "options", "message"),
    [
        (tercet.Agent(), ask, {}, "agents must be a list"),
        ([tercet.Agent()], None, {}, "scenario must be an async function"),
        ([tercet.Agent()], lambda runtime: None, {}, "scenario must be an async function"),
        ([tercet.Agent()], ask, {"timeout_seconds": 0}, "timeout_seconds must be a positive number"),
    ],
)
def test_wrong_arguments_are_named(agents, scenario, options, message):
    with pytest.raises(tercet.InvalidParams, match=message):
        crash_everywhere(agents, scenario, **options)
