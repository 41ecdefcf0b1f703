"""`run` and `chat` on a pseudo-terminal."""

import contextlib
import json
import os
import pty
import re
import select

import pytest

from support.process import until
from support.provider import Gate, call, delta, say

ASKING = """
import tercet

@tercet.tool(durable=True)
async def order(context: tercet.ToolContext) -> str:
    return await context.wait_for("colour", request="Which colour?")

@tercet.tool(on_unknown="ask")
def pay() -> str:
    raise TimeoutError

agent = tercet.Agent(tools=[order, pay])
"""


class Terminal:
    def __init__(self, server, *arguments, **environment):
        self._ours, theirs = pty.openpty()
        environment = server.environment | {"TERM": "xterm", "TERCET_DATA": str(server.data)} | environment
        self.process = server.popen(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        self.output = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        print(self.output.decode(errors="replace"))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        until(lambda: text.encode() in self._read(), 30)

    def wait(self):
        until(lambda: self._read() and self.process.poll() is not None, 30)
        self._read()
        return self.process.returncode

    def _read(self):
        with contextlib.suppress(OSError):
            while select.select([self._ours], [], [], 0)[0] and (more := os.read(self._ours, 65536)):
                self.output += more
        return self.output


@pytest.fixture
def options(scripted):
    return "--app", "app.py:agent", "--session", "ses_a", *scripted


def test_run_streams_and_asks_on_a_terminal(server, provider, options):
    gate = Gate()
    provider.script = [[delta(content="Paying\x1b]0;title\x07 now"), gate, *call("pay", to="ann")], say("sent")]
    with Terminal(server, "run", "go", *options, NO_COLOR="1") as terminal:
        terminal.expect("Paying")
        terminal.type("always\n")
        terminal.expect("always")
        gate.open()
        terminal.expect("Allow it?")
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert b'to: "ann"' in terminal.output and b"approved, from now on" not in terminal.output
    assert b"\x1b" not in terminal.output.replace(b"\r\x1b[K", b"")
    assert (server.work / "ledger").read_text() == "ann\n"


def test_chat_approves_steers_and_interrupts(cli, server, provider, options):
    gate = Gate()
    provider.script = [call("pay", to="ann"), [delta(content="thinking"), gate, *say(" done")], call("hold")]
    with Terminal(server, "chat", *options) as terminal:
        terminal.expect("Ctrl-D")
        terminal.type("go\r")
        terminal.expect("needs approval")
        terminal.type("y\r")
        terminal.expect("thinking")
        terminal.type("and hold\r/nonsense\r")
        terminal.expect("no such command")
        gate.open()
        until((server.work / "holding").exists)
        terminal.type("\x03")
        terminal.expect("■ interrupted")
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert terminal.output.count(b"needs approval") == 1
    assert (server.work / "ledger").read_text() == "ann\n"
    assert re.search(r"thinking done\n\nmsg_\w+\n> and hold\n", cli("show", "ses_a").out)
    assert not list(server.home.iterdir())


def test_chat_refuses_a_pipe(cli):
    assert "tercet run" in cli("chat").refusal


def test_chat_mends_a_file_with_diffs_live_output_and_undo(cli, server, provider, scripted):
    (server.work / "a.py").write_text("x = 1\ny = 2\n")
    slow = "echo live$((6*7)); until test -e go; do sleep 0.02; done; echo broken; exit 3"
    provider.script = [call("write", path="a.py", content="x = 1\ny = 3\n"), call("shell", command=slow)]
    provider.script += [call("shell", command="ls a.py"), call("shell", command="ls -l go"), say("mended")]
    with Terminal(server, "chat", *scripted, NO_COLOR="1") as terminal:
        for awaited, keys in [("Ctrl-D", "mend it"), ("+y = 3", "y"), ("a allows exactly `echo", "y")]:
            terminal.expect(awaited)
            terminal.type(f"{keys}\r")
        terminal.expect("│ live42")
        (server.work / "go").touch()
        for awaited, keys in [("f allows `ls *`", "f"), ("mended", "/cost"), ("50 tokens in", "/fork")]:
            terminal.expect(awaited)
            if keys == "/fork":
                until(lambda: b"/help" in terminal._read().rpartition(b"mended")[2])
                terminal.type("/undo\r")
                terminal.expect("restored")
            terminal.type(f"{keys}\r")
        until(lambda: b"/help" in terminal._read().partition(b"Leaving")[2].partition(b"openai/x")[2])
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert all(text.encode() in terminal.output for text in ("replaces the whole file", "✗ shell  [Exit status 3.]"))
    assert (terminal.output.count(b"needs approval"), (server.work / "a.py").read_text()) == (3, "x = 1\ny = 2\n")
    assert len(json.loads(cli("sessions", "--json").out)["sessions"]) == 2


def test_chat_continues_and_answers_a_question_and_an_unknown_outcome(cli, server, provider, scripted):
    (server.work / "asking.py").write_text(ASKING)
    options = ("--app", "asking.py:agent", *scripted)
    provider.script = [call("order"), call("pay"), say("all done")]
    assert cli("run", "go", *options).status == 3
    with Terminal(server, "chat", "--continue", *options) as terminal:
        for awaited, keys in [("Your answer?", "blue"), ("Did it happen?", "y receipt 7")]:
            terminal.expect(awaited)
            terminal.type(f"{keys}\r")
        terminal.expect("all done")
    assert [each["content"] for each in provider.requests[-1].json["messages"] if each["role"] == "tool"] == [
        "blue",
        "receipt 7",
    ]


def test_continue_does_not_go_back_to_before_a_clear(cli, server, provider, scripted):
    provider.script = [say("the old answer")]
    with Terminal(server, "chat", *scripted, NO_COLOR="1") as terminal:
        terminal.expect("Ctrl-D")
        terminal.type("go\r")
        until(lambda: b"/help" in terminal._read().partition(b"the old answer")[2])
        terminal.type("/clear\r")
        until(lambda: b"/help" in terminal._read().partition(b"Leaving")[2].partition(b"openai/x")[2])
        terminal.type("/exit\r")
        assert terminal.wait() == 0
    with Terminal(server, "chat", "--continue", *scripted) as terminal:
        terminal.expect("Ctrl-D")
    assert b"the old answer" not in terminal.output


def test_a_chat_that_was_never_used_leaves_no_session(cli, server, scripted):
    with Terminal(server, "chat", *scripted) as terminal:
        terminal.expect("Ctrl-D")
        terminal.type("/exit\r")
        assert terminal.wait() == 0
    assert json.loads(cli("sessions", "--json").out)["sessions"] == []
