"""Creating, changing and deleting sessions, and admitting their inputs."""

import base64
from datetime import UTC, datetime

import pytest
import trio
from attrs import evolve

import tercet
from support.agents import Hold, ask, call, data_of, log, pending, tags, transcript

GIF = tercet.ImagePart("image/gif", base64.b64encode(b"GIF89a\x01\x00\x01\x00\x00\x00\x00;").decode())


async def test_a_new_session_is_idle_and_its_id_adopts_it_unchanged(sessions, tmp_path):
    session = await sessions.create_session(title="First")
    first = await session.get()
    assert (first.id[:4], first.title, first.agent, first.model) == ("ses_", "First", "default", "stage")
    assert (first.status, first.seq, first.directory) == ("idle", 1, str(tmp_path.resolve()))
    assert datetime.fromisoformat(first.created_at).tzinfo == UTC
    assert await session.wait() == tercet.Outcome("completed")
    adopted = await sessions.create_session(session.id, title="Second", agent="other")
    assert await adopted.get() == first


async def test_a_prompt_is_admitted_promoted_and_answered(session, stage):
    stage.script = ["Hello"]
    receipt = await session.prompt("Hi", id="msg_1", images=[GIF])
    assert receipt == tercet.Receipt("msg_1", "ses_1", "steer", 2, False)
    outcome = await session.wait("msg_1")
    user, answer = await session.messages()
    assert outcome == tercet.Outcome("completed", "Hello", answer.id, reason="answer") == await session.wait()
    assert (user.id, user.role, user.parts) == ("msg_1", "user", (tercet.TextPart("Hi"), GIF))
    assert stage.requests[0].messages == (user,)
    assert [event.seq for event in await log(session)] == list(range(1, (await session.get()).seq + 1))
    assert [tag for tag in await tags(session) if tag != "status"] == [
        "created",
        "prompt.admitted",
        "prompt.promoted",
        "step.started",
        "step.ended",
    ]


async def test_any_valid_text_is_kept_exactly(session):
    text = "\ufeff a\0b\r\n'; DROP TABLE event; -- %s ? 😀 \u2028"
    await ask(session, text)
    assert (await transcript(session))[0] == ("user", text)
    assert (await session.update(title=text)).title == text


async def test_an_exact_retry_writes_nothing_and_gives_the_first_receipt(session, stage):
    first = await session.prompt("once", id="msg_1")
    await session.wait("msg_1")
    before = await log(session)
    assert await session.prompt("once", id="msg_1") == evolve(first, duplicate=True)
    await session.wait()
    assert (await log(session), len(stage.requests)) == (before, 1)


async def test_concurrent_retries_admit_one_input(session):
    receipts = []

    async def send():
        receipts.append(await session.prompt("once", id="msg_1"))

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(send)
    assert sorted(receipt.duplicate for receipt in receipts) == [False] + 19 * [True]
    assert len(await data_of(session, "prompt.admitted")) == 1


async def test_any_other_reuse_of_a_message_id_is_a_conflict(sessions, session):
    answer = await ask(session, "once", id="msg_1")
    other, before = await sessions.create_session(), await log(session)
    for handle, text, options in [
        (session, "twice", {"id": "msg_1"}),
        (session, "once", {"id": "msg_1", "delivery": "queue"}),
        (session, "once", {"id": "msg_1", "images": [GIF]}),
        (other, "once", {"id": "msg_1"}),
        (session, "once", {"id": answer.message_id}),
    ]:
        with pytest.raises(tercet.Conflict, match=options["id"]):
            await handle.prompt(text, **options)
    assert (await log(session), await tags(other)) == (before, ["created"])


async def test_an_input_that_does_not_resume_is_held_until_any_later_drain(session, stage):
    await session.prompt("note", id="msg_1", resume=False)
    assert await session.inputs() == (tercet.PendingInput("msg_1", "note", "steer", True),)
    assert await session.wait("msg_1") == tercet.Outcome("held")
    assert ((await session.get()).status, await transcript(session)) == ("idle", [])
    assert await ask(session, "go") == await session.wait("msg_1")
    assert stage.prompts == [["note", "go"]]


