"""A user's program, for mypy alone. Each `type: ignore` is a mistake that must be caught, or mypy reports it unused."""

from typing import assert_type

import attrs
import trio

import tercet
import tercet.blocking
from tercet.actors import Address, Mailbox, Request
from tercet.supervision import Supervisor
from tercet.testing import Call, ScriptedModel


@tercet.tool
async def refund(order_id: str, cents: int, context: tercet.ToolContext) -> str:
    """Refund an order."""
    await context.state.set("refunds", context.idempotency_key, cents)
    return order_id


@tercet.tool(timeout=30, idempotent=True)
def look_up(order_id: str) -> int:
    """Look up an order's total."""
    return len(order_id)


@tercet.tool
async def balance(context: tercet.ToolContext[dict[str, int]]) -> int:
    """Look up the owner's balance."""
    assert_type(context.deps, dict[str, int])
    return context.deps[context.owner or ""]


def without_a_loop() -> None:
    with tercet.blocking.open_runtime("data", deps={}) as runtime:
        session = runtime.create_session(owner="one")
        assert_type(session.wait(session.prompt("Hello").id), tercet.Outcome)
        session.prompt("Now", delivery="now")  # type: ignore[arg-type]


def script(request: tercet.ModelRequest) -> str | Call:
    return "Done." if request.messages[-1].role == "assistant" else Call("look_up", {"order_id": "17"})


class Echo:
    name = "echo"

    async def stream(self, request: tercet.ModelRequest) -> tercet.Answer:
        request.live.text(request.messages[-1].text)
        return tercet.Answer((tercet.TextPart(request.messages[-1].text),))


agents = [
    tercet.Agent(model=ScriptedModel(script), tools=[refund, look_up], permissions={"refund": "ask"}),
    tercet.Agent(name="echo", model=Echo(), tools=[*tercet.builtin_tools], context=tercet.builtin_context),
]


async def converse(sessions: tercet.Sessions) -> None:
    session = await sessions.create_session("ses_1", title="Refunds")
    receipt = await session.prompt("Refund order 17", delivery="queue")
    assert_type((await session.wait(receipt.id)).text, str | None)
    assert_type((await session.messages())[-1], tercet.Message)
    async with session.subscribe(after=receipt.admitted_seq) as stream:
        async for item in stream:
            assert_type(item, tercet.Event | tercet.Delta)
    for request in await sessions.permission_requests():
        await sessions.reply_permission(request.id, "once")
    await session.prompt("Now", delivery="now")  # type: ignore[arg-type]


async def main() -> None:
    assert_type(look_up("17"), int)
    look_up(17)  # type: ignore[arg-type]
    tercet.open_runtime("data", max_recoveries="many")  # type: ignore[arg-type]
    tercet.open_sessions  # type: ignore[attr-defined]  # noqa: B018
    async with tercet.open_runtime("data", agents=agents, grace_seconds=5) as runtime, trio.open_nursery() as nursery:
        await converse(runtime)
        gateway: tercet.Gateway = await nursery.start(tercet.serve, runtime)
        async with tercet.connect(gateway.url, token=gateway.token) as client:
            await converse(client)


@attrs.frozen
class Count(Request[int]):
    pass


async def counter(mailbox: Mailbox[Count]) -> None:
    async for request in mailbox:
        request.reply(1)
        request.reply("one")  # type: ignore[arg-type]


async def count() -> None:
    address = Supervisor().add("counter", counter)
    assert_type(address, Address[Count])
    assert_type(await address.ask(Count()), int)
    await address.tell("count")  # type: ignore[arg-type]
