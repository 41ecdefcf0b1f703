"""The real commands."""

import os
import subprocess
from contextlib import contextmanager

import pytest
import trio

import tercet
from support.agents import ask, tool_parts
from support.process import Server, until
from tercet.cli.main import run_command

APP = """
import tercet
from tercet.testing import Call, ScriptedModel

def answer(request):
    last = request.messages[-1]
    if last.synthetic:
        return Call("shell", {"command": "echo again"})
    return Call("shell", {"command": last.text}) if last.role == "user" else "done"

agent = tercet.Agent(model=ScriptedModel(answer), tools=tercet.builtin_tools, permissions={"shell": "allow"})
"""
# The FIFO reads as ended once the last process that holds it has gone.
LINGER = "exec 3>fifo; echo ran >> runs; sleep 60 & wait"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process, and returns its output, or its error line."""

    def command(*words):
        monkeypatch.setattr("sys.argv", ["tercet", *map(str, words)])
        monkeypatch.setattr("tercet.cli.process.log_to_standard_error", lambda level: None)
        monkeypatch.setattr("tercet.cli.process.on_signals", lambda *_: None)
        monkeypatch.setattr("tercet.cli.process.raise_open_file_limit", lambda: None)
        capsys.readouterr()
        with open(os.devnull) as nothing:
            monkeypatch.setattr("sys.stdin", nothing)
            status = run_command()
        printed = capsys.readouterr()
        return (printed.err if status else printed.out).strip()

    return command


@contextmanager
def workspace(server, token, directory):
    arguments = ("workspace", "--url", server.url, "--tenant", "red", "--name", "box", "--directory", directory)
    environment = server.environment | {"TERCET_TOKEN": token}
    with server.popen(*arguments, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith(f"connected to {server.url}/t/red as box")
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_tenants_remote_command_is_never_repeated_whichever_end_is_killed(tmp_path, command):
    server, far = Server(tmp_path, "--tenants", "--app", "app.py:agent"), tmp_path / "far"
    (server.work / "app.py").write_text(APP)
    far.mkdir()
    os.mkfifo(far / "fifo")

    def visit(work):
        async def connected():
            async with tercet.connect(f"{server.url}/t/red", token=token) as client:
                return await work(await client.create_session("ses_a", workspace="box"))

        return trio.run(connected)

    def kill_in_a_command(kill, runs):
        visit(lambda session: session.prompt(LINGER))
        with open(far / "fifo") as fifo:
            until(lambda: (far / "runs").exists() and (far / "runs").read_text() == "ran\n" * runs)
            kill()
            assert fifo.read() == ""

    with server:
        token = command("token", "red", "--data", server.data)
        with workspace(server, token, far) as first:
            visit(lambda session: ask(session, "echo [$TERCET_TOKEN]"))
            kill_in_a_command(server.kill, 1)
            server.start()
            assert "shell echo again\n" in first.stdout
            visit(lambda session: session.wait())
            kill_in_a_command(first.kill, 2)
        with workspace(server, token, far) as second:
            assert visit(lambda session: session.wait()).status == "completed"
            assert (
                command("run", "touch made", "--data", server.data, "--tenant", "red", "--workspace", "box") == "done"
            )
            assert (far / "made").exists()
            second.terminate()
            assert (second.wait(), second.stdout.read()) == (0, "shell touch made\nstopped\n")
        interrupted = "Tool execution interrupted"
        assert [part.output or part.error for part in visit(tool_parts)] == [
            "[]\n",
            interrupted,
            "again\n",
            interrupted,
        ]
        assert (far / "runs").read_text() == "ran\nran\n" and "tercet.session[red]: ses_a: recovered" in server.log

        for _ in ("through the server", "without it"):
            assert "ses_a" in command("sessions", "--data", server.data, "--tenant", "red")
            assert "pass --tenant NAME" in command("sessions", "--data", server.data)
            assert "there is no tenant blue" in command("check", "--data", server.data, "--tenant", "blue")
            if server.process.poll() is None:
                assert server.stop() == 0
        assert "Copied" in command("backup", tmp_path / "copy", "--data", server.data, "--tenant", "red")


async def test_a_workspace_with_a_wrong_token_or_path_gives_up(open_site, work):
    for path, token, error in (("/t/red", "wrong", tercet.InvalidParams), ("", "test-token", tercet.NotFound)):
        with pytest.raises(error):
            async with open_site({}) as site:
                await site.offer(work, path=path, token=token)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("serve --port 0 --tenants --database postgresql://127.0.0.1:1/none", "cannot use --database"),
        ("serve --port 0 --local-workspace --no-local-workspace", "contradict"),
        ("sessions --tenant ../up", "a tenant's name must be"),
        ("token red", "no server has run"),
        ("run hello --workspace box", "needs a server"),
    ],
)
def test_a_wrong_command_says_why_and_stores_nothing(command, tmp_path, words, cause):
    assert cause in command(*words.split(), "--data", tmp_path / "data")
    assert not (tmp_path / "data").exists()
