"""The three promises in ordinary trouble: slow banks, cut answers, code that misbehaves, and crowds."""

import logging
import threading

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, tags, tool_parts, until
from support.stores import problems
from tercet import user_code
from tercet.workspace import threads


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(user_code, "CLEANUP_SECONDS", 0.05)


@pytest.mark.parametrize("trouble", [None, tercet.EffectUnknown("The bank did not answer"), TimeoutError()])
async def test_a_repeat_after_a_timeout_pays_once(host, stage, trouble):
    payments, contexts = {}, []

    @tercet.tool(timeout=60 if trouble else 0.01)
    async def pay(context: tercet.ToolContext) -> str:
        contexts.append(context)
        payments[context.idempotency_key] = 5
        if len(contexts) == 1:
            raise trouble or await trio.sleep_forever()
        return "paid"

    stage.script = [call("pay"), "Shall I try again?", call("pay")]
    async with host.open([stage.agent(tools=[pay], permissions={})]) as session:
        await ask(session), await ask(session, "yes")
        assert [failed["unknown"] for failed in await data_of(session, "tool.failed")] == [True]
    assert (len(payments), [each.repeats for each in contexts]) == (1, [None, contexts[0].call_id])


@pytest.mark.parametrize("reaction", [tercet.ToolError("failed"), OSError("in clean-up"), "error: failed"])
@pytest.mark.parametrize("timeout", [0.01, 60])
async def test_a_tool_that_reacts_to_its_cancellation_is_still_unknown(host, stage, reaction, timeout):
    started = trio.Event()

    @tercet.tool(timeout=timeout)
    async def pay() -> str:
        try:
            started.set()
            await trio.sleep_forever()
        except trio.Cancelled:
            if timeout < 1 and isinstance(reaction, str):
                return reaction
        raise OSError(reaction) if isinstance(reaction, str) else reaction

    stage.script, agents = [call("pay")], [stage.agent(tools=[pay], permissions={})]
    async with host.open(agents) as session:
        await session.prompt("go")
        await (session.wait() if timeout < 1 else started.wait())
    async with host.open(agents) as session:
        await session.wait()
        [failed] = await data_of(session, "tool.failed")
        told = "OSError" if isinstance(reaction, OSError) else str(reaction)
        assert failed["unknown"] and (timeout > 1 or failed["error"].endswith(told))


async def test_a_repeat_that_breaks_leaves_the_key_and_one_that_is_declined_spends_it(host, stage):
    troubles, keys = [TimeoutError(), ConnectionRefusedError(), tercet.ToolError("Declined"), ValueError()], []

    async def pay(context: tercet.ToolContext) -> str:
        keys.append(context.idempotency_key)
        raise troubles.pop(0)

    stage.script = 4 * [call("pay")]
    async with host.open([stage.agent(tools=[pay], permissions={})]) as session:
        await ask(session)
        assert [each.get("unknown") for each in await data_of(session, "tool.failed")] == [True, True, None, None]
    assert keys[0] == keys[1] == keys[2] != keys[3]


async def test_a_result_is_stored_while_a_summary_is_being_written(host, stage):
    stage.default = "An answer. " * 200
    async with host.open() as session, trio.open_nursery() as nursery:
        await ask(session), await ask(session)
        stage.script, tool = [call("effect", label="a"), summary := Hold("A summary.")], stage.hold("a")
        await session.prompt("go")
        await tool.reached.wait()
        nursery.start_soon(session.compact)
        await summary.reached.wait()
        tool.release()
        await until(session, "tool.succeeded")
        summary.release()
        assert (await session.wait()).status == "completed"
        assert ("compaction.ended" in await tags(session), await problems(host.runtime)) == (True, [])


async def test_a_context_source_that_hangs_holds_no_slot(host, stage):
    hold = Hold()
    source = tercet.ContextSource("slow", lambda scope: hold.wait() if scope.session_id == "ses_1" else None)
    async with host.open([stage.agent(context=[source])], max_concurrent_steps=1) as session:
        await session.prompt("go")
        await hold.reached.wait()
        await ask(await host.runtime.create_session())
        assert not hold.cancelled.is_set()


