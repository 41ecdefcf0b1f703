"""The data directory, its lock, and the files that are refused."""

import os
import subprocess
import sys

import pytest
import trio

import tercet
from support.stores import ask
from tercet.actors.storage.leases.lock import StoreInUse, own_directory


async def test_a_second_runtime_is_refused_before_it_writes_anything(place, autojump_clock):
    async with own_directory(place.data, 0):
        with pytest.raises(tercet.Unavailable, match="in use"):
            async with place.open():
                pass
        assert list(place.data.iterdir()) == []


async def test_the_lock_is_on_the_directory_whatever_its_name(place, tmp_path):
    (tmp_path / "link").symlink_to(place.data)
    async with place.open():
        with pytest.raises(StoreInUse):
            async with own_directory(tmp_path / "link", 0):
                pass


async def test_a_successor_waits_for_the_lock(tmp_path, autojump_clock):
    order = []

    async def own(name):
        async with own_directory(tmp_path, 5):
            order.append(name)
            await trio.sleep(3)
            order.append(name)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(own, "one")
        nursery.start_soon(own, "two")
    assert order in (["one", "one", "two", "two"], ["two", "two", "one", "one"])


async def test_a_killed_process_leaves_no_lock_behind(tmp_path):
    script = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as owner:
        owner.stdout.readline()
        with pytest.raises(StoreInUse):
            async with own_directory(tmp_path, 0):
                pass
        owner.kill()
    async with own_directory(tmp_path, 0):
        assert list(tmp_path.iterdir()) == []


async def test_a_file_system_without_locks_is_refused_in_one_line(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(tercet.Unavailable, match=r"No locks available.*local disk"):
        async with own_directory(tmp_path, 0):
            pass


@pytest.mark.parametrize("name", ["file", "file/below"])
async def test_a_path_that_cannot_be_a_directory_is_refused(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tercet.Unavailable, match="choose a writable directory"):
        async with tercet.open_runtime(tmp_path / name):
            pass


async def test_only_the_owner_can_read_the_store(place):
    before = os.umask(0)
    try:
        async with place.open() as runtime:
            await ask(runtime, "ses_a")
            modes = {path.name: path.stat().st_mode & 0o077 for path in [place.data, *place.data.rglob("*")]}
    finally:
        os.umask(before)
    names = ["data", "tercet.sqlite3", "tercet.sqlite3-wal", "tercet.sqlite3-shm", "hot", "data.mdb"]
    assert modes == dict.fromkeys(names, 0)


async def test_a_directory_may_have_any_name(place, tmp_path):
    async with place.shop.open(tmp_path / "é ?mode=ro#%41") as runtime:
        assert (await ask(runtime, "ses_a")).text == "done"
    assert [path.parent.name for path in tmp_path.rglob("tercet.sqlite3")] == ["é ?mode=ro#%41"]


def rewrite(change):
    return lambda place: place.file.write_bytes(change(place.file.read_bytes()))


def make_foreign(place):
    place.file.unlink()
    place.query("CREATE TABLE invoice (id INTEGER)")


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        pytest.param(make_foreign, "use an empty database", id="foreign"),
        pytest.param(lambda place: place.query("INSERT INTO migration VALUES ('2999_x', '')"), "upgrade", id="newer"),
        pytest.param(rewrite(lambda _: b"not a database" * 1000), "restore it from a backup", id="no database"),
        pytest.param(rewrite(lambda _: b"x"), "restore it from a backup", id="one byte"),
        pytest.param(rewrite(lambda _: b""), "restore it from a backup", id="empty"),
        pytest.param(rewrite(lambda old: old[: len(old) // 2]), "restore it from a backup", id="truncated"),
        pytest.param(rewrite(lambda old: old[:-8192] + bytes(8192)), "restore it from a backup", id="zeroed"),
        pytest.param(lambda place: place.query("DROP TABLE message"), "restore it from a backup", id="table dropped"),
    ],
)
async def test_a_bad_file_is_refused_untouched_with_its_remedy(place, spoil, remedy):
    async with place.open() as runtime:
        await ask(runtime, "ses_a")
    spoil(place)
    before = place.file.read_bytes()
    with pytest.raises(tercet.Unavailable, match=rf"tercet\.sqlite3.*{remedy}"):
        async with place.open():
            pass
    assert place.file.read_bytes() == before


async def test_an_empty_file_that_a_first_start_left_is_taken(place):
    place.data.mkdir()
    place.file.touch()
    async with place.open() as runtime:
        assert (await ask(runtime, "ses_a")).text == "done"


async def test_a_directory_in_place_of_the_file_is_refused(place):
    place.file.mkdir(parents=True)
    with pytest.raises(tercet.Unavailable, match=r"tercet\.sqlite3"):
        async with place.open():
            pass


async def test_a_directory_whose_name_is_not_utf_8_holds_a_store(tmp_path):
    for count in (1, 2):
        async with tercet.open_runtime(tmp_path / os.fsdecode(b"caf\xe9")) as runtime:
            assert await runtime.state.update("app", "opened", lambda seen: (seen or 0) + 1) == count
            assert runtime._core.services.store._copies.hot.trusted


async def test_the_stores_file_may_be_a_link(place, tmp_path):
    async with place.open() as runtime:
        await runtime.create_session("ses_a")
    file = place.data / "tercet.sqlite3"
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    async with place.open() as runtime:
        assert (await runtime.session("ses_a").prompt("go", resume=False)).admitted_seq == 2


async def test_an_old_sqlite_is_named_before_any_store_is_made(place, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(tercet.InvalidParams, match=r"needs SQLite 3\.35"):
        async with place.open():
            pass
    assert not place.file.exists()
