"""Delivery, the step allowance, tools and retries."""

import itertools

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

import tercet
from support.agents import Hold, ask, call, data_of, pending, tags, tool_parts, transcript, until


async def test_steers_are_promoted_together_once_every_tool_has_settled(session, stage):
    stage.script, hold = [[call("effect", label="quick"), call("effect", label="slow")]], stage.hold("slow")
    first = await session.prompt("go")
    await until(session, "tool.succeeded")
    await session.prompt("left")
    last = await session.prompt("right")
    assert await pending(session) == [("left", False), ("right", False)]
    hold.release()
    assert await session.wait(first.id) == await session.wait(last.id)
    assert stage.prompts == [["go"], ["go", "left", "right"]]
    assert [message.role for message in stage.requests[1].messages] == ["user", "assistant", "user", "user"]


async def test_queued_inputs_wait_for_steers_and_for_the_work_to_end_and_go_one_by_one(session, stage):
    stage.script = [hold := Hold("first"), call("effect", label="a"), "steered", "one", "two"]
    receipts = [await session.prompt("go")]
    await hold.reached.wait()
    receipts += [await session.prompt(text, delivery="queue") for text in ("q1", "q2")]
    receipts.append(await session.prompt("steer"))
    hold.release()
    assert (await session.wait()).text == "two"
    assert [prompts[-1] for prompts in stage.prompts] == ["go", "steer", "steer", "q1", "q2"]
    assert [(await session.wait(receipt.id)).text for receipt in receipts] == ["first", "one", "two", "steered"]


async def test_the_last_allowed_step_forbids_tools_and_is_final(sessions, stage):
    session = await sessions.create_session(agent="brief")
    stage.default = ["So far", call("effect", label="again")]
    outcome = await ask(session)
    assert (outcome.status, outcome.text, (await session.get()).status) == ("completed", "So far", "idle")
    assert [(request.tool_choice, bool(request.reminder)) for request in stage.requests] == [
        ("auto", False),
        ("auto", False),
        ("none", True),
    ]
    assert [part.status for part in await tool_parts(session)] == ["succeeded", "succeeded", "failed"]
    assert await session.resume() == outcome
    assert stage.effects == ["again", "again"]


async def test_a_batch_of_steers_resets_the_allowance_once(sessions, stage):
    session = await sessions.create_session(agent="brief")
    stage.default = call("effect", label="again")
    stage.script = [stage.default, hold := Hold(stage.default)]
    await session.prompt("go")
    await hold.reached.wait()
    await session.prompt("more")
    await session.prompt("and more")
    hold.release()
    await session.wait()
    assert [request.tool_choice for request in stage.requests] == 4 * ["auto"] + ["none"]


async def test_calls_run_together_and_their_results_keep_call_order(session, stage):
    stage.script, hold = [["Doing", call("effect", label="slow"), call("effect", label="quick")]], stage.hold("slow")
    await session.prompt("go")
    await until(session, "tool.succeeded")
    assert [part.status for part in await tool_parts(session)] == ["running", "succeeded"]
    hold.release()
    await session.wait()
    text, *calls = stage.requests[1].messages[-1].parts
    assert (text.text, [part.output for part in calls]) == ("Doing", ["did slow", "did quick"])
    assert {(context.session_id, context.call_id) for context in stage.contexts} == {("ses_1", c.id) for c in calls}


async def test_many_calls_run_up_to_a_limit_at_a_time(session, stage):
    stage.script = [[call("effect", label=str(number)) for number in range(40)]]
    await ask(session)
    changes = [{"tool.started": 1, "tool.succeeded": -1}.get(tag, 0) for tag in await tags(session)]
    assert 1 < max(itertools.accumulate(changes)) < 40
    assert sorted(map(int, stage.effects)) == list(range(40))


async def test_a_tools_failure_goes_to_the_model_as_its_error(session, stage):
    stage.hold("never")
    failures = [
        (call("broken"), "ValueError"),
        (call("hasty", label="never"), "timed out"),
        (call("effect", label=["wrong"]), "label"),
        (tercet.Call("effect", '{"label": "cut sh'), "JSON"),
        (call("missing"), "Unknown tool"),
        (call("forbidden", label="denied"), "Permission denied"),
    ]
    stage.script = [[each for each, _ in failures]]
    assert (await ask(session)).status == "completed"
    for part, (_, reason) in zip(stage.requests[1].messages[-1].parts, failures, strict=True):
        assert part.status == "failed"
        assert reason in part.error
    assert stage.effects == ["never"]


