import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from tercet.agents.agent import Agent
from tercet.agents.toolbox import Toolbox
from tercet.schema.errors import InvalidParams, ToolInterrupted, Unavailable
from tercet.schema.messages import FilePart, ImagePart
from tercet.tools.mcp.server import McpServer
from tercet.tools.tool import ToolError

SERVER = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py")]
HEADERS = {"Authorization": "Bearer letmein"}


@pytest.fixture(scope="module")
def base_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        with subprocess.Popen([*SERVER, str(fd)], pass_fds=[fd], stdin=subprocess.PIPE):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def shop(base_url):
    return McpServer("shop", url=f"{base_url}/mcp", headers=HEADERS)


@pytest.fixture(params=["mcp", "old/mcp"])
def any_era(base_url, request):
    return McpServer("shop", url=f"{base_url}/{request.param}", headers=HEADERS)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("tercet.tools.mcp.transports.EXIT_GRACE_SECONDS", 0.2)
    monkeypatch.setattr("tercet.tools.mcp.server.FIRST_LIST_WAIT_SECONDS", 60)
    monkeypatch.setattr("tercet.tools.mcp.server.RESTART_WAIT_SECONDS", 60)


@asynccontextmanager
async def running(server, restarts=5):
    """Restarts the server as a supervisor would, and yields the reasons."""
    failures = []

    async def keep():
        while len(failures) <= restarts:
            with pytest.raises(Unavailable) as raised:
                await server.run(lambda: None)
            failures.append(str(raised.value))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep)
        yield failures
        nursery.cancel_scope.cancel()


async def offered(server):
    return {tool.name: tool for tool in await server.tools()}


async def call(server, tool, /, **arguments):
    return await (await offered(server))[f"shop_{tool}"].run(arguments, None, None)


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)


