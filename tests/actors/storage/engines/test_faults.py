"""A full disk, and another program's write lock."""

import contextlib
import subprocess
import sys

import pytest
import trio

import tercet
from support.stores import ask, problems

OUT_OF_ROOM = """
import resource, sys, trio, tercet

async def main():
    async with tercet.open_runtime(sys.argv[1]) as runtime:
        session = await runtime.create_session("ses_a")
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, hard))
        try:
            for count in range(1000):
                await session.prompt("x" * 100_000, resume=False)
        except tercet.Unavailable as error:
            print(error)
        assert len(await session.inputs()) == count > 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        await session.prompt("again", resume=False)
        print(count + 1)

trio.run(main)
"""


@contextlib.asynccontextmanager
async def full_disk(place, runtime):
    """Lets the file grow no further, and fills the room that is left in its pages."""
    database = runtime._core.services.store.database
    filler = await runtime.create_session("ses_filler")
    await database.transaction(lambda sql: sql.execute("PRAGMA max_page_count = 1").fetchall())
    with pytest.raises(tercet.Unavailable, match="free some disk space"):
        for _ in range(1000):
            await filler.prompt("x" * 500, resume=False)
    yield "free some disk space"
    await database.transaction(lambda sql: sql.execute("PRAGMA max_page_count = 1000000").fetchall())


@contextlib.asynccontextmanager
async def write_lock(place, runtime):
    with place.connect() as other:
        other.execute("BEGIN IMMEDIATE")
        yield "another program holds its write lock"


@pytest.fixture(params=[full_disk, write_lock])
def fault(request, monkeypatch):
    monkeypatch.setattr("tercet.actors.storage.engines.sqlite.BUSY_TIMEOUT_SECONDS", 0.02)
    return request.param


async def test_new_work_is_refused_while_reads_go_on_and_it_clears_by_itself(place, fault):
    async with place.open() as runtime:
        await ask(runtime, "ses_a")
        await runtime.state.set("app", "k", "old")
        session = runtime.session("ses_a")
        before = await session.get()
        async with fault(place, runtime) as remedy:
            with pytest.raises(tercet.Unavailable, match=remedy):
                await session.prompt("x" * 50_000, id="msg_1")
            with pytest.raises(tercet.Unavailable, match=remedy):
                await runtime.state.set("app", "k", "x" * 50_000)
            assert (await session.get(), runtime.state.get("app", "k")) == (before, "old")
        assert not (await session.prompt("x" * 50_000, id="msg_1")).duplicate
        assert (await session.wait("msg_1")).text == "done"
        assert await problems(runtime) == [] and runtime.statistics().children[0].restarts == 0


async def test_a_finished_tools_result_is_kept_until_it_can_be_stored(place, fault, monkeypatch):
    place.shop.receipt = "charged " * 5000
    async with place.open() as runtime:
        session = await runtime.create_session("ses_a")
        await session.prompt("charge", id="msg_1")
        await place.shop.entered.wait()
        async with fault(place, runtime):
            database, tries = runtime._core.services.store.database, []
            transaction = database.transaction
            monkeypatch.setattr(database, "transaction", lambda work: tries.append(work) or transaction(work))
            place.shop.gate.set()
            while len(tries) < 2:
                await trio.sleep(0.005)
            assert (await session.messages()).messages[1].parts[0].status == "running"
        assert (await session.wait("msg_1")).text == "done"
        assert (await session.messages()).messages[1].parts[0].output == place.shop.receipt
    assert place.shop.effects == ["charge"]


async def test_a_short_write_lock_only_delays(place):
    async with place.open() as runtime, trio.open_nursery() as nursery:
        session = await runtime.create_session("ses_a")
        async with write_lock(place, runtime):
            nursery.start_soon(session.prompt, "hello")
            await trio.sleep(0.05)
            assert (await session.get()).seq == 1
    assert place.query("SELECT count(*) FROM session_input") == [(1,)]


async def test_a_store_on_a_full_disk_can_delete_a_session_to_make_room(place):
    async with place.open() as runtime, full_disk(place, runtime):
        await runtime.session("ses_filler").delete()
        assert (await ask(runtime, "ses_a")).text == "done"


async def test_a_limit_of_the_operating_system_loses_no_acknowledged_prompt(place):
    done = subprocess.run([sys.executable, "-c", OUT_OF_ROOM, place.data], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusal, acknowledged = done.stdout.splitlines()
    assert "tercet.sqlite3" in refusal and "space" in refusal
    async with place.open() as runtime:
        assert len(await runtime.session("ses_a").inputs()) == int(acknowledged)
        assert await problems(runtime) == []


@pytest.mark.parametrize("name", ["tercet.sqlite3", "tercet.sqlite3-wal", "."])
async def test_nothing_is_acknowledged_while_the_stores_files_are_gone(place, tmp_path, name):
    async with place.open() as runtime:
        session = await runtime.create_session("ses_a")
        (place.data / name).rename(tmp_path / "elsewhere")
        with pytest.raises(tercet.Unavailable, match="moved, deleted or replaced"):
            await session.prompt("lost")
        (tmp_path / "elsewhere").rename(place.data / name)
        assert not (await session.prompt("kept", resume=False)).duplicate
        assert [each.text for each in await session.inputs()] == ["kept"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
async def test_reading_the_stores_files_in_its_process_does_not_let_another_program_delete_the_log(place):
    look = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); list(c.execute('SELECT * FROM event')); c.close()"
    async with place.open() as runtime:
        session = await runtime.create_session("ses_a")
        for file in place.data.glob("tercet.sqlite3*"):
            file.read_bytes()
        await trio.run_process([sys.executable, "-c", look, place.data / "tercet.sqlite3"])
        await session.prompt("kept", resume=False)
    assert not (place.data / "tercet.sqlite3-wal").exists()


async def test_a_log_that_has_been_replaced_is_noticed(place, monkeypatch):
    monkeypatch.setattr("tercet.actors.storage.engines.sqlite_files.COMPARE_SECONDS", 0)
    async with place.open() as runtime:
        (place.data / "other").touch()
        (place.data / "other").replace(place.data / "tercet.sqlite3-wal")
        with pytest.raises(tercet.Unavailable, match="moved, deleted or replaced"):
            await runtime.create_session()


async def test_a_commit_during_which_the_log_goes_is_not_acknowledged(place):
    async with place.open() as runtime:
        with pytest.raises(tercet.Unavailable, match="moved, deleted or replaced"):
            await runtime._core.store.database.transaction(lambda _: (place.data / "tercet.sqlite3-wal").unlink())
