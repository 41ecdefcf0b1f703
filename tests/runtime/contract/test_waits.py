"""Durable tools, signals and unknown outcomes."""

import json
from functools import partial

import pytest

import tercet
from support.agents import call, data_of, tool_parts, until
from support.waiting import together


async def test_a_body_runs_again_after_each_wait_and_its_steps_do_not(sessions, patient, clock):
    done, runs = [], []

    def place(item):
        done.append(item)
        return {"number": 7}

    async def body(context):
        runs.append(await context.step("place", place, "lamp"))
        parcel = await context.wait_for("delivered", request={"number": 7}, timeout=7 * 86_400)
        await context.sleep(3600)
        await context.step("thank", done.append, parcel)
        return "arrived"

    session = await patient.start(sessions, body)
    await until(session, "status", status="waiting")
    [wait] = await sessions.waits()
    assert (wait.tool, wait.kind, wait.name, wait.request) == ("work", "signal", "delivered", {"number": 7})
    assert (await session.get()).waiting_for == ("signal",) and wait.until
    assert await session.signal("delivered", "door")
    await until(session, "tool.parked", kind="time")
    assert not await sessions.waits(session.id, kind="signal")
    clock.jump(3601)
    assert await patient.result(session) == "arrived"
    assert (done, runs, list(await sessions.waits())) == (["lamp", "door"], [{"number": 7}] * 3, [])


async def test_signals_are_kept_in_order_and_one_with_an_id_counts_once(sessions, patient):
    async def body(context):
        return [await context.wait_for(name) for name in ("a", "a", "b")]

    session = await sessions.create_session("ses_1", agent="patient")
    for name, value, id in (("b", 0, None), ("a", 1, "first"), ("a", 1, "first"), ("a", None, None)):
        assert not await session.signal(name, value, id=id)
    with pytest.raises(tercet.Conflict, match="another name or value"):
        await session.signal("a", 2, id="first")
    assert json.loads(await patient.result(await patient.start(sessions, body))) == [1, None, 0]
    assert await session.signal("a", 1, id="first")
    assert len(await data_of(session, "signal.received")) == 3


async def test_a_wait_ends_at_its_timeout_or_a_steer_and_a_plain_one_holds_the_steer_back(sessions, patient, clock):
    async def body(context):
        reasons = []
        for options in ({"timeout": 100}, {"interruptible": True}):
            try:
                await context.wait_for("never", **options)
            except tercet.WaitEnded as ended:
                reasons.append(ended.reason)
        return reasons

    session = await patient.start(sessions, body)
    await until(session, "status", status="waiting")
    await session.prompt("hurry")
    assert (await session.get()).status == "waiting"
    clock.jump(101)
    assert json.loads(await patient.result(session)) == ["timeout", "prompt"]
    assert patient.stage.prompts[-1] == ["go", "hurry"]


async def test_an_interrupt_fails_a_parked_call_and_withdraws_its_timer(sessions, patient, clock):
    session = await patient.start(sessions, lambda context: context.wait_for("never", timeout=10))
    await until(session, "status", status="waiting")
    assert await session.interrupt()
    clock.jump(20)
    assert (await patient.result(session), list(await sessions.waits())) == ("Tool execution interrupted", [])
    assert [data["reason"] for data in await data_of(session, "tool.woken")] == ["withdrawn"]


