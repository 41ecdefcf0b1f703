"""Each cell of the coordinator's table, as a caller sees it, and what an interrupt leaves behind."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import tercet
from support.agents import Hold, ask, call, log, pending, tool_parts, transcript, until


class Background:
    """A call that goes on while the test does."""

    def __init__(self, nursery, function):
        self.scope, self.done = trio.CancelScope(), trio.Event()
        nursery.start_soon(self._run, function)

    async def result(self):
        await self.done.wait()
        return self._result

    async def _run(self, function):
        with self.scope:
            self._result = await function()
        self.done.set()


@pytest.fixture
def begin(sessions, nursery):
    """Starts a call, and returns once storage has seen it: writes commit in the order sent."""

    async def begin(function):
        started = Background(nursery, function)
        await wait_all_tasks_blocked(0.005)
        await sessions.create_session("ses_barrier")
        return started

    return begin


@pytest.fixture
async def running(session, stage):
    """Holds the first step of `session`."""
    stage.script = [hold := Hold("first", slow_cleanup=True)]
    await session.prompt("go", id="msg_go")
    await hold.reached.wait()
    yield hold
    hold.release()


@pytest.fixture
async def stopping(session, running, nursery):
    """An interrupt whose clean-up lasts until `running` is released."""
    interrupt = Background(nursery, session.interrupt)
    await running.cancelled.wait()
    return interrupt


async def test_sessions_run_concurrently(sessions, session, running):
    assert (await ask(await sessions.create_session())).status == "completed"
    assert (await session.get()).status == "running"


async def test_an_idle_resume_starts_a_drain_and_joins_it(session, stage):
    await session.prompt("note", resume=False)
    await session.prompt("later", resume=False, delivery="queue")
    stage.script = ["one", "two"]
    assert (await session.resume()).text == "two"
    assert stage.prompts == [["note"], ["note", "later"]]


async def test_a_resume_with_nothing_to_do_calls_no_model(session, stage):
    assert await session.resume() == tercet.Outcome("completed")
    outcome, before = await ask(session), await log(session)
    assert await session.resume() == outcome
    assert (len(stage.requests), await log(session)) == (1, before)


async def test_an_idle_interrupt_is_a_no_op(sessions, session):
    outcome, before = await ask(session), await log(session)
    assert (await session.interrupt(), await sessions.session("ses_unknown").interrupt()) == (False, False)
    assert (await log(session), await session.wait()) == (before, outcome)


async def test_wakes_coalesce(session, stage, running):
    for text in "abc":
        await session.prompt(text)
        await session.prompt("go", id="msg_go")
    running.release()
    await session.wait()
    assert stage.prompts == [["go"], ["go", "a", "b", "c"]]


async def test_joining_a_wake_started_drain_forces_no_successor(session, stage, running, begin):
    joiners = [await begin(session.resume) for _ in range(2)]
    assert not any(joiner.done.is_set() for joiner in joiners)
    running.release()
    assert [(await joiner.result()).text for joiner in joiners] == ["first", "first"]
    await session.wait()
    assert len(stage.requests) == 1


async def test_cancelling_a_joiner_leaves_the_drain_running(session, running, begin):
    for join in (session.resume, session.wait):
        joiner = await begin(join)
        joiner.scope.cancel()
        await joiner.done.wait()
    running.release()
    assert (await session.wait("msg_go")).text == "first"


async def test_an_interrupt_clears_the_pending_wake(session, stage, running, begin):
    await session.prompt("next", id="msg_next")
    joiner, interrupt = await begin(session.resume), await begin(session.interrupt)
    await running.cancelled.wait()
    running.release()
    assert (await interrupt.result(), (await joiner.result()).status) == (True, "interrupted")
    assert (await session.prompt("next", id="msg_next")).duplicate
    assert [(await session.wait(id)).status for id in ("msg_go", "msg_next", None)] == [
        "interrupted",
        "held",
        "interrupted",
    ]
    assert (await pending(session), len(stage.requests)) == ([("next", True)], 1)


async def test_a_wake_during_interrupt_clean_up_runs_afterwards(session, stage, running, stopping):
    receipt = await session.prompt("next")
    await wait_all_tasks_blocked(0.005)
    assert (stopping.done.is_set(), len(stage.requests)) == (False, 1)
    running.release()
    assert (await stopping.result(), (await session.wait(receipt.id)).status) == (True, "completed")
    assert stage.prompts == [["go"], ["go", "next"]]


async def test_a_resume_during_interrupt_clean_up_runs_afterwards(session, stage, running, stopping, begin):
    resume = await begin(session.resume)
    assert len(stage.requests) == 1
    running.release()
    assert (await stopping.result(), (await resume.result()).status) == (True, "completed")
    assert stage.prompts == [["go"], ["go"]]
    assert (await session.wait("msg_go")).status == "interrupted"


async def test_an_interrupt_during_clean_up_drops_the_pending_wake(session, stage, running, stopping, begin):
    await session.prompt("next")
    second = await begin(session.interrupt)
    running.release()
    await stopping.result()
    await second.result()
    assert (await session.wait()).status == "interrupted"
    assert (await pending(session), len(stage.requests)) == ([("next", True)], 1)


async def test_a_wake_that_races_a_failure_starts_one_follow_up(session, stage, running, begin):
    running.then = stage.default = tercet.ModelError("quota", "no credit")
    joiner = await begin(session.resume)
    await session.prompt("a")
    await session.prompt("b")
    running.release()
    assert (await joiner.result()).status == (await session.wait()).status == "failed"
    assert stage.prompts == [["go"], ["go", "a", "b"]]


async def test_a_failed_drain_holds_the_inputs_admitted_before_it_began(session, stage):
    stage.script = [tercet.ModelError("quota", "no credit")]
    await session.prompt("a", resume=False, delivery="queue")
    await session.prompt("b", id="msg_b", resume=False, delivery="queue")
    assert (await session.resume()).status == "failed"
    assert ((await session.wait("msg_b")).status, await pending(session)) == ("held", [("b", True)])
    assert (await session.resume()).status == "completed"
    assert stage.prompts == [["a"], ["a"], ["a", "b"]]


async def test_an_interrupt_keeps_partial_text(session, stage):
    stage.script = [hold := Hold(text="Once upon")]
    await session.prompt("go")
    await hold.reached.wait()
    assert await session.interrupt()
    assert (hold.cancelled.is_set(), (await session.get()).status) == (True, "idle")
    assert await transcript(session) == [("user", "go"), ("assistant", "Once upon")]


async def test_an_interrupt_fails_open_tools_and_a_resume_does_not_run_them_again(session, stage):
    stage.script, hold = [[call("effect", label="quick"), call("effect", label="slow")]], stage.hold("slow")
    await session.prompt("go")
    await until(session, "tool.succeeded")
    await session.interrupt()
    assert hold.cancelled.is_set()
    assert [part.output or part.error for part in await tool_parts(session)] == [
        "did quick",
        "Tool execution interrupted",
    ]
    assert (await session.resume()).status == "completed"
    assert (sorted(stage.effects), stage.prompts[-1]) == (["quick", "slow"], ["go"])


async def test_an_interrupt_can_drop_the_pending_inputs(session, stage):
    stage.script = [hold := Hold()]
    await session.prompt("go")
    await hold.reached.wait()
    receipts = [await session.prompt("dropped", delivery=delivery) for delivery in ("steer", "queue")]
    assert await session.interrupt(drop_pending=True)
    assert [(await session.wait(receipt.id)).status for receipt in receipts] == ["cancelled", "cancelled"]
    assert await pending(session) == []


async def test_an_interrupt_at_any_moment_leaves_the_session_usable(sessions, stage):
    stage.default = lambda request: call("effect", label="a") if request.messages[-1].role == "user" else "done"

    async def interrupt_at(seq):
        session = await sessions.create_session()
        async with session.subscribe() as stream:
            await session.prompt("go")
            async for item in stream:
                if getattr(item, "seq", 0) >= seq:
                    break
        await session.interrupt()
        assert (await session.get()).status == "idle"
        assert (await session.resume()).text == "done"
        assert all(part.status in ("succeeded", "failed") for part in await tool_parts(session))

    async with trio.open_nursery() as nursery:
        for seq in range(1, 12):
            nursery.start_soon(interrupt_at, seq)
    assert len({context.session_id for context in stage.contexts}) == len(stage.contexts)
