"""Ctrl-C ends a host on any loop as it does on Trio: work is cut off, cleans up, and is recovered."""

import signal
import subprocess
import sys

import pytest

import tercet.blocking
from tercet.testing import ScriptedModel

SET_UP = '''
import asyncio, tercet, tercet.blocking

async def work() -> str:
    """Never ends."""
    try:
        print("started", flush=True)
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.01)
        print("cleaned up", flush=True)

agents = [tercet.Agent(model="demo", tools=[work])]
'''
HOSTS = {
    "asyncio": """
async def main():
    async with tercet.open_runtime("data", agents) as runtime:
        session = await runtime.create_session("ses_a")
        await session.wait((await session.prompt("call work {}")).id)

asyncio.run(main())
""",
    "blocking": """
with tercet.blocking.open_runtime("data", agents) as runtime:
    session = runtime.create_session("ses_a")
    session.wait(session.prompt("call work {}").id)
""",
}


@pytest.mark.parametrize("name", HOSTS)
def test_ctrl_c(name, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SET_UP + HOSTS[name]], cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            said, errors = process.communicate(timeout=15)
        finally:
            process.kill()
    assert (said, errors.splitlines()[-1]) == ("cleaned up\n", "KeyboardInterrupt")
    agent = tercet.Agent(model=ScriptedModel(lambda request: "went on"))
    with tercet.blocking.open_runtime(tmp_path / "data", [agent]) as runtime:
        session = runtime.session("ses_a")
        assert session.wait().text == "went on"
        assert [event.data["unknown"] for event in session.events() if event.type == "session.tool.failed"] == [True]
