"""An MCP server under a runtime's supervisor."""

import json
import os
import sys
from pathlib import Path

import pytest

import tercet
from support.agents import ask, call, tool_parts, until

SERVER = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py"), "stdio"]


async def test_a_server_is_asked_for_restarted_after_dying_and_stopped(host, stage, tmp_path, monkeypatch):
    monkeypatch.setattr("tercet.tools.mcp.server.FIRST_LIST_WAIT_SECONDS", 60)
    monkeypatch.setattr("tercet.tools.mcp.server.RESTART_WAIT_SECONDS", 60)
    ledger, shop = tmp_path / "ledger", tercet.McpServer("shop", command=SERVER)
    stage.script = [call("shop_die", ledger=str(ledger)), call("shop_process")]
    async with host.open([tercet.Agent(model=stage, tools=[shop], permissions={"shop_process": "allow"})]) as session:
        await session.prompt("go")
        await host.runtime.reply_permission((await until(session, "permission.asked")).data["id"], "once")
        assert (await session.wait()).status == "completed"
        died, answered = await tool_parts(session)
    assert (died.error, ledger.read_text()) == ("Tool execution interrupted", "die\n")
    with pytest.raises(ProcessLookupError):
        os.kill(json.loads(answered.output)["pid"], 0)


async def test_a_server_that_cannot_start_stops_no_session(host, stage, tmp_path, caplog):
    missing = tercet.McpServer("shop", command=[str(tmp_path / "missing")])
    async with host.open([tercet.Agent(model=stage, tools=[missing])]) as session:
        assert (await ask(session)).status == "completed"
    assert stage.requests[0].tools == ()
    assert "shop" in caplog.text
