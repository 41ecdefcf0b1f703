"""Corners where two things happen at once, or where the host is unusual."""

import asyncio
import collections
import gc

import pytest
import trio

import tercet
from support.actors import threads_inline
from support.agents import Hold, Stage, ask, call, data_of, tags, until
from tercet.actors.session.drain import Drain
from tercet.actors.session.machine import commands
from tercet.actors.storage.batch import DeleteSession
from tercet.schema.events import Created


async def test_an_approved_call_runs_the_tool_of_the_agent_that_asked(tmp_path):
    first, second = Stage("first"), Stage("second")
    first.script = [call("guarded", label="a")]
    async with tercet.open_runtime(tmp_path, [first.agent(name="a"), second.agent(name="b")]) as runtime:
        session = await runtime.create_session()
        await session.prompt("go")
        await until(session, "status", status="waiting")
        await session.update(agent="b")
        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        assert (await session.wait()).status == "completed"
    assert (first.effects, second.effects, len(second.requests)) == (["a"], [], 1)


async def test_a_jumping_clock_does_not_jump_while_storage_works(tmp_path, autojump_clock):
    for _ in range(2):
        with threads_inline(), trio.fail_after(1):
            async with tercet.open_runtime(tmp_path, [Stage().agent()]) as runtime:
                assert (await ask(await runtime.create_session("ses_1"))).text == "done"


async def test_a_session_deleted_and_made_again_at_once_is_not_taken_for_a_crash(tmp_path):
    async with tercet.open_runtime(tmp_path, [Stage().agent()]) as runtime:
        session = await runtime.create_session("ses_1")
        store = runtime._core.services.store
        store.submit(DeleteSession("ses_1"))
        store.submit(commands.Create("ses_1", Created("default", "stage", str(tmp_path))))
        assert (await ask(session)).text == "done"
        assert "step.recovered" not in await tags(session)


async def test_an_interrupt_keeps_all_the_text_that_was_shown(tmp_path):
    class Endless:
        name = "endless"

        async def stream(self, request):
            while True:
                request.live.text("x")
                await trio.lowlevel.checkpoint()

    async with tercet.open_runtime(tmp_path, [tercet.Agent(model=Endless())]) as runtime:
        session, shown = await runtime.create_session(), ""
        async with session.subscribe() as stream, trio.open_nursery() as nursery:
            await session.prompt("go")
            async for item in stream:
                if isinstance(item, tercet.Delta):
                    if not shown:
                        nursery.start_soon(session.interrupt)
                    shown += item.text
                elif item.type == "session.step.interrupted":
                    break
        assert (await session.messages())[-1].text == shown


async def test_a_foreign_cancellation_from_a_model_fails_only_its_step(tmp_path):
    stage = Stage()
    stage.script = [asyncio.CancelledError()]
    async with tercet.open_runtime(tmp_path, [stage.agent()]) as runtime:
        session = await runtime.create_session()
        assert "CancelledError" in (await ask(session)).error.message
        assert (await ask(session)).text == "done"


async def test_a_listing_of_huge_inputs_is_bounded_and_says_so(tmp_path):
    async with tercet.open_runtime(tmp_path) as runtime:
        session = await runtime.create_session()
        for text in [*5 * ["x" * 2**20], "short"]:
            await session.prompt(text, resume=False)
        listed = [(len(each.text), each.cut) for each in await session.inputs()]
    assert listed == [*4 * [(2**20, False)], (500, True), (5, False)]


async def test_the_runtime_opens_and_closes_while_the_hosts_threads_are_all_busy(tmp_path):
    limiter = trio.to_thread.current_default_thread_limiter()
    for _ in range(int(limiter.total_tokens)):
        limiter.acquire_on_behalf_of_nowait(object())
    for _ in range(2):
        async with tercet.open_runtime(tmp_path, [Stage().agent()]) as runtime:
            assert (await ask(await runtime.create_session())).text == "done"


@pytest.mark.parametrize("value", [collections.namedtuple("Pair", "a b")(1, 2), {1: 2}, type("Odd", (float,), {})(1)])
async def test_a_value_that_only_resembles_json_is_refused(tmp_path, value):
    async with tercet.open_runtime(tmp_path) as runtime:
        with pytest.raises(tercet.InvalidParams, match="value"):
            await runtime.state.set("app", "key", value)


async def test_a_prompt_cannot_take_the_id_of_the_open_step(tmp_path):
    stage = Stage()
    stage.script = [hold := Hold()]
    async with tercet.open_runtime(tmp_path, [stage.agent()]) as runtime:
        session = await runtime.create_session()
        await session.prompt("go")
        await hold.reached.wait()
        [step] = await data_of(session, "step.started")
        with pytest.raises(tercet.Conflict):
            await session.prompt("again", id=step["message_id"])
        hold.release()


async def test_a_session_is_adopted_after_its_directory_has_gone(tmp_path):
    (work := tmp_path / "work").mkdir()
    async with tercet.open_runtime(tmp_path / "data") as runtime:
        await runtime.create_session("ses_1", title="first", directory=str(work))
        work.rmdir()
        assert (await (await runtime.create_session("ses_1", directory=str(work))).get()).title == "first"
        with pytest.raises(tercet.InvalidParams, match="directory"):
            await runtime.create_session("ses_2", directory=str(work))


@pytest.mark.parametrize(("finish", "status"), [("length", "completed"), ("content_filter", "failed")])
async def test_a_summary_that_was_cut_short_is_never_taken_silently(tmp_path, finish, status):
    stage = Stage()
    stage.script = ["one", "two", tercet.Answer((tercet.TextPart("The user"),), finish)]
    async with tercet.open_runtime(tmp_path, [stage.agent()]) as runtime:
        session = await runtime.create_session()
        await ask(session), await ask(session)
        outcome = await session.compact()
    assert (outcome.status, "cut off" in (outcome.text or "")) == (status, status == "completed")


async def test_a_turn_leaves_no_drain_for_the_collector(host, stage):
    def drains():
        return sum(isinstance(each, Drain) for each in gc.get_objects())

    stage.script = [call("effect", label="a")]
    gc.disable()
    try:
        before = drains()
        async with host.open() as session:
            for _ in range(3):
                await ask(session)
        assert (stage.effects, drains() - before) == (["a"], 0)
    finally:
        gc.enable()
