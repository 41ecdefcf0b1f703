"""The agents that wrote the sample store in `tests/storage/format/compact_rows`, and that carry it on."""

import trio

import tercet
from tercet.testing import Call, ScriptedModel

CALLS = {"refund": {"amount": 50}, "charge": {}, "order": {}, "helper": {"task": "charge"}}


class Depot:
    """Its model calls the tool that a prompt names, and repeats a result. While `hangs`, some work never ends."""

    def __init__(self, *, hangs=False):
        self.hangs, self.effects, self.requests = hangs, [], []

        async def refund(amount: int) -> str:
            """Needs approval."""
            self.effects.append(f"refund {amount}")
            return f"refunded {amount}"

        async def charge() -> str:
            """Is cut off."""
            self.effects.append("charge")
            await trio.sleep_forever()

        async def place() -> int:
            self.effects.append("place")
            return 17

        @tercet.tool(durable=True)
        async def order(context: tercet.ToolContext) -> str:
            """Takes a step, and waits for two signals."""
            number = await context.step("place", place)
            where = await context.wait_for("delivered", request={"order": number}, timeout=7 * 86_400)
            return f"order {number} is at the {where}, with {await context.wait_for('rated')} stars"

        model = ScriptedModel(self._answer, price=tercet.Price(input=2, output=10))
        helper = tercet.Agent(name="helper", model=model, tools=[charge])
        tools = [refund, charge, order, helper.as_tool("helper", "Helps.")]
        self.agent = tercet.Agent(name="depot", model=model, tools=tools, permissions={"refund": "ask"})

    async def _answer(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        if last.text == "think" and self.hangs:
            await trio.sleep_forever()
        if last.role == "user" and last.text in CALLS:
            return Call(last.text, CALLS[last.text])
        return next((part.output or part.error for part in last.parts if part.type == "tool"), "done")

    def open(self, place):
        return tercet.open_runtime(place.data, [self.agent], database=place.url, local_workspace=False, grace_seconds=0)
