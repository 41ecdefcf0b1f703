import gc
import os
import sys

import pytest
import trio
import trio.testing

from tercet.workspace import processes
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Command

# A grandchild that ignores polite signals, and holds the pipe `alive` open for as long as it lives.
STUBBORN = "(trap '' TERM HUP; echo up; exec sleep 60) > alive &"

HOST = """
import sys, trio
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Command

async def main():
    workspace = LocalWorkspace(sys.argv[1])
    await workspace.run(Command(sys.argv[2], 60))
    await workspace.run(Command(sys.argv[2] + " wait", 60))

trio.run(main)
"""


class Witness:
    """Tells when the processes that write to a named pipe are up, and when all of them have gone."""

    def __init__(self, path):
        os.mkfifo(path)
        self.pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    async def next(self):
        with trio.fail_after(20):
            await trio.lowlevel.wait_readable(self.pipe)
        return {b"up\n": "up", b"": "gone"}[os.read(self.pipe, 3)]


@pytest.fixture
def witness(work):
    witness = Witness(work / "alive")
    yield witness
    os.close(witness.pipe)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("echo one; echo two >&2; printf three; exit 3", "one\ntwo\nthree\n[Exit status 3.]"),
        ("cat; echo end of input", "end of input\n"),
        ("printf 'a\\377b'", "a\ufffdb"),
        ("kill -9 $$", "[Ended by signal 9.]"),
        ("exec >&- 2>&-; exit 4", "[Exit status 4.]"),
    ],
)
async def test_a_command_gives_its_output_and_how_it_ended(box, command, text):
    assert await box.text("shell", command=command) == text


async def test_a_command_runs_in_the_directory(box, work):
    assert await box.text("shell", command="pwd") == f"{work}\n"
    work.rmdir()
    assert f"Cannot run a command in {work}" in await box.error("shell", command="pwd")


async def test_secrets_are_not_in_a_commands_environment(bench, work, monkeypatch):
    hidden = {
        "OPENAI_API_KEY": "sk-0123456789abcdef",
        "COPY": "Bearer sk-0123456789abcdef",
        "TERCET_TOKEN": "t",
        "MY_KEY": "k",
        "LINK": "http://localhost/#gateway-token",
    }
    for name, value in {**hidden, "KEPT": "text"}.items():
        monkeypatch.setenv(name, value)
    workspace = LocalWorkspace(str(work), secrets=lambda: ["gateway-token", "x", ""], hidden_variables=["MY_KEY"])
    command = "echo " + "".join(f"${name}" for name in [*hidden, "KEPT"])
    assert await bench(workspace=workspace).text("shell", command=command) == "text\n"


async def test_a_timeout_kills_the_group_and_keeps_the_output(box, witness, mock_clock):
    async def let_time_pass():
        assert await witness.next() == "up"
        await trio.testing.wait_all_tasks_blocked(0.05)
        mock_clock.jump(6)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(let_time_pass)
        error = await box.error("shell", command=f"echo early; {STUBBORN} wait", timeout=5)
    assert error == "early\n[The command timed out after 5 s, and was killed.]"
    assert await witness.next() == "gone"


async def test_cancellation_kills_the_group(workspace, witness):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(workspace.run, Command(f"{STUBBORN} wait", 60))
        assert await witness.next() == "up"
        nursery.cancel_scope.cancel()
    assert await witness.next() == "gone"


async def test_running_and_background_commands_end_when_tercet_is_killed(work, witness):
    host = await trio.lowlevel.open_process([sys.executable, "-c", HOST, str(work), STUBBORN])
    try:
        assert [await witness.next(), await witness.next()] == ["up", "up"]
    finally:
        host.kill()
        await host.wait()
    assert await witness.next() == "gone"


async def test_a_background_child_outlives_its_call_and_can_go_on_writing(box, workspace, work, witness):
    os.mkfifo(work / "go")
    command = f"(cat go; head -c 500000 /dev/zero && {{ {STUBBORN} }}) & echo started"
    assert await box.text("shell", command=command) == "started\n"
    await box.text("shell", command="echo > go")
    assert await witness.next() == "up"
    workspace.close()
    assert await witness.next() == "gone"


async def test_background_children_end_when_the_workspace_is_dropped(work, witness):
    workspace = LocalWorkspace(str(work))
    await workspace.run(Command(STUBBORN, 60))
    assert await witness.next() == "up"
    del workspace
    gc.collect()
    assert await witness.next() == "gone"


async def test_only_so_many_calls_keep_background_children(workspace, witness, monkeypatch):
    monkeypatch.setattr(processes, "MAX_BACKGROUND_GROUPS", 1)
    await workspace.run(Command(STUBBORN, 60))
    assert await witness.next() == "up"
    await workspace.run(Command("sleep 60 &", 60))
    assert await witness.next() == "gone"


async def test_a_background_child_that_never_stops_writing_does_not_hang_the_call(workspace):
    assert (await workspace.run(Command("yes &", 60))).stopped is None


async def test_endless_output_is_stopped_and_only_its_ends_are_kept(box, monkeypatch):
    monkeypatch.setattr(processes, "KEPT_BYTES", 100_000)
    monkeypatch.setattr(processes, "MAX_OUTPUT_BYTES", 2_000_000)
    result = await box.call("shell", command="echo first; yes")
    assert result.failed and result.text.startswith("first\ny\n") and "too much output" in result.text
    assert len(result.whole) < 201_000 and "are lost" in result.whole


async def test_commands_leave_no_descriptor_open(workspace):
    await workspace.run(Command("true", 60))
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(5):
        await workspace.run(Command("true", 60))
    assert len(os.listdir("/dev/fd")) <= before
