"""`tercet acp`, as an editor drives it."""

import itertools
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.provider import Gate, call, delta, finish, refuse, say
from tercet.gateway.front_ends.acp import SENT_AS_MESSAGE

MCP_SERVER = str(Path(__file__).parents[1] / "support" / "mcp_server.py")


class Editor:
    def __init__(self, process):
        self.process, self.updates, self.asked, self._ids = process, [], [], itertools.count(1)
        self.buffers = {}

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, method, *, choose=None, on_update=lambda update: None, **params):
        self.send(id=(id := next(self._ids)), method=method, params=params)
        for message in map(json.loads, self.process.stdout):
            if message.get("method") == "session/update":
                self.updates.append(message["params"]["update"])
                on_update(self.updates[-1])
            elif message.get("method", "").startswith("fs/"):
                self._use_buffer(message["id"], **message["params"])
            elif "method" in message:
                self.asked.append(message["params"])
                if choose is None:
                    return None
                self.send(id=message["id"], result={"outcome": {"outcome": "selected", "optionId": choose}})
            elif message["id"] == id:
                return message.get("result", message)
        raise AssertionError("the agent has ended")

    def _use_buffer(self, id, path, content=None, **_):
        if content is not None:
            self.buffers[path] = content
        if path in self.buffers:
            self.send(id=id, result=None if content is not None else {"content": self.buffers[path]})
        else:
            self.send(id=id, error={"code": -32002, "message": "not open"})

    def open(self, directory, *servers):
        return self.call("session/new", cwd=str(directory), mcpServers=servers)["sessionId"]

    def prompt(self, id, text="go", **options):
        return self.call("session/prompt", sessionId=id, prompt=[{"type": "text", "text": text}], **options)

    def text(self, kind="agent_message_chunk"):
        return "".join(each["content"]["text"] for each in self.updates if each["sessionUpdate"] == kind)


@pytest.fixture
def start(server, scripted):
    @contextmanager
    def start(*options, **abilities):
        arguments = ("acp", "--data", str(server.data), *scripted, *options)
        with server.popen(*arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=False) as process:
            try:
                editor = Editor(process)
                assert editor.call("initialize", protocolVersion=1, clientCapabilities={"fs": abilities})[
                    "agentCapabilities"
                ]["loadSession"]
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


def told(provider):
    return [each["content"] for each in provider.requests[-1].json["messages"] if each["role"] == "tool"]


def test_each_project_has_its_own_mcp_servers(start, server, provider, tmp_path):
    def shop(name):
        return {"name": name, "command": sys.executable, "args": [MCP_SERVER, "stdio"], "env": []}

    (other := tmp_path / "other").mkdir()
    provider.script = [call("my_shop_echo", text="hi"), say("ok")]
    with start() as editor:
        ids = [editor.open(server.work, shop("my shop")), editor.open(other, shop("stall")), editor.open(server.work)]
        for id, wanted in zip(ids, [{"my_shop_echo"}, {"stall_echo"}, set()], strict=True):
            provider.script.append(say("ok"))
            editor.prompt(id, choose="once")
            offered = {each["function"]["name"] for each in provider.requests[-1].json["tools"]}
            assert {name for name in offered if name.endswith("_echo")} == wanted
            assert told(provider) == ["hi"] * (id == ids[0])
        editor.process.stdin.close()
        assert editor.process.wait(30) == 0


@pytest.mark.parametrize("can_write", [True, False])
def test_unsaved_changes_are_read_and_kept(start, server, provider, can_write):
    for name in "ab":
        (server.work / name).write_text("one\n")
    provider.script = [call("read", path="a"), call("edit", path="a", old="one", new="1")]
    provider.script += [call("edit", path="b", old="one", new="two"), call("edit", path="b", old="two", new="3")]
    provider.script += [call("write", path="c", content="new"), say("ok")]
    with start(readTextFile=True, writeTextFile=can_write) as editor:
        editor.buffers = {str(server.work / "a"): "one\nunsaved\n", str(server.work / "b"): "one\n"}
        editor.prompt(editor.open(server.work), choose="once")
    assert "unsaved" in told(provider)[0] and ("Edited" if can_write else "save it") in told(provider)[1]
    assert editor.buffers[str(server.work / "a")] == ("1" if can_write else "one") + "\nunsaved\n"
    assert [(server.work / name).read_text() for name in "abc"] == ["one\n", "3\n", "new"]


def test_a_cancel_right_behind_its_prompt_stops_it(start, server, provider):
    provider.script = [[Gate()] for _ in range(5)]
    with start() as editor:
        for _ in range(5):
            params = {"sessionId": editor.open(server.work), "prompt": [{"type": "text", "text": "go"}]}
            both = [{"id": "p", "method": "session/prompt"}, {"method": "session/cancel"}]
            editor.process.stdin.write("".join(json.dumps(each | {"params": params}) + "\n" for each in both).encode())
            editor.process.stdin.flush()
            assert json.loads(editor.process.stdout.readline())["result"] == {"stopReason": "cancelled"}


def test_a_refused_prompt_is_not_sent_again(start, server, provider):
    provider.script = [say("fine"), [delta(content="no") + finish("content_filter")], say("fine")]
    with start() as editor:
        id = editor.open(server.work)
        reasons = [editor.prompt(id, text)["stopReason"] for text in ("one", "bad", "two")]
    assert reasons == ["end_turn", "refusal", "end_turn"]
    assert [each["content"] for each in provider.requests[-1].json["messages"][1:]] == ["one", "fine", "two"]


ASKING = """
import tercet

@tercet.tool(durable=True)
async def ask(context: tercet.ToolContext, seconds: float = 600) -> str:
    "Asks."
    return await context.wait_for("answer", request=f"Within {seconds:g}?", from_user=True, timeout=seconds)

@tercet.tool(durable=True, interruptible=False)
async def ship(context: tercet.ToolContext) -> str:
    "Waits."
    return await context.wait_for("parcel")

agent = tercet.Agent(tools=[tercet.Agent(name="helper", tools=[ask]).as_tool(description="Asks."), ask, ship])
"""


def test_an_answer_goes_to_the_question_that_was_shown_or_is_too_late(start, server, provider):
    (server.work / "asking.py").write_text(ASKING)
    provider.script = [call("helper", task="x"), call("ask"), say("blue it is"), call("ask", seconds=1), call("ask")]
    with start("--app", "asking.py:agent") as editor:
        editor.prompt(id := editor.open(server.work))
        editor.prompt(id, "blue")
        while len(provider.requests) < 5:
            time.sleep(0.05)
        editor.prompt(id, "late")
    assert provider.requests[2].json["messages"][-1]["content"] == "blue" and len(provider.requests) == 5
    assert editor.text().split("Within 1?")[1].split() == [*f"*({SENT_AS_MESSAGE})*".split(), "Within", "600?"]


def test_a_cancel_that_a_call_outlasts_says_what_is_waited_for(start, server, provider):
    (server.work / "asking.py").write_text(ASKING)
    provider.script = [call("ship")]
    with start("--app", "asking.py:agent") as editor:
        id = editor.open(server.work)

        def cancel(update):
            if update["sessionUpdate"] == "tool_call":
                time.sleep(0.5)
                editor.send(method="session/cancel", params={"sessionId": id})

        assert editor.prompt(id, on_update=cancel) == {"stopReason": "cancelled"}
    assert "ship waits for a signal" in editor.text()
