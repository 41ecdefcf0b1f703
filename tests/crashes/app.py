"""The agent of a server that is about to be killed. Its tools append each run to a file in the working directory."""

import json
import os
import random

import attrs
import trio

import tercet
from support import journeys
from support.ledger import Effect, holds_unsettled_call
from support.waiting import together
from tercet.testing import Call, ScriptedModel

LEDGER_FILE = "ledger.jsonl"
MAX_STEPS = 4
LONGEST_PAUSE_SECONDS = 0.04


def note(**entry):
    """One write to a file opened for appending, so that neither a kill nor another node can tear the line."""
    descriptor = os.open(LEDGER_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(descriptor, json.dumps(entry).encode() + b"\n")
    os.close(descriptor)


def record(name, context):
    run = Effect.of(name, context)
    note(effect=attrs.asdict(run))
    return run.result


async def pause():
    await trio.sleep(random.uniform(0, LONGEST_PAUSE_SECONDS))


@tercet.tool
async def effect(label: str, context: tercet.ToolContext) -> str:
    """Must not happen twice."""
    await pause()
    result = record("effect", context)
    await pause()
    return result


@tercet.tool(idempotent=True)
async def repeatable(label: str, context: tercet.ToolContext) -> str:
    """May be repeated."""
    result = record("repeatable", context)
    await pause()
    return result


@tercet.tool
def guarded(label: str, context: tercet.ToolContext) -> str:
    """Needs approval, and runs in a thread."""
    return record("guarded", context)


@tercet.tool(on_unknown="ask")
async def payment(label: str, context: tercet.ToolContext) -> str:
    """Asks a person if its outcome is unknown."""
    result = record("payment", context)
    await pause()
    return result


def journey_with(child_agent):
    async def act(run):
        note(step=attrs.asdict(run))
        await pause()

    @tercet.tool(durable=True)
    async def journey(label: str, context: tercet.ToolContext) -> str:
        """Takes steps, and waits."""
        options = {"act": act, "see": lambda sight: note(sight=attrs.asdict(sight)), "together": together}
        return await journeys.travel(context, label, longest_wait=0.2, child_agent=child_agent, **options)

    return journey


async def answer(request):
    note(request=request.session_id)
    if holds_unsettled_call(request):
        note(unsettled=request.session_id)
    request.live.text("Thinking. ")
    await pause()
    last = next((message for message in reversed(request.messages) if message.role == "assistant"), None)
    parts = [part for part in last.parts if isinstance(part, tercet.ToolPart)] if last else []
    repeats = [Call(part.name, part.arguments) for part in parts if part.error == "Tool execution interrupted"]
    weights = {"effect": 6, "repeatable": 2, "guarded": 2, "payment": 1, "journey": 3}
    names = random.choices(list(weights), list(weights.values()), k=random.choice((0, 0, 1, 1, 3)))
    return repeats or [Call(name, {"label": os.urandom(6).hex()}) for name in names] or "Done."


def make_agent(name, *tools):
    tools = [effect, repeatable, guarded, payment, *tools]
    return tercet.Agent(
        name=name, model=ScriptedModel(answer), tools=tools, permissions={"guarded": "ask"}, max_steps=MAX_STEPS
    )


agent = make_agent("default", journey_with("helper"), make_agent("helper", journey_with(None)).as_tool())