def is_gone(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip()[:1] in (b"", b"Z")


async def why_it_fails(server):
    with pytest.raises(Unavailable) as raised:
        await server.run(lambda: None)
    return str(raised.value)


async def test_every_page_of_tools_is_offered_under_valid_names_that_lead_to_the_right_tool(any_era):
    async with running(any_era):
        tools = await offered(any_era)
        odd = [name for name in tools if "read" in name or "long" in name]
        assert [await tools[name].run({}, None, None) for name in odd] == [
            "files.read",
            "files_read",
            "é" + "long" * 30,
        ]
        assert odd[1] == "shop_files_read" and len(odd[2]) == 64
        assert tools["shop_echo"].spec.parameters == {"type": "object", "properties": {}}
        assert await any_era.tools() is await any_era.tools()


async def test_a_tool_asks_and_is_not_idempotent_whatever_the_server_says(shop, workspace):
    async with running(shop):
        verdict = await Toolbox(Agent(tools=[shop]), workspace).judge("shop_echo", {}, lambda name: ())
    assert (verdict.action, verdict.idempotent) == ("ask", False)


async def test_each_kind_of_content_becomes_text_or_a_file(shop):
    content = [
        {"type": "text", "text": "héllo"},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "resource_link", "name": "log", "uri": "file:///log"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAAA"}},
        {"type": "resource", "resource": {"uri": "file:///c.pdf", "blob": "AAAA", "mimeType": "application/pdf"}},
    ]
    async with running(shop):
        assert (await call(shop, "answer", content=content, structuredContent={"n": 1})) == [
            "héllo",
            ImagePart("image/png", "AAAA"),
            "[link to log: file:///log]",
            "[resource file:///a]\ninside",
            "[binary resource file:///b, not shown]",
            FilePart("application/pdf", "AAAA", "c.pdf"),
            '{"n": 1}',
        ]
        assert await call(shop, "answer", content=[], structuredContent={"é": 1}) == '{"é": 1}'


async def test_the_server_s_errors_go_to_the_model_and_leave_the_connection_alone(shop):
    async with running(shop) as failures:
        with pytest.raises(ToolError, match=r"^sold out$"):
            await call(shop, "answer", content=[{"type": "text", "text": "sold out"}], isError=True)
        with pytest.raises(ToolError, match="answered with an error: no such order"):
            await call(shop, "refuse")
        assert (await call(shop, "echo", text="hi"), failures) == ("hi", [])


async def test_a_call_that_times_out_says_that_it_may_have_run(base_url):
    server = McpServer("shop", url=f"{base_url}/mcp", headers=HEADERS, timeout=0.05)
    async with running(server):
        with pytest.raises(ToolError, match=r"no answer in 0\.05 s\. The call may have run"):
            await call(server, "hang")


async def test_a_changed_list_is_followed_and_its_schemas_are_made_sendable(shop):
    either = [{"properties": {"id": {"type": "integer"}}}, {"properties": {"id": {"type": "string"}}}]
    async with running(shop):
        await call(shop, "grow", name="huge", inputSchema={"type": "object", "maxProperties": 2**70})
        await call(shop, "grow", name="new", inputSchema={"type": "object", "oneOf": either})
        with trio.fail_after(30):
            while "shop_new" not in (tools := await offered(shop)):
                await trio.sleep(0.01)
    assert "shop_huge" not in tools
    assert tools["shop_new"].spec.parameters == {
        "type": "object",
        "properties": {"id": {"anyOf": [{"type": "integer"}, {"type": "string"}]}},
    }


async def test_a_changed_list_is_followed_on_the_older_protocol(base_url):
    server = McpServer("shop", url=f"{base_url}/old/mcp", headers=HEADERS)
    async with running(server):
        with trio.fail_after(30):
            # An announcement is lost if the stream that carries it is not open yet.
            while "shop_later" not in await offered(server):
                await call(server, "grow", name="later", inputSchema={"type": "object"})
        assert await call(server, "later") == "later"


async def test_an_http_server_that_dies_interrupts_the_call_and_never_gets_it_again(any_era, tmp_path):
    ledger = tmp_path / "ledger"
    async with running(any_era):
        with pytest.raises(ToolInterrupted):
            await call(any_era, "die", ledger=str(ledger))
        await call(any_era, "echo", ledger=str(ledger))
    assert ledger.read_text().split() == ["die", "echo"]


async def test_a_stdio_server_that_dies_interrupts_its_calls_and_comes_back(tmp_path):
    server, ledger = McpServer("shop", command=[*SERVER, "stdio"]), tmp_path / "ledger"

    async def interrupted(tool):
        with pytest.raises(ToolInterrupted):
            await call(server, tool, ledger=str(ledger))

    async with running(server) as failures:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupted, "hang")
            await until(lambda: ledger.exists() and ledger.read_text())
            nursery.start_soon(interrupted, "die")
        await call(server, "echo", ledger=str(ledger))
    assert ledger.read_text().split() == ["hang", "die", "echo"]
    assert failures == ["the MCP server 'shop' is unavailable: it exited with status 3: out of memory"]


async def test_a_stdio_server_gets_only_its_own_environment_and_ends_with_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hidden-key")
    monkeypatch.setenv("TERCET_TOKEN", "hidden-token")
    server = McpServer("shop", command=[*SERVER, "stdio"], env={"SHOP": "open"}, cwd=tmp_path)
    async with running(server):
        report = await call(server, "process")
    process = json.loads(report)
    assert (process["cwd"], process["env"]["SHOP"], "hidden-" in report) == (str(tmp_path), "open", False)
    assert is_gone(process["pid"])

    monkeypatch.setattr("tercet.tools.mcp.server.RESTART_WAIT_SECONDS", 0.01)
    with pytest.raises(ToolError, match="unavailable, so the call did not run: it has stopped"):
        await call(server, "echo")


