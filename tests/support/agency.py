"""The agents that left the calls in `tests/storage/format/compact_rows/calls.sql`, and that carry them on."""

import trio

import tercet
from tercet.testing import Call, ScriptedModel


class Agency:
    """A prompt is a tool's name and its argument. While `is_broken`, a payment hangs or times out."""

    def __init__(self, *, is_broken=False):
        self.effects, self.keys = [], []

        async def act(context, name, trouble=None):
            self.effects.append(name)
            self.keys.append(context.idempotency_key)
            if is_broken and trouble == "step":
                await trio.sleep_forever()
            if is_broken and trouble == "timeout":
                raise TimeoutError
            return name

        async def book(at: str, context: tercet.ToolContext) -> str:
            """Holds a seat, waits, and pays."""
            await context.step("hold", act, context, "hold")
            try:
                if at == "signal":
                    await context.wait_for("confirmed")
                elif at == "sleep":
                    await context.sleep(7200)
                elif at == "children":
                    await context.run_agents("clerk", ["book signal"] * 2)
                await context.step("pay", act, context, "pay", at)
            except tercet.Interrupted:
                await context.step("release", act, context, "release")
                raise
            return "booked"

        async def charge(at: str, context: tercet.ToolContext) -> str:
            """Pays."""
            return await act(context, "charge", at)

        tools = [
            tercet.tool(book, durable=True),
            tercet.tool(book, name="book_or_ask", durable=True, on_unknown="ask"),
            tercet.tool(charge),
            tercet.tool(charge, name="guarded"),
        ]
        model = ScriptedModel(_answer, price=tercet.Price(input=2, output=10))
        options = {"model": model, "tools": tools, "permissions": {"guarded": "ask"}}
        self.agents = [tercet.Agent(name=name, **options) for name in ("agency", "clerk")]

    def open(self, place):
        return tercet.open_runtime(place.data, self.agents, database=place.url, local_workspace=False, grace_seconds=0)


def _answer(request):
    last = request.messages[-1]
    if last.role == "user" and len(words := last.text.split()) == 2:
        return Call(words[0], {"at": words[1]})
    return next((part.output or part.error for part in last.parts if part.type == "tool"), "done")
