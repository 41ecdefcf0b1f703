"""Fork, revert, imported history, search, and logs."""

import pytest

import tercet
from support.agents import Hold, ask, call, data_of, pending, tool_parts, transcript, until
from support.files import GIF, PDF
from support.stores import problems

WORDY = "word " * 400


def said(request):
    return [message.text for message in request.messages]


async def talk(session, *texts):
    for text in texts:
        await ask(session, text, id=f"msg_{text.split()[0]}")


async def found(sessions, text, **options):
    return [(each.session_id, each.message_id) for each in await sessions.search(text, **options)]


async def test_a_fork_has_the_history_before_a_prompt_and_goes_its_own_way(sessions, stage):
    source = await sessions.create_session(owner="one", metadata={"a": 1}, budget=tercet.Budget(steps=10))
    stage.script = [call("emit", text="x\n", times=3000)]
    await ask(source, "one", images=[GIF], files=[PDF])
    await talk(source, "two")
    await source.prompt("held", resume=False)
    fork = await source.fork(before="msg_two", id="ses_fork")
    view = await fork.get()
    assert (view.forked_from, view.owner, view.metadata, view.status) == (source.id, "one", {"a": 1}, "idle")
    assert (view.budget, await pending(fork)) == (tercet.Budget(steps=7), [])
    await source.delete()
    await talk(fork, "three")
    assert said(stage.requests[-1]) == ["one", "", "done", "three"] and stage.requests[-1].messages[0].files == (PDF,)
    assert (await fork.output((await tool_parts(fork))[0].id)).text == "x\n" * 3000
    assert await problems(sessions) == []


async def test_forking_can_be_repeated_and_takes_no_other_sessions_id(sessions, session):
    await talk(session, "one")
    await session.fork(id="ses_fork")
    await talk(session, "two")
    assert len(await transcript(await session.fork(id="ses_fork"))) == 2
    with pytest.raises(tercet.Conflict, match="no fork of"):
        await session.fork(id=session.id)
    with pytest.raises(tercet.Conflict, match="at that place"):
        await session.fork(id="ses_fork", before="msg_two")
    with pytest.raises(tercet.NotFound, match="msg_never"):
        await session.fork(before="msg_never")
    with pytest.raises(tercet.InvalidParams, match="user message"):
        await session.fork(before=(await session.messages())[1].id)


async def test_a_fork_of_a_session_at_work_has_no_open_call(session, stage):
    stage.script = [call("guarded", label="a")]
    await session.prompt("go", id="msg_go")
    await until(session, "status", status="waiting")
    with pytest.raises(tercet.Conflict, match="waiting"):
        await session.revert(before="msg_go")
    fork = await session.fork()
    assert await transcript(fork) == [("user", "go")]
    assert ((await fork.resume()).text, stage.effects) == ("done", [])


async def test_a_revert_hides_what_followed_and_its_summary_and_keeps_the_log(sessions, session, stage):
    await talk(session, f"one {WORDY}", f"two {WORDY}", "three")
    stage.script = ["a summary"]
    await session.compact()
    before = await session.get()
    assert await session.revert(before="msg_two") == await session.revert(before="msg_two") == tercet.Restoration()
    assert (len(await data_of(session, "reverted")), (await session.get()).seq) == (1, before.seq + 1)
    assert (await session.wait("msg_three")).text == "done"
    await talk(session, "four")
    assert said(stage.requests[-1]) == [f"one {WORDY}", "done", "four"]
    with pytest.raises(tercet.NotFound, match="already reverted"):
        await session.revert(before="msg_three")
    await session.revert(before="msg_one")
    assert (await transcript(session), await problems(sessions)) == ([], [])


async def test_a_revert_rids_a_failed_session_of_what_its_provider_refuses(session, stage):
    stage.script = ["fine", tercet.ModelError("quota", "never"), hold := Hold()]
    await talk(session, "good", "bad")
    await session.revert(before="msg_bad")
    assert ((view := await session.get()).status, view.error, (await session.resume()).text) == ("idle", None, None)
    assert not hold.reached.is_set()


