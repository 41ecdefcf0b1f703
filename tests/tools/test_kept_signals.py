"""A wait takes a kept signal without running its body again."""

import pytest
import trio

import tercet
from support.stores import problems
from tercet.testing import Call, ScriptedModel, crash_everywhere


def collector(runs, calls=1, beside=False):
    @tercet.tool(durable=True)
    async def collect(context: tercet.ToolContext) -> list[int]:
        async def take():
            for _ in range(3):
                found.append(await context.wait_for("part"))
                await context.step("note", lambda: None, idempotent=True)

        runs.append(found := [])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take)
            if beside:
                nursery.start_soon(lambda: context.step("beside", lambda: None, idempotent=True))
        return found

    def reply(request):
        outputs = [part.output for message in request.messages for part in message.parts if part.type == "tool"]
        return " ".join(outputs) if outputs else [Call("collect", {})] * calls

    return tercet.Agent(model=ScriptedModel(reply), tools=[collect])


async def collected(runtime, early):
    session = await runtime.create_session("ses_a")
    for number in range(early):
        await session.signal("part", number, id=str(number))
    return session, await session.prompt("go", id="msg_go")


@pytest.mark.parametrize("beside", [False, True])
async def test_kept_signals_are_taken_in_order(tmp_path, beside):
    runs = []
    async with tercet.open_runtime(tmp_path, [collector(runs, beside=beside)]) as runtime:
        session, receipt = await collected(runtime, 3)
        assert ((await session.wait(receipt.id)).text, await problems(runtime)) == ("[0,1,2]", [])
    assert beside or len(runs) == 1


async def test_two_calls_never_take_the_same_one(tmp_path):
    async with tercet.open_runtime(tmp_path, [collector([], calls=2)]) as runtime:
        session, receipt = await collected(runtime, 3)
        while len(await runtime.waits()) < 2:
            await trio.sleep(0.01)
        for number in range(3, 6):
            await session.signal("part", number)
        assert sorted(filter(str.isdigit, (await session.wait(receipt.id)).text)) == list("012345")
        assert await problems(runtime) == []


def test_a_crash_at_any_point_loses_and_repeats_none():
    async def scenario(runtime):
        session, receipt = await collected(runtime, 3)
        assert (await session.wait(receipt.id)).text == "[0,1,2]"

    assert crash_everywhere([collector([])], scenario) > 20
