"""Reads a folder of invoices into typed results, and has a person review the large ones. It is killed half-way.

Run it with `python examples/pipeline.py`. It needs no key and no network.
"""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tercet
from tercet.testing import Call, ScriptedModel

DOCUMENTS = 40


@dataclass
class Invoice:
    number: int
    euros: int


def read_like_a_model(request: tercet.ModelRequest) -> Call:
    """With a key, give `reader` a model such as "openai/NAME" in the place of this."""
    number, euros = map(int, re.findall(r"\d+", request.messages[0].text))
    if number == DOCUMENTS // 2 and "CRASH" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return Call("final_answer", {"number": number, "euros": euros})


reader = tercet.Agent(name="reader", model=ScriptedModel(read_like_a_model), output=Invoice)


@tercet.tool(durable=True)
async def audit(folder: str, context: tercet.ToolContext) -> dict:
    """Read every invoice, and have a person review the large ones."""
    texts = await context.step("load", lambda: [path.read_text() for path in sorted(Path(folder).glob("*.txt"))])
    outcomes = await context.map(reader, texts, concurrency=4, retries=2)
    invoices = [each.value_as(Invoice) for each in outcomes if each.status == "completed"]
    rejected = await context.wait_for("review", request=[each.number for each in invoices if each.euros > 3700])
    payable = [each for each in invoices if each.number not in rejected]
    return {"read": len(invoices), "payable": len(payable), "euros": sum(each.euros for each in payable)}


async def main(folder: str) -> None:
    """The ids make this safe to run again: it joins the audit that is under way."""
    async with tercet.open_runtime(Path(folder, "data"), agents=[tercet.Agent(tools=[audit]), reader]) as runtime:
        session = await runtime.create_session("ses_audit", budget=tercet.Budget(steps=2 * DOCUMENTS))
        receipt = await session.call(audit, {"folder": folder}, id="msg_audit")
        if receipt.duplicate:
            print(f"going on, with {(await session.get()).children.completed} of {DOCUMENTS} read")
        async with session.subscribe() as stream:
            async for item in stream:
                if isinstance(item, tercet.Event) and item.type == "session.tool.parked" and "request" in item.data:
                    print("a person reviews", item.data["request"], "and rejects the last")
                    await session.signal("review", item.data["request"][-1:], call_id=item.data["call_id"])
                    break
        print((await session.wait(receipt.id)).value)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(main(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(1, DOCUMENTS + 1):
                Path(folder, f"{number:03}.txt").write_text(f"Invoice {number}. Please pay {100 * number} euros.")
            first = subprocess.call([sys.executable, __file__, folder], env={**os.environ, "CRASH": "1"})
            print("killed by signal", -first)
            asyncio.run(main(folder))
