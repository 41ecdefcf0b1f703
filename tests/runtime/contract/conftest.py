"""The tests here know only `tercet.Sessions`, and each runs on every implementation of it."""

import pytest

import tercet
from support.agents import Stage


@pytest.fixture(params=["sqlite", "postgres", "client"])
def backend(request):
    return request.param


@pytest.fixture
def database(backend, request):
    return request.getfixturevalue("postgres_url") if backend == "postgres" else None


@pytest.fixture
def understudy():
    """The model of the agent named `other`."""
    return Stage("understudy")


@pytest.fixture
def agents(stage, understudy, patient):
    return [stage.agent(), stage.agent(name="brief", max_steps=3), understudy.agent(name="other"), patient.agent()]


@pytest.fixture
async def sessions(backend, database, agents, tmp_path, nursery):
    options = {"grace_seconds": 0, "lease_seconds": 600, "max_pending_inputs": 20}
    async with tercet.open_runtime(
        tmp_path / "data", agents, database=database, directory=tmp_path, **options
    ) as runtime:
        if backend != "client":
            yield runtime
            return
        server = await nursery.start(tercet.serve, runtime)
        async with tercet.connect(server.url, token=server.token) as client:
            yield client


@pytest.fixture
async def session(sessions):
    return await sessions.create_session("ses_1")


@pytest.fixture(autouse=True)
def _supervision_hides_no_crash(no_actor_crashes):
    pass
