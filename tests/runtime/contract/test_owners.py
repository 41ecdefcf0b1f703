"""Owners and metadata."""

import pytest

import tercet
from support.agents import ask, call, until


async def ids(sessions, **filters):
    return [each.id for each in await sessions.list_sessions(**filters)]


async def test_sessions_are_listed_by_owner_and_metadata_page_by_page(sessions):
    await sessions.create_session("ses_a", owner="one", metadata={"plan": "gold", "paid": True})
    await sessions.create_session("ses_b", owner="two", metadata={"plan": "gold", "paid": 1})
    await sessions.create_session("ses_c", owner="one")
    await sessions.create_session("ses_d")
    assert await ids(sessions, owner="one") == ["ses_c", "ses_a"]
    assert await ids(sessions, owner="One") == await ids(sessions, parent="ses_a") == []
    assert await ids(sessions, metadata={"paid": True}) == ["ses_a"]
    assert await ids(sessions, owner="two", metadata={"plan": "gold"}, status="idle") == ["ses_b"]
    page = await sessions.list_sessions(metadata={"plan": "gold"}, limit=1)
    assert [page[0].id, *await ids(sessions, metadata={"plan": "gold"}, cursor=page.cursor)] == ["ses_b", "ses_a"]


async def test_an_owner_never_changes_and_metadata_is_replaced_whole(sessions):
    session = await sessions.create_session("ses_a", owner="one", metadata={"a": 1})
    with pytest.raises(tercet.Conflict):
        await sessions.create_session("ses_a", owner="two")
    await sessions.create_session("ses_a", metadata={"ignored": 1})
    (await session.get()).metadata["a"] = "changed by the caller"
    assert (await session.update(title="Kept")).metadata == {"a": 1}
    assert (await session.update(metadata={"b": None})).metadata == {"b": None}
    updated = await session.update(metadata={})
    assert (updated.owner, updated.metadata or None) == ("one", None)


async def test_a_prompts_metadata_is_on_its_message_and_binds_its_retry(session):
    await ask(session, id="msg_1", metadata={"page": "/cart"})
    assert (await session.prompt("go", id="msg_1", metadata={"page": "/cart"})).duplicate
    for other in ({"page": "/home"}, None):
        with pytest.raises(tercet.Conflict, match="metadata"):
            await session.prompt("go", id="msg_1", metadata=other)
    assert [message.metadata for message in await session.messages()] == [{"page": "/cart"}, None]


async def test_a_tool_sees_the_owner_and_the_metadata_of_the_latest_promoted_prompt(sessions, stage):
    stage.script = [call("effect", label="a"), "done", call("effect", label="b")]
    session = await sessions.create_session(owner="one", metadata={"plan": "free", "shop": 7})
    await session.prompt("first", resume=False, metadata={"plan": "gold"})
    await ask(session, "second", delivery="queue")
    assert [(each.owner, each.metadata, each.prompt_metadata) for each in stage.contexts] == [
        ("one", {"plan": "gold", "shop": 7}, {"plan": "gold"}),
        ("one", {"plan": "free", "shop": 7}, {}),
    ]


async def test_always_covers_one_owner(sessions, stage):
    for owner, asks in (("one", True), ("one", False), ("two", True), (None, True), (None, False), ("three", True)):
        stage.script = [call("guarded", label="a")]
        session = await sessions.create_session(owner=owner)
        receipt = await session.prompt("go")
        if asks:
            await sessions.reply_permission((await until(session, "permission.asked")).data["id"], "always")
        assert (await session.wait(receipt.id)).status == "completed"


async def test_bad_owners_and_metadata_are_refused_by_name(sessions):
    for options, error in [
        ({"owner": ""}, tercet.InvalidParams),
        ({"owner": 7}, tercet.InvalidParams),
        ({"owner": "a\0b"}, tercet.InvalidParams),
        ({"metadata": ["a"]}, tercet.InvalidParams),
        ({"metadata": {"a": float("nan")}}, tercet.InvalidParams),
        ({"metadata": {"a": "x" * 20_000}}, tercet.LimitExceeded),
    ]:
        for method in (sessions.create_session, sessions.list_sessions):
            with pytest.raises(error, match=next(iter(options))):
                await method(**options)
    assert await ids(sessions) == []
