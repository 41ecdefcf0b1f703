"""Whatever happens to LMDB changes no result."""

import os
import shutil

import lmdb
import pytest
import trio

from support.stores import ask
from tercet.actors.storage.cache import hot
from tercet.actors.storage.cache.hot import HotPlane, Untrusted


def in_place(change):
    def damage(folder, stale):
        file = folder / "data.mdb"
        before, content = file.stat(), change(file.read_bytes())
        with file.open("r+b") as opened:
            opened.write(content)
            opened.truncate()
        # The file system's clock is coarser than this test is quick.
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + 1))

    return damage


def make_stale(folder, stale):
    in_place(lambda _: stale)(folder, stale)


def replace_by_a_file(folder, stale):
    shutil.rmtree(folder)
    folder.write_text("in the way")


DAMAGE = {
    "missing": lambda folder, stale: shutil.rmtree(folder),
    "stale": make_stale,
    "truncated": in_place(lambda old: old[:8192]),
    "emptied": in_place(lambda old: b""),
    "zeroed": in_place(lambda old: old[:8192] + bytes(len(old) - 8192)),
    "bit flipped": in_place(lambda old: old.replace(b'"new"', b'"oew"').replace(b'"idle"', b'"hdle"')),
    "a file in its place": replace_by_a_file,
}


def plane_of(runtime):
    return runtime._core.services.store._copies.hot


@pytest.mark.parametrize("when", ["closed", "open"])
@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_changes_no_result_and_is_repaired(place, damage, when):
    async def fill(runtime):
        await runtime.state.set("app", "k", "old")
        stale = (place.data / "hot" / "data.mdb").read_bytes()
        await runtime.state.set("app", "k", "new")
        await ask(runtime, "ses_a")
        return stale, await runtime.session("ses_a").get()

    if when == "closed":
        async with place.open() as runtime:
            stale, session = await fill(runtime)
        DAMAGE[damage](place.data / "hot", stale)
    async with place.open() as runtime:
        if when == "open":
            stale, session = await fill(runtime)
            DAMAGE[damage](place.data / "hot", stale)
        assert (runtime.state.get("app", "k"), await runtime.session("ses_a").get()) == ("new", session)
        assert (await runtime.state.set("app", "k", "newer", if_version=2)).version == 3
        assert runtime.state.get("app", "k") == "newer"
    async with place.open() as runtime:
        assert plane_of(runtime).get("app\0k") == b'[3,"newer"]'


async def test_a_map_that_was_closed_cleanly_is_used_again_and_answers_without_sql(place):
    async with place.open() as runtime:
        await runtime.state.set("app", "k", 1)
        await ask(runtime, "ses_a")
    async with place.open() as runtime:
        place.query("DELETE FROM keyed_state")
        assert runtime.state.get("app", "k") == 1


async def test_a_map_is_not_trusted_after_a_crash(place, elsewhere):
    async with place.open() as runtime:
        await runtime.state.set("app", "k", "old")
    clean = (place.data / "hot" / "data.mdb").read_bytes()
    async with place.open() as runtime:
        await runtime.state.set("app", "k", "new")
        await trio.run_process(["cp", "-r", place.data, elsewhere.data])
    (elsewhere.data / "hot" / "data.mdb").write_bytes(clean)
    async with elsewhere.open() as runtime:
        assert runtime.state.get("app", "k") == "new"


def test_a_flipped_bit_that_leaves_the_files_time_alone_is_caught_by_the_checksum(tmp_path):
    plane, file = HotPlane(tmp_path / "hot"), tmp_path / "hot" / "data.mdb"
    plane.trusted = plane.start_empty() and plane.write([("k", "value")])
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().rindex(b"value"))
        opened.write(b"w")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Untrusted):
        plane.get("k")


async def test_a_full_map_grows(place, monkeypatch):
    monkeypatch.setattr(hot, "FIRST_MAP_BYTES", 2**16)
    async with place.open() as runtime:
        for number in range(4):
            await runtime.state.set("app", str(number), "x" * 200_000)
        assert all(len(plane_of(runtime).get(f"app\0{number}")) > 200_000 for number in range(4))
    async with place.open() as runtime:
        await runtime.state.set("app", "more", "x" * 500_000)
        assert plane_of(runtime).trusted and runtime.state.get("app", "3") == "x" * 200_000


@pytest.mark.parametrize(
    ("target", "error"),
    [("lmdb.open", lmdb.ReadonlyError("Permission denied")), (f"{hot.__name__}.HotPlane._put", lmdb.DiskError("full"))],
    ids=["cannot be opened", "cannot be written"],
)
async def test_a_map_that_fails_fails_no_write_and_is_rebuilt_once_it_can_be(place, monkeypatch, target, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("tercet.actors.storage.cache.copies.REBUILD_PAUSE_SECONDS", 0.01)
    with monkeypatch.context() as broken:
        broken.setattr(target, fail)
        async with place.open() as runtime:
            await runtime.state.set("app", "k", 1)
            assert (runtime.state.get("app", "k"), (await ask(runtime, "ses_a")).text) == (1, "done")
            broken.undo()
            with trio.fail_after(30):
                while not plane_of(runtime).trusted:
                    await trio.sleep(0.005)
            assert plane_of(runtime).get("app\0k") == b"[1,1]"


async def test_keys_too_long_for_lmdb_stay_apart(place):
    keys = ["k" * length for length in (506, 507, 508, 1023)] + ["k" * 1023 + "a", "k" * 1023 + "b", "é" * 512]
    async with place.open() as runtime:
        for number, key in enumerate(keys):
            await runtime.state.set("app", key, number)
        assert [runtime.state.get("app", key) for key in keys] == list(range(len(keys)))
        assert plane_of(runtime).trusted
