import os
import subprocess
import sys

from crashes.load import SERVER_ENVIRONMENT

BLOCKED = """
import signal, time, trio, tercet

async def spin() -> None:
    signal.raise_signal(signal.SIGINT)
    time.sleep(600)

async def main():
    async with tercet.open_runtime("data", [tercet.Agent(model="demo", tools=[spin])]) as runtime:
        session = await runtime.create_session()
        await session.wait((await session.prompt("call spin {}")).id)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except* KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_at_random_moments_is_all_that_comes_out():
    command = [sys.executable, "-m", "crashes.signals", "--count", "4"]
    done = subprocess.run(command, env=os.environ | SERVER_ENVIRONMENT, capture_output=True, text=True)
    assert done.stdout == "4 SIGINTs, 0 internal errors or hangs\n", done.stderr


def test_a_real_ctrl_c_inside_a_tool_stops_the_host(tmp_path):
    done = subprocess.run([sys.executable, "-c", BLOCKED], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "stopped\n", done.stderr