async def test_a_models_broken_text_is_made_valid_and_stored(session, stage):
    stage.script = [["a\ud83d\0b", tercet.Call("emit", '{"text": "c\\ud83d\\u0000d"}')]]
    assert (await ask(session)).status == "completed"
    assert (await transcript(session))[1] == ("assistant", "a\ufffd\0b")
    assert (await tool_parts(session))[0].output == "c\ufffd\0d"


async def test_a_large_output_is_cut_for_the_model_and_can_be_paged_whole(session, stage):
    stage.script = [call("emit", text="líne\0\n", times=3000)]
    await ask(session)
    [part] = stage.requests[1].messages[-1].parts
    assert part.output.count("\n") <= 2000
    first = await session.output(part.id, limit=10_000)
    rest = await session.output(part.id, offset=10_000)
    assert (first.text + rest.text, first.more, rest.more, rest.length) == (3000 * "líne\0\n", True, False, 18_000)


async def test_errors_that_a_retry_cannot_mend_fail_at_once_and_a_new_prompt_works(session, stage):
    for kind in ("authentication", "quota", "invalid_request"):
        stage.script = [tercet.ModelError(kind, "refused")]
        failure = tercet.Failure(kind, "refused")
        assert await ask(session) == tercet.Outcome("failed", error=failure)
        assert ((await session.get()).status, (await session.get()).error) == ("failed", failure)
    assert (await ask(session)).status == "completed"
    assert (len(stage.requests), (await session.get()).error) == (4, None)


async def test_a_models_own_exception_fails_the_step_and_not_the_actor(session, stage, crashes, caplog):
    stage.script = [KeyError("choices")]
    outcome = await ask(session)
    assert (outcome.status, outcome.error.message) == ("failed", "KeyError: 'choices'")
    assert "crashed" not in caplog.text


@pytest.fixture
def clock():
    return MockClock(rate=1)


@pytest.fixture
async def hurried(sessions, clock, nursery):
    """A session whose pauses before a retry are skipped. The clock also runs, since threads and sockets need it."""
    session = await sessions.create_session(agent="brief")

    async def skip_pauses():
        async with session.subscribe() as stream:
            async for item in stream:
                if getattr(item, "type", None) == "session.retry.scheduled":
                    await wait_all_tasks_blocked()
                    clock.jump(item.data["delay_seconds"])

    nursery.start_soon(skip_pauses)
    return session


async def test_a_retry_is_a_new_step_that_spends_no_allowance_and_resends_no_partial_text(hurried, stage, clock):
    (cut := Hold(tercet.ModelError("connection", "cut"), text="Half")).release()
    stage.script = [cut, *(tercet.ModelError(kind, "later") for kind in ("server", "connection", "stall")), "Whole"]
    assert (await ask(hurried)).text == "Whole"
    assert [retry["attempt"] for retry in await data_of(hurried, "retry.scheduled")] == [1, 2, 3, 4]
    assert {(len(request.messages), request.tool_choice) for request in stage.requests} == {(1, "auto")}
    assert (await transcript(hurried))[1] == ("assistant", "Half")


async def test_retries_back_off_and_stop_after_four_and_a_resume_has_four_more(hurried, stage, clock):
    stage.script = 6 * [tercet.ModelError("server", "overloaded")]
    assert (await ask(hurried)).error == tercet.Failure("server", "overloaded")
    delays = [retry["delay_seconds"] for retry in await data_of(hurried, "retry.scheduled")]
    assert [least <= delay < 2 * least for least, delay in zip((0.5, 1, 2, 4), delays, strict=True)] == 4 * [True]
    assert (await hurried.resume()).status == "completed"


async def test_retry_after_is_honoured_up_to_a_cap(hurried, stage, clock):
    stage.script = [tercet.ModelError("server", "later", retry_after_seconds=wait) for wait in (3, 3600)]
    before = trio.current_time()
    outcome = await ask(hurried)
    assert trio.current_time() - before >= 3
    assert (outcome.error.type, "3600" in outcome.error.message, len(stage.requests)) == ("server", True, 2)


async def test_an_interrupt_ends_the_pause_before_a_retry(session, stage):
    stage.script = [tercet.ModelError("server", "later", retry_after_seconds=50)]
    receipt = await session.prompt("go")
    await until(session, "retry.scheduled")
    assert await session.interrupt()
    assert (await session.wait(receipt.id)).status == "interrupted"
    assert (await ask(session)).status == "completed"
