import threading

import pytest
import trio
from attrs import frozen

import tercet
from support.stores import ask, problems
from tercet.actors.session.machine import commands
from tercet.actors.storage.actor import MAX_BATCH
from tercet.actors.storage.batch import Operation, SetState
from tercet.schema import events


@frozen
class Run(Operation):
    """Runs a function inside the storage actor's transaction."""

    work: object

    def run(self, batch):
        return self.work(batch.sql)


def store_of(runtime):
    return runtime._core.services.store


def prompt(session_id, id):
    return commands.Admit(session_id, events.PromptAdmitted(id, "hello", "steer", held=True), True, 1000)


async def together(runtime, *requests):
    """Submits with no checkpoint in between, and returns each answer or error."""
    answers = []
    for reply in [store_of(runtime).submit(request) for request in requests]:
        try:
            answers.append(await reply.wait())
        except Exception as error:
            answers.append(error)
    return answers


async def test_requests_that_are_ready_share_one_transaction_up_to_the_cap(place):
    async with place.open() as runtime:
        await runtime.create_session("ses_a")
        statements = []
        await store_of(runtime).write(Run(lambda sql: sql.set_trace_callback(statements.append)))
        statements.clear()
        receipts = await together(runtime, *[prompt("ses_a", f"msg_{n}") for n in range(MAX_BATCH + 1)])
        assert statements.count("COMMIT") == 2
    assert [receipt.admitted_seq for receipt in receipts] == list(range(2, MAX_BATCH + 3))


async def test_the_writer_syncs_its_log_at_every_commit(place):
    def settings(sql):
        return [sql.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]

    for _ in ("new", "reopened"):
        async with place.open() as runtime:
            assert await store_of(runtime).write(Run(settings)) == ["wal", 2]


async def test_a_refusal_fails_no_neighbour(either):
    async with either.open() as runtime:
        await runtime.create_session("ses_a")
        await runtime.create_session("ses_b")
        requests = prompt("ses_a", "msg_1"), prompt("ses_none", "msg_2"), prompt("ses_b", "msg_1")
        answers = await together(runtime, *requests, SetState("app", "k", "1", 7), prompt("ses_b", "msg_3"))
        assert [type(answer).__name__ for answer in answers] == [
            "Receipt",
            "NotFound",
            "Conflict",
            "Conflict",
            "Receipt",
        ]
        assert await problems(runtime) == []
    assert either.query("SELECT id FROM session_input ORDER BY id") == [("msg_1",), ("msg_3",)]


async def test_a_request_that_breaks_after_writing_is_undone_and_fails_alone(either):
    def insert_twice(sql):
        for _ in range(2):
            sql.execute("INSERT INTO meta (name, value) VALUES ('stray', '')", ())

    async with either.open() as runtime:
        await runtime.create_session("ses_a")
        first, bad, last = await together(
            runtime, prompt("ses_a", "msg_1"), Run(insert_twice), prompt("ses_a", "msg_2")
        )
        assert (first.admitted_seq, first.duplicate, last.admitted_seq) == (2, False, 3)
        assert "unique" in str(bad).lower()
        assert runtime.statistics().children[0].restarts == 0
    assert either.query("SELECT name FROM meta WHERE name = 'stray'") == []


async def test_nothing_is_answered_or_readable_before_its_commit(place):
    inside, go_on, answers = threading.Event(), threading.Event(), []

    def pause(sql):
        inside.set()
        go_on.wait(30)

    async def write():
        answers.extend(await together(runtime, prompt("ses_a", "msg_1"), SetState("app", "k", "1", None), Run(pause)))

    async with place.open() as runtime, trio.open_nursery() as nursery:
        session = await runtime.create_session("ses_a")
        nursery.start_soon(write)
        await trio.to_thread.run_sync(inside.wait, 30)
        seen = (list(answers), await session.inputs(), (await session.get()).seq, runtime.state.get("app", "k"))
        go_on.set()
    assert seen == ([], (), 1, None)
    assert len(answers) == 3 and place.query("SELECT id FROM session_input") == [("msg_1",)]


async def test_a_commit_that_fails_acknowledges_nothing_and_leaves_no_trace(place):
    def refuse_one_commit(sql):
        refusals = iter([1])
        sql.set_authorizer(lambda action, word, *_: next(refusals, 0) if word == "COMMIT" else 0)

    async with place.open() as runtime:
        session = await runtime.create_session("ses_a")
        requests = prompt("ses_a", "msg_1"), SetState("app", "k", "1", None), Run(refuse_one_commit)
        assert all(isinstance(answer, tercet.Unavailable) for answer in await together(runtime, *requests))
        assert (await session.inputs(), (await session.get()).seq, runtime.state.get("app", "k")) == ((), 1, None)
        assert (await ask(runtime, "ses_a", id="msg_1")).text == "done"


async def test_a_write_whose_caller_is_cancelled_is_still_committed(place):
    async with place.open() as runtime:
        await runtime.create_session("ses_a")
        with trio.CancelScope() as scope:
            await store_of(runtime).write(Run(lambda sql: None))
            reply = store_of(runtime).submit(prompt("ses_a", "msg_1"))
            scope.cancel()
            await reply.wait()
    assert scope.cancelled_caught and place.query("SELECT id FROM session_input") == [("msg_1",)]


async def test_transactions_do_not_nest(place):
    async with place.open() as runtime:
        store = store_of(runtime)
        with pytest.raises(RuntimeError, match="do not nest"):
            await store.write(Run(lambda sql: store.database.transaction_nowait(lambda sql: None)))
