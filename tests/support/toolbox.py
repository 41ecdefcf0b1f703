import functools
import os
import subprocess

import pytest

from tercet.agents.agent import Agent
from tercet.agents.toolbox import Toolbox
from tercet.schema.calls import ToolResult
from tercet.tools.builtin import builtin_tools
from tercet.tools.tool import ToolContext
from tercet.workspace.local import LocalWorkspace


class Bench:
    """A toolbox, driven as the runtime drives it, with every question approved."""

    def __init__(self, workspace, tools, permissions, **options):
        self.toolbox = Toolbox(Agent(tools=tools, permissions=permissions, **options), workspace)
        self.grants = {}
        self.stored = {}

    async def judge(self, name, text=None, /, **arguments):
        return await self.toolbox.judge(
            name, arguments if text is None else text, lambda tool: self.grants.get(tool, ())
        )

    async def action(self, name, /, **arguments):
        verdict = await self.judge(name, **arguments)
        return "deny" if verdict.error.startswith("Permission denied") else verdict.action

    async def run(self, name, /, **arguments):
        async def stored_output(call_id):
            return self.stored.get(call_id)

        context = ToolContext(
            session_id="ses_1",
            call_id="call_1",
            idempotency_key="key",
            epoch=3,
            state=None,
            _stored_output=stored_output,
        )
        result = await self.toolbox.run(name, arguments, context)
        if getattr(result, "whole", None) is not None:
            self.stored[context.call_id] = result.whole
        return result

    async def call(self, name, /, **arguments):
        verdict = await self.judge(name, **arguments)
        if verdict.action == "fail":
            return ToolResult(verdict.error, failed=True)
        return await self.run(name, **verdict.arguments)

    async def text(self, name, /, **arguments):
        result = await self.call(name, **arguments)
        assert not result.failed, result.text
        return result.text

    async def error(self, name, /, **arguments):
        result = await self.call(name, **arguments)
        assert result.failed, result.text
        return result.text


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The workspace's directory. Its parent is the home directory."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def workspace(work):
    workspace = LocalWorkspace(str(work))
    yield workspace
    workspace.close()


@pytest.fixture
def bench(workspace):
    """Makes a `Bench` for the given tools, or else the built-in ones."""

    def make(*tools, permissions=None, workspace=workspace, **options):
        return Bench(workspace, tools or builtin_tools, permissions or {}, **options)

    return make


@pytest.fixture
def box(bench):
    return bench()


@functools.cache
def _has_bubblewrap():
    return subprocess.run("bwrap --unshare-all --dev-bind / / true", shell=True, capture_output=True).returncode == 0


@pytest.fixture
def bubblewrap():
    if not _has_bubblewrap():
        required = os.environ.get("TERCET_TEST_SANDBOX") == "required"
        (pytest.fail if required else pytest.skip)("the sandbox's tests need bubblewrap, with user namespaces")
