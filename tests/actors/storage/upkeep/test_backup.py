import os
import shutil

import pytest
import trio

import tercet
from support.stores import ask, problems
from tercet.actors.storage.upkeep.backup import backup


async def test_a_copy_made_under_load_has_all_that_was_acknowledged(place, elsewhere, monkeypatch):
    monkeypatch.setattr("tercet.actors.storage.upkeep.backup.PAGES_AT_ONCE", 1)
    acknowledged = []

    async def write():
        while True:
            await ask(runtime, id := f"ses_{len(acknowledged)}", "report")
            acknowledged.append(id)

    elsewhere.data.mkdir()
    async with place.open() as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(write)
        while len(before := set(acknowledged)) < 5:
            await trio.sleep(0.002)
        size = await trio.to_thread.run_sync(backup, place.data, elsewhere.file)
        nursery.cancel_scope.cancel()
    assert list(elsewhere.data.iterdir()) == [elsewhere.file]
    assert (elsewhere.file.stat().st_size, elsewhere.file.stat().st_mode & 0o777) == (size, 0o600)
    async with elsewhere.open() as runtime:
        assert {session.id for session in await runtime.list_sessions(limit=1000)} >= before
        assert await problems(runtime) == []


async def test_a_restore_beside_the_old_hot_plane_shows_the_backup(place, tmp_path):
    async with place.open() as runtime:
        await runtime.state.set("app", "k", "backed up")
    backup(place.data, tmp_path / "copy")
    async with place.open() as runtime:
        await runtime.state.set("app", "k", "later")
        await ask(runtime, "ses_later")
    shutil.copy(tmp_path / "copy", place.file)
    async with place.open() as runtime:
        assert runtime.state.get("app", "k") == "backed up"
        with pytest.raises(tercet.NotFound):
            await runtime.session("ses_later").get()


async def test_a_restore_beside_the_old_write_ahead_log_is_refused_until_that_is_gone(place, elsewhere, tmp_path):
    async with place.open() as runtime:
        await ask(runtime, "ses_early")
        await trio.to_thread.run_sync(backup, place.data, tmp_path / "copy")
        await ask(runtime, "ses_later")
        await trio.run_process(["cp", "-r", place.data, elsewhere.data])
    shutil.copy(tmp_path / "copy", elsewhere.file)
    with pytest.raises(tercet.Unavailable, match=r"tercet\.sqlite3-wal.*move it"):
        async with elsewhere.open():
            pass
    (elsewhere.data / "tercet.sqlite3-wal").unlink()
    async with elsewhere.open() as runtime:
        assert ([session.id for session in await runtime.list_sessions()], await problems(runtime)) == (
            ["ses_early"],
            [],
        )


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("taken", "exists"),
        ("dangling", "exists"),
        ("data", "exists"),
        ("data/tercet.sqlite3", "part of the store"),
        ("link/tercet.sqlite3-wal", "part of the store"),
        ("data/hot/copy", "part of the store"),
        ("nowhere/copy", "cannot write"),
    ],
)
def test_a_bad_target_is_refused_and_nothing_is_written(place, tmp_path, name, refusal):
    (place.load_sample().data / "hot").mkdir()
    (tmp_path / "taken").write_text("mine")
    (tmp_path / "dangling").symlink_to(tmp_path / "gone")
    (tmp_path / "link").symlink_to(place.data)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(tercet.TercetError, match=refusal):
        backup(place.data, tmp_path / name)
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "taken").read_text() == "mine"


@pytest.mark.parametrize("keep", [0, 100, 40_000, -1], ids=["empty", "a header", "truncated", "zeroed"])
def test_a_damaged_store_gives_no_backup(place, tmp_path, keep):
    content = place.load_sample().file.read_bytes()
    place.file.write_bytes(content[:keep] if keep >= 0 else content[:-8192] + bytes(8192))
    with pytest.raises(tercet.Unavailable, match="damaged"):
        backup(place.data, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [place.data]


def test_a_directory_with_no_store_points_to_pg_dump(tmp_path):
    with pytest.raises(tercet.NotFound, match="pg_dump"):
        backup(tmp_path, tmp_path / "copy")


def test_a_file_system_without_hard_links_will_do(place, elsewhere, monkeypatch):
    def link(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    elsewhere.data.mkdir()
    backup(place.load_sample().data, elsewhere.file)
    assert elsewhere.query("SELECT * FROM event") == place.query("SELECT * FROM event")
