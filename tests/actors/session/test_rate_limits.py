"""The line of each model: refusals, limits, fairness and hooks."""

import itertools

import pytest
import trio

import tercet
from support.agents import ask, data_of, tags, until
from support.waiting import together
from tercet.actors.session import claim, step_failures
from tercet.actors.session.machine.actions import retry_seconds
from tercet.actors.session.slots import Lines, StepSlots, backoff_seconds
from tercet.models.providers.failures import reported
from tercet.models.resolver import Models
from tercet.testing import ScriptedModel


def refusal(seconds=None):
    return tercet.ModelError("rate_limit", "slow down", retry_after_seconds=seconds)


def scripted(function, name="scripted", **settings):
    model = ScriptedModel(function, name=name)
    vars(model).update(settings)
    return model


def refusing(seconds, name="refusing"):
    def answer(request):
        model.requests += 1
        raise refusal(seconds)

    model = scripted(answer, name, requests=0)
    return model


async def test_refusals_spend_no_retry(host, stage):
    stage.script = [*(refusal(0) for _ in range(6)), tercet.ModelError("server", "oops"), "done"]
    async with host.open() as session:
        assert (await ask(session)).text == "done"
        assert [retry["attempt"] for retry in await data_of(session, "retry.scheduled")] == 7 * [1]
        assert not (await session.get()).rate_limited


async def test_a_closed_line_holds_back_other_sessions_before_they_start_and_a_stop_ends_the_wait(host, stage):
    stage.script = [refusal(90)]
    async with host.open() as first:
        await first.prompt("one")
        await until(first, "retry.scheduled")
        second = await host.runtime.create_session(budget=tercet.Budget(steps=1))
        receipt = await second.prompt("two")
        await until(second, "step.delayed")
        for session in (first, second):
            shown = await session.get()
            assert (shown.status, shown.waiting_for, shown.rate_limited) == ("waiting", ("time",), True)
        assert "step.started" not in await tags(second) and len(stage.requests) == 1
        assert await first.interrupt()
        await second.cancel_input(receipt.id)
        for session in (first, second):
            assert ((shown := await session.get()).status, shown.rate_limited) == ("idle", False)


async def test_a_change_of_model_ends_the_pause(host, stage):
    stage.script = [refusal(900)]
    async with host.open() as session:
        receipt = await session.prompt("go")
        await until(session, "retry.scheduled")
        await session.update(model="demo")
        assert (await session.wait(receipt.id)).status == "completed"


async def test_inputs_fail_once_the_refusals_have_outlasted_their_patience(host, stage, monkeypatch):
    for module in (claim, step_failures):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.35)
    monkeypatch.setattr(claim, "BRIEF_SECONDS", 0)
    async with host.open([stage.agent(model=refusing(0.1))]):
        sessions = [await host.runtime.create_session() for _ in range(8)]
        receipts = [await session.prompt("go") for session in sessions]
        for session, receipt in zip(sessions, receipts, strict=True):
            error = (await session.wait(receipt.id)).error
            assert error.type == "rate_limit" and "an hour" in error.message
            waits = await data_of(session, "retry.scheduled") + await data_of(session, "step.delayed")
            assert max(wait.get("limited_seconds", 0) for wait in waits) >= 0.35


async def test_a_wait_of_over_an_hour_fails_at_once_and_closes_nothing(host, stage):
    stage.script = [refusal(86_400), "done"]
    async with host.open() as session:
        assert "86400 s" in (await ask(session)).error.message
        assert (await session.resume()).text == "done"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"details": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}, {"retryDelay": "7s"}]}, "quota"),
        ({"details": [{"quotaId": "GenerateRequestsPerMinutePerProjectPerModel"}]}, "rate_limit"),
        ({"message": "Quota exceeded for metric: requests, limit: 0. Please retry in 45s."}, "quota"),
        ({"message": "Rate limit reached on requests per day (RPD): Limit 200. Try again in 7m12s."}, "rate_limit"),
    ],
)
def test_a_quota_that_waiting_cannot_cure_is_no_rate_limit(error, kind):
    assert reported({"error": error}, 429).type == kind


async def test_a_fallback_goes_to_its_next_model_and_then_waits_for_the_first_to_open(host, stage):
    stage.script, slow = ["spare", refusal(0.1), "spare again"], refusing(600)
    async with host.open([stage.agent(model=tercet.Fallback(slow, stage.agent().model))]) as session:
        assert [(await ask(session)).text for _ in range(2)] == ["spare", "spare again"]
    assert slow.requests == 1


async def test_a_fallback_whose_spare_is_broken_waits_for_its_limited_model(host, stage):
    def broken(request):
        raise tercet.ModelError("authentication", "no key")

    stage.script = [refusal(0.1), refusal(0.1), "done"]
    async with host.open(
        [stage.agent(model=tercet.Fallback(stage.agent().model, scripted(broken, "spare")))]
    ) as session:
        assert (await ask(session)).text == "done"


