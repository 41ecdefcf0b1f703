import decimal
from decimal import Decimal

import pytest

import tercet
from support.agents import Hold, Stage, ask, call, data_of, family, tags
from tercet import Budget, Price, Usage

DOLLAR_A_THOUSAND = Price(1000, 1000)


def billed(*parts, usage=Usage(10, 10)):  # noqa: B008
    return tercet.Answer(tuple(tercet.TextPart(each) if isinstance(each, str) else each for each in parts), usage=usage)


@pytest.fixture(autouse=True)
def priced(stage):
    stage.price, stage.max_output_tokens, stage.default = DOLLAR_A_THOUSAND, 1000, billed("done")


async def test_cost_is_exact_with_cached_tokens_at_their_own_price(host, stage):
    stage.price = Price(0.1, 0.7, cache_read=0.01, cache_write="0.125")
    stage.default = billed("done", usage=Usage(1_000_003, 1, 2, 1))
    with decimal.localcontext(prec=2):
        async with host.open() as session:
            for _ in range(3):
                await ask(session)
            view, last = await session.get(), (await session.messages())[-1]
    assert (last.cost, view.cost, view.total_cost) == (Decimal("0.100000845"), *[Decimal("0.300002535")] * 2)
    assert tercet.to_json(view)["cost"] == "0.300002535" and stage.requests[0].max_output_tokens is None


@pytest.mark.parametrize("budget", [Budget(cost="0.5"), Budget(tokens=500)])
async def test_the_output_is_lowered_to_what_is_left_and_a_raised_budget_goes_on(host, stage, budget):
    stage.script = [lambda request: billed(call("effect", label="a"), usage=Usage(90, request.max_output_tokens))]
    async with host.open([stage.agent(budget=budget)]) as session:
        failed = await ask(session)
        assert (failed.status, failed.error.type, stage.effects) == ("failed", "budget_exhausted", ["a"])
        assert 16 < stage.requests[0].max_output_tokens < 410 and (await tags(session)).count("step.started") == 1
        assert (await session.update(budget=Budget(cost=5))).budget == Budget(cost=5)
        assert ((await session.resume()).text, stage.requests[1].max_output_tokens) == ("done", None)


async def test_steps_from_before_the_budget_count(host, stage):
    async with host.open() as session:
        await ask(session)
        await session.update(budget=Budget(steps=2))
        assert [(await ask(session)).status for _ in range(2)] == ["completed", "failed"]
    assert [request.max_output_tokens for request in stage.requests] == [None, None]


