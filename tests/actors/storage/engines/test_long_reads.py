"""Long reads can be cancelled, are shared between owners, and do a search's heavy work."""

import threading
from functools import partial

import pytest
import trio

from support.stores import ask, pages
from support.waiting import eventually, together
from tercet.actors.storage.engines.database import SCANS
from tercet.actors.storage.search import index, query, words

ENDLESS = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e9) SELECT count(*) FROM n"
RUNNING = "SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH RECURSIVE n %'"


def one_long_query(sql):
    list(sql.execute(ENDLESS, ()))


def many_short_queries(sql):
    for _ in range(10**9):
        list(sql.execute("SELECT count(*) FROM session", ()))


@pytest.mark.parametrize("work", [one_long_query, many_short_queries])
async def test_cancelling_a_long_read_ends_its_query(either, work):
    began, ended = threading.Event(), threading.Event()

    def watched(sql):
        began.set()
        try:
            work(sql)
        finally:
            ended.set()

    async with either.open() as runtime:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime._core.store.scan, watched)
            await eventually(began.is_set)
            if either.url and work is one_long_query:
                await eventually(lambda: either.query(RUNNING))
            nursery.cancel_scope.cancel()
        await eventually(ended.is_set)
        if either.url:
            await eventually(lambda: not either.query(RUNNING))
        await ask(runtime, "ses_a")
        assert len(await runtime.search("done")) == 1


async def test_a_long_read_has_one_snapshot_and_raises_its_own_error(either):
    def count_twice(sql):
        before = list(sql.execute("SELECT count(*) FROM keyed_state", ()))
        either.query("INSERT INTO keyed_state VALUES ('a', 'b', 1, 99, '1', NULL)")
        raise LookupError(before == list(sql.execute("SELECT count(*) FROM keyed_state", ())))

    async with either.open() as runtime:
        with pytest.raises(LookupError, match="True"):
            await runtime._core.store.scan(count_twice)


@pytest.mark.parametrize("noisy", ["noisy", None])
async def test_one_owners_long_reads_leave_room_for_anothers(either, noisy):
    async with either.open() as runtime, trio.open_nursery() as nursery:
        core, over, running = runtime._core, threading.Event(), []
        for _ in range(3 * SCANS):
            store = core.for_user(noisy).store if noisy else core.store
            nursery.start_soon(store.scan, lambda _: running.append(True) or over.wait(60))
        await eventually(lambda: running)
        try:
            with trio.fail_after(30):
                assert await core.for_user("quiet").store.scan(lambda _: "read") == "read"
        finally:
            over.set()


async def test_the_writer_does_not_look_for_words(either, monkeypatch):
    writing, looked = threading.local(), []

    def run(operation, batch, run=query.CatchUp.run):
        writing.now = True
        try:
            return run(operation, batch)
        finally:
            writing.now = False

    def indexed(text, indexed=words.indexed):
        looked.append(getattr(writing, "now", False))
        return indexed(text)

    monkeypatch.setattr(query.CatchUp, "run", run)
    monkeypatch.setattr(words, "indexed", indexed)
    async with either.open() as runtime:
        await ask(runtime, "ses_a", "needle")
        assert await runtime.search("needle")
    assert looked and not any(looked)


@pytest.mark.parametrize("meanwhile", ["prompted", "replaced", "deleted"])
async def test_a_session_that_changes_while_its_words_are_read_is_indexed_as_it_is(either, monkeypatch, meanwhile):
    async def change():
        if meanwhile != "prompted":
            await runtime.session("ses_a").delete()
        if meanwhile != "deleted":
            await ask(runtime, "ses_a", "new")

    def read_piece(sql, targets, read=index.read_piece):
        monkeypatch.undo()
        piece = read(sql, targets)
        trio.from_thread.run(change, trio_token=token)
        return piece

    token = trio.lowlevel.current_trio_token()
    async with either.open() as runtime:
        await ask(runtime, "ses_a", "old")
        monkeypatch.setattr(index, "read_piece", read_piece)
        found = [bool(await runtime.search(word)) for word in ("old", "new")]
    assert found == [meanwhile == "prompted", meanwhile != "deleted"]


async def test_searches_that_index_together_each_find_everything(either, monkeypatch):
    monkeypatch.setattr(index, "PIECE_EVENTS", 3)
    async with either.open() as runtime:
        for number in range(12):
            session = await runtime.create_session(f"ses_{number % 3}", owner="ann")
            await session.prompt("needle", resume=False)
        searches = [partial(runtime.search, "needle", owner=owner) for owner in ("ann", None) * 2]
        counts = [sum(hit.message_id is not None for hit in found) for found in await together(*searches)]
    assert counts == [12] * 4


async def test_a_page_of_large_hits_is_bounded_and_shows_each_word(place):
    async with place.open() as runtime:
        session = await runtime.create_session(title="large")
        for number in range(7):
            await session.prompt("needles " * 125_000 + f"Néedle {number}", resume=False)
        found = await pages(runtime.search, "needle")
    assert len(found) == 2
    assert [hit.snippet[-8:] for page in found for hit in page] == [f"Néedle {number}" for number in range(6, -1, -1)]


def test_a_snippet_takes_apart_only_the_text_round_its_word(monkeypatch):
    taken, take = [], words._words
    monkeypatch.setattr(words, "_words", lambda plain: taken.append(len(plain)) or take(plain))
    text = "a " * 250_000 + "needle " + "b " * 250_000
    assert words.snippet(text, ["needle"]) == "…" + "a " * 20 + "needle" + " b" * 57 + "…"
    assert sum(taken) < len(text) / 10
