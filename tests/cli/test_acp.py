"""`tercet acp`, as an editor drives it."""

import itertools
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.provider import Gate, call, delta, refuse, say

MCP_SERVER = str(Path(__file__).parents[1] / "support" / "mcp_server.py")


class Editor:
    def __init__(self, process):
        self.process, self.updates, self.asked, self._ids = process, [], [], itertools.count(1)

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, method, *, choose=None, on_update=lambda update: None, **params):
        self.send(id=(id := next(self._ids)), method=method, params=params)
        for message in map(json.loads, self.process.stdout):
            if message.get("method") == "session/update":
                self.updates.append(message["params"]["update"])
                on_update(self.updates[-1])
            elif "method" in message:
                self.asked.append(message["params"])
                if choose is None:
                    return None
                self.send(id=message["id"], result={"outcome": {"outcome": "selected", "optionId": choose}})
            elif message["id"] == id:
                return message.get("result", message)
        raise AssertionError("the agent has ended")

    def prompt(self, id, text="go", **options):
        return self.call("session/prompt", sessionId=id, prompt=[{"type": "text", "text": text}], **options)

    def text(self, kind="agent_message_chunk"):
        return "".join(each["content"]["text"] for each in self.updates if each["sessionUpdate"] == kind)


@pytest.fixture
def start(server, scripted):
    @contextmanager
    def start(*options):
        arguments = ("acp", "--data", str(server.data), *scripted, *options)
        with server.popen(*arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=False) as process:
            try:
                editor = Editor(process)
                assert editor.call("initialize", protocolVersion=1)["agentCapabilities"]["loadSession"]
                yield editor
            finally:
                process.kill()

    return start


def test_an_editor_approves_a_diff_cancels_and_hears_of_failures(start, server, provider):
    (server.work / "a").write_text("old\n")
    provider.script = [call("write", path="a", content="new\n"), call("shell", command="false"), say("ok")]
    provider.script += [[delta(content="Hal"), Gate()], refuse(401, "wrong key")]
    with start() as editor:
        id = editor.call("session/new", cwd=str(server.work), mcpServers=[])["sessionId"]
        assert (editor.prompt(id, choose="once"), editor.text()) == ({"stopReason": "end_turn"}, "ok")
        diff = {"type": "diff", "path": str(server.work / "a"), "oldText": "old\n", "newText": "new\n"}
        assert editor.asked[0]["toolCall"]["content"] == [diff] and (server.work / "a").read_text() == "new\n"
        assert [each["status"] for each in editor.updates if each["sessionUpdate"] == "tool_call_update"] == [
            "completed",
            "failed",
        ]
        cancelled = editor.prompt(
            id, on_update=lambda _: editor.send(method="session/cancel", params={"sessionId": id})
        )
        assert cancelled == {"stopReason": "cancelled"} and "wrong key" in editor.prompt(id)["error"]["message"]
        assert "params.prompt" in editor.call("session/prompt", sessionId=id, prompt=1)["error"]["message"]
        assert editor.call("session/fly")["error"]["code"] == -32601
        editor.process.stdin.close()
        assert editor.process.wait(30) == 0


def test_a_session_that_was_killed_at_an_approval_is_loaded_and_goes_on(start, server, provider):
    provider.script = [say("first"), call("pay", to="ann"), say("paid")]
    with start("--app", "app.py:agent") as editor:
        id = editor.call("session/new", cwd=str(server.work), mcpServers=[])["sessionId"]
        editor.prompt(id, "one")
        editor.prompt(id, "two")
    with start("--app", "app.py:agent") as editor:
        editor.call("session/load", sessionId=id, cwd=str(server.work), mcpServers=[], choose="once")
        assert (editor.text("user_message_chunk"), editor.text()) == ("onetwo", "first")
        while "paid" not in editor.text():
            editor.call("initialize", choose="once")
    assert (server.work / "ledger").read_text() == "ann\n"


def test_the_editors_mcp_servers_are_the_agents_too(start, server, provider):
    provider.script = [call("my_shop_echo", text="hi")]
    shop = {"name": "my shop", "command": sys.executable, "args": [MCP_SERVER, "stdio"], "env": []}
    with start() as editor:
        editor.prompt(editor.call("session/new", cwd=str(server.work), mcpServers=[shop])["sessionId"], choose="once")
    assert provider.requests[-1].json["messages"][-1]["content"] == "hi"
