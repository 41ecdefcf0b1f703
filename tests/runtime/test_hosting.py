"""Opening, sharing and leaving a runtime."""

import logging
import signal
import threading

import pytest
import trio

import tercet
from support.agents import Hold, Stage, ask, call, is_handing_over, tags, tool_parts, until

pytestmark = pytest.mark.usefixtures("no_actor_crashes")


async def release_once_stopping(runtime, hold):
    while not is_handing_over(runtime):
        await trio.sleep(0.005)
    hold.release()


@pytest.mark.parametrize("held", ["step", "tool"])
async def test_leaving_hands_over_at_a_boundary_with_nothing_synthetic(host, stage, nursery, held):
    hold = Hold(call("effect", label="a")) if held == "step" else stage.hold("a")
    stage.script = [hold if held == "step" else call("effect", label="a")]
    async with host.open(grace_seconds=60) as session:
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        nursery.start_soon(release_once_stopping, host.runtime, hold)
    assert (len(stage.requests), stage.effects) == (1, [] if held == "step" else ["a"])
    async with host.open(max_recoveries=0) as session:
        assert (await session.wait("msg_go")).status == "completed"
    assert (stage.prompts, stage.effects) == ([["go"], ["go"]], ["a"])


async def test_leaving_right_after_a_prompt_loses_nothing(host, stage):
    async with host.open(grace_seconds=60) as session:
        await session.prompt("go", id="msg_go")
    async with host.open(max_recoveries=0) as session:
        assert (await session.wait("msg_go")).status == "completed"
    assert stage.prompts == [["go"]]


async def test_leaving_does_not_wait_out_the_pause_before_a_retry_and_the_next_start_does(host, stage, clock):
    stage.script = [tercet.ModelError("rate_limit", "slow down", retry_after_seconds=59)]
    with trio.fail_after(30):
        async with host.open(grace_seconds=60) as session:
            await session.prompt("go", id="msg_go")
            await until(session, "retry.scheduled")
    async with host.open(max_recoveries=0) as session:
        await ask(await host.runtime.create_session())
        assert ((await session.get()).waiting_for, len(stage.requests)) == (("time",), 2)
        clock.jump(60)
        assert (await session.wait("msg_go")).status == "completed"


async def test_what_outlasts_the_grace_is_recovered_as_after_a_crash(host, stage):
    stage.script, hold = [call("effect", label="a")], stage.hold("a")
    async with host.open(grace_seconds=0.05) as session:
        await session.prompt("go")
        await hold.reached.wait()
    async with host.open() as session:
        await session.wait()
        assert [part.error for part in await tool_parts(session)] == ["Tool execution interrupted"]


async def test_cancelling_the_host_skips_the_grace(host, stage):
    stage.script = [hold := Hold()]
    await host.crash_at(hold, prompt="go", grace_seconds=3600)
    assert hold.cancelled.is_set()


async def test_waiters_and_later_callers_hear_that_the_runtime_has_stopped(host, stage):
    async def refused(function, *arguments):
        with pytest.raises(tercet.Unavailable, match="stopped"):
            await function(*arguments)

    stage.script = [hold := Hold()]
    async with trio.open_nursery() as nursery, host.open() as session:
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        for waiter in [(session.wait,), (session.wait, "msg_go"), (session.resume,), (until, session, "step.ended")]:
            nursery.start_soon(refused, *waiter)
    for caller in [(session.get,), (session.prompt, "late"), (session.messages,), (host.runtime.create_session,)]:
        await refused(*caller)


@pytest.mark.parametrize("error", [ValueError("mine"), tercet.NotFound("x"), ExceptionGroup("mine", [ValueError()])])
async def test_an_exception_leaves_the_block_as_it_is(host, error):
    with pytest.raises(type(error)) as caught:
        async with host.open():
            raise error
    assert caught.value is error


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()])
async def test_an_exit_leaves_the_block_as_it_is_and_frees_the_store(host, error):
    with pytest.raises(type(error)):
        async with host.open():
            raise error
    async with host.open() as session:
        assert await tags(session) == ["created"]


@pytest.mark.parametrize("error", [SystemExit(), BaseExceptionGroup("from a nursery", [SystemExit()])])
async def test_sys_exit_in_the_block_hands_over(host, stage, nursery, error):
    stage.script, hold = [call("effect", label="a")], stage.hold("a")
    with pytest.raises(type(error)):
        async with host.open(grace_seconds=60) as session:
            await session.prompt("go")
            await hold.reached.wait()
            nursery.start_soon(release_once_stopping, host.runtime, hold)
            raise error
    assert not hold.cancelled.is_set()


