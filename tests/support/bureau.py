"""The agent that wrote the sample store in `tests/storage/format/accounts`, and that carries it on."""

import trio

import tercet
from tercet.testing import Call, ScriptedModel

CALLS = ("refund", "order")


class Bureau:
    """Its model calls the tool that a prompt names. While `is_broken`, some work fails and some never ends."""

    def __init__(self, *, is_broken=False):
        self.is_broken, self.effects = is_broken, []

        async def review(name: str, context: tercet.ToolContext) -> str:
            """Waits for a verdict."""
            return f"{name} is {await context.wait_for('verdict')}"

        async def audit(names: list[str], context: tercet.ToolContext) -> list[str]:
            """Has each reviewed, one at a time."""
            return [each.value for each in await context.map(self.review, [{"name": n} for n in names], concurrency=1)]

        async def refund() -> str:
            """Needs approval."""
            return await self._act("refund")

        async def order(context: tercet.ToolContext) -> str:
            """Pays, and mails."""
            await context.step("pay", self._act, "pay")
            return await context.step("mail", self._act, "mail")

        self.review = tercet.tool(review, durable=True)
        tools = [self.review, tercet.tool(audit, durable=True), tercet.tool(order, durable=True)]
        self.agent = tercet.Agent(
            name="bureau",
            model=ScriptedModel(self._answer, price=tercet.Price(input=2, output=10)),
            tools=[*tools, tercet.tool(refund, background=True)],
            permissions={"refund": "ask"},
        )

    async def _act(self, name):
        if self.is_broken and name == "mail":
            raise ValueError("the mail is down")
        self.effects.append(name)
        return name

    async def _answer(self, request):
        last = request.messages[-1]
        if last.text == "think" and self.is_broken:
            await trio.sleep_forever()
        if last.role == "user" and last.text in CALLS:
            return Call(last.text, {})
        return tercet.Answer((tercet.TextPart("done"),), usage=tercet.Usage(100, 10))

    def open(self, place):
        return tercet.open_runtime(place.data, [self.agent], database=place.url, local_workspace=False, grace_seconds=0)
