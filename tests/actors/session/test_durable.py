"""A durable call across crashes, deploys and misuse."""

import contextlib
import json

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, family, log, tags, tool_parts, until
from support.waiting import together
from tercet.actors.session.machine import waiting
from tercet.schema import codec, events
from tercet.tools import durable


@pytest.fixture
def run(reopen, patient):
    async def run(body, tool="work"):
        async with reopen() as runtime:
            return await patient.result(await patient.start(runtime, body, tool))

    return run


@pytest.mark.parametrize(("idempotent", "result", "runs"), [(False, "unknown", 1), (True, "paid", 2)])
async def test_a_step_that_a_crash_cut_off_runs_again_only_if_idempotent(reopen, patient, idempotent, result, runs):
    hold, keys = Hold(), []

    async def body(context):
        async def pay():
            keys.append(context.idempotency_key)
            if len(keys) == 1:
                await hold.wait()
            return "paid"

        try:
            return await context.step("pay", pay, idempotent=idempotent)
        except tercet.EffectUnknown:
            return "unknown"

    async with reopen(crash=True) as runtime:
        await patient.start(runtime, body)
        await hold.reached.wait()
    async with reopen() as runtime:
        assert await patient.result(runtime.session("ses_1")) == result
    assert keys == keys[:1] * runs


async def test_a_retry_by_hand_runs_only_the_step_in_doubt_again_under_its_key(reopen, patient):
    keys = []

    async def body(context):
        def pay():
            keys.append(context.idempotency_key)
            if len(keys) == 2:
                raise TimeoutError

        await context.step("pay", pay)
        await context.step("pay", pay)
        return "paid"

    async with reopen() as runtime:
        session = await patient.start(runtime, body, "both")
        await session.resolve_call((await until(session, "tool.parked")).data["call_id"], retry=True)
        assert await patient.result(session) == "paid"
    assert len(keys) == 3 and keys[0] != keys[1] == keys[2]


async def test_a_crash_parks_a_call_that_asks_if_unknown(reopen, patient):
    hold = Hold()
    async with reopen(crash=True) as runtime:
        await patient.start(runtime, lambda _: hold.wait(), "pay")
        await hold.reached.wait()
    async with reopen(max_recoveries=0) as runtime:
        await until(session := runtime.session("ses_1"), "status", status="waiting")
        assert ((await session.get()).waiting_for, len(patient.stage.requests)) == (("unknown",), 1)


async def test_twenty_restarts_and_crashes_spend_no_budget_of_a_waiting_lead(reopen, patient):
    patient.helper.script = [call("guarded", label="a")]
    async with reopen(grace_seconds=30) as runtime:
        session = await patient.start(runtime, lambda context: context.run_agent("helper", "pay"))
        await until(session, "status", status="waiting")
        while not await runtime.permission_requests():
            await trio.sleep(0.01)
        before = await log(session)
    for number in range(25):
        async with reopen(crash=number >= 20, max_recoveries=0) as runtime:
            assert await log(runtime.session("ses_1")) == before
    async with reopen(max_recoveries=0) as runtime:
        await runtime.reply_permission((await runtime.permission_requests())[0].id, "once")
        assert json.loads(await patient.result(runtime.session("ses_1")))["text"] == "done"


async def test_a_crash_between_steps_spends_no_budget(reopen, patient):
    hold, done = Hold(), []

    async def body(context):
        await context.step("first", done.append, 1)
        await hold.wait()
        return "through"

    async with reopen(crash=True) as runtime:
        await patient.start(runtime, body)
        await hold.reached.wait()
    hold.release()
    async with reopen(max_recoveries=0) as runtime:
        assert (await patient.result(runtime.session("ses_1")), done) == ("through", [1])


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_no_handler_swallows_a_park(reopen, patient, caught):
    async def body(context):
        with contextlib.suppress(caught):
            return await context.wait_for("go")
        return "swallowed"

    async with reopen() as runtime:
        session = await patient.start(runtime, body)
        await until(session, "status", status="waiting")
        await session.signal("go", "signalled")
        assert await patient.result(session) == "signalled"


async def test_a_steps_error_comes_back_from_the_log(run):
    runs, seen = [], []

    def refuse():
        runs.append(1)
        raise FileNotFoundError("no such order")

    async def body(context):
        try:
            await context.step("find", refuse)
        except FileNotFoundError as error:
            seen.append(str(error))
        await context.sleep(0)
        return "handled"

    assert (await run(body), runs, seen) == ("handled", [1], ["no such order"] * 2)


async def test_steps_may_run_together_and_end_in_any_order(run):
    async def body(context):
        first_may_end = trio.Event()

        async def first():
            await first_may_end.wait()
            return "a"

        async def second():
            first_may_end.set()
            return "b"

        results = await together(lambda: context.step("first", first), lambda: context.step("second", second))
        await context.sleep(0)
        return "".join(results)

    assert await run(body) == "ab"


