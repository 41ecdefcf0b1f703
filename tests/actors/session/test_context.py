"""System Context and the Context Epoch, as the model sees them."""

import pytest

import tercet
from support.agents import Stage, ask, call, data_of, pending, tags


@pytest.fixture
def facts():
    """Each source's value. One whose value is an exception raises it."""
    return {"plan": "free", "region": "north"}


@pytest.fixture
def sources(facts):
    def source(key):
        async def load(scope):
            if isinstance(facts[key], Exception):
                raise facts[key]
            return facts[key]

        return tercet.ContextSource(
            key, load, baseline=f"{key} is {{}}".format, update=f"{key} now {{}}".format, removal=lambda: f"no {key}"
        )

    return [source(key) for key in facts]


@pytest.fixture
def agents(stage, sources):
    return [stage.agent(instructions="Be brief.", context=sources)]


def updates(request):
    return [" ".join(message.text.split()) for message in request.messages if message.role == "system"]


async def test_the_baseline_outlives_a_restart_and_changes_become_one_message(host, stage, agents, facts):
    async with host.open(agents) as session:
        await ask(session, "one")
    facts.update(plan="team", region=None)
    async with host.open(agents) as session:
        await ask(session, "two")
    async with host.open(agents) as session:
        await ask(session, "three")
    first, second, third = stage.requests
    assert first.system == second.system == third.system
    assert " ".join(first.system.split()) == "Be brief. plan is free region is north"
    assert updates(second) == updates(third) == ["plan now team no region"]
    assert third.messages[: len(second.messages)] == second.messages


async def test_a_change_during_a_tool_is_told_after_its_result(host, stage, agents, facts):
    stage.script = [lambda request: facts.update(plan="team") or call("effect", label="a")]
    async with host.open(agents) as session:
        await ask(session)
    assert [message.role for message in stage.requests[1].messages] == ["user", "assistant", "system"]


async def test_an_unavailable_source_keeps_its_last_value(host, stage, agents, facts):
    async with host.open(agents) as session:
        for facts["plan"] in ("free", OSError("down"), "free"):
            assert (await ask(session)).status == "completed"
        assert (await tags(session)).count("context.updated") == 1


async def test_an_unavailable_source_fails_the_first_step_and_the_input_stays_pending(host, stage, agents, facts):
    facts["plan"] = OSError("down")
    async with host.open(agents) as session:
        assert "plan" in (await ask(session)).error.message
        assert ((await session.get()).status, await pending(session)) == ("failed", [("go", True)])
        facts["plan"] = "free"
        assert (await session.resume()).status == "completed"
    assert stage.prompts == [["go"]]


async def test_compaction_starts_a_new_epoch(host, stage, agents, facts):
    async with host.open(agents) as session:
        await ask(session, "long " * 100)
        facts["plan"] = "team"
        await ask(session)
        await session.compact()
    async with host.open(agents) as session:
        await ask(session)
    assert "plan is team" in stage.requests[-1].system
    assert not any("plan now" in update for update in updates(stage.requests[-1]))


async def test_a_change_of_agent_or_model_keeps_the_epoch(host, stage, agents, sources):
    other = Stage("other")
    async with host.open(
        [*agents, other.agent(name="other", instructions="Be brief.", context=sources[:1])]
    ) as session:
        await ask(session)
        await session.update(agent="other")
        await ask(session)
    assert other.requests[0].system == stage.requests[0].system
    assert "region" in updates(other.requests[0])[0]


async def test_an_agent_with_built_in_tools_is_told_of_agents_md(host, stage, tmp_path):
    (tmp_path / "AGENTS.md").write_text("\ufeffUse tabs.")
    async with host.open([tercet.Agent(model=stage, tools=tercet.builtin_tools)]) as session:
        await ask(session)
        (tmp_path / "AGENTS.md").write_text("Use spaces.")
        await ask(session)
    first, second = stage.requests
    assert ("Use tabs." in first.system, "\ufeff" in first.system, second.system) == (True, False, first.system)
    assert "Use spaces." in updates(second)[0]


async def test_a_broken_request_is_charged_for_the_baseline_that_it_was_sent_with(host, stage, agents, facts):
    def overflow(request):
        request.live.text("Thinking. ")
        raise tercet.ModelError("context_overflow", "too long")

    stage.price, facts["plan"] = tercet.Price(1, 1), "word " * 4000
    async with host.open(agents) as session:
        stage.script = [tercet.ModelError("quota", "none left"), overflow]
        await ask(session)
        facts["plan"] = "team"
        await session.resume()
        await session.wait()
        _, failed = await data_of(session, "step.failed")
    assert len(stage.requests[-1].system) < 100 and failed["usage"]["input_tokens"] > 4000
