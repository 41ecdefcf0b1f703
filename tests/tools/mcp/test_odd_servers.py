"""MCP servers that bend the specification (2025-11-25: Pagination, Tools, and Streamable HTTP's sessions)."""

import json
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from support.provider import Gate, Provider, Response
from tercet.schema.errors import ToolInterrupted, Unavailable
from tercet.tools.mcp.server import McpServer
from tercet.tools.tool import ToolError

STOCK = {"name": "stock", "inputSchema": {"type": "object"}}


class Odd:
    def __init__(self):
        self.pages, self.result, self.session, self.lists = {None: {"tools": [STOCK]}}, {"content": []}, "1", 0

    status, error, gate, about = None, None, None, {}

    def __call__(self, request):
        message, headers = request.json or {}, {"content-type": "application/json", "mcp-session-id": self.session}
        method, reply = message.get("method"), {"error": {"code": -32603, "message": "not now"}}
        if self.status:
            self.lists += method == "tools/list"
            return Response(self.status, ["busy"])
        if "id" not in message:
            return Response(202 if message else 405, [])
        if method == "initialize":
            about = {"serverInfo": {"name": "odd", "version": "1"}, "capabilities": {"tools": {}}}
            reply = {"result": {"protocolVersion": "2025-11-25", **about, **self.about}}
        elif request.headers.get("mcp-session-id") != self.session:
            return Response(400, ["Bad Request: No valid session ID provided"])
        elif method == "tools/call":
            reply = {"error": self.error} if self.error else {"result": self.result}
        elif page := self.pages.get(message.get("params", {}).get("cursor")):
            reply = {"result": page}
        self.lists += method == "tools/list"
        held = [self.gate] if self.gate and method == "tools/call" else []
        return Response(200, [*held, json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})], headers)

    @asynccontextmanager
    async def running(self):
        async def keep():
            while True:
                with suppress(Unavailable):
                    await server.run(lambda: None)
                self.losses += 1

        with Provider(default=self) as provider:
            server, self.losses = McpServer("shop", url=provider.url), 0
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep)
                yield {tool.name: tool for tool in await server.tools()}
                nursery.cancel_scope.cancel()


@pytest.fixture
def odd(monkeypatch):
    monkeypatch.setattr("tercet.tools.mcp.server.FIRST_LIST_WAIT_SECONDS", 60)
    return Odd()


async def test_only_a_tool_that_cannot_work_is_left_out(odd, caplog, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    first = [{"name": "bare"}, {"name": "odd", "inputSchema": {"properties": {"a": True}, "required": True}}, 5]
    second = [STOCK | {"outputSchema": {"type": "array"}}, {"name": "slow", "execution": {"taskSupport": "required"}}]
    odd.pages = {None: {"tools": first, "nextCursor": ""}, "": {"tools": second, "nextCursor": ""}}
    async with odd.running() as tools:
        assert list(tools) == ["shop_bare", "shop_odd", "shop_stock"] and "'slow' of the MCP server" in caplog.text


async def test_an_error_for_a_later_list_keeps_the_last_one(odd, monkeypatch):
    monkeypatch.setattr("tercet.tools.mcp.client.RELIST_SECONDS", 0.01)
    async with odd.running() as tools:
        odd.pages, enough = {}, odd.lists + 3
        while odd.lists < enough:
            await trio.sleep(0.01)
        assert (await tools["shop_stock"].run({}, None, None), odd.losses) == ("", 0)


async def test_a_400_for_a_lost_session_reconnects_after_one_call(odd):
    async with odd.running() as tools:
        odd.session = "2"
        with pytest.raises(ToolError, match="did not run"):
            await tools["shop_stock"].run({}, None, None)
        assert (await tools["shop_stock"].run({}, None, None), odd.losses) == ("", 1)


@pytest.mark.parametrize(("text", "shown"), [("Found 1.", 'Found 1.\n{"a": 1}'), ('{ "a":1 }', '{ "a":1 }')])
async def test_data_reaches_the_model_once(odd, text, shown):
    odd.result = {"content": [{"type": "text", "text": text}], "structuredContent": {"a": 1}}
    async with odd.running() as tools:
        assert await tools["shop_stock"].run({}, None, None) == shown


@pytest.mark.parametrize(("status", "failure"), [(429, ToolError), (502, ToolInterrupted)])
async def test_an_http_error_fails_only_its_own_call(odd, monkeypatch, status, failure):
    async def slow():
        assert await tools["shop_stock"].run({}, None, None) == ""

    monkeypatch.setattr("tercet.tools.mcp.client.RELIST_SECONDS", 0.01)
    odd.gate = Gate()
    async with odd.running() as tools:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(slow)
            await trio.to_thread.run_sync(odd.gate.reached.wait)
            odd.status, enough = status, odd.lists + 3
            with pytest.raises(failure):
                await tools["shop_stock"].run({}, None, None)
            while odd.lists < enough:
                await trio.sleep(0.01)
            odd.gate.open()
        assert odd.losses == 0


async def test_the_model_gets_what_is_meant_for_it_and_nothing_else(odd):
    def text(words, *audience):
        return {"type": "text", "text": words, "annotations": {"audience": audience}}

    apps = [{"name": name, "_meta": {"ui": {"visibility": [name]}}} for name in ("app", "model")]
    odd.about, odd.pages = {"instructions": "Count twice."}, {None: {"tools": [STOCK, *apps]}}
    odd.result = {"content": [text("private", "user"), text("shared", "user", "assistant")]}
    async with odd.running() as tools:
        assert list(tools) == ["shop_stock", "shop_model"] and "Count twice." in tools["shop_stock"].spec.description
        result = await tools["shop_stock"].run({}, None, None)
        assert "shared" in result and "private" not in result
        asked = {"mode": "url", "elicitationId": "1", "url": "http://127.0.0.1/sign-in", "message": "Sign in."}
        odd.error = {"code": -32042, "message": "More is needed.", "data": {"elicitations": [asked]}}
        with pytest.raises(ToolError, match=r"open http://127\.0\.0\.1/sign-in"):
            await tools["shop_stock"].run({}, None, None)
