"""Nodes that fall silent, and a database that goes away."""

from functools import partial

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, log, tags, tool_parts, until
from support.waiting import eventually, insist, together

LEASE = 1.5
LOCK = (b"BEGIN", b"ses_1")


@pytest.fixture(autouse=True)
def one_reading_of_the_clock(monkeypatch):
    """Another would come between the two markers of `LOCK`."""
    monkeypatch.setattr("tercet.actors.storage.engines.postgres.CLOCK_SECONDS", 3600)


RESULT = (b"tool.succeeded", b"COMMIT")


async def start_in_a_tool(node):
    node.stage.script = [call("effect", label="x")]
    hold = node.stage.hold("x")
    await (await node.runtime.create_session("ses_1")).prompt("go", id="msg_1")
    await hold.reached.wait()
    return hold


async def test_a_node_that_is_cut_off_cancels_its_drain_before_another_takes_over(start):
    silent, survivor = await start(lease_seconds=LEASE), await start()
    hold = await start_in_a_tool(silent)
    survivor.stage.script = [lambda _: f"cancelled: {hold.cancelled.is_set()}"]
    silent.proxy.freeze()
    with trio.fail_after(LEASE + 2):
        await until(survivor.session, "step.recovered")
    assert (await survivor.session.wait("msg_1")).text == "cancelled: True"
    silent.proxy.thaw()
    assert (await insist(ask, silent.session)).status == "completed"
    assert (silent.stage.effects, survivor.stage.effects) == (["x"], [])


async def test_an_interrupt_takes_effect_when_the_owner_is_gone_and_no_node_has_the_agent(start):
    silent, stranger = await start(lease_seconds=LEASE), await start(agent="other")
    await start_in_a_tool(silent)
    silent.proxy.freeze()
    assert await stranger.session.interrupt()
    assert (await stranger.session.get()).status == "idle"


@pytest.mark.parametrize("fault", ["pause_after", "pause_within"])
async def test_a_node_paused_with_its_session_locked_neither_blocks_takeover_nor_commits_later(start, fault):
    paused, survivor = await start(lease_seconds=LEASE), await start(lease_seconds=3)
    hold = await start_in_a_tool(paused)
    sprung = paused.proxy.trap(fault, *LOCK)
    hold.release()
    await sprung.wait()
    with trio.fail_after(LEASE + 2):
        await until(survivor.session, "step.recovered")
    await survivor.session.wait()
    taken_over = await log(survivor.session)
    paused.proxy.thaw()
    await insist(paused.runtime.state.set, "app", "awake", True)
    assert await log(paused.session) == taken_over
    assert [part.error for part in await tool_parts(paused.session)] == ["Tool execution interrupted"]


async def test_only_the_epoch_is_needed_to_refuse_a_late_result(a, b, postgres, postgres_url):
    a.stage.script = [call("repeatable", label="x")]
    first, rerun = a.stage.hold("x"), b.stage.hold("x")
    await a.session.prompt("go")
    await first.reached.wait()
    [(owner,)] = postgres.execute("SELECT owner FROM session", postgres_url)
    a.proxy.freeze()
    first.release()
    # The node still trusts its lease, and the call is open again, so nothing else stands in the write's way.
    with trio.fail_after(30):
        while not rerun.reached.is_set():
            postgres.execute(f"UPDATE lease SET expires_at = 0 WHERE owner = '{owner}'", postgres_url)
            await trio.sleep(0.05)
    a.proxy.thaw()
    await a.runtime.state.set("app", "awake", True)
    assert (await tags(b.session))[-1] == "tool.retried"
    rerun.release()
    assert (await a.session.wait()).status == "completed"
    assert (len(a.stage.requests), len(b.stage.requests)) == (1, 1)


async def test_a_node_keeps_its_lease_through_a_batch_that_outlasts_it(start, postgres, postgres_url):
    busy, other = await start(lease_seconds=LEASE), await start()
    hold = await start_in_a_tool(busy)
    slow = "ALTER TABLE keyed_state ADD CHECK (CAST(pg_sleep(0.1) AS TEXT) = '') NOT VALID"
    await trio.to_thread.run_sync(postgres.execute, slow, postgres_url)
    await together(*[partial(busy.runtime.state.set, "app", str(number), 1) for number in range(17)])
    hold.release()
    await other.session.wait()
    assert "step.recovered" not in await tags(other.session)