async def test_history_is_taken_as_other_programs_save_it(sessions, stage):
    def made(id):
        return {"id": id, "type": "function", "function": {"name": "effect", "arguments": '{"label": "a"}'}}

    image = {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{GIF.data}"}}
    history = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, image], "name": "a", "extra": 1},
        {"role": "assistant", "content": None, "tool_calls": [made("a"), made("b")], "refusal": None},
        {"role": "tool", "tool_call_id": "a", "content": {"paid": True}},
        {"role": "assistant", "content": [{"type": "text", "text": "Seen"}], "tool_calls": None},
    ]
    session = await sessions.create_session("ses_old", history=history)
    assert ((await session.get()).status, stage.requests) == ("idle", [])
    await sessions.create_session("ses_old", history=history)
    await talk(session, "next")
    assert said(stage.requests[0]) == ["Be brief.", "Look", "", "Seen", "next"]
    answered, unanswered = await tool_parts(session)
    assert (answered.output, unanswered.status, stage.effects) == ('{"paid": true}', "failed", [])
    assert stage.requests[0].messages[1].parts[1] == GIF and await problems(sessions) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"role": "robot", "content": "a"}, "role must be"),
        ({"role": "tool", "tool_call_id": "x", "content": "a"}, "no earlier call"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "which has a name"),
    ],
)
async def test_a_bad_message_is_refused_by_its_index_and_leaves_no_session(sessions, bad, cause):
    with pytest.raises(tercet.InvalidParams, match=rf"history\[1\]: .*{cause}"):
        await sessions.create_session(history=[{"role": "user", "content": "a"}, bad])
    assert not await sessions.list_sessions()


async def test_search_takes_any_text_as_words(sessions, stage):
    session = await sessions.create_session("ses_1", title="Straße in Zürich")
    stage.script = ["東京の天気は晴れです"]
    await ask(session, "Is the CAFÉ open? user_id=42 isn't", id="msg_a")
    answer = (await session.messages())[1].id
    for text in ("cafe", "open café", '"café" * (open) -is:', "user_id", "isn't", "42\0"):
        assert await found(sessions, text) == [("ses_1", "msg_a")], text
    for text in ("caf", "cafe OR tea", "", "*", "京都", "cafe 天気"):
        assert await found(sessions, text) == [], text
    assert await found(sessions, "天気") == await found(sessions, "晴") == [("ses_1", answer)]
    [title] = await sessions.search("strasse zurich")
    assert title == tercet.Match("ses_1", "Straße in Zürich", None, "Straße in Zürich")


async def test_search_follows_owners_renames_reverts_cancellations_and_deletions(sessions):
    one, two = [await sessions.create_session(f"ses_{name}", owner=name, title="pear") for name in ("one", "two")]
    await talk(one, "a pear")
    await talk(two, "b pear", "c pear")
    await two.prompt("pear", id="msg_held", resume=False)
    first = await sessions.search("pear", limit=4)
    assert [each.message_id for each in first] == ["msg_held", "msg_c", "msg_b", "msg_a"]
    assert await found(sessions, "pear", cursor=first.cursor) == [("ses_two", None), ("ses_one", None)]
    await two.cancel_input("msg_held")
    await two.update(title="plum")
    await two.revert(before="msg_c")
    assert await found(sessions, "pear", owner="two") == [("ses_two", "msg_b")]
    await two.fork(id="ses_fork")
    await two.delete()
    assert await found(sessions, "pear") == [("ses_fork", "msg_b"), ("ses_one", "msg_a"), ("ses_one", None)]


async def test_a_log_with_a_revert_goes_out_and_comes_back(sessions, session):
    await talk(session, "one", "two")
    await session.revert(before="msg_two")
    log, before = await sessions.export_log(session.id), await session.messages()
    await session.delete()
    assert (await sessions.import_log(log)).added == log.count(b"\n")
    assert ((await sessions.import_log(log.decode())).added, await session.messages()) == (0, before)
    assert (await found(sessions, "two"), await problems(sessions)) == ([], [])


async def test_history_in_the_dialects_of_other_clients_loses_no_text(sessions):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    history = [
        {"role": "user", "parts": [{"type": "text", "text": "hello"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}], "tool_calls": calls},
        {"role": "tool", "content": 0},
        {"role": "tool", "content": None, "tool_call_id": ""},
        {"role": "assistant", "content": None, "audio": {"transcript": "bye"}},
    ]
    session = await sessions.create_session(history=history)
    assert [text for _, text in await transcript(session)] == ["hello", "", "bye"]
    assert [(part.name, part.output) for part in await tool_parts(session)] == [("a", "0"), ("b", "")]


async def test_a_long_history_is_taken_whole(sessions):
    session = await sessions.create_session(history=[{"role": "user", "content": "a"}] * 1500)
    assert (await session.get()).seq == 1501
