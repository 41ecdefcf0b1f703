import pytest
import trio

import tercet
from support.stores import Place


async def test_compare_and_set_takes_only_the_current_version(either):
    async with either.open() as runtime:
        state = runtime.state
        assert (await state.set("app", "k", "a", if_version=0)).version == 1
        for version in (0, 2):
            with pytest.raises(tercet.Conflict, match="at version 1"):
                await state.set("app", "k", "b", if_version=version)
            with pytest.raises(tercet.Conflict):
                await state.delete("app", "k", if_version=version)
        assert (await state.set("app", "k", "c", if_version=1)).version == 2
        assert state.get("app", "k") == "c"


async def test_a_version_never_comes_round_again_after_a_delete(place):
    async with place.open() as runtime:
        first = await runtime.state.set("app", "k", "a")
        await runtime.state.delete("app", "k")
        assert await runtime.state.entry("app", "k") == tercet.StateEntry(version=0)
        await runtime.state.set("app", "k", "b", if_version=0)
        with pytest.raises(tercet.Conflict):
            await runtime.state.set("app", "k", "c", if_version=first.version)


async def test_one_of_many_racing_writers_wins(place):
    winners = []

    async def claim(number):
        try:
            await runtime.state.set("app", "k", number, if_version=0)
        except tercet.Conflict:
            return
        winners.append(number)

    async with place.open() as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(claim, number)
        assert winners == [runtime.state.get("app", "k")]


async def test_concurrent_updates_lose_nothing(either, tmp_path):
    async def count(runtime):
        async with trio.open_nursery() as nursery:
            for _ in range(15):
                nursery.start_soon(runtime.state.update, "app", "count", lambda old: (old or 0) + 1)

    async with either.open() as one, Place(tmp_path / "node", either.url).open() as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(count, one)
            nursery.start_soon(count, other if either.url else one)
        assert await one.state.entry("app", "count") == tercet.StateEntry(value=30, version=30)


async def test_values_come_back_as_they_went_in_after_a_restart(either):
    values = [None, False, 0, "", "\0é😀", 2**64 - 1, 0.1, {"a": [None, {}]}]
    async with either.open() as runtime:
        for number, value in enumerate(values):
            await runtime.state.set("app", str(number), value)
    async with either.open() as runtime:
        assert [repr(runtime.state.get("app", str(number))) for number in range(len(values))] == list(map(repr, values))
        assert (await runtime.state.entry("app", "0")).version == 1


async def test_what_cannot_be_stored_is_refused_and_changes_nothing(place):
    bad = [("app", "k", value) for value in (float("nan"), 2**64, "\ud800", {1: 2}, b"bytes", "x" * 2**20)]
    bad += [("app", "", 1), ("a\0b", "k", 1), ("app", "k" * 1025, 1), ("tercet.models", "recent", 1)]
    async with place.open() as runtime:
        for namespace, key, value in bad:
            with pytest.raises((tercet.InvalidParams, tercet.LimitExceeded)):
                await runtime.state.set(namespace, key, value)
    assert place.query("SELECT * FROM keyed_state") == []