@pytest.mark.parametrize("fault", ["lose_request", "lose_reply"])
async def test_a_result_whose_commit_is_cut_off_is_recorded_once(a, fault):
    a.stage.script = [call("effect", label="x")]
    sprung = a.proxy.trap(fault, *RESULT)
    assert (await ask(a.session)).status == "completed"
    assert sprung.is_set()
    assert (a.stage.effects, a.stage.prompts) == (["x"], [["go"], ["go"]])
    assert len(await data_of(a.session, "tool.succeeded")) == 1


async def test_a_prompt_whose_commit_is_cut_off_says_so_and_its_retry_is_exact(a):
    a.proxy.trap("lose_reply", b"prompt.admitted", b"COMMIT")
    with pytest.raises(tercet.Unavailable, match="may have been committed"):
        await a.session.prompt("go", id="msg_1")
    assert (await a.session.prompt("go", id="msg_1")).duplicate
    assert (await a.session.wait("msg_1")).status == "completed"
    assert a.stage.prompts == [["go"]]


async def test_a_connection_lost_before_the_commit_is_replaced_unnoticed(a):
    sprung = a.proxy.trap("lose_reply", *LOCK)
    assert not (await a.session.prompt("go", id="msg_1")).duplicate
    assert sprung.is_set()


async def test_a_server_that_never_answers_is_given_up_on(start):
    node = await start(lease_seconds=2)
    await node.runtime.create_session("ses_0")  # A first write begins with a look at the standby.
    node.proxy.trap("lose_for_ever", *LOCK)
    with pytest.raises(tercet.Unavailable, match="has not answered for 2 s"):
        await node.runtime.create_session("ses_1")
    assert (await ask(await node.runtime.create_session("ses_1"))).status == "completed"


async def test_work_waits_and_subscriptions_carry_on_through_a_restart_of_postgresql(start, postgres, caplog):
    owner, other = await start(), await start()
    hold = await start_in_a_tool(owner)

    async def restart():
        await until(other.session, "tool.started")
        await trio.to_thread.run_sync(postgres.crash)
        hold.release()
        await eventually(lambda: "Refusing writes" in caplog.text)
        with pytest.raises(tercet.Unavailable):
            await other.session.prompt("refused")
        await trio.to_thread.run_sync(postgres.start)

    async with other.session.subscribe() as stream:
        waits = [partial(node.session.wait, "msg_1") for node in (owner, other)]
        _, *outcomes = await together(restart, *waits)
        assert [outcome.status for outcome in outcomes] == ["completed"] * 2
        expected = await log(owner.session)
        assert [await anext(stream) for _ in expected] == expected
    assert (owner.stage.effects, owner.stage.prompts) == (["x"], [["go"], ["go"]])


async def test_polling_carries_everything_when_notifications_are_lost(a, start):
    deaf = await start(agent="other")
    a.proxy.drops_notifications = deaf.proxy.drops_notifications = True
    a.stage.script = [hold := Hold(text="So far")]
    await a.runtime.state.set("app", "key", 1)
    await deaf.session.prompt("go")
    await hold.reached.wait()
    assert await deaf.session.interrupt()
    assert (await deaf.session.wait()).status == "interrupted"
    await eventually(lambda: deaf.runtime.state.get("app", "key") == 1)


async def test_a_subscriber_that_hears_nothing_of_a_deletion_does_not_follow_the_next_session_of_that_id(a, b):
    b.proxy.drops_notifications = True
    async with b.session.subscribe() as stream:
        await anext(stream)
        await a.session.update(title="old")
        await anext(stream)
        await a.session.delete()
        await ask(await a.runtime.create_session("ses_1"))
        with pytest.raises(tercet.NotFound):
            await anext(stream)


async def test_a_damaged_hot_plane_does_not_make_a_drain_block_the_event_loop(a, tmp_path, caplog):
    def damage(_):
        with open(tmp_path / "node-0/hot/data.mdb", "ab") as file:
            file.write(b"damage")
        return call("guarded", label="x")

    a.stage.script = [damage]
    await a.session.prompt("go")
    with trio.fail_after(30):
        await until(a.session, "permission.asked")
    assert "Reading from SQL" in caplog.text


async def test_a_clients_subscription_can_attach_while_postgresql_is_away(a, postgres, nursery):
    gateway = await nursery.start(partial(tercet.serve, a.runtime, port=0))
    async with tercet.connect(gateway.url, token=gateway.token) as client:
        await trio.to_thread.run_sync(postgres.crash)
        async with client.session("ses_1").subscribe() as stream:
            with pytest.raises(tercet.Unavailable):
                await client.session("ses_1").get()
            await trio.to_thread.run_sync(postgres.start)
            assert (await anext(stream)).type == "session.created"
