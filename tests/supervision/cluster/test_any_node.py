"""Any node serves any session."""

from contextlib import aclosing
from functools import partial

import pytest
import trio

import tercet
from support.agents import Hold, Stage, ask, call, data_of, is_handing_over, log, tool_parts, transcript, until
from support.waiting import eventually, together


async def test_a_session_runs_where_it_was_prompted_and_reads_the_same_everywhere(a, b):
    a.stage.default, b.stage.default = "from a", "from b"
    receipt = await a.session.prompt("one", id="msg_1")
    assert (await b.session.wait("msg_1")).text == "from a"
    retried = await b.session.prompt("one", id="msg_1")
    assert (retried.duplicate, retried.admitted_seq) == (True, receipt.admitted_seq)
    assert (await ask(b.session, "two")).text == "from b"
    assert (await ask(a.session, "three")).text == "from a"
    assert a.stage.prompts[-1] == ["one", "two", "three"]
    assert await log(a.session) == await log(b.session)


async def test_a_steer_from_another_node_joins_the_running_drain(a, b):
    a.stage.script = [hold := Hold()]
    await a.session.prompt("one")
    await hold.reached.wait()
    receipt = await b.session.prompt("two")
    hold.release()
    assert (await b.session.wait(receipt.id)).status == "completed"
    assert (a.stage.prompts, b.stage.prompts) == ([["one"], ["one", "two"]], [])


async def test_a_subscriber_on_another_node_gets_each_event_once(a, b):
    a.stage.script = [call("effect", label="x")]
    async with b.session.subscribe() as stream:
        await ask(a.session)
        expected = await log(a.session)
        events = (each async for each in stream if isinstance(each, tercet.Event))
        async with aclosing(events):
            assert [await anext(events) for _ in expected] == expected


async def test_an_interrupt_from_another_node_keeps_the_partial_text_and_a_resume_goes_on(a, b):
    a.stage.script = [hold := Hold(text="Half an ans")]
    receipt = await a.session.prompt("go")
    await hold.reached.wait()
    assert await b.session.interrupt()
    assert await transcript(b.session) == [("user", "go"), ("assistant", "Half an ans")]
    await hold.cancelled.wait()
    assert (await a.session.wait(receipt.id)).status == "interrupted"
    assert (await b.session.resume()).text == "done"


async def test_an_approval_from_another_node_starts_a_call_while_its_neighbour_runs(a, b):
    a.stage.script = [[call("effect", label="slow"), call("guarded", label="approved")]]
    slow = a.stage.hold("slow")
    await a.session.prompt("go")
    asked = await until(b.session, "permission.asked")
    await b.runtime.reply_permission(asked.data["id"], "once")
    await until(b.session, "tool.succeeded")
    slow.release()
    assert (await b.session.wait()).status == "completed"
    assert (a.stage.effects, b.stage.effects) == (["slow", "approved"], [])


async def test_a_rejection_from_another_node_stops_the_running_calls(a, b):
    a.stage.script = [[call("effect", label="slow"), call("guarded", label="rejected")]]
    slow = a.stage.hold("slow")
    await a.session.prompt("go")
    await slow.reached.wait()
    [request] = await b.runtime.permission_requests()
    await b.runtime.reply_permission(request.id, "reject")
    await slow.cancelled.wait()
    assert (await b.session.wait()).status == "interrupted"


async def test_one_node_compacts_what_another_continues(a, b):
    for number in range(6):
        await ask(a.session, f"{number} " + "words " * 500)
    b.stage.default = "The summary."
    assert (await b.session.compact()).text == "The summary."
    await ask(a.session)
    assert "The summary." in a.stage.requests[-1].messages[0].text


async def test_deleting_a_session_ends_its_drain_and_its_subscribers_on_another_node(a, b):
    a.stage.script = [hold := Hold()]
    await a.session.prompt("go")
    await hold.reached.wait()
    async with a.session.subscribe() as stream:
        await b.session.delete()
        await hold.cancelled.wait()
        with pytest.raises(tercet.NotFound):
            async for _ in stream:
                pass


async def test_a_session_made_again_under_its_id_has_nothing_of_the_old_one(a, b):
    await ask(a.session, "old")
    await b.session.delete()
    await b.runtime.create_session("ses_1")
    await ask(b.session, "new")
    await ask(a.session, "newer")
    assert a.stage.prompts[-1] == ["new", "newer"]


