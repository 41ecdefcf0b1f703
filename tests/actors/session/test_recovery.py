"""What the next runtime does with each kind of unfinished work."""

from functools import partial

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, log, pending, tags, tool_parts, until

UNKNOWN = "Provider Step outcome unknown after server restart"
INTERRUPTED = "Tool execution interrupted"


async def continues(session):
    return [message for message in await session.messages() if message.synthetic]


def keys(stage):
    return [context.idempotency_key for context in stage.contexts]


@pytest.mark.parametrize("before", ["the first step", "a continuation"])
async def test_work_that_never_started_just_runs(host, stage, before):
    loading = Hold()

    async def load(scope):
        if before == "the first step" or stage.effects:
            await loading.wait()

    stage.script = [call("effect", label="a")]
    await host.crash_at(loading, prompt="go", agents=[stage.agent(context=[tercet.ContextSource("slow", load)])])
    async with host.open() as session:
        assert (await session.wait("msg_go")).status == "completed"
        assert "step.recovered" not in await tags(session)
    assert (stage.prompts, stage.effects) == ([["go"], ["go"]], ["a"])


async def test_an_approved_call_that_never_started_just_runs(host, stage):
    stage.script = [call("guarded", label="a")]
    async with host.cut_off() as session:
        await session.prompt("go", id="msg_go")
        asked = await until(session, "permission.asked")
    async with host.cut_off([stage.agent(name="stranger")]):
        await host.runtime.reply_permission(asked.data["id"], "once")
    assert stage.effects == []
    async with host.open() as session:
        assert (await session.wait("msg_go")).status == "completed"
        assert (await continues(session), stage.effects) == ([], ["a"])


@pytest.mark.parametrize("tool", ["guarded", "effect"])
async def test_open_calls_go_on_once_the_session_is_updated_to_its_renamed_agent(host, stage, tool):
    stage.script, hold = [call(tool, label="a")], stage.hold("a")
    async with host.cut_off() as session:
        await session.prompt("go", id="msg_go")
        await (until(session, "permission.asked") if tool == "guarded" else hold.reached.wait())
    hold.release()
    async with host.open([stage.agent(name="renamed")]) as session:
        await session.update(agent="renamed")
        for request in await host.runtime.permission_requests():
            await host.runtime.reply_permission(request.id, "once")
        with trio.fail_after(30):
            assert (await session.wait("msg_go")).status == "completed"
    assert stage.effects == ["a"]


async def test_held_inputs_and_interrupted_work_stay_as_they_are(host, stage):
    stage.script = [hold := Hold()]
    async with host.cut_off() as session:
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        await session.prompt("next")
        await session.interrupt()
        await session.prompt("note", resume=False)
        before = await log(session)
    async with host.open() as session:
        await ask(await host.runtime.create_session(), "other")
        assert (await session.wait("msg_go")).status == "interrupted"
        assert (await log(session), await pending(session)) == (before, [("next", True), ("note", True)])


async def test_a_request_for_approval_keeps_its_id_and_holds_no_actor(host, stage):
    stage.script = [call("guarded", label="a")]
    async with host.cut_off() as session:
        await session.prompt("go", id="msg_go")
        await until(session, "status", status="waiting")
        before = await host.runtime.permission_requests()
    async with host.open() as session:
        assert await host.runtime.permission_requests() == before
        assert [child.child_count for child in host.runtime.statistics().children if child.name == "sessions"] == [0]
        await host.runtime.reply_permission(before[0].id, "once")
        assert (await session.wait("msg_go")).status == "completed"
        assert (await continues(session), stage.effects) == ([], ["a"])


async def test_a_step_in_flight_is_unknown_and_gets_one_continue(host, stage):
    stage.script = [hold := Hold(text="never stored")]
    await host.crash_at(hold, prompt="go")
    async with host.open() as session:
        outcome = await session.wait("msg_go")
        _, cut, resumed, _ = await session.messages()
        [interrupted] = await data_of(session, "step.interrupted")
        before = await log(session)
        assert (await tags(session)).count("step.recovered") == 1
    assert interrupted["error"] == {"type": "unknown", "message": UNKNOWN}
    assert cut.parts == (tercet.TextPart(UNKNOWN, "recovery:execution"),)
    assert (outcome.text, resumed.role, resumed.synthetic) == ("done", "user", True)
    assert stage.prompts[1] == ["go", resumed.text]
    async with host.open() as session:
        assert (await session.wait("msg_go"), await log(session)) == (outcome, before)


async def test_tools_in_flight_fail_and_are_never_run_again(host, stage):
    stage.script = [[call("effect", label=label) for label in ("quick", "a", "b")]]
    stage.hold("a"), stage.hold("b")
    async with host.cut_off() as session:
        await session.prompt("go")
        await until(session, "tool.succeeded")
    async with host.open() as session:
        assert (await session.wait()).status == "completed"
        assert len(await continues(session)) == 1
    assert [part.output or part.error for part in stage.requests[1].messages[1].parts] == [
        "did quick",
        INTERRUPTED,
        INTERRUPTED,
    ]
    assert sorted(stage.effects) == ["a", "b", "quick"]


