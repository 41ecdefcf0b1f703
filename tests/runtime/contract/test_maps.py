"""Maps, calls in the background, and stops of a whole tree."""

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, tool_parts, until


class Plan:
    """`work` runs `body`, and `double` fails as often as `failures` says of its number."""

    def __init__(self):
        self.body, self.failures, self.runs = None, {}, 0
        self.doubled, self.refunds, self.keys = [], [], []

    def tools(self):
        async def double(number: int) -> dict:
            """Doubles a number."""
            self.doubled.append(number)
            if errors := self.failures.get(number):
                raise errors.pop()
            return {"twice": 2 * number}

        async def work(context: tercet.ToolContext):
            """Runs the test's body."""
            self.runs += 1
            return await self.body(context)

        async def refund(context: tercet.ToolContext, amount: int = 5) -> str:
            """Refunds."""
            self.refunds.append(context.metadata)
            self.keys.append(context.idempotency_key)
            return "refunded"

        return [double, tercet.tool(work, durable=True), tercet.tool(refund, background=True)]

    async def run(self, session, body):
        self.body = body
        return await session.wait((await session.call("work")).id)


@pytest.fixture
def plan():
    return Plan()


@pytest.fixture
def agents(stage, understudy, plan):
    return [stage.agent(tools=plan.tools(), permissions={"refund": "ask"}), understudy.agent(name="reader")]


async def requests_of_child(sessions, session):
    while not (requests := await sessions.permission_requests(session.id)):
        await trio.sleep(0.01)
    return requests


async def test_a_map_keeps_its_order_and_wakes_its_parent_once(session, plan, stage):
    async def body(context):
        outcomes = await context.map("double", ({"number": n} for n in range(20)), concurrency=3)
        return [each.value["twice"] for each in outcomes]

    assert (await plan.run(session, body)).value == [2 * n for n in range(20)]
    assert (sorted(plan.doubled), plan.runs, stage.requests) == (list(range(20)), 2, [])
    assert tercet.to_json((await session.get()).children) == {"queued": 0, "running": 0, "completed": 20, "failed": 0}


async def test_a_retry_is_in_the_same_child_and_never_repeats_an_unknown_effect(sessions, session, plan):
    async def body(context):
        outcomes = await context.map("double", [{"number": n} for n in range(3)], retries=2)
        return [each.error and each.error.type for each in outcomes]

    plan.failures = {
        0: [tercet.ToolError("no")] * 2,
        1: [tercet.ToolError("no")] * 3,
        2: [tercet.EffectUnknown("lost")],
    }
    assert (await plan.run(session, body)).value == [None, "tool", "unknown"]
    assert (sorted(plan.doubled), len(await sessions.list_sessions(parent=session.id))) == ([0, 0, 0, 1, 1, 1, 2], 3)


async def test_an_agent_that_fails_goes_on_from_where_it_was(session, plan, understudy):
    async def body(context):
        return [each.text for each in await context.map("reader", ["a"], retries=1)]

    understudy.script = [call("effect", label="once"), tercet.ModelError("authentication", "no key"), "read"]
    assert ((await plan.run(session, body)).value, understudy.effects) == (["read"], ["once"])