async def test_keyed_state_is_compared_and_set_across_nodes_and_reaches_each_hot_copy(a, b):
    first, second = a.runtime.state, b.runtime.state
    entry = await first.set("app", "count", 0)
    await second.set("app", "count", 0, if_version=entry.version)
    with pytest.raises(tercet.Conflict):
        await first.set("app", "count", -1, if_version=entry.version)
    await together(*[partial(state.update, "app", "count", lambda count: count + 1) for state in [first, second] * 10])
    await eventually(lambda: first.get("app", "count") == second.get("app", "count") == 20)
    await first.delete("app", "count")
    await eventually(lambda: second.get("app", "count") is None)


async def test_a_new_node_starts_with_all_keyed_state(a, start):
    await together(*[partial(a.runtime.state.set, "app", str(number), number) for number in range(300)])
    late = await start()
    assert [late.runtime.state.get("app", str(number)) for number in range(300)] == list(range(300))


async def test_nul_and_sql_punctuation_survive_in_every_text(a, b):
    text = "a\0b \\u0000 '?' $1 %s 🙂"
    a.stage.script = [[text, call("emit", text=text, times=5000)], text]
    await a.session.update(title=text)
    await a.runtime.state.set("app", "? $1 '", {text: text})
    assert (await b.session.wait((await a.session.prompt(text)).id)).text == text
    [part] = await tool_parts(b.session)
    assert (await b.session.output(part.id, limit=2**20)).text == text * 5000
    assert [each for _, each in await transcript(b.session)] == [text] * 3
    assert (await b.session.get()).title == text
    assert (await b.runtime.state.entry("app", "? $1 '")).value == {text: text}


async def test_nodes_that_create_the_same_sessions_at_once_adopt_each_others(a, b):
    ids = [f"ses_race-{number}" for number in range(30)]
    calls = [partial(a.runtime.create_session, id) for id in ids]
    calls += [partial(b.runtime.create_session, id) for id in reversed(ids)]
    assert [session.id for session in await together(*calls)] == ids + ids[::-1]
    assert {session.seq for session in await b.runtime.list_sessions()} == {1}


async def test_a_prompt_sent_to_two_nodes_at_once_is_admitted_and_answered_once(a, b):
    for number in range(5):
        id = f"msg_{number}"
        receipts = await together(*[partial(node.session.prompt, "go", id=id) for node in (a, b)])
        assert sorted(receipt.duplicate for receipt in receipts) == [False, True]
        await a.session.wait(id)
    assert len(a.stage.requests + b.stage.requests) == len(await data_of(a.session, "prompt.admitted")) == 5


async def test_a_message_id_used_for_two_sessions_at_once_is_a_conflict_for_one(a, b):
    sessions = [a.session, await b.runtime.create_session("ses_2")]
    for number in range(10):
        results = await together(*[partial(each.prompt, "go", id=f"msg_{number}", resume=False) for each in sessions])
        assert {type(result) for result in results} == {tercet.Receipt, tercet.Conflict}


async def test_an_approval_sent_to_two_nodes_at_once_runs_the_call_once(a, b):
    a.stage.script = [call("guarded", label="x")]
    await a.session.prompt("go")
    asked = await until(b.session, "permission.asked")
    results = await together(*[partial(node.runtime.reply_permission, asked.data["id"], "once") for node in (a, b)])
    assert {type(result) for result in results} == {type(None), tercet.Conflict}
    await a.session.wait()
    assert a.stage.effects + b.stage.effects == ["x"]


async def test_work_spreads_when_one_node_gets_every_prompt(a, b):
    a.stage.default = b.stage.default = hold = Hold()
    await eventually(lambda: knows_a_peer(a))
    sessions = await together(*[a.runtime.create_session] * 40)
    await together(*[partial(session.prompt, "go") for session in sessions])
    await eventually(lambda: len(a.stage.requests + b.stage.requests) == 40)
    assert min(len(a.stage.requests), len(b.stage.requests)) >= 10
    hold.release()
    assert {outcome.status for outcome in await together(*[session.wait for session in sessions])} == {"completed"}


async def test_a_node_without_the_agent_leaves_the_session_to_one_that_has_it(a, start):
    stranger = await start(agent="other")
    assert (await ask(stranger.session)).status == "completed"
    assert (len(a.stage.requests), stranger.stage.requests) == (1, [])


@pytest.mark.parametrize("is_gone", [False, True])
async def test_an_open_call_stays_with_its_agent_unless_no_node_has_that(a, start, is_gone, monkeypatch):
    monkeypatch.setattr("tercet.supervision.recovery.UNSERVED_PAUSE_SECONDS", 0 if is_gone else 60)
    a.stage.script = [call("guarded", label="x")]
    await a.session.prompt("go")
    asked = await until(a.session, "permission.asked")
    renamed = await start(agent="renamed")
    if is_gone:
        await a.runtime.aclose()
    await renamed.session.update(agent="renamed")
    await renamed.runtime.reply_permission(asked.data["id"], "once")
    await until(renamed.session, "tool.succeeded")
    assert (renamed if is_gone else a).stage.effects == ["x"]


