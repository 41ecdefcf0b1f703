"""A feed is the store's, and no node's."""

import threading
from functools import partial

import trio

from support.agents import Hold, ask
from support.feed import take_all, told
from support.waiting import together
from tercet.actors.storage.batch import Batch


async def test_a_feed_hears_at_once_of_a_node_that_knew_of_none(a, b, monkeypatch):
    await ask(a.session)
    monkeypatch.setattr("tercet.supervision.cluster.actor.POLL_SECONDS", 600)
    await b.runtime.create_feed("crm")
    await ask(a.session, id="msg_1")
    assert told(await take_all(b.runtime)) == [("msg_1", "completed")]
    await trio.sleep(0.6)
    with trio.fail_after(20):
        take = partial(b.runtime.take_notices, "crm", wait_seconds=600)
        notices, _ = await together(take, partial(ask, a.session, id="msg_2"))
    assert told(notices) == [("msg_2", "completed")]


async def test_no_commit_that_missed_a_feed_comes_after_its_creation(a, b, monkeypatch, nursery):
    reached, release = threading.Event(), threading.Event()

    def slowly(batch, requests, run=Batch.run):
        run(batch, requests)
        if any(change.endings for change, _ in batch.committed):
            reached.set()
            release.wait(15)

    monkeypatch.setattr(Batch, "run", slowly)
    await a.session.prompt("go")
    await trio.to_thread.run_sync(reached.wait, 15)
    threading.Timer(0.5, release.set).start()
    await b.runtime.create_feed("crm")
    assert release.is_set() and (await b.session.messages())[-1].text == "done"


async def test_takers_on_two_nodes_get_each_notice_once_and_in_order(a, b):
    async def work(node, id):
        session = await node.runtime.create_session(f"ses_{id}")
        for turn in range(4):
            await ask(session, id=f"msg_{id}-{turn}")

    async def read(node):
        while len(got) < 24:
            notices = await node.runtime.take_notices("crm", limit=3, wait_seconds=0.1)
            got.extend(each.input_id for each in notices)
            await node.runtime.ack_notices("crm", [each.id for each in notices])

    got = []
    await a.runtime.create_feed("crm")
    await together(*(partial(work, (a, b)[id % 2], id) for id in range(6)), partial(read, a), partial(read, b))
    assert sorted(got, key=lambda id: id[:-1]) == [f"msg_{id}-{turn}" for id in range(6) for turn in range(4)]


async def test_an_erasure_stops_work_on_another_node_and_reaches_its_cache(a, b, tmp_path):
    def is_cached():
        return any(b"zebrafacts" in path.read_bytes() for path in tmp_path.glob("node-1/hot/*"))

    async def await_value(key, value):
        """In a thread: while its cache is rebuilt `get` asks the database, whose proxy needs this loop."""
        while await trio.to_thread.run_sync(b.runtime.state.get, "memory", key) != value:
            await trio.sleep(0.01)

    b.stage.script = [hold := Hold()]
    await (await b.runtime.create_session(owner="zebra")).prompt("go")
    await hold.reached.wait()
    await a.runtime.state.set("memory", "gone", "zebrafacts", owner="zebra")
    await a.runtime.state.set("memory", "kept", 1)
    await await_value("kept", 1)
    assert is_cached() and await a.runtime.erase("zebra") == 1
    await hold.cancelled.wait()
    await await_value("gone", None)
    await b.runtime.create_session()
    assert not is_cached()
    await await_value("kept", 1)