async def test_what_may_have_been_billed_is_charged_and_a_refusal_is_not(host, stage, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    agents, broken = [stage.agent(budget=Budget(cost=100))], Hold(tercet.ModelError("server", "lost"), text="Hal")
    broken.release()
    stage.script = [tercet.ModelError("rate_limit", "no"), broken, billed("no usage", usage=None), hold := Hold()]
    async with host.open(agents) as session:
        await ask(session)
    await host.crash_at(hold, prompt="again", agents=agents)
    async with host.open(agents) as session:
        await session.wait("msg_again")
        reserved = [Decimal(data["reserved"]["cost"]) for data in await data_of(session, "step.started")]
        costs = [each.cost for each in await session.messages() if each.role == "assistant"]
        inputs = [Decimal(data["reserved"]["input_cost"]) for data in await data_of(session, "step.started")]
        estimates = [inputs[1] - Decimal("0.079"), inputs[2] - Decimal("0.078")]  # Less a reminder, plus the output.
        assert costs == [None, *estimates, reserved[3], Decimal("0.02")] and min(reserved) > 1
        assert (await session.get()).cost == sum(costs[1:])


async def test_what_a_user_s_model_reports_before_it_fails_is_charged_once(host, stage):
    def fail(request):
        request.live.text("word " * 8)
        request.report_usage(Usage(100, 10))
        raise tercet.ModelError("quota", "no more")

    stage.script = [fail]
    async with host.open() as session:
        await ask(session)
        view = await session.get()
    assert (view.usage, view.cost) == (Usage(100, 10), Decimal("0.11"))


async def test_a_summary_is_paid_for_and_made_before_the_step_reserves(host, stage):
    stage.context_window, stage.default = 2000, billed("word " * 500)
    async with host.open([stage.agent(budget=Budget(steps=100, tokens=10**6))]) as session:
        while "compaction.ended" not in (logged := await tags(session)):
            assert (await ask(session)).status == "completed"
        assert logged[logged.index("compaction.ended") + 1] == "step.started"
        assert (await session.get()).cost == Decimal("0.02") * len(stage.requests)
        await session.update(budget=Budget(steps=len(stage.requests) + 1))
        await ask(session)
        assert (await session.compact()).error.type == "budget_exhausted"


@pytest.mark.parametrize(("budget", "is_blamed"), [(Budget(tokens=1000), True), (Budget(steps=1), False)])
async def test_a_crash_is_blamed_only_for_a_limit_that_it_used_up(host, stage, budget, is_blamed):
    stage.script, agents = [hold := Hold()], [stage.agent(budget=budget)]
    await host.crash_at(hold, prompt="again", agents=agents)
    async with host.open(agents) as session:
        error = (await session.wait("msg_again")).error
    assert (error.type, "a crash cut off" in error.message) == ("budget_exhausted", is_blamed)


async def test_a_limit_of_cost_needs_a_price(host, stage):
    stage.price = None
    async with host.open([stage.agent(budget=Budget(cost=1))]) as session:
        assert "has no price" in (await ask(session)).error.message
    assert not stage.requests


async def test_children_draw_on_one_budget_as_they_need_it(host, patient):
    patient.helper.default = lambda request: "short" if request.messages[0].text == "a" else call("effect", label="on")
    patient.stage.script = [billed(*[call("helper", task=task) for task in "abc"])]
    async with host.open([patient.agent(budget=Budget(steps=10))]) as session:
        assert ((await ask(session)).error.type, len(patient.helper.requests)) == ("budget_exhausted", 9)
        child = host.runtime.session((await family(host.runtime, session.id))[-1].id)
        assert "shared budget" in (await ask(child)).error.message
        await session.update(budget=Budget(steps=12))
        patient.helper.default = "short"
        assert [(await ask(each)).status for each in (child, session, child)] == ["completed", "completed", "failed"]


async def test_an_interrupted_tree_is_charged_for_what_it_cut_off(host, patient):
    patient.helper.price, patient.helper.script = DOLLAR_A_THOUSAND, [billed(call("work")), hold := Hold()]
    patient.helper.max_output_tokens, patient.stage.script = 1000, [billed(call("work"))]
    patient.body = lambda context: context.run_agent("helper", "go deeper")
    async with host.open([patient.agent(budget=Budget(cost=4))]) as session:
        await session.prompt("go")
        await hold.reached.wait()
        await session.interrupt()
        tree = await family(host.runtime)
        assert tree[0].total_cost == sum(each.cost for each in tree) and Decimal("0.04") < tree[0].total_cost < 1
        await ask(session)
        assert patient.stage.requests[-1].max_output_tokens is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: Budget(cost=-1),
        lambda: Budget(cost=float("nan")),
        lambda: Budget(cost="$2"),
        lambda: Budget(steps=1.5),
        lambda: Budget(tokens=True),
        lambda: Price(1, None),
        lambda: tercet.Agent(budget=5),
        lambda: tercet.model("openai/x", price=3),
    ],
)
def test_a_wrong_amount_is_refused(make):
    with pytest.raises(tercet.InvalidParams, match=r"budget|price"):
        make()


async def test_a_fallback_passes_over_the_models_that_the_budget_rules_out(host):
    unpriced, dear, cheap = Stage("unpriced"), Stage("dear"), Stage("cheap")
    dear.price, cheap.price = tercet.Price(10**6, 10**6), tercet.Price(1, 1)
    agent = tercet.Agent(model=tercet.Fallback(unpriced, dear, cheap), budget=tercet.Budget(cost=1))
    async with host.open([agent]) as session:
        assert ((await ask(session)).text, len(cheap.requests), unpriced.requests + dear.requests) == ("done", 1, [])
        await session.update(budget=tercet.Budget(cost=0))
        assert (await ask(session)).error.type == "budget_exhausted"
