"""A feed across restarts, on other loops and behind a gateway."""

import asyncio

import httpx2
import pytest
import trio

import tercet
from support.agents import ask, call, until
from support.feed import take_all, told
from tercet.actors.storage.feed import taking


async def test_an_input_that_was_promoted_before_a_restart_gets_its_notice(tmp_path, stage):
    stage.script = [call("guarded", label="x"), "the password is swordfish"]
    options = {"redact": lambda text: text.replace("swordfish", "***")}
    async with tercet.open_runtime(tmp_path, [stage.agent()], **options) as runtime:
        await runtime.create_feed("crm")
        await (session := await runtime.create_session("ses_1")).prompt("go", id="msg_1")
        await until(session, "status", status="waiting")
    async with tercet.open_runtime(tmp_path, [stage.agent()], **options) as runtime:
        await runtime.session("ses_1").prompt("more", id="msg_2")
        await runtime.reply_permission((await runtime.permission_requests())[0].id, "once")
        await runtime.session("ses_1").wait()
        notices = await take_all(runtime)
    assert told(notices) == [("guarded", "approval"), ("msg_1", "completed"), ("msg_2", "completed")]
    assert notices[1].outcome.text == "the password is ***"


async def test_a_waiting_take_reads_nothing_and_ends_with_the_runtime(tmp_path, monkeypatch, autojump_clock):
    autojump_clock.autojump_threshold, looks = 1e9, []
    monkeypatch.setattr(taking, "next_due", lambda *given, read=taking.next_due: looks.append(1) or read(*given))

    async def take():
        with pytest.raises(tercet.Unavailable, match="stopped"):
            await runtime.take_notices("crm", wait_seconds=3600)

    async with trio.open_nursery() as nursery, tercet.open_runtime(tmp_path) as runtime:
        await runtime.create_feed("crm")
        nursery.start_soon(take)
        for _ in range(5):
            await trio.testing.wait_all_tasks_blocked()
            await runtime.create_session()
            autojump_clock.jump(60)
        autojump_clock.rate = 1
    assert looks == [1]


async def test_a_store_whose_last_feed_is_gone_does_no_work_for_it(tmp_path, stage, monkeypatch):
    async with tercet.open_runtime(tmp_path, [stage.agent()]) as runtime:
        await runtime.create_feed("crm")
        await runtime.delete_feed("crm")
        monkeypatch.delattr("tercet.actors.storage.feed.notices.write")
        assert (await ask(await runtime.create_session())).text == "done"


async def test_only_the_operator_reads_a_feed_and_its_depth_is_a_metric(tmp_path, stage, nursery):
    async with tercet.open_runtime(tmp_path, [stage.agent()]) as runtime:
        gateway = await nursery.start(tercet.serve, runtime)
        await runtime.create_feed("crm")
        await ask(await runtime.create_session(owner="ann"))
        async with tercet.connect(gateway.url, token=gateway.token) as operator:
            token = await operator.create_token("ann", may_approve=True)
        async with tercet.connect(gateway.url, token=token) as ann:
            for method in (ann.create_feed, ann.take_notices, ann.delete_feed, lambda name: ann.ack_notices(name, [])):
                with pytest.raises(tercet.Forbidden):
                    await method("crm")
        async with httpx2.AsyncClient(trust_env=False, headers={"Authorization": f"Bearer {gateway.token}"}) as http:
            lines = (await http.get(gateway.url.replace("ws", "http", 1).removesuffix("/rpc") + "/metrics")).text
    values = dict(line.rsplit(" ", 1) for line in lines.splitlines() if line.startswith("tercet_feed"))
    assert values['tercet_feed_depth{feed="crm"}'] == "1.0"
    assert 0 < float(values['tercet_feed_age_seconds{feed="crm"}']) < 600


def test_a_feed_is_iterated_on_asyncio_and_in_blocking_code(tmp_path):
    async def on_asyncio():
        async with tercet.open_runtime(tmp_path, model="demo") as runtime:
            await runtime.create_feed("crm")
            for id in ("msg_1", "msg_2"):
                await ask(await runtime.create_session(), id=id)
            return await anext(runtime.feed("crm", hold_seconds=0))

    first = asyncio.run(on_asyncio())
    with tercet.blocking.open_runtime(tmp_path, model="demo") as runtime:
        feed = runtime.feed("crm", batch=10)
        assert [next(feed), next(feed).input_id] == [first, "msg_2"]