@pytest.mark.parametrize("limit", ["line", "slots"])
async def test_owners_take_turns(host, stage, limit):
    order, go = [], trio.Event()

    async def answer(request):
        order.append(request.messages[0].text)
        await go.wait()
        return "done"

    model = scripted(answer, max_concurrent=1 if limit == "line" else None)
    async with host.open([stage.agent(model=model)], max_concurrent_steps=1 if limit == "slots" else 9):
        sessions = [await host.runtime.create_session(owner=owner) for owner in [*8 * ["noisy"], "quiet"]]
        for session in sessions:
            await session.prompt((await session.get()).owner)
        if limit == "line":
            await until(sessions[-1], "step.delayed")
            assert ((shown := await sessions[-1].get()).status, shown.rate_limited) == ("running", True)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert len(order) == 1
        go.set()
        await together(*(session.wait for session in sessions))
    assert order.index("quiet") <= 3


async def test_a_compaction_on_demand_waits_out_a_refusal(host, stage):
    async with host.open() as session:
        for _ in range(4):
            await ask(session, 2000 * "word ")
        stage.script = [refusal(0.1), "A summary."]
        assert (await session.compact()).text == "A summary."


async def test_a_shutdown_does_not_wait_for_the_line(host, stage):
    agents = [stage.agent(model=scripted(lambda request: "done", requests_per_minute=0.01))]
    async with host.open(agents, grace_seconds=600) as session:
        await ask(session)
        await session.prompt("again", id="msg_again")
        await until(session, "step.delayed")
    async with host.open(max_recoveries=0) as session:
        assert (await session.wait("msg_again")).status == "completed"


@pytest.mark.parametrize("is_before", [True, False])
async def test_a_hook_that_asks_another_session_does_not_hold_the_only_slot(host, stage, is_before):
    class Guard:
        async def around_step(self, request, context, proceed):
            answer = None if is_before else await proceed(request)
            await ask(await context.sessions.create_session(agent="judge"))
            return answer or await proceed(request)

    model = scripted(lambda request: "fine", max_concurrent=1)
    agents = [stage.agent(model=model, hooks=[Guard()]), stage.agent(name="judge", model=model)]
    async with host.open(agents, max_concurrent_steps=1):
        for session in (sessions := [await host.runtime.create_session() for _ in range(3)]):
            await session.prompt("go")
        assert [(await session.wait()).text for session in sessions] == 3 * ["fine"]


async def test_retry_seconds_takes_the_place_of_four_retries(host, stage):
    def down(request):
        raise tercet.ModelError("server", "down")

    async with host.open([stage.agent(model=scripted(down, retry_seconds=0.1))]) as session:
        assert (await ask(session)).error.type == "server"
        assert len(await data_of(session, "retry.scheduled")) == 1
    waits = list(itertools.takewhile(bool, (retry_seconds(count, 0, 0, 600) for count in itertools.count())))
    assert 600 <= sum(waits) <= 630 and max(waits) == 30


async def run_requests(slots, line, count, request):
    async def one(id):
        while True:
            await slots.take(id, "owner", line, float("inf"))
            is_served = await request()
            line.answered() if is_served else line.refused(1)
            slots.release(id, has_sent=True)
            if is_served:
                return

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(one, str(number))


async def test_a_line_finds_a_hidden_limit_and_keeps_it_busy(autojump_clock):
    slots, running, refused = StepSlots(1000), [], []

    async def request():
        if len(running) >= 20:
            refused.append(await trio.sleep(0.1))
            return False
        running.append(None)
        await trio.sleep(5)
        running.pop()
        return True

    await run_requests(slots, slots.lines.named("m"), 2000, request)
    assert len(refused) < 980 + 400 and trio.current_time() < 1.7 * (2000 / 20 * 5)


@pytest.mark.parametrize(("nodes", "seconds"), [(1, 9), (3, 27)])
async def test_requests_are_spaced_evenly_and_nodes_share_the_rate(autojump_clock, nodes, seconds):
    slots = StepSlots(1000)
    slots.lines.share_with(nodes, 0)

    async def request():
        return True

    await run_requests(slots, slots.lines.of(scripted(str, requests_per_minute=60)), 10, request)
    assert trio.current_time() == pytest.approx(seconds)


def test_the_nodes_shares_add_up_to_the_limit():
    nodes = [Lines() for _ in range(3)]
    for rank, lines in enumerate(nodes):
        lines.share_with(3, rank)
    assert [[lines.share_of(limit) for lines in nodes] for limit in (8, 1)] == [[3, 3, 2], [1, 1, 1]]


def test_an_hour_of_refusals_takes_few_requests():
    for asked in (None, 0, 1):
        waits = [0]
        while sum(waits) < 3600:
            waits.append(backoff_seconds(asked, sum(waits)))
        assert len(waits) < 130


def test_aliases_share_a_line_unless_their_model_address_or_key_differs():
    def line(model="openai/m", port=1, **settings):
        settings = tercet.ModelSettings(model, base_url=f"http://127.0.0.1:{port}/v1", **settings)
        return Models(environ={"OTHER": "key"}).adopt(settings)._pace.line

    assert line() == line("openai-responses/m", max_concurrent=3)
    assert len({line(), line("openai/n"), line(port=2), line(api_key_env="OTHER")}) == 4


@pytest.mark.parametrize(
    "setting", [{"max_concurrent": 0}, {"max_concurrent": 1.5}, {"requests_per_minute": "9"}, {"retry_seconds": -1}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(tercet.InvalidParams, match=next(iter(setting))):
        tercet.model("demo", **setting)