async def test_whoever_approves_a_repeat_is_told_what_it_repeats(host, stage):
    stage.script, hold = 2 * [call("guarded", label="a")], stage.hold("a")
    async with host.cut_off() as session:
        await session.prompt("go")
        first = await until(session, "permission.asked")
        await host.runtime.reply_permission(first.data["id"], "once")
        await hold.reached.wait()
    async with host.open() as session:
        await until(session, "permission.asked", after=first.seq)
        assert [each.repeats for each in await host.runtime.permission_requests()] == [first.data["call_id"]]


async def test_a_command_does_not_overtake_a_write_that_waits_for_approval(host, stage, tmp_path):
    stage.script = [[call("write", path="a", content="new"), call("shell", command="cat a")]]
    async with host.open([stage.agent(tools=tercet.builtin_tools, permissions={"shell": "allow"})]) as session:
        await session.prompt("go")
        await until(session, "status", status="waiting")
        assert "tool.started" not in await tags(session)
        await host.runtime.reply_permission((await host.runtime.permission_requests())[0].id, "once")
        await session.wait()
        assert (await tool_parts(session))[1].output == "new"


@pytest.mark.parametrize("ending", ["interrupt", "timeout", "delete", "close"])
async def test_a_tool_that_swallows_its_cancellation_is_named_and_abandoned(
    host, stage, impatient, caplog, crashes, monkeypatch, ending
):
    monkeypatch.setattr(user_code, "FREE_RESUMPTIONS", 5)
    entered, turns, may_end = trio.Event(), [], []

    @tercet.tool(timeout=0.01 if ending == "timeout" else 60)
    async def stubborn() -> None:
        entered.set()
        while not may_end:
            try:
                await trio.sleep(60)
            except BaseException:
                turns.append(trio.current_time())

    stage.script = [call("stubborn")]
    try:
        async with host.open([stage.agent(tools=[stubborn], permissions={})]) as session:
            await session.prompt("go")
            await entered.wait()
            if ending == "delete":
                await session.delete()
            elif ending != "close":
                await (session.interrupt() if ending == "interrupt" else session.wait())
                assert (await ask(session)).text == "done"
    finally:
        may_end.append(True)
    assert "ses_1: the tool stubborn has ignored its cancellation" in caplog.text
    assert "The runtime has closed, but the tool stubborn still runs" in caplog.text
    assert len(turns) <= 7 + (turns[-1] - turns[0]) / user_code.PACE_SECONDS


@pytest.mark.parametrize("who", ["model", "context source"])
async def test_other_code_that_ignores_its_cancellation_is_abandoned_too(host, stage, impatient, caplog, crashes, who):
    hold = Hold(slow_cleanup=True)

    async def load(scope):
        if not hold.reached.is_set():
            await hold.wait()

    stage.script = [hold] if who == "model" else []
    async with host.open([stage.agent(context=[tercet.ContextSource("slow", load)] * (who != "model"))]) as session:
        await session.prompt("go")
        await hold.reached.wait()
        await session.interrupt()
        assert (await ask(session)).text == "done"
        hold.release()
    assert f"the {who} " in caplog.text


async def test_plain_tools_that_hang_starve_no_other(host, stage, monkeypatch):
    monkeypatch.setattr(threads, "MAX_ABANDONED_EACH", 4)
    monkeypatch.setattr("tercet.tools.function.tool_threads", threads.Threads("tool", 4))
    gate, entered = threading.Event(), []

    @tercet.tool(timeout=0.2)
    def hang() -> None:
        entered.append(1)
        gate.wait(60)

    def quick() -> str:
        return "ok"

    stage.default = lambda request: call("hang") if len(entered) < 4 else "done"
    try:
        async with host.open([stage.agent(tools=[hang, quick], permissions={})]) as session:
            stage.script = [4 * [call("hang")]]
            await ask(session)
            stage.script = [[call("hang"), call("quick")]]
            await ask(session)
            *_, refused, other = await tool_parts(session)
    finally:
        gate.set()
    assert ("4 earlier calls of the tool hang" in refused.error, other.output) == (True, "ok")