@pytest.mark.parametrize(
    ("answer", "result", "runs"),
    [({"output": "paid"}, "paid", 1), ({"error": "no"}, "no", 1), ({"retry": True}, "2", 2)],
)
async def test_a_person_settles_an_unknown_call_and_the_first_answer_wins(sessions, patient, answer, result, runs):
    keys = []

    async def body(context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise tercet.EffectUnknown("the bank hung up")
        return len(keys)

    session = await patient.start(sessions, body, "pay")
    await until(session, "status", status="waiting")
    [wait] = await sessions.waits(kind="unknown")
    assert "the bank hung up" in wait.request
    answers = await together(*[partial(session.resolve_call, wait.call_id, **answer)] * 2)
    assert sorted(type(each).__name__ for each in answers) == ["Conflict", "NoneType"]
    assert (await patient.result(session), keys) == (result, [wait.call_id] * runs)


async def test_corrected_arguments_are_judged_run_logged_and_told(sessions, session, stage):
    stage.script = [call("guarded", label="much")]
    receipt = await session.prompt("go")
    id = (await until(session, "permission.asked")).data["id"]
    for reply, arguments, cause in (("once", {"lable": "x"}, "still open"), ("always", {"label": "x"}, "'once'")):
        with pytest.raises(tercet.InvalidParams, match=cause):
            await sessions.reply_permission(id, reply, arguments=arguments)
    await sessions.reply_permission(id, "once", arguments={"label": "less"}, by="support")
    await session.wait(receipt.id)
    [part], [replied] = await tool_parts(session), await data_of(session, "permission.replied")
    assert (stage.effects, part.arguments) == (["less"], {"label": "much"})
    assert (replied["by"], replied["arguments"]) == ("support", {"label": "less"})
    assert 'changed its arguments to: {"label":"less"}' in part.output


async def test_a_grant_that_is_taken_back_asks_again(sessions, session, stage):
    stage.script = [call("guarded", label="a"), "done", call("guarded", label="b")]
    receipt = await session.prompt("go")
    await sessions.reply_permission((await until(session, "permission.asked")).data["id"], "always")
    await session.wait(receipt.id)
    [grant] = await sessions.grants()
    assert (grant.tool, grant.resource, list(await sessions.grants(owner="another"))) == ("guarded", "*", [])
    await sessions.revoke_grant(grant.id)
    with pytest.raises(tercet.NotFound):
        await sessions.revoke_grant(grant.id)
    await session.prompt("again")
    await until(session, "permission.asked", arguments={"label": "b"})
    assert stage.effects == ["a"]


async def test_waits_page_oldest_first(sessions, patient):
    patient.body, patient.stage.script = lambda context: context.wait_for("go"), [[call("work")] * 5]
    await (session := await sessions.create_session(agent="patient")).prompt("go")
    await until(session, "status", status="waiting")
    first = await sessions.waits(limit=3)
    rest = await sessions.waits(cursor=first.cursor)
    parked = [data["call_id"] for data in await data_of(session, "tool.parked")]
    assert ([wait.call_id for wait in (*first, *rest)], len(first), rest.cursor) == (parked, 3, None)


async def test_progress_reaches_only_those_who_ask_and_is_not_stored(sessions, patient):
    async def body(context):
        context.progress("half way")
        return "done"

    session = await sessions.create_session("ses_1", agent="patient")
    async with session.subscribe(progress=True) as asking, session.subscribe() as plain:
        await patient.result(await patient.start(sessions, body, "pay"))
        for stream, expected in ((asking, ["half way"]), (plain, [])):
            seen = []
            while getattr(item := await anext(stream), "type", "") != "session.tool.succeeded":
                seen += [item.text] if isinstance(item, tercet.Progress) else []
            assert seen == expected
    assert "half way" not in repr(await session.events())


async def test_bad_answers_name_their_cause_and_store_nothing(sessions, session):
    for refused, cause in [
        (partial(session.signal, ""), "name"),
        (partial(session.signal, "a", {"x": float("nan")}), "value|JSON"),
        (partial(session.resolve_call, "call_a"), "exactly one"),
        (partial(session.resolve_call, "call_a", output="a", retry=True), "exactly one"),
        (partial(sessions.waits, kind="weather"), "kind"),
        (partial(sessions.waits, cursor="?"), "cursor"),
    ]:
        with pytest.raises(tercet.InvalidParams, match=cause):
            await refused()
    with pytest.raises(tercet.NotFound, match="no call"):
        await session.resolve_call("call_a", retry=True)
    assert (await session.get()).seq == 1