async def test_closing_the_runtime_ends_a_wait_inside_its_block(host, stage, nursery):
    stage.script = [call("guarded", label="a")]
    async with host.open() as session:
        await session.prompt("go")
        await until(session, "permission.asked")
        nursery.start_soon(host.runtime.aclose)
        with trio.fail_after(30), pytest.raises(tercet.Unavailable, match="has stopped"):
            await session.wait()


@pytest.mark.parametrize("ending", ["aclose", "cancel"])
async def test_a_runtime_runs_in_the_hosts_nursery(host, stage, ending):
    async with trio.open_nursery() as nursery:
        runtime = await nursery.start(tercet.run_runtime, host.data, [stage.agent()])
        outcome = await ask(await runtime.create_session("ses_1"))
        await runtime.state.set("app", "key", [1])
        if ending == "aclose":
            await runtime.aclose()
        else:
            nursery.cancel_scope.cancel()
    async with host.open() as session:
        assert (await session.wait(), host.runtime.state.get("app", "key")) == (outcome, [1])


async def test_two_runtimes_share_a_process_and_no_state(tmp_path):
    def global_state():
        loggers = (logging.getLogger(), logging.getLogger("tercet"))
        return [list(each.handlers) for each in loggers], [signal.getsignal(each) for each in signal.valid_signals()]

    before, first, second = global_state(), Stage(), Stage()
    async with (
        tercet.open_runtime(tmp_path / "a", [first.agent()]) as one,
        tercet.open_runtime(tmp_path / "b", [second.agent()]) as two,
    ):
        await ask(await one.create_session("ses_1"), "one", id="msg_1")
        await ask(await two.create_session("ses_1"), "two", id="msg_1")
        await one.state.set("app", "key", 1)
        assert (one.state.get("app", "key"), two.state.get("app", "key"), global_state()) == (1, None, before)
    assert (first.prompts, second.prompts) == ([["one"]], [["two"]])


async def test_an_interrupt_abandons_a_plain_functions_thread(host, stage):
    started, finish = threading.Event(), threading.Event()

    def block() -> str:
        started.set()
        finish.wait(30)
        return "too late"

    stage.script = [call("block")]
    async with host.open([tercet.Agent(model=stage, tools=[block])]) as session:
        await session.prompt("go")
        await trio.to_thread.run_sync(started.wait)
        assert await session.interrupt()
        finish.set()
        await session.resume()
        assert [part.error for part in await tool_parts(session)] == ["Tool execution interrupted"]


async def test_a_tool_keeps_state_and_can_prompt_another_session(host, stage):
    async def delegate(context: tercet.ToolContext) -> str:
        await context.state.set("delegated", context.session_id, True)
        return (await ask(await host.runtime.create_session())).text

    stage.script = [call("delegate"), "from the other session"]
    async with host.open([tercet.Agent(model=stage, tools=[delegate])]) as session:
        await ask(session)
        assert [part.output for part in await tool_parts(session)] == ["from the other session"]
        assert host.runtime.state.get("delegated", "ses_1") is True


async def test_a_model_that_makes_no_progress_is_cancelled_and_retried(host, stage):
    stage.script = [hold := Hold()]
    async with host.open(stall_timeout_seconds=0.02) as session:
        await session.prompt("go")
        assert (await until(session, "retry.scheduled")).data["error"]["type"] == "stall"
    assert hold.cancelled.is_set()


@pytest.mark.parametrize(
    ("named", "arguments"),
    [
        ("grace", {"grace": 1}),
        ("grace_seconds", {"grace_seconds": -1}),
        ("max_recoveries", {"max_recoveries": "5"}),
        ("context_window", {"context_window": 0}),
        ("directory", {"directory": "no/such/folder"}),
        ("database", {"database": 5432}),
        ("base_url", {"model": "openai/x", "base_url": 5}),
        ("models", {"models": ["demo"]}),
        ("models", {"models": {"fast": "demo"}}),
        ("tracer_provider", {"tracer_provider": True}),
        ("unknown model", {"model": "gpt"}),
        ("ANTHROPIC_API_KEY", {"model": "anthropic/x"}),
        ("agents", {"agents": tercet.Agent()}),
        ("same name", {"agents": [tercet.Agent(), tercet.Agent()]}),
    ],
)
async def test_a_wrong_option_is_named_before_anything_is_stored(host, named, arguments):
    with pytest.raises(tercet.InvalidParams, match=named):
        async with tercet.open_runtime(host.data, **arguments):
            pass
    assert not host.data.exists()


async def test_a_data_directory_that_cannot_be_made_is_named(host):
    host.data.write_text("a file")
    with pytest.raises(tercet.TercetError, match=str(host.data)):
        async with host.open():
            pass
    assert host.data.read_text() == "a file"