async def test_a_held_input_is_waited_for_while_a_drain_runs(session, stage):
    stage.script = [hold := Hold("first"), "second"]
    await session.prompt("go")
    await hold.reached.wait()
    await session.prompt("note", id="msg_1", resume=False)
    hold.release()
    assert (await session.wait("msg_1")).text == "second"


async def test_a_cancelled_caller_leaves_no_admitted_input_unwoken(sessions, stage):
    handles = [await sessions.create_session() for _ in range(8)]
    for turns, session in enumerate(handles):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.prompt, "go")
            for _ in range(2 * turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
    await (await sessions.create_session()).prompt("admitted after the others", resume=False)
    for session in handles:
        await session.wait()
        assert await transcript(session) in ([], [("user", "go"), ("assistant", "done")])
        assert await pending(session) == []
    assert stage.requests


async def test_a_pending_input_can_be_cancelled_and_a_promoted_one_cannot(session, stage):
    stage.script = [hold := Hold()]
    await session.prompt("first", id="msg_1")
    await hold.reached.wait()
    await session.prompt("second", id="msg_2")
    await session.cancel_input("msg_2")
    await session.cancel_input("msg_2")
    with pytest.raises(tercet.Conflict, match="msg_1"):
        await session.cancel_input("msg_1")
    assert (await session.prompt("second", id="msg_2")).duplicate
    hold.release()
    await session.wait()
    assert (await session.wait("msg_2"), stage.prompts) == (tercet.Outcome("cancelled"), [["first"]])


async def test_a_new_agent_applies_from_the_next_step(session, stage, understudy):
    stage.script, hold = [call("effect", label="a")], stage.hold("a")
    await session.prompt("go")
    await hold.reached.wait()
    updated = await session.update(agent="other", title="Moved")
    assert (updated.agent, updated.model, updated.title) == ("other", "understudy", "Moved")
    hold.release()
    await session.wait()
    assert (len(stage.requests), understudy.prompts) == (1, [["go"]])


async def test_a_chosen_model_outlasts_a_change_of_agent(session, stage, understudy):
    await ask(session, "one")
    await session.update(model="understudy")
    assert (await session.update(agent="brief")).model == "understudy"
    await ask(session, "two")
    assert (stage.prompts, understudy.prompts) == ([["one"]], [["one", "two"]])


async def test_deleting_stops_the_work_and_frees_the_ids(sessions, session, stage):
    stage.script = [hold := Hold()]
    await session.prompt("old", id="msg_1")
    await hold.reached.wait()
    await session.delete()
    assert hold.cancelled.is_set()
    assert list(await sessions.list_sessions()) == []
    await sessions.create_session("ses_1")
    assert (await ask(session, "new", id="msg_1")).status == "completed"
    assert stage.prompts == [["old"], ["new"]]


async def test_sessions_are_listed_newest_first_in_pages_and_by_status(sessions, stage):
    ids = [(await sessions.create_session(f"ses_{name}")).id for name in "cadbe"]
    stage.script = [tercet.ModelError("quota", "no credit")]
    await ask(sessions.session("ses_a"))
    pages = [await sessions.list_sessions(limit=2)]
    await sessions.create_session("ses_newer")
    while pages[-1].cursor:
        pages.append(await sessions.list_sessions(limit=2, cursor=pages[-1].cursor))
    assert [session.id for page in pages for session in page] == ids[::-1]
    assert [len(page.sessions) for page in pages] == [2, 2, 1]
    assert [session.id for session in await sessions.list_sessions(status="failed")] == ["ses_a"]


async def test_messages_and_events_come_in_pages_after_a_sequence_number(session):
    for text in "abc":
        await ask(session, text)
    for read in (session.messages, session.events):
        whole, first = list(await read()), await read(limit=4)
        rest = await read(after=whole[3].seq, limit=len(whole) - 4)
        assert ([*first, *rest], first.more, rest.more) == (whole, True, False)
        assert list(await read(after=10**12)) == []


async def test_usage_is_kept_with_each_message_and_summed_for_the_session(session, stage):
    stage.default = tercet.Answer((tercet.TextPart("done"),), usage=tercet.Usage(10, 2, 4, 1))
    await ask(session)
    await ask(session)
    assert (await session.messages()).messages[-1].usage == tercet.Usage(10, 2, 4, 1)
    assert (await session.get()).usage == tercet.Usage(20, 4, 8, 2)