async def test_a_node_without_the_model_leaves_the_session_to_one_that_has_it(start):
    able, unable = await start(models={"fast": tercet.ModelSettings("demo")}), await start()
    for node in (able, unable):
        await node.runtime.create_session("ses_1", model="fast")
    assert "language model" in (await ask(unable.session, "hello")).text
    with pytest.raises(tercet.InvalidParams, match="unknown model"):
        await unable.runtime.create_session("ses_1", model="slow")


async def test_a_resume_during_an_interrupt_from_another_node_starts_after_it(a, b, nursery):
    a.stage.script = [hold := Hold()]
    await a.session.prompt("go")
    await hold.reached.wait()
    a.proxy.freeze()
    nursery.start_soon(b.session.interrupt)
    while not (await b.runtime._core.store.head("ses_1")).claim.stop_seq:
        await trio.sleep(0.01)

    async def thaw():
        await trio.sleep(0.3)
        a.proxy.thaw()

    nursery.start_soon(thaw)
    assert (await b.session.resume()).status == "completed"
    await hold.cancelled.wait()


async def test_a_stopped_request_of_a_lost_node_is_charged_its_reservation(start):
    a = await start(lease_seconds=2)
    a.stage.script = [hold := Hold()]
    await a.runtime.create_session("ses_1", owner="shop", budget=tercet.Budget(tokens=100_000))
    await a.session.prompt("go")
    await hold.reached.wait()
    b = await start()
    a.proxy.freeze()
    await b.session.interrupt()
    [started], [row] = await data_of(b.session, "step.started"), await b.runtime.usage(owner="shop")
    assert row.usage.input_tokens + row.usage.output_tokens == started["reserved"]["tokens"]
    a.proxy.thaw()


async def test_a_stopping_node_hands_over_with_nothing_synthetic_and_without_waiting_for_its_lease(start, nursery):
    leaving = await start(grace_seconds=60)
    staying = await start()
    leaving.stage.script = [call("effect", label="x")]
    hold = leaving.stage.hold("x")
    await (await leaving.runtime.create_session("ses_1")).prompt("go")
    await hold.reached.wait()
    nursery.start_soon(leaving.runtime.aclose)
    await eventually(lambda: is_handing_over(leaving.runtime))
    hold.release()
    with trio.fail_after(30):
        assert (await staying.session.wait()).status == "completed"
    assert staying.stage.prompts == [["go"]]
    assert [part.output for part in await tool_parts(staying.session)] == ["did x"]


def knows_a_peer(node):
    return node.runtime._core.services.placement.peers.loads


async def test_of_two_nodes_one_admits_each_firing(a, b, clock):
    clock.set("2027-01-01T00:00:30Z")
    handles = [await a.runtime.create_session() for _ in range(10)]
    for session in handles:
        await session.schedule("report", id="hourly", cron="@hourly")
    clock.jump(3600)
    for session in handles:
        await until(b.runtime.session(session.id), "step.ended")
    for session in handles:
        assert await transcript(session) == [("user", "report"), ("assistant", "done")]
        assert len(await data_of(session, "schedule.fired")) == 1


async def test_a_call_that_parked_on_one_node_goes_on_at_another(start, patient):
    done = []

    async def body(context):
        await context.step("place", done.append, "placed")
        await context.wait_for("go")
        return (await context.run_agent("helper", "check")).text

    first, second = [await start(agents=[patient.agent()]) for _ in range(2)]
    await until(await patient.start(first.runtime, body), "status", status="waiting")
    await first.runtime.aclose()
    assert await second.session.signal("go")
    assert (await patient.result(second.session), done) == ("done", ["placed"])


async def test_a_queued_call_is_left_to_a_node_that_has_its_tool(start):
    old = await start(agents=[(stage := Stage()).agent(tools=[], permissions={})])
    new = await start()
    await eventually(old.runtime._core.services.placement.peers.lightest)
    stage.script = [hold := Hold()]
    await (await old.runtime.create_session("ses_1")).prompt("go")
    await hold.reached.wait()
    receipt = await new.session.call("effect", {"label": "a"})
    hold.release()
    assert ((await new.session.wait(receipt.id)).status, new.stage.effects) == ("completed", ["a"])
