"""An agent that is written for the last release, and runs on both."""

import os
from pathlib import Path

import tercet


@tercet.tool
def pay(cents: int) -> str:
    """Pay, once that is approved."""
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{cents}\n")
    return "paid"


@tercet.tool(idempotent=False, timeout=30)
async def crash() -> str:
    """End the process in the middle of a call."""
    os._exit(0)


@tercet.tool
async def flood() -> str:
    """Say more than a model is shown."""
    return "line\n" * 5000


agent = tercet.Agent(model="demo", tools=[pay, crash, flood], permissions={"pay": "ask"})


async def until(session, type):
    """The data of the session's first event of that type."""
    async with session.subscribe() as stream:
        async for item in stream:
            if isinstance(item, tercet.Event) and item.type == type:
                return item.data
    raise AssertionError(f"the subscription ended before {type}")