async def test_an_idempotent_tool_runs_again_with_its_key_and_needs_no_continue(host, stage):
    stage.script = [call("repeatable", label="a")]
    await host.crash_at(stage.hold("a"), prompt="go")
    async with host.open() as session:
        await session.wait()
        assert ((await tags(session)).count("tool.retried"), await continues(session)) == (1, [])
        assert [part.output for part in await tool_parts(session)] == ["did a"]
    first, second = stage.contexts
    assert (first.idempotency_key, first.call_id) == (second.idempotency_key, second.call_id)
    assert first.epoch < second.epoch


async def test_a_tool_that_is_no_longer_declared_idempotent_is_not_run_again(host, stage):
    async def repeatable(label: str) -> str:
        raise AssertionError

    stage.script = [call("repeatable", label="a")]
    await host.crash_at(stage.hold("a"), prompt="go")
    async with host.open([tercet.Agent(model=stage, tools=[repeatable])]) as session:
        await session.wait()
        assert [part.error for part in await tool_parts(session)] == [INTERRUPTED]


async def test_only_the_first_repeat_of_an_interrupted_call_gets_its_key(host, stage):
    stage.script = [call("effect", label=label) for label in "abaa"]
    await host.crash_at(stage.hold("a"), prompt="go")
    async with host.open() as session:
        await session.wait()
    assert [key == keys(stage)[0] for key in keys(stage)] == [True, False, True, False]


async def test_a_repeat_after_a_final_answer_has_the_same_key(host, stage):
    stage.script = [call("effect", label="a"), "done", call("effect", label="a")]
    await host.crash_at(stage.hold("a"), prompt="go")
    async with host.open() as session:
        await session.wait()
        await ask(session)
    assert keys(stage) == 2 * keys(stage)[:1]


async def test_the_step_allowance_outlives_a_crash_and_a_continue_does_not_reset_it(host, stage):
    stage.script, stage.default = [call("effect", label="a"), call("effect", label="b")], call("effect", label="c")
    agents = [stage.agent(max_steps=4)]
    await host.crash_at(stage.hold("b"), prompt="go", agents=agents)
    async with host.open(agents) as session:
        await session.wait()
    assert [request.tool_choice for request in stage.requests] == ["auto", "auto", "auto", "none"]


@pytest.mark.parametrize("tool", ["effect", "repeatable"])
@pytest.mark.parametrize("way_out", ["prompt", "resume"])
async def test_recovery_is_bounded_and_the_session_works_again_when_asked(host, stage, tool, way_out):
    stage.default = call(tool, label="fatal")
    async with host.cut_off() as session:
        hold = stage.hold("fatal")
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        await session.prompt("later", delivery="queue")
    for _ in range(2):
        await host.crash_at(stage.hold("fatal"), max_recoveries=2)
    async with host.open(max_recoveries=2) as session:
        assert (await session.wait("msg_go")).status == (await session.get()).status == "failed"
        assert ((await tags(session)).count("recovery.exhausted"), len(stage.effects)) == (1, 3)
        assert (await tool_parts(session))[-1].error == INTERRUPTED
        assert await pending(session) == [("later", True)]
        stage.default = "done"
        assert (await (ask(session) if way_out == "prompt" else session.resume())).status == "completed"


async def test_real_input_resets_the_bound(host, stage):
    stage.script = [first := Hold(), second := Hold(call("effect", label="a")), third := Hold()]
    await host.crash_at(first, prompt="go", max_recoveries=1)
    async with host.cut_off(max_recoveries=1) as session:
        await second.reached.wait()
        await session.prompt("steer")
        second.release()
        await third.reached.wait()
    async with host.open(max_recoveries=1) as session:
        assert (await session.wait("msg_go")).status == "completed"


async def test_a_session_whose_agent_is_missing_is_left_alone_and_the_log_says_why(host, stage, caplog):
    stage.script = [hold := Hold()]
    await host.crash_at(hold, prompt="go", agents=[stage.agent(name="support")])
    async with host.open() as session:
        await ask(await host.runtime.create_session(), "other")
        for work in (partial(session.prompt, "more"), session.resume):
            with pytest.raises(tercet.Unavailable, match="agent 'support'"):
                await work()
        await until(session, "status", status="waiting")
        assert (await tags(session))[-2:] == ["step.started", "status"]
    assert "ses_1: left as it is, because this process has no agent named 'support'" in caplog.text
    async with host.open([stage.agent(), stage.agent(name="support")]) as session:
        assert (await session.wait("msg_go")).status == "completed"


async def test_more_sessions_than_one_page_are_all_recovered(host, stage):
    holds = [Hold() for _ in range(80)]
    stage.script = list(holds)
    async with host.cut_off():
        ids = [(await (await host.runtime.create_session()).prompt("go")).session_id for _ in holds]
        await holds[-1].reached.wait()
    async with host.open():
        assert {(await host.runtime.session(id).wait()).text for id in ids} == {"done"}
    assert len(stage.requests) == 160
