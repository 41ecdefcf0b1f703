"""Accounts of sessions and owners, and the usage ledger, on both engines."""

from decimal import Decimal

import pytest
import trio

import tercet
from support.agents import Hold, Stage, ask, call
from support.depot import Depot
from support.stores import problems
from tercet import Budget, OwnerLimits, Price, Usage
from tercet.actors.storage import account_lines
from tercet.schema import codec
from tercet.schema.money import Spend
from tercet.schema.owners import Owners

DONE = tercet.Answer((tercet.TextPart("done"),), usage=Usage(10, 10))


@pytest.fixture
def model():
    stage = Stage()
    stage.price, stage.max_output_tokens, stage.default = Price(1000, 1000), 1000, DONE
    return stage


@pytest.fixture
def start(either, model, tmp_path):
    def start(agents=None, node="data", **options):
        agents = agents or [tercet.Agent(model=model)]
        return tercet.open_runtime(tmp_path / node, agents=agents, database=either.url, **options)

    return start


async def ask_all(runtimes, count, **options):
    async def one(runtime):
        outcomes.append(await ask(await runtime.create_session(**options)))

    outcomes = []
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(one, runtimes[number % len(runtimes)])
    return [each.error.type if each.error else each.status for each in outcomes]


async def test_requests_wait_for_what_others_have_only_reserved_and_are_not_shortened(start, model):
    async with start(owner_limits=OwnerLimits(budget=Budget(cost=2))) as runtime:
        assert await ask_all([runtime], 20, owner="ada") == ["completed"] * 20
        assert {request.max_output_tokens for request in model.requests} == {None}
        [row] = await runtime.usage(owner="ada")
        assert (row.steps, row.usage, row.cost) == (20, Usage(200, 200), Decimal("0.4"))


async def test_a_cap_is_exact_on_two_nodes(start, model, either):
    if not either.url:
        pytest.skip("SQLite has one node")
    async with start() as first, start(node="second") as second:
        await first.set_limits("ada", OwnerLimits(budget=Budget(steps=15, cost=3)))
        ends = await ask_all([first, second], 30, owner="ada")
        assert (ends.count("completed"), ends.count("budget_exhausted"), len(model.requests)) == (15, 15, 15)
        assert [row.steps for row in await second.usage()] == [15]


async def test_a_wait_ends_with_a_raised_limit_or_when_nothing_settles(start, model, monkeypatch):
    model.script = [hold := Hold()]
    async with start(owner_limits=OwnerLimits(budget=Budget(cost="1.1"))) as runtime:
        first, second = [await runtime.create_session(owner="ada") for _ in range(2)]
        await first.prompt("go")
        await hold.reached.wait()
        with monkeypatch.context() as patch:
            patch.setattr(account_lines, "PATIENCE_SECONDS", 0.05)
            assert "reserved by requests that have not ended" in (await ask(second)).error.message
        receipt = await second.prompt("again")
        await trio.sleep(0.1)
        assert len(model.requests) == 1
        await runtime.set_limits("ada", OwnerLimits(budget=Budget(cost=5)))
        assert (await second.wait(receipt.id)).text == "done"
        hold.release()


async def test_a_period_counts_what_came_before_its_limit_and_then_starts_again(clock, start):
    clock.set("2027-03-30T12:00:00Z")
    async with start() as runtime:
        session = await runtime.create_session(owner="ada")
        await ask(session)
        await runtime.set_limits("ada", OwnerLimits(budget=Budget(steps=1), per="day"))
        assert "this day is used up" in (await ask(session)).error.message
    clock.set("2027-03-31T12:00:00Z")
    async with start() as runtime:
        assert (await runtime.session(session.id).resume()).text == "done"
        await runtime.set_limits("bo", OwnerLimits())
        [ada] = page = await Owners(runtime).list_owners(limit=1)
        assert (ada.since, ada.spent) == ("2027-03-31", Spend(Decimal("0.02"), 20, 1))
        assert [each.owner for each in await Owners(runtime).list_owners(cursor=page.cursor)] == ["bo"]
        await runtime.set_limits("ada", None)
        assert (await ask(runtime.session(session.id))).text == "done"
        page = await runtime.usage(limit=1)
        rest = await runtime.usage(cursor=page.cursor)
        assert [(row.day, row.steps) for row in page + rest] == [("2027-03-30", 1), ("2027-03-31", 2)]
        assert (await runtime.usage(until="2027-03-30"), await runtime.usage(since="2027-03-31")) == (page, rest)
        for wrong in ({"since": "30/03/2027"}, {"cursor": "[1, 2, 3]"}, {"since": "2027-02-01", "until": "2027-01-01"}):
            with pytest.raises(tercet.InvalidParams):
                await runtime.usage(**wrong)