@pytest.mark.parametrize("kind", ["child", "signal"])
async def test_waits_of_one_name_keep_their_own_answers_in_whatever_order_they_are_reached(reopen, patient, kind):
    runs = []

    async def body(context):
        async def wait(text):
            if (text == "a") == (len(runs) % 2 == 0):
                await trio.sleep(0.02)
            if kind == "child":
                return (await context.run_agent("helper", text)).text
            return await context.wait_for("answer", request=text)

        runs.append(None)
        return "".join(await together(lambda: wait("a"), lambda: wait("b")))

    patient.helper.default = lambda request: request.messages[-1].text.upper()
    async with reopen() as runtime:
        session, seq = await patient.start(runtime, body), 0
        for _ in range(2 * (kind == "signal")):
            parked = await until(session, "tool.parked", after=seq)
            seq = parked.seq
            await session.signal("answer", parked.data["request"].upper())
        assert await patient.result(session) == "AB"


async def test_a_request_may_differ_from_run_to_run(reopen, patient, monkeypatch):
    async with reopen() as runtime:
        session = await patient.start(runtime, lambda context: context.wait_for("go", request=trio.current_time()))
        await session.signal("go", "gone")
        assert await patient.result(session) == "gone"


async def test_a_timeout_covers_each_run_and_not_the_waits(reopen, patient, clock):
    async def body(context):
        await context.sleep(3600)
        await context.step("woke", lambda: None)
        await trio.sleep_forever()

    async with reopen() as runtime:
        await until(session := await patient.start(runtime, body, "hurried"), "tool.parked")
        clock.jump(3601)
        assert "may still have happened" in await patient.result(session)
        assert "tool.resumed" in await tags(session)


async def overlapping(context):
    await together(*[lambda: context.step("same", trio.sleep, 0.05)] * 2)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda context: context.step("huge", lambda: "a" * 2**23), "the result of step 'huge', which has run,"),
        (lambda context: context.step("outer", lambda: context.sleep(1)), "a step cannot wait"),
        (lambda context: context.step("none", 5), "needs a function"),
        (lambda context: context.sleep(-1), "seconds must be"),
        (lambda context: context.wait_for("a", request={1}), "request"),
        (lambda context: context.run_agent("nobody", "a"), "no agent 'nobody'"),
        (lambda context: context.run_agents("helper", "text"), "must be a list"),
        (lambda context: context.run_agents("helper", ["a"] * 100_000), "100,000 sessions"),
        (overlapping, "give each its own name"),
    ],
)
async def test_misuse_fails_the_call_and_names_the_cause(run, body, cause):
    assert cause in await run(body)


async def test_only_a_durable_tool_can_wait(run):
    assert "durable=True" in await run(lambda context: context.sleep(1), "pay")


async def test_steps_and_waits_are_limited(run, monkeypatch):
    async def body(context):
        while True:
            await context.sleep(0)

    monkeypatch.setattr(durable, "MAX_ENTRIES", 5)
    assert "5 steps and waits" in await run(body)


async def test_kept_signals_are_limited(reopen, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_KEPT_SIGNALS", 2)
    async with reopen() as runtime:
        session = runtime.session("ses_1")
        assert [await session.signal("a"), await session.signal("b")] == [False, False]
        with pytest.raises(tercet.LimitExceeded, match="check their names"):
            await session.signal("c")


async def test_agents_nest_only_so_deep(reopen, patient):
    patient.helper.default = lambda request: call("work") if request.messages[-1].role == "user" else "done"
    async with reopen() as runtime:
        await patient.result(await patient.start(runtime, lambda context: context.run_agent("helper", "deeper")))
        *others, deepest = await family(runtime)
        assert len(others) == 8 and "nest 8 deep" in (await tool_parts(runtime.session(deepest.id)))[0].error


async def test_a_rule_may_be_a_function_and_one_that_raises_denies(host, stage, caplog, crashes):
    async def by_label(arguments, context):
        return {"small": "allow", "large": "ask", "odd": "perhaps"}[arguments["label"]]

    stage.script = [[call("effect", label=label) for label in ("small", "large", "odd", "other")]]
    async with host.open([stage.agent(permissions={"effect": by_label})]) as session:
        await session.prompt("go")
        await until(session, "status", status="waiting")
        assert [part.status for part in await tool_parts(session)] == ["succeeded", "pending", "failed", "failed"]
    assert stage.effects == ["small"]


async def test_a_tool_can_refuse_always(host, stage):
    agent = stage.agent(tools=[tercet.tool(stage.agent().tools[1], always=False)], permissions={"guarded": "ask"})
    stage.script = [call("guarded", label="a")]
    async with host.open([agent]) as session:
        await session.prompt("go")
        id = (await until(session, "permission.asked")).data["id"]
        with pytest.raises(tercet.InvalidParams, match="approved each time"):
            await host.runtime.reply_permission(id, "always")
        await host.runtime.reply_permission(id, "once")
        assert ((await ask(session)).text, stage.effects) == ("done", ["a"])


def test_each_event_of_a_call_starts_with_its_id():
    """The journal finds a call's events by that prefix."""
    kinds = [
        kind for kind in events.EVENT_TYPES.values() if kind.tag.startswith(("tool.", "child.started", "child.end"))
    ]
    assert {kind.__attrs_attrs__[0].name for kind in kinds} == {"call_id"}
    assert codec.encode(events.ToolWoken("call_a", "time")).startswith('{"call_id":"call_a"')
