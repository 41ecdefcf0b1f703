"""Owners take turns."""

import sqlite3
from contextlib import closing

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.actors.session.machine.commands import Update
from tercet.actors.session.machine.sends import SOON
from tercet.actors.storage import delivery
from tercet.actors.storage.actor import MAX_BATCH
from tercet.actors.turns import Turns, in_turns
from tercet.schema import events


def test_each_owners_jobs_keep_their_order():
    assert in_turns(["a1", "a2", "a3", "b1", "c1", "b2"], lambda job: job[0]) == ["a1", "b1", "c1", "a2", "b2", "a3"]


async def test_a_place_goes_round_the_owners_and_past_those_who_have_left(nursery):
    turns, order, scopes = Turns(1), [], {}

    async def work(job):
        with trio.CancelScope() as scopes[job]:
            await turns.take(job[0])
            order.append(job)
            turns.release()

    await turns.take("a")
    for job in ("a1", "a2", "a3", "b1", "c1"):
        nursery.start_soon(work, job)
        await wait_all_tasks_blocked()
    scopes["b1"].cancel()
    turns.release()
    await wait_all_tasks_blocked()
    assert (order, turns.free) == (["a1", "c1", "a2", "a3"], 1)


async def test_a_write_passes_another_owners_backlog(host):
    async with host.open():
        noisy, quiet = [await host.runtime.create_session(owner=owner) for owner in ("noisy", "quiet")]
        store = host.runtime._core.store
        backlog = [store.submit(Update(noisy.id, events.Updated(title=str(n)))) for n in range(8 * MAX_BATCH)]
        await store.write(Update(quiet.id, events.Updated(title="mine")))
        assert store.current(noisy.id).seq <= 3 * MAX_BATCH
        assert [(await reply.wait()).seq for reply in backlog] == list(range(2, len(backlog) + 2))


@pytest.mark.parametrize("is_start", [False, True])
def test_a_send_passes_another_owners_backlog(is_start):
    """A child that is yet to start has no session."""
    ids = [*(f"ses_noisy-{number}" for number in range(5000)), "ses_quiet-0"]
    sends = [(id, SOON if is_start else f"2027-01-01T00:00:00.{number:06}Z") for number, id in enumerate(ids)]
    with closing(sqlite3.connect(":memory:")) as sql:
        sql.executescript("CREATE TABLE send (session_id, due_at); CREATE TABLE session (id PRIMARY KEY, owned_by);")
        sql.execute("CREATE INDEX send_by_time ON send (due_at)")
        sql.executemany("INSERT INTO send VALUES (?, ?)", sends)
        sql.executemany("INSERT INTO session VALUES (?, ?)", [] if is_start else [(id, id[4:9]) for id in ids])
        page = delivery.due(sql, "2027-01-02", None)
    assert page[:3] == ["ses_noisy-0", "ses_quiet-0", "ses_noisy-1"] and len(page) <= delivery.PAGE