@pytest.mark.parametrize(
    ("target", "items", "options", "cause"),
    [
        ("dubble", [{"number": 1}], {}, "Unknown tool"),
        ("raeder", ["a"], {}, "no agent"),
        ("double", [{"number": 1}, {"numbr": 2}], {}, "item 1"),
        ("reader", ["a", " "], {}, "item 1"),
        ("reader", "abc", {}, "must be a list"),
        ("reader", ["a"], {"concurrency": 0}, "concurrency"),
        ("reader", ["a"] * 100_000, {}, "100,000"),
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_map_that_cannot_run_starts_no_child(sessions, session, plan, target, items, options, cause):
    outcome = await plan.run(session, lambda context: context.map(target, items, **options))
    assert cause in outcome.error.message
    assert not await sessions.list_sessions(parent=session.id)


async def test_a_tree_is_counted_with_all_its_maps(session, plan, monkeypatch):
    monkeypatch.setattr("tercet.schema.maps.MAX_TREE", 8)
    monkeypatch.setattr("tercet.actors.storage.trees.REFUSING_SECONDS", -1)
    outcomes = [await plan.run(session, lambda context: context.map("reader", ["a"] * 4)) for _ in range(2)]
    assert outcomes[0].status == "completed"
    assert "this one has 5" in outcomes[1].error.message


async def test_a_stop_empties_the_window_and_a_repeat_runs_only_the_rest(session, plan, understudy):
    async def body(context):
        return [each.text for each in await context.map("reader", list("abcde"), concurrency=2)]

    holds, plan.body = {"b": Hold(), "c": Hold()}, body
    understudy.default = lambda request: holds.get(text := request.messages[-1].text) or text.upper()
    await session.call("work")
    for hold in holds.values():
        await hold.reached.wait()
    assert tercet.to_json((await session.get()).children) == {"queued": 2, "running": 2, "completed": 1, "failed": 0}
    await session.interrupt()
    assert tercet.to_json((await session.get()).children) == {"queued": 0, "running": 0, "completed": 1, "failed": 2}
    holds.clear()
    assert (await plan.run(session, body)).value == list("ABCDE")
    assert sorted(prompts[0] for prompts in understudy.prompts) == list("abbccde")


async def test_a_stop_reaches_grandchildren_in_its_own_transaction(sessions, session, plan, understudy):
    async def body(context):
        return await (context.map("work", [{}]) if context.session_id == session.id else context.map("reader", ["a"]))

    plan.body, understudy.script = body, [hold := Hold()]
    await session.call("work")
    await hold.reached.wait()
    await session.interrupt()
    [child] = await sessions.list_sessions(parent=session.id)
    [grandchild] = await sessions.list_sessions(parent=child.id)
    stopped = await until(sessions.session(grandchild.id), "step.interrupted")
    assert stopped.time == (await until(session, "stop.requested")).time


async def test_a_background_call_outlasts_a_stop_and_is_not_started_twice(sessions, session, plan, stage):
    stage.script = [call("refund"), "asked", call("refund", amount=5), hold := Hold()]
    await session.wait((await session.prompt("Refund me", metadata={"order": 17})).id)
    await session.prompt("Any news?")
    await hold.reached.wait()
    await session.interrupt()
    assert [part.output[:9] for part in await tool_parts(session)] == ["Under way", "Not start"]
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, "once")
    await until(session, "prompt.admitted", synthetic=True)
    await session.wait()
    assert (plan.refunds, stage.prompts[-1][-1].splitlines()[-1]) == ([{"order": 17}], "refunded")


async def test_a_background_result_does_not_revive_a_child_that_was_stopped(sessions, session, plan, stage):
    plan.body, stage.script = lambda context: context.map("default", ["Refund"]), [call("refund"), hold := Hold()]
    await session.call("work")
    await hold.reached.wait()
    await session.interrupt()
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, "once")
    child = sessions.session((await sessions.list_sessions(parent=session.id))[0].id)
    await until(child, "prompt.admitted", synthetic=True, held=True)
    assert (len(plan.refunds), (await child.get()).status) == (1, "idle")


async def test_a_background_call_that_is_asked_for_again_after_an_edit_has_its_key(sessions, session, plan, stage):
    stage.script = [call("refund"), "asked", "heard", call("refund")]
    for options in ({"id": "msg_first"}, {"replaces": "msg_first"}):
        receipt = await session.prompt("Refund me", **options)
        [request] = await requests_of_child(sessions, session)
        await sessions.reply_permission(request.id, "once")
        await until(session, "prompt.admitted", after=receipt.admitted_seq, synthetic=True)
        await session.wait()
    assert plan.keys == [plan.keys[0]] * 2


@pytest.mark.parametrize("way", ["edit", "regenerate"])
@pytest.mark.parametrize("reply", ["once", "reject"])
async def test_a_background_result_that_is_taken_back_is_named_and_its_repeat_has_its_key(
    sessions, session, plan, stage, way, reply
):
    stage.script = [call("refund"), "asked", "hello", "heard", call("refund")]
    await ask(session, "Refund me")
    await session.wait((await session.prompt("Hi", id="msg_hi")).id)
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, reply)
    await until(session, "prompt.admitted", synthetic=True)
    await session.wait()
    seq = (await session.get()).seq
    await (session.prompt("Well?", replaces="msg_hi") if way == "edit" else session.regenerate("msg_hi"))
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, "once")
    await until(session, "prompt.admitted", after=seq, synthetic=True)
    await session.wait()
    [notice] = [each.text for each in stage.requests[-1].messages if "taken back" in each.text]
    assert notice.endswith("- refund({}), which " + ("succeeded" if reply == "once" else "did not run"))
    assert plan.keys == [plan.keys[0]] * (2 if reply == "once" else 1)


async def test_a_background_call_is_not_started_again_before_the_model_has_its_result(sessions, session, plan, stage):
    stage.script = [call("refund"), hold := Hold(call("refund"))]
    await session.prompt("Refund me")
    await hold.reached.wait()
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, "once")
    await until(session, "prompt.admitted", synthetic=True)
    hold.release()
    await session.wait()
    assert [part.output[:9] for part in await tool_parts(session)] == ["Under way", "Not start"]
    stage.script = [call("refund")]
    await ask(session, "Once more")
    await requests_of_child(sessions, session)
    assert len(await sessions.list_sessions(parent=session.id)) == 2


async def test_the_model_hears_that_a_background_call_was_rejected(sessions, session, plan, stage):
    stage.script = [call("refund")]
    await ask(session, "Refund me")
    [request] = await requests_of_child(sessions, session)
    await sessions.reply_permission(request.id, "reject")
    await until(session, "prompt.admitted", synthetic=True)
    await session.wait()
    assert (plan.refunds, stage.prompts[-1][-1].splitlines()[-1]) == ([], "Permission rejected")
