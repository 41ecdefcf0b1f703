import pytest

import tercet
from support.agents import Stage, ask, call, data_of
from support.calling import request
from support.provider import Provider, refuse, say
from support.provider import call as wire_call
from support.validators import check_anthropic
from tercet.models import fallback


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    first, second = Stage("first"), Stage("second")
    first.default, second.default = "from first", "from second"
    return first, second, [first.agent(model=tercet.Fallback(first, second))]


async def models(session):
    return [data["model"] for data in await data_of(session, "step.started")]


@pytest.mark.parametrize("error", [tercet.ModelError("quota", "no"), tercet.ModelError("server", "no"), OSError()])
async def test_a_model_that_failed_is_passed_over_for_a_while(host, pair, error):
    first, second, agents = pair
    first.script, second.script = [error], [call("effect", label="a")]
    async with host.open(agents) as session:
        await ask(session)
        assert await models(session) == ["first", "second", "second"]
        assert (await ask(await host.runtime.create_session())).text == "from second"


async def test_it_is_tried_first_again_after_that(host, pair, monkeypatch):
    monkeypatch.setattr(fallback, "PASSED_OVER_SECONDS", 0)
    pair[0].script = [tercet.ModelError("server", "no")]
    async with host.open(pair[2]) as session:
        assert [(await ask(session)).text for _ in range(2)] == ["from second", "from first"]


@pytest.mark.parametrize("kind", ["invalid_request", "context_overflow"])
async def test_a_request_that_one_refuses_goes_to_the_next_and_troubles_no_other_session(host, pair, kind):
    pair[0].script = [tercet.ModelError(kind, "no")]
    async with host.open(pair[2]) as session:
        assert (await ask(session)).text == "from second"
        assert (await ask(await host.runtime.create_session())).text == "from first"


@pytest.mark.parametrize(
    ("kinds", "tried"),
    [
        (("server", "server"), ["first", "second"] * 5),
        (("server", "quota"), ["first", "second", *["first"] * 4]),
        (("quota", "quota"), ["first", "second"]),
    ],
)
async def test_each_gets_its_retries_and_no_more(host, pair, kinds, tried):
    pair[0].default, pair[1].default = (tercet.ModelError(kind, "no") for kind in kinds)
    async with host.open(pair[2]) as session:
        assert ((await ask(session)).status, await models(session)) == ("failed", tried)


async def test_a_history_made_by_one_provider_is_valid_for_the_next(host, stage):
    with Provider(wire_call("effect", label="a"), refuse(503)) as first, Provider(refuse(401)) as second:
        chosen = tercet.Fallback(
            tercet.model("openai/x", base_url=first.url), tercet.model("anthropic/y", base_url=second.url)
        )
        async with host.open([stage.agent(model=chosen)]) as session:
            await ask(session)
    check_anthropic(second.requests[0].json)
    assert second.requests[0].json["messages"][-1]["content"][0]["content"] == "did a"


async def test_a_providers_model_works_outside_a_runtime():
    with Provider(say("alone")) as provider:
        answer = await tercet.model("openai/x", base_url=provider.url).stream(request())
    assert answer.parts[0].text == "alone"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tercet.Fallback(), "needs models"),
        (lambda: tercet.Fallback(["demo", "demo"]), "each model"),
        (lambda: tercet.model("opnai/x"), "unknown model"),
        (lambda: tercet.model("openai/x", temperature=0), "unknown setting"),
    ],
)
def test_a_wrong_choice_is_refused(make, cause):
    with pytest.raises(tercet.InvalidParams, match=cause):
        make()