@pytest.mark.parametrize("error", [GeneratorExit, KeyboardInterrupt])
async def test_a_base_exception_of_a_tool_or_a_model_fails_only_that(host, stage, error):
    async def in_task() -> None:
        raise error

    def in_thread() -> None:
        raise error

    stage.script = [[call("in_task"), call("in_thread")], error()]
    async with host.open([stage.agent(tools=[in_task, in_thread], permissions={})]) as session:
        assert error.__name__ in (await ask(session)).error.message
        assert [part.error for part in await tool_parts(session)] == 2 * [error.__name__]
        assert (await ask(session)).text == "done"


async def test_a_session_says_that_its_agent_is_missing_and_update_frees_it(host, stage):
    stage.script = [call("guarded", label="a")]
    async with host.open([stage.agent(name="before")]) as session:
        await session.prompt("go", id="msg_go")
        asked = await until(session, "permission.asked")
    async with host.open([stage.agent(name="after")]) as session:
        await host.runtime.reply_permission(asked.data["id"], "once")
        await until(session, "status", after=asked.seq + 1, status="waiting")
        [listed] = await host.runtime.list_sessions(status="waiting")
        assert (listed.error.type, "'before'" in listed.error.message) == ("agent_missing", True)
        await session.update(agent="after")
        assert ((await session.wait("msg_go")).text, stage.effects) == ("done", ["a"])
        assert await problems(host.runtime) == []


async def test_what_a_model_changes_in_place_is_in_no_later_request(host, stage):
    def meddle(request):
        seen.append(([dict(part.arguments) for part in request.messages[1].parts], len(request.tools[0].parameters)))
        request.messages[1].parts[0].arguments["label"] = made.arguments["label"] = "changed"
        request.tools[0].parameters.clear()
        return "done"

    seen, stage.script, stage.default = [], [made := call("effect", label="a")], meddle
    async with host.open() as session:
        await ask(session), await ask(session), await ask(session)
        assert await problems(host.runtime) == []
    assert seen == 3 * [([{"label": "a"}], seen[0][1])] and seen[0][1]


async def test_steps_take_turns_at_the_limit_and_none_is_started_while_it_waits(host, stage):
    stage.script = [hold := Hold(call("effect", label="first"))]
    async with host.open(max_concurrent_steps=1) as first:
        await first.prompt("first")
        await hold.reached.wait()
        others = [await host.runtime.create_session() for _ in range(3)]
        for number, session in enumerate(others):
            await session.prompt(str(number))
            await trio.testing.wait_all_tasks_blocked(0.02)
        assert ["step.started" in await tags(session) for session in others] == 3 * [False]
        hold.release()
        await first.wait()
    assert [prompts[0] for prompts in stage.prompts] == ["first", "0", "1", "2", "first"]


async def test_sessions_that_a_crash_cut_off_come_back_within_the_limit(host, stage, caplog):
    caplog.set_level(logging.ERROR)
    stage.script = holds = [Hold() for _ in range(20)]
    async with host.cut_off():
        waits = [hold.reached.wait for hold in holds]
        ids = [(await (await host.runtime.create_session()).prompt("go")).session_id for _ in waits]
        for wait in waits:
            await wait()
    at_once = []

    async def stream(request):
        at_once.append(at_once[-1] + 1 if at_once else 1)
        await trio.sleep(0.01)
        at_once.append(at_once[-1] - 1)
        return "done"

    async with host.open([stage.agent(model=tercet.testing.ScriptedModel(stream))], max_concurrent_steps=3):
        assert {(await host.runtime.session(id).wait()).text for id in ids} == {"done"}
    assert max(at_once) <= 3
