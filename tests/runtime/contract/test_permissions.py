"""Calls that wait for approval."""

from unittest.mock import ANY

import pytest
import trio

import tercet
from support.agents import ask, call, pending, tool_parts, until


@pytest.fixture
async def asked(sessions, session, stage):
    stage.script = [call("guarded", label="a")]
    await session.prompt("go", id="msg_go")
    await until(session, "status", status="waiting")
    [request] = await sessions.permission_requests()
    return request


async def test_a_call_waits_and_runs_once_when_approved(sessions, session, stage, asked):
    [part] = await tool_parts(session)
    assert asked == tercet.PermissionRequest(asked.id, "ses_1", part.id, "guarded", {"label": "a"}, asked_at=ANY)
    assert (part.status, stage.effects, (await session.get()).status) == ("pending", [], "waiting")
    await sessions.reply_permission(asked.id, "once")
    assert (await session.wait("msg_go")).status == "completed"
    assert (stage.effects, await sessions.permission_requests("ses_1")) == (["a"], ())
    stage.script = [call("guarded", label="a")]
    await until(session, "permission.asked", after=(await session.prompt("again")).admitted_seq)


async def test_the_first_reply_wins(sessions, session, stage, asked):
    winners = []

    async def reply(answer):
        try:
            await sessions.reply_permission(asked.id, answer)
            winners.append(answer)
        except tercet.Conflict:
            pass

    async with trio.open_nursery() as nursery:
        for answer in 3 * ["once", "reject"]:
            nursery.start_soon(reply, answer)
    await session.wait()
    assert (winners, stage.effects) in [(["once"], ["a"]), (["reject"], [])]


async def test_always_is_saved_for_the_location(sessions, session, stage, asked, tmp_path):
    await sessions.reply_permission(asked.id, "always")
    await session.wait()
    stage.script = [call("guarded", label="b"), "done", call("guarded", label="c")]
    assert (await ask(await sessions.create_session())).status == "completed"
    elsewhere = await sessions.create_session(directory=str(tmp_path / "data"))
    await elsewhere.prompt("go")
    await until(elsewhere, "permission.asked")
    assert (stage.effects, await sessions.permission_requests("ses_1")) == (["a", "b"], ())


async def test_a_rejection_with_a_message_lets_the_model_continue(sessions, session, stage, asked):
    await sessions.reply_permission(asked.id, "reject", message="Use the other account")
    assert (await session.wait("msg_go")).status == "completed"
    assert "Use the other account" in stage.requests[1].messages[-1].parts[0].error
    assert stage.effects == []


async def test_a_bare_rejection_stops_the_drain_as_interrupted(sessions, session, stage, asked):
    await session.prompt("next")
    await sessions.reply_permission(asked.id, "reject")
    assert (await session.wait("msg_go")).status == "interrupted"
    assert [part.status for part in await tool_parts(session)] == ["failed"]
    assert (await pending(session), len(stage.requests), stage.effects) == ([("next", True)], 1, [])


async def test_an_interrupt_withdraws_the_request(sessions, session, stage, asked):
    assert await session.interrupt()
    with pytest.raises(tercet.Conflict):
        await sessions.reply_permission(asked.id, "once")
    assert [part.error for part in await tool_parts(session)] == ["Tool execution interrupted"]
    assert (await sessions.permission_requests(), stage.effects) == ((), [])


async def test_a_steer_and_a_resume_wait_through_the_approval(sessions, session, stage, asked):
    async def resume():
        assert (await session.resume()).text == "done"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(resume)
        await session.prompt("meanwhile")
        assert ((await session.get()).status, await pending(session)) == ("waiting", [("meanwhile", False)])
        await sessions.reply_permission(asked.id, "once")
    assert stage.prompts == [["go"], ["go", "meanwhile"]]


async def test_an_approved_call_runs_while_its_neighbours_run_or_wait(sessions, session, stage):
    stage.script = [[call("effect", label="slow"), call("guarded", label="a"), call("guarded", label="b")]]
    hold = stage.hold("slow")
    await session.prompt("go")
    await hold.reached.wait()
    first, second = await sessions.permission_requests()
    await sessions.reply_permission(second.id, "once")
    await until(session, "tool.succeeded", output="did b")
    hold.release()
    await until(session, "status", status="waiting")
    await sessions.reply_permission(first.id, "once")
    await session.wait()
    assert stage.effects == ["slow", "b", "a"]


async def test_the_list_of_requests_pages(sessions, stage):
    stage.script = 2 * [[call("guarded", label=str(number)) for number in range(4)]]
    for _ in range(2):
        session = await sessions.create_session()
        await session.prompt("go")
        await until(session, "status", status="waiting")
    pages = [await sessions.permission_requests(limit=3)]
    while pages[-1].cursor:
        pages.append(await sessions.permission_requests(limit=3, cursor=pages[-1].cursor))
    assert [len(page) for page in pages] == [3, 3, 2]
    assert sum(pages, ()) == await sessions.permission_requests()
