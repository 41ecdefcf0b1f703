"""Runs on the last release. Its client uses each of its verbs on a server of today's, whose URL and token are given."""

import sys

import trio
from app import until

import tercet


async def use_a_session(client):
    session = await client.create_session("ses_old", title="old", agent="default", model="demo")
    assert (await session.update(title="older")).title == "older"
    assert (await session.wait((await session.prompt("call flood")).id)).status == "completed"
    call_id = (await until(session, "session.tool.succeeded"))["call_id"]
    assert (await session.output(call_id, limit=5)).text == "line\n"

    receipt = await session.prompt('call pay {"cents": 7}', id="msg_old-pay")
    asked = await until(session, "session.permission.asked")
    assert [each.id for each in await client.permission_requests(session.id)] == [asked["id"]]
    await client.reply_permission(asked["id"], "once")
    assert "paid" in (await session.wait(receipt.id)).text
    assert (await session.prompt('call pay {"cents": 7}', id="msg_old-pay")).duplicate

    dropped, _ = [await session.prompt(text, resume=False, delivery="queue") for text in ("one", "two")]
    await session.cancel_input(dropped.id)
    assert [(each.text, each.held) for each in await session.inputs()] == [("two", True)]
    async with session.subscribe(after=(await session.get()).seq) as stream:
        assert (await session.resume()).status == "completed"
        async for item in stream:
            if isinstance(item, tercet.Event) and item.type == "session.step.ended":
                break
    assert (await session.compact()).status == "completed"
    assert not await session.interrupt(drop_pending=True)
    await session.delete()
    try:
        await session.get()
    except tercet.NotFound:
        return
    raise AssertionError("the session is still there")


async def read_a_session(client, id):
    """Prints the type of each event that a subscription brings."""
    session = client.session(id)
    last = (await session.get()).seq
    assert len(await session.messages()) > 0 and len(await session.events(limit=1000)) == last
    await session.inputs()
    async with session.subscribe() as stream:
        async for item in stream:
            if isinstance(item, tercet.Event):
                print(item.type)
                if item.seq == last:
                    break


async def main(url, token):
    async with tercet.connect(url, token=token) as client:
        await use_a_session(client)
        for session in await client.list_sessions():
            await read_a_session(client, session.id)
        assert [each.id for each in await client.list_sessions(status="waiting")] == ["ses_new"]
        assert await client.session("ses_new").interrupt()
        entry = await client.state.set("app", "count", 1, if_version=0)
        assert await client.state.entry("app", "count") == entry
        await client.state.update("app", "count", lambda count: count + 1)
        assert await client.state.get("app", "count") == 2
        await client.state.delete("app", "count")
        assert (await client.statistics()).children


trio.run(main, *sys.argv[1:])
