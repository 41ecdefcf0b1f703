"""Several runtimes in one process, on one PostgreSQL database."""

import itertools
import logging

import pytest
import trio
from attrs import frozen

import tercet
from support.agents import Stage
from support.proxy import Proxy
from tercet.supervision.cluster import placement


@frozen
class Node:
    runtime: tercet.Runtime
    stage: Stage
    proxy: Proxy

    @property
    def session(self):
        return self.runtime.session("ses_1")


@pytest.fixture
async def start(postgres_url, tmp_path, nursery, monkeypatch):
    """Starts a node behind a proxy of its own. Only a node that is to lose its lease needs a short one."""
    # A busy machine must not make a node lose the session that it was prompted with.
    monkeypatch.setattr(placement.Clustered, "first_refusal_seconds", 2)
    numbers, nodes = itertools.count(), []

    async def start(*, agent="default", agents=None, **options):
        stage, proxy = Stage(), await nursery.start(Proxy(postgres_url).run)
        options = {"lease_seconds": 60, "grace_seconds": 0, "directory": tmp_path, "database": proxy.url, **options}

        async def run(task_status):
            data = tmp_path / f"node-{next(numbers)}"
            await tercet.run_runtime(data, agents or [stage.agent(name=agent)], task_status=task_status, **options)

        nodes.append(node := Node(await nursery.start(run), stage, proxy))
        return node

    yield start
    # A node's last writes are shielded, and need its proxy.
    with trio.CancelScope(shield=True):
        for node in nodes:
            node.proxy.thaw()
            await node.runtime.aclose()


@pytest.fixture
async def a(start):
    """The first node. It has created `ses_1`."""
    node = await start()
    await node.runtime.create_session("ses_1")
    return node


@pytest.fixture
async def b(start, a):
    return await start()


@pytest.fixture(autouse=True)
def no_actor_crashes(caplog):
    """Supervision would hide a crash."""
    yield
    crashes = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR and record.exc_info]
    assert [record.getMessage() for record in crashes] == []
