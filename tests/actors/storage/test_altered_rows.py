"""Every read of the log checks what it reads, and no row goes missing unnoticed."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import tercet
from support.agents import call
from support.stores import ask, problems, until_status, upkeep
from tercet.actors.storage import queries


def alter(place, statement):
    place.query(statement)
    shutil.rmtree(place.data / "hot")


def alter_events(place, old, new):
    alter(place, f"UPDATE event SET data = replace(data, '{old}', '{new}')")


async def test_an_altered_answer_is_no_outcome_and_no_match(either):
    async with either.open() as runtime:
        await ask(runtime, "ses_a", id="msg_a")
        assert len(await runtime.search("done")) == 1
        await ask(runtime, "ses_b")
    alter_events(either, "done", "gone")
    async with either.open() as runtime:
        session = runtime.session("ses_a")
        for read in (session.wait, lambda: session.wait("msg_a"), session.messages):
            with pytest.raises(tercet.Unavailable, match="of ses_a is damaged"):
                await read()
        assert (await runtime.search("done"), await runtime.search("gone")) == ((), ())


async def test_an_altered_prompt_is_neither_listed_nor_taken_for_a_duplicate(either):
    async with either.open() as runtime:
        await (await runtime.create_session("ses_a")).prompt("pay 100", id="msg_a", resume=False)
    alter_events(either, "pay 100", "pay 900")
    async with either.open() as runtime:
        with pytest.raises(tercet.Unavailable, match="event 2 of ses_a is damaged"):
            await runtime.session("ses_a").inputs()
        with pytest.raises(tercet.Conflict):
            await runtime.session("ses_a").prompt("pay 900", id="msg_a", resume=False)


async def test_an_altered_request_is_put_to_nobody(host, stage):
    stage.script = [call("guarded", label="pay 100")]
    async with host.open() as session:
        await session.prompt("go")
        await until_status(session, "waiting")
        assert len(await host.runtime.permission_requests()) == len(await host.runtime.waits()) == 1
        with closing(sqlite3.connect(host.data / "tercet.sqlite3")) as store, store:
            store.execute("UPDATE event SET data = replace(data, '100', '900') WHERE type = 'permission.asked'")
        assert (await host.runtime.permission_requests(), await host.runtime.waits()) == ((), ())


async def test_an_altered_summary_reaches_neither_a_waiter_nor_the_transcript(host, stage):
    async with host.open() as session:
        for _ in range(3):
            await ask(host.runtime, session.id)
        stage.default = "the gist"
        assert (await session.compact()).text == "the gist"
        with closing(sqlite3.connect(host.data / "tercet.sqlite3")) as store, store:
            assert store.execute("SELECT data FROM message WHERE data IS NOT NULL").fetchall() == []
            store.execute("UPDATE event SET data = replace(data, 'gist', 'mist')")
        for read in (session.messages, lambda: host.runtime._core.store.read(queries.compaction_outcome, "ses_1", 0)):
            with pytest.raises(tercet.Unavailable, match="is damaged"):
                await read()


@pytest.mark.parametrize("lost", range(4), ids=["first", "before a revert", "after a revert", "last"])
async def test_a_missing_message_fails_its_session_until_it_is_rebuilt(either, lost):
    async with either.open() as runtime:
        await ask(runtime, "ses_a"), await ask(runtime, "ses_a", id="msg_taken_back")
        await runtime.session("ses_a").revert(before="msg_taken_back")
        await ask(runtime, "ses_a")
        whole = list(await runtime.session("ses_a").messages())
    alter(either, f"DELETE FROM message WHERE seq = {whole[lost].seq}")
    async with either.open() as runtime:
        session = runtime.session("ses_a")
        with pytest.raises(tercet.Unavailable, match="tercet rebuild ses_a"):
            for each in [0, *(message.seq for message in whole)]:
                await session.messages(after=each, limit=1)
        assert (await ask(runtime, "ses_a")).error.type == "damaged"
        await upkeep(runtime).rebuild("ses_a")
        assert ((await session.resume()).text, await problems(runtime)) == ("done", [])
        assert list(await session.messages())[:4] == whole


async def test_an_altered_answer_reaches_a_feed_as_a_failure(either):
    async with either.open() as runtime:
        await runtime.create_feed("crm")
        await ask(runtime, "ses_a", id="msg_a")
    alter_events(either, "done", "gone")
    async with either.open() as runtime:
        [notice] = await runtime.take_notices("crm")
    assert (notice.input_id, notice.outcome.text, notice.outcome.error.type) == ("msg_a", None, "damaged")
