"""A durable call behaves the same whether its signals come before its waits or after them."""

import tercet
from support.stores import ask, problems
from tercet.testing import Call, ScriptedModel


async def test_the_work_between_kept_signals_does_not_add_up_to_a_timeout(tmp_path, mock_clock):
    async def work():
        mock_clock.jump(400)

    @tercet.tool(durable=True, timeout=600)
    async def collect(context: tercet.ToolContext) -> str:
        for _ in range(3):
            await context.wait_for("part")
            await context.step("work", work)
        return "collected"

    def reply(request):
        last = request.messages[-1]
        return Call("collect", {}) if last.role == "user" else last.parts[0].output or last.parts[0].error

    mock_clock.rate = 1
    async with tercet.open_runtime(tmp_path, [tercet.Agent(model=ScriptedModel(reply), tools=[collect])]) as runtime:
        session = await runtime.create_session("ses_a")
        for _ in range(3):
            await session.signal("part")
        assert ((await ask(runtime, "ses_a")).text, await problems(runtime)) == ("collected", [])
