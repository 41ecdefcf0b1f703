"""An agent that waits, and a wall clock that a test can move."""

import contextlib
from datetime import datetime, timedelta
from importlib.util import find_spec

import pytest

import tercet
from support.agents import Stage, call, tool_parts
from tercet.bridge.host import named
from tercet.schema.events import timestamp


class Patient:
    """Its tools `work` (durable), `pay` (asks if unknown) and `both` run `body`. `helper` is its subagent."""

    def __init__(self, stage):
        self.stage, self.helper, self.body = stage, Stage("helper"), None

    def agent(self, **options):
        async def work(context: tercet.ToolContext, amount: int = 0):
            """Runs the test's body."""
            return await self.body(context)

        tools = [
            tercet.tool(work, durable=True),
            tercet.tool(work, name="pay", on_unknown="ask"),
            tercet.tool(work, name="both", durable=True, on_unknown="ask"),
            tercet.tool(work, name="hurried", durable=True, timeout=0.3),
            tercet.tool(work, name="firm", durable=True, interruptible=False),
        ]
        helper = self.helper.agent(name="helper")
        helper = self.helper.agent(name="helper", tools=[*helper.tools, *tools])
        return self.stage.agent(**{"name": "patient", "permissions": {}, "tools": [*tools, helper.as_tool()]} | options)

    async def start(self, sessions, body, tool="work", **options):
        """Prompts `ses_1`, whose model calls the tool once."""
        self.body, self.stage.script = body, [call(tool)]
        session = await sessions.create_session("ses_1", agent="patient", **options)
        await session.prompt("go", id="msg_go")
        return session

    async def result(self, session):
        """The output or the error of the last call."""
        await session.wait("msg_go")
        part = (await tool_parts(session))[-1]
        return part.error if part.output is None else part.output


@pytest.fixture
def patient(stage):
    return Patient(stage)


@pytest.fixture
def clock(monkeypatch):
    class Clock(datetime):
        offset = timedelta()

        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + cls.offset

        @classmethod
        def jump(cls, seconds):
            cls.offset += timedelta(seconds=seconds)

        @classmethod
        def set(cls, time):
            cls.offset = (wanted := datetime.fromisoformat(time)) - datetime.now(wanted.tzinfo)

    monkeypatch.setattr("tercet.schema.events.datetime", Clock)
    if find_spec("psycopg"):  # A cluster goes by its database's clock.
        monkeypatch.setattr("tercet.actors.storage.engines.postgres.PostgresDatabase.now", lambda _: timestamp())
    monkeypatch.setattr("tercet.supervision.courier.LONGEST_SLEEP_SECONDS", 0.02)
    return Clock


@pytest.fixture
def loop():
    """What the tools run on. A test may be parametrized by it."""
    return "trio"


@pytest.fixture
def reopen(host, patient, loop):
    @contextlib.asynccontextmanager
    async def reopen(*, crash=False, agents=None, **options):
        with named(loop):
            async with (host.cut_off if crash else host.open)(agents or [patient.agent()], **options):
                yield host.runtime

    return reopen
