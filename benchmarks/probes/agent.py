"""The turn on Tercet, embedded or through a client."""

import time
from collections.abc import Sequence

import trio

import tercet
from benchmarks.workload import ANSWER, expect, expect_transcript, prompt, result_of
from tercet.testing import Call, ScriptedModel

STORE = "tercet.sqlite3"


@tercet.tool
async def perform(task: str) -> str:
    """Perform a task."""
    return result_of(task)


def decide(request: tercet.ModelRequest) -> str | Call:
    last = request.messages[-1]
    return Call("perform", {"task": last.parts[0].text}) if last.role == "user" else ANSWER


agent = tercet.Agent(model=ScriptedModel(decide), tools=[perform])


async def take_turn(session: tercet.SessionHandle, number: int) -> None:
    receipt = await session.prompt(prompt(number), id=f"msg_{session.id[4:]}.{number}")
    outcome = await session.wait(receipt.id)
    expect(outcome.text == ANSWER and not receipt.duplicate, f"{session.id} gave {outcome}")


async def converse(session: tercet.SessionHandle, turns: int) -> None:
    for number in range(turns):
        await take_turn(session, number)


async def time_turns(sessions: Sequence[tercet.SessionHandle], turns: int) -> float:
    """The seconds until all the sessions, at once, have taken their turns, one after another."""
    began = time.monotonic()
    async with trio.open_nursery() as nursery:
        for session in sessions:
            nursery.start_soon(converse, session, turns)
    return time.monotonic() - began


async def verify(session: tercet.SessionHandle, turns: int) -> None:
    page = await session.messages()
    messages = list(page.messages)
    while page.more:
        page = await session.messages(after=messages[-1].seq)
        messages += page.messages
    parts = [part for message in messages if message.role != "system" for part in message.parts]
    found = [part.output if isinstance(part, tercet.ToolPart) else part.text for part in parts]
    expect_transcript(session.id, found, turns)