async def test_the_rate_refuses_new_work_and_no_retry(start):
    async with start(owner_limits=OwnerLimits(prompts_per_minute=1)) as runtime:
        session = await runtime.create_session(owner="ada")
        await session.wait((await session.prompt("go", id="msg_1")).id)
        assert (await session.prompt("go", id="msg_1")).duplicate
        for more in (lambda: session.prompt("more"), lambda: session.regenerate("msg_1")):
            with pytest.raises(tercet.LimitExceeded, match="1 a minute"):
                await more()
        assert len(await session.messages()) == 2
        assert await ask_all([runtime], 2) == ["completed"] * 2


async def test_forks_draw_on_their_source_s_budget_also_once_it_is_gone(start):
    async with start() as runtime:
        source = await runtime.create_session(budget=Budget(steps=2))
        await ask(source)
        second = await (first := await source.fork()).fork()
        assert [(await ask(each)).status for each in (first, second, source)] == ["completed", "failed", "failed"]
        await source.update(budget=Budget(steps=3))
        await source.delete()
        assert [(await ask(each)).status for each in (second, first)] == ["completed", "failed"]
        await first.update(budget=Budget(steps=2))
        assert ((await first.resume()).status, await problems(runtime)) == ("completed", [])


async def test_a_budget_that_comes_later_reaches_a_child_and_counts_what_it_has_spent(start, model):
    child = Stage("child")
    child.script, child.default = [call("none"), hold := Hold(call("none"))], lambda request: call("none")
    model.script = [call("helper", task="work")]
    helper = tercet.Agent(name="helper", model=child)
    async with start([tercet.Agent(model=model, tools=[helper.as_tool()])]) as runtime:
        receipt = await (session := await runtime.create_session()).prompt("go")
        await hold.reached.wait()
        await session.update(budget=Budget(steps=4))
        hold.release()
        assert ((await session.wait(receipt.id)).error.type, len(child.requests)) == ("budget_exhausted", 3)


@pytest.mark.parametrize("is_summary", [False, True])
async def test_a_stopped_child_or_summary_is_charged_what_was_reported(start, model, is_summary):
    def report(request):
        request.report_usage(Usage(700, 50))
        return hold

    hold, helper = Hold(), tercet.Agent(name="helper", model=model)
    async with start([tercet.Agent(model=model, tools=[helper.as_tool()])]) as runtime, trio.open_nursery() as nursery:
        session = await runtime.create_session()
        if is_summary:
            for _ in range(4):
                await session.wait((await session.prompt("word " * 2000)).id)
            model.script = [report]
            nursery.start_soon(session.compact)
        else:
            model.script = [tercet.Answer((call("helper", task="work"),), usage=Usage(40, 40)), report]
            await session.prompt("go")
        await hold.reached.wait()
        await session.interrupt()
        [row] = await runtime.usage()
        assert (row.usage, row.cost) == (Usage(740, 90), Decimal("0.83"))


async def test_the_ledger_is_exact_and_leaves_out_what_is_imported(start, model):
    model.price = Price("0.333333333333333333", 10**7)
    async with start() as runtime:
        session = await runtime.create_session(owner="ada")
        for _ in range(3):
            await ask(session)
        cost, log = (await session.get()).cost, await runtime.export_log(session.id)
        await session.delete()
        await runtime.import_log(log)
        await runtime.erase("ada")
        assert [(row.owner, row.steps, row.cost) for row in await runtime.usage()] == [(None, 3, cost)]


async def test_a_tree_that_was_lent_shares_draws_on_one_account(either, clock):
    clock.set("2027-01-01T09:00:00Z")
    sample = either.load(f"compact_rows/{either.dialect}.sql", "compact_rows/rows.sql")
    async with Depot().open(sample) as runtime:
        await (parent := runtime.session("ses_parent")).wait("msg_parent")
        [child] = await runtime.list_sessions(parent=parent.id)
        assert (await ask(runtime.session(child.id))).text == "done"
        cost = (await parent.get()).cost + (await runtime.session(child.id).get()).cost
        [(spent,)] = sample.query("SELECT spent FROM account WHERE session_id = 'ses_parent'")
        assert (codec.decode(spent, Spend).cost, await problems(runtime)) == (cost, [])


async def test_a_stop_reaches_a_budgeted_map_on_two_nodes(start, model, either):
    if not either.url:
        pytest.skip("SQLite has one node")

    @tercet.tool(durable=True)
    async def read_all(context: tercet.ToolContext) -> int:
        """Read."""
        return len(await context.map("default", ["go"] * 500, concurrency=24))

    agents = [tercet.Agent(model=model, tools=[read_all])]
    async with start(agents) as first, start(agents, node="second") as second:
        session = await first.create_session(budget=Budget(cost=20))
        await session.call(read_all)
        while len(model.requests) < 30:
            await trio.sleep(0.01)
        assert await second.session(session.id).interrupt()
        with trio.fail_after(30):
            while either.query("SELECT 1 FROM reservation") or (
                await first.list_sessions(parent=session.id, status="running")
            ):
                await trio.sleep(0.05)
        assert len(model.requests) <= sum(row.steps for row in await first.usage()) < 500