async def test_a_server_that_never_answers_holds_up_nothing_and_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr("tercet.tools.mcp.server.FIRST_LIST_WAIT_SECONDS", 0.05)
    pids = tmp_path / "pids"
    server = McpServer("shop", command=["sh", "-c", "trap '' TERM; sleep 60 & echo $$ $! > pids; wait"], cwd=tmp_path)
    async with trio.open_nursery() as nursery:
        await nursery.start(lambda task_status: server.run(task_status.started))
        assert await server.tools() == ()
        await until(lambda: pids.exists() and pids.read_text())
        nursery.cancel_scope.cancel()
    await until(lambda: all(map(is_gone, pids.read_text().split())))


async def test_a_server_that_ignores_its_input_ends_when_tercet_is_killed(tmp_path):
    pid = tmp_path / "pid"
    host = (
        "import trio; from tercet.tools.mcp.server import McpServer;"
        "trio.run(McpServer('shop', command=['sh', '-c', 'echo $$ > pid; exec sleep 60']).run, print)"
    )
    with subprocess.Popen([sys.executable, "-c", host], cwd=tmp_path) as tercet:
        try:
            await until(lambda: pid.exists() and pid.read_text())
        finally:
            tercet.kill()
    await until(lambda: is_gone(int(pid.read_text())))


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["./no-such-program"], "No such file or directory: './no-such-program'): check its command"),
        (["sh", "-c", "echo bad key $SHOP_KEY >&2; exit 2"], "it exited with status 2: bad key $SHOP_KEY"),
        (["sh", "-c", "sleep 60 & exit 4"], "it exited with status 4"),
        (["sh", "-c", "exec sleep 60 >&-"], "it closed its output"),
        (["head", "-c", "17000000", "/dev/zero"], "it sent a message of more than 16,777,216 bytes"),
    ],
)
async def test_a_program_that_fails_says_why_and_offers_no_tools(command, reason):
    server = McpServer("shop", command=command, env={"SHOP_KEY": "hidden-key"})
    assert reason in await why_it_fails(server)
    assert await server.tools() == ()


async def test_a_refused_token_is_named_without_being_shown(base_url):
    server = McpServer("shop", url=f"{base_url}/mcp?key=hidden", headers={"Authorization": "Bearer hidden"})
    assert (await why_it_fails(server)).endswith("'shop' is unavailable: it answered HTTP 401: check its headers")
    assert "hidden" not in repr(server)


async def test_an_address_where_nothing_listens_says_so():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = McpServer("shop", url=f"http://127.0.0.1:{unused.getsockname()[1]}/mcp")
        assert "cannot connect" in await why_it_fails(server)


def test_one_server_value_serves_one_event_loop_after_another(shop):
    async def echo():
        async with running(shop):
            return await call(shop, "echo", text="hi")

    assert [trio.run(echo), trio.run(echo)] == ["hi", "hi"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either a command or a url"),
        ({"command": ["x"], "url": "http://127.0.0.1"}, "either a command or a url"),
        ({"command": "shop --stdio"}, "a list of strings"),
        ({"command": []}, "empty command"),
        ({"command": ["x"], "env": {"PORT": 80}}, "env whose names and values are strings"),
        ({"command": ["x"], "headers": {"A": "b"}}, "headers would do nothing"),
        ({"command": ["x"], "timeout": 0}, "positive number of seconds"),
        ({"url": "localhost:80"}, "needs a url like"),
        ({"url": "http://me:hidden@127.0.0.1"}, "credentials in headers"),
        ({"url": "http://127.0.0.1", "headers": {"A": "hidden\n"}}, "no line break"),
        ({"url": "http://127.0.0.1", "cwd": "."}, "would do nothing"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message):
    with pytest.raises(InvalidParams, match=message) as raised:
        McpServer("shop", **settings)
    assert "hidden" not in str(raised.value)


def test_a_missing_extra_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InvalidParams, match="install Tercet with its `mcp` extra"):
        McpServer("shop", command=["shop"])
