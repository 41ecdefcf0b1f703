"""A lead agent hands five topics to five researchers. The process is killed half-way, and the next one finishes.

Run it with `python examples/research_team.py`. It needs no key and no network.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile

import tercet
from tercet.testing import Call, ScriptedModel

TOPICS = ("tides", "wind", "sun", "rivers", "heat")


@tercet.tool(durable=True)
async def study(topic: str, context: tercet.ToolContext) -> str:
    """Buy a report, and wait until it has been read."""
    await context.step("buy", lambda: print(f"bought the report on {topic}\n", end="", flush=True))
    return f"{topic}: {await context.wait_for('read')}"


def research(request: tercet.ModelRequest) -> str | Call:
    last = request.messages[-1]
    return Call("study", {"topic": last.text}) if last.role == "user" else last.parts[0].output


def lead_the_team(request: tercet.ModelRequest) -> str | list[Call]:
    last = request.messages[-1]
    if last.role == "user":
        return [Call("researcher", {"task": topic}) for topic in TOPICS]
    return "; ".join(part.output for part in last.parts)


researcher = tercet.Agent(name="researcher", model=ScriptedModel(research), tools=[study])
lead = tercet.Agent(name="lead", model=ScriptedModel(lead_the_team), tools=[researcher.as_tool()])


async def read_reports(runtime: tercet.Runtime, count: int, verdict: str) -> None:
    waits = sorted(await runtime.waits(kind="signal"), key=lambda wait: TOPICS.index(wait.arguments["topic"]))
    for wait in waits[:count]:
        await (child := runtime.session(wait.session_id)).signal("read", verdict, call_id=wait.call_id)
        await child.wait()


async def begin_and_die(data: str) -> None:
    async with tercet.open_runtime(data, agents=[lead]) as runtime:
        await (await runtime.create_session("ses_lead")).prompt("Compare the sources of power", id="msg_compare")
        while len(await runtime.waits(kind="signal")) < len(TOPICS):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await read_reports(runtime, 2, "read before the kill")
        os.kill(os.getpid(), signal.SIGKILL)


async def finish(data: str) -> None:
    async with tercet.open_runtime(data, agents=[lead]) as runtime:
        await read_reports(runtime, 3, "read after it")
        print((await runtime.session("ses_lead").wait("msg_compare")).text)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(begin_and_die(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print("killed by signal", -subprocess.call([sys.executable, __file__, folder]))
            asyncio.run(finish(folder))
