"""Fixtures for tests that run sessions in an embedded runtime."""

import logging
from contextlib import asynccontextmanager

import pytest
import trio

import tercet
from support.agents import Stage


class Host:
    """Opens runtimes on one data directory, one after another, each with the session `ses_1`."""

    def __init__(self, folder, stage):
        self.data, self._folder, self._stage = folder / "data", folder, stage
        self.runtime = None

    @asynccontextmanager
    async def open(self, agents=None, **options):
        options = {"directory": self._folder, "grace_seconds": 0, **options}
        async with tercet.open_runtime(self.data, agents or [self._stage.agent()], **options) as self.runtime:
            yield await self.runtime.create_session("ses_1")

    @asynccontextmanager
    async def cut_off(self, agents=None, **options):
        """Ends by cancelling the host, which leaves the work in flight as a crash would."""
        with trio.CancelScope() as scope:
            async with self.open(agents, **options) as session:
                yield session
                scope.cancel()

    async def crash_at(self, hold, *, prompt=None, agents=None, **options):
        async with self.cut_off(agents, **options) as session:
            if prompt:
                await session.prompt(prompt, id=f"msg_{prompt}")
            await hold.reached.wait()


@pytest.fixture
def host(tmp_path, stage, no_stagger):
    return Host(tmp_path, stage)


@pytest.fixture
def no_stagger(monkeypatch):
    monkeypatch.setattr("tercet.actors.session.drain.MAX_STAGGER_SECONDS", 0)


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
def no_actor_crashes(request, caplog):
    """Supervision would hide a crash from most tests, so any test that wants one must ask for `crashes`."""
    yield
    if "crashes" not in request.fixturenames:
        errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
        assert [record.getMessage() for record in errors] == []


@pytest.fixture
def crashes():
    """Allows errors in the log."""
