"""What a feed tells, and how it is handed out."""

from functools import partial

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, until
from support.feed import take_all, told
from support.waiting import together


@pytest.fixture
async def sessions(sessions):
    await sessions.create_feed("crm")
    return sessions


async def test_each_input_gets_the_outcome_that_wait_gives(sessions, stage):
    session = await sessions.create_session("ses_1", owner="ann")
    stage.script = [first := Hold(call("effect", label="x")), "answer", second := Hold()]
    await session.prompt("go", id="msg_0")
    await first.reached.wait()
    steers = [(await session.prompt("and", id=f"msg_{n}")).id for n in range(1, 19)]
    await session.prompt("never", id="msg_dropped", delivery="queue")
    await session.cancel_input("msg_dropped")
    first.release()
    await session.wait("msg_18")
    await session.prompt("stopped", id="msg_stopped")
    await second.reached.wait()
    await session.prompt("left", id="msg_left", delivery="queue")
    await session.interrupt()
    notices = await take_all(sessions)
    assert [each.input_id for each in notices] == ["msg_dropped", "msg_0", *steers, "msg_stopped", "msg_left"]
    assert [each.outcome for each in notices] == [await session.wait(each.input_id) for each in notices]
    assert {(each.type, each.session_id, each.owner) for each in notices} == {("outcome", "ses_1", "ann")}
    assert len({each.id for each in notices}) == len(notices) and notices[-1].outcome.status == "held"
    await session.resume()
    assert told(await take_all(sessions)) == [("msg_left", "completed")]


async def test_a_childs_question_is_told_and_its_outcome_is_not(sessions, patient):
    async def body(context):
        await context.wait_for("machine")
        return await context.wait_for("person", request="Ship?")

    patient.body, patient.stage.script = body, [call("helper", task="go")]
    patient.helper.script = [call("work", amount=3)]
    session = await sessions.create_session("ses_1", agent="patient", owner="ann")
    await session.prompt("go", id="msg_go")
    await until(session, "status", status="waiting")
    while not (waits := await sessions.waits(kind="signal")):
        await trio.sleep(0.01)
    child = sessions.session(waits[0].session_id)
    await child.signal("machine")
    [notice] = await sessions.take_notices("crm", wait_seconds=20, hold_seconds=0)
    assert (notice.type, notice.owner, [notice.wait]) == ("wait", "ann", list(await sessions.waits(kind="signal")))
    await child.signal("person", "yes")
    await session.wait("msg_go")
    assert told(await take_all(sessions)) == [("work", "signal"), ("msg_go", "completed")]


async def test_the_iterator_acknowledges_a_notice_when_it_is_asked_for_the_next(sessions, session, stage):
    stage.script = [call("guarded", label="x")]
    feed = sessions.feed("crm", hold_seconds=0)
    asked, _ = await together(partial(anext, feed), partial(session.prompt, "go", id="msg_go"))
    assert (asked.wait.kind, asked.wait.arguments) == ("approval", {"label": "x"})
    await sessions.reply_permission(asked.wait.name, "once")
    await session.wait("msg_go")
    assert await sessions.take_notices("crm", hold_seconds=0) == (asked,)
    ended = await anext(feed)
    assert ended.outcome.text == "done" and await take_all(sessions) == [ended]


async def test_a_held_notice_holds_up_only_its_session_and_its_feed(sessions):
    await sessions.create_feed("audit")
    for id in ("ses_1", "ses_1", "ses_2", "ses_3"):
        await ask(await sessions.create_session(id))
    [first] = await sessions.take_notices("crm", limit=1, hold_seconds=0.3)
    others = [each for each in await sessions.take_notices("crm") if each != first]
    assert [each.session_id for each in (first, *others)] == ["ses_1", "ses_2", "ses_3"]
    assert await sessions.take_notices("crm", wait_seconds=20) == (first,)
    acknowledge = partial(sessions.ack_notices, "crm", [first.id])
    [second], *_ = await together(partial(sessions.take_notices, "crm", wait_seconds=20), acknowledge, acknowledge)
    assert second.session_id == "ses_1" and second.input_id != first.input_id
    assert len(await take_all(sessions, "audit")) == 4


async def test_notices_go_with_their_session_and_none_comes_of_history(sessions, session):
    await ask(session)
    [old] = await sessions.take_notices("crm")
    log = await sessions.export_log(session.id)
    await session.fork()
    await session.delete()
    await sessions.import_log(log)
    assert await take_all(sessions) == []
    await session.delete()
    await ask(await sessions.create_session("ses_1"))
    await sessions.ack_notices("crm", [old.id])
    [new] = await take_all(sessions)
    assert new.id != old.id


async def test_a_deleted_feed_ends_its_takers_and_keeps_nothing(sessions, session):
    async def take():
        with pytest.raises(tercet.NotFound, match="no feed"):
            await sessions.take_notices("crm", wait_seconds=20)

    await ask(session)
    await sessions.take_notices("crm")
    await together(take, partial(sessions.delete_feed, "crm"))
    await sessions.delete_feed("crm")
    await ask(session)
    await sessions.create_feed("crm")
    await ask(session, id="msg_new")
    await sessions.create_feed("crm")
    assert told(await take_all(sessions)) == [("msg_new", "completed")]


async def test_wrong_arguments_are_named(sessions, monkeypatch):
    for field, value in (("limit", 0), ("wait_seconds", -1), ("hold_seconds", 1e9), ("name", "a b")):
        with pytest.raises(tercet.InvalidParams, match=field):
            await sessions.take_notices(**{"name": "crm", field: value})
    for ids in ("ntc_1", ["msg_1"]):
        with pytest.raises(tercet.InvalidParams, match="ids"):
            await sessions.ack_notices("crm", ids)
    monkeypatch.setattr("tercet.actors.storage.feed.taking.MAX_FEEDS", 1)
    with pytest.raises(tercet.LimitExceeded, match="1 feeds"):
        await sessions.create_feed("another")


async def test_a_call_with_no_model_is_told_with_its_value(sessions, session):
    receipt = await session.call("effect", {"label": "x"})
    [notice] = await sessions.take_notices("crm", wait_seconds=20)
    assert (notice.input_id, notice.outcome) == (receipt.id, await session.wait(receipt.id))
    assert notice.outcome.value == "did x"
