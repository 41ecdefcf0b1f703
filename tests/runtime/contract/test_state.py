"""Keyed state."""

from functools import partial, reduce

import pytest
import trio

import tercet

ABSENT = tercet.StateEntry(version=0)


async def test_a_value_is_stored_replaced_and_deleted(sessions):
    state, value = sessions.state, {"list": [1, 2.5, None, True], "text": "a\0😀"}
    assert await state.entry("app", "key") == ABSENT
    first = await state.set("app", "key", value)
    assert await state.entry("app", "key") == first == tercet.StateEntry(value=value, version=first.version)
    assert await state.entry("ap", "pkey") == ABSENT
    assert (await state.set("app", "key", False)).version > first.version > 0
    await state.delete("app", "key")
    await state.delete("app", "key")
    assert await state.entry("app", "key") == ABSENT


async def test_a_wrong_version_is_a_conflict_even_after_the_key_was_deleted_and_set_again(sessions):
    state = sessions.state
    old = await state.set("app", "key", "old", if_version=0)
    await state.delete("app", "key", if_version=old.version)
    new = await state.set("app", "key", "new", if_version=0)
    for version in (0, old.version, new.version + 1):
        with pytest.raises(tercet.Conflict):
            await state.set("app", "key", "lost", if_version=version)
        with pytest.raises(tercet.Conflict):
            await state.delete("app", "key", if_version=version)
    assert await state.entry("app", "key") == new


async def test_concurrent_updates_are_all_kept(sessions):
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(sessions.state.update, "app", "count", lambda count: (count or 0) + 1)
    assert (await sessions.state.entry("app", "count")).value == 10


async def test_what_cannot_be_stored_is_refused(sessions):
    put, deep = sessions.state.set, reduce(lambda inner, _: [inner], range(70), 0)
    for field, mistake in [
        ("namespace", partial(put, "", "key", 1)),
        ("namespace", partial(put, "tercet.models", "key", 1)),
        ("key", partial(put, "app", 7, 1)),
        ("key", partial(put, "app", "k" * 1025, 1)),
        ("if_version", partial(put, "app", "key", 1, if_version=-1)),
        *[("value", partial(put, "app", "key", bad)) for bad in (float("nan"), {1: 2}, {1}, 2**70, deep, "x" * 2**20)],
    ]:
        with pytest.raises((tercet.InvalidParams, tercet.LimitExceeded), match=field):
            await mistake()
    assert await sessions.state.entry("app", "key") == ABSENT


async def test_keys_are_listed_by_prefix_in_pages(sessions):
    keys = ["a%", "a%1", "a%é", "a%\U0010ffffz", "a_", "ab"]
    for key in ("a%gone", *keys):
        await sessions.state.set("notes", key, None, owner="ann")
    await sessions.state.delete("notes", "a%gone")
    first = await sessions.state.list("notes", prefix="a%", limit=2)
    rest = await sessions.state.list("notes", prefix="a%", limit=2, cursor=first.cursor)
    assert ([*first, *rest], rest.cursor) == (keys[:4], None)
    assert list(await sessions.state.list("notes")) == keys and await sessions.state.list("none") == ()
    with pytest.raises(tercet.InvalidParams, match="private"):
        await sessions.state.list("tercet.private")
