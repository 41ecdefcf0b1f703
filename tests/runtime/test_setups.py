"""What a session remembers of the options that it ran with."""

import pytest

import tercet
from support.agents import ask, call, family, until
from support.provider import Provider
from tercet.agents.setups import Offer

pytestmark = pytest.mark.usefixtures("no_actor_crashes")


async def test_unfinished_work_waits_for_a_process_that_has_its_agent(host, stage):
    stage.script = [call("effect", label="a")]
    await host.crash_at(stage.hold("a"), prompt="go")
    async with tercet.open_runtime(host.data) as runtime:
        session = runtime.session("ses_1")
        waiting = await until(session, "status", status="waiting")
        assert waiting.data["error"]["type"] == "agent_missing" and "a program" in waiting.data["error"]["message"]
        with pytest.raises(tercet.Unavailable, match="its agent came from a program"):
            await session.prompt("more")
    async with host.open() as session:
        assert (await session.wait("msg_go")).text == "done"


@pytest.mark.parametrize(
    ("option", "cause"), [({"redact": str.strip}, "redact"), ({"local_workspace": False}, "no local workspace")]
)
async def test_an_option_that_is_added_later_binds_the_tree_until_the_operator_lets_it_go(host, stage, option, cause):
    agents = [stage.agent(permissions={}, tools=[stage.agent(name="helper").as_tool()])]
    async with host.open(agents) as session:
        await ask(session)
    async with host.open(agents, **option) as session:
        stage.script = [call("helper", task="Look.")]
        await ask(session)
        await session.fork()
    async with host.open(agents) as session:
        sessions = await family(host.runtime)
        assert len(sessions) == 3
        for each in map(host.runtime.session, [each.id for each in sessions]):
            for work in (each.resume, each.compact, lambda each=each: each.prompt("more")):
                with pytest.raises(tercet.Unavailable, match=cause):
                    await work()
        await session.update(agent="default")
        assert (await ask(session)).text == "done"


async def test_a_user_cannot_make_a_session_forget(host, stage):
    async with host.open(redact=str.strip):
        await host.runtime.create_session("ses_a", owner="one")
    async with host.open(), tercet.open_gateway(host.runtime) as gateway:
        async with tercet.connect(gateway.url, token=gateway.token) as operator:
            token = await operator.create_token("one")
        async with tercet.connect(gateway.url, token=token) as client:
            await client.session("ses_a").update(agent="default")
        with pytest.raises(tercet.Unavailable, match="redact"):
            await host.runtime.session("ses_a").prompt("go")


async def test_a_model_does_not_fall_back_to_its_providers_address(host, monkeypatch):
    agents = [tercet.Agent(model="openai/x")]
    with Provider() as local:
        monkeypatch.setenv("OPENAI_BASE_URL", local.url)
        async with host.open(agents) as session:
            await ask(session)
            remembered = (await session.events())[0].data["setup"]
    hosted = Offer({"app": "a program"}, {"openai/x": None})
    assert "its history would now go elsewhere" in hosted.lack(remembered)
    assert Offer({"app": "a program"}, {"anthropic/chosen": None}).lack(remembered) is None


async def test_an_agent_with_no_model_fails_its_step_unless_the_session_names_one(host):
    async with host.open([tercet.Agent(instructions="You review contracts.")]) as session:
        outcome = await ask(session)
        assert (outcome.status, outcome.error.type) == ("failed", "no_model")
        await session.update(model="demo")
        assert (await session.resume()).status == "completed"
    async with tercet.open_runtime(host.data) as runtime:
        assert (await ask(await runtime.create_session())).status == "completed"
