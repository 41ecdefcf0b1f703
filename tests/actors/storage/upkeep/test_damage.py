"""A damaged row fails its own session and no other. The session can be rebuilt from its log, or deleted."""

import shutil

import pytest
import trio

import tercet
from support.stores import ask, pages, problems, upkeep

HEADS = ["'{'", "'[]'", "'{}'", """'{"id":"ses_good"}'""", 'replace(state, \'"seq":\', \'"seq":"x","y":\')']


async def damage(place, statement):
    async with place.open() as runtime:
        await ask(runtime, "ses_good"), await ask(runtime, "ses_bad", id="msg_bad")
    place.query(statement)
    shutil.rmtree(place.data / "hot")


async def check_that_only_it_fails(runtime):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, runtime, "ses_good")
        with pytest.raises(tercet.Unavailable, match="tercet rebuild ses_bad"):
            await runtime.session("ses_bad").prompt("hello")
    listed = {each.id: each.error and each.error.type for each in await runtime.list_sessions()}
    assert listed == {"ses_good": None, "ses_bad": "damaged"}
    [page] = await pages(upkeep(runtime).prune, "2999-01-01T00:00:00Z", dry_run=True)
    assert page.deleted == ("ses_good",)


@pytest.mark.parametrize("value", [*HEADS, "CAST(x'7bff' AS TEXT)"])
async def test_a_damaged_head_fails_only_its_session_and_can_be_deleted(place, value):
    await damage(place, f"UPDATE session SET state = {value} WHERE id = 'ses_bad'")
    async with place.open() as runtime:
        await check_that_only_it_fails(runtime)
        await runtime.session("ses_bad").delete()
        assert ((await ask(runtime, "ses_bad")).text, await problems(runtime)) == ("done", [])


async def test_a_damaged_head_is_rebuilt_from_the_log(either):
    await damage(either, "UPDATE session SET state = '{' WHERE id = 'ses_bad'")
    async with either.open() as runtime:
        await check_that_only_it_fails(runtime)
        assert (await upkeep(runtime).rebuild("ses_bad")).status == "idle"
        assert (await runtime.session("ses_bad").prompt("hello", id="msg_bad")).duplicate
        assert ((await ask(runtime, "ses_bad")).text, await problems(runtime)) == ("done", [])


async def test_a_damaged_message_fails_its_session_by_name_until_it_is_rebuilt(place):
    await damage(place, "UPDATE message SET data = 'x' WHERE session_id = 'ses_bad' AND id IS NOT NULL")
    async with place.open() as runtime:
        assert (await ask(runtime, "ses_bad")).error.type == "damaged"
        await upkeep(runtime).rebuild("ses_bad")
        assert ((await runtime.session("ses_bad").resume()).text, await problems(runtime)) == ("done", [])


async def test_work_that_was_cut_off_goes_on_once_its_session_is_rebuilt(place):
    place.load_sample().query("UPDATE session SET state = '' WHERE id = 'ses_tool'")
    async with place.open() as runtime:
        assert (await runtime.session("ses_step").wait()).text == "done"
        await upkeep(runtime).rebuild("ses_tool")
        assert ((await runtime.session("ses_tool").wait()).text, place.shop.effects) == ("done", [])


async def test_a_changed_letter_in_an_event_is_found_and_never_passed_on(either):
    await damage(either, "UPDATE event SET data = replace(data, 'hello', 'jello') WHERE session_id = 'ses_bad'")
    async with either.open() as runtime:
        assert await problems(runtime) == ["ses_bad: event 2 does not match its checksum"]
        for reader in (runtime.session("ses_bad").events, lambda: upkeep(runtime).rebuild("ses_bad")):
            with pytest.raises(tercet.Unavailable, match="event 2"):
                await reader()
        assert (await ask(runtime, "ses_bad")).error.type == "damaged"


@pytest.mark.parametrize("remedy", ["rebuild", "delete"])
async def test_a_session_that_has_lost_its_row_is_rebuilt_or_deleted(either, remedy):
    await damage(either, "DELETE FROM session WHERE id = 'ses_bad'")
    async with either.open() as runtime:
        with pytest.raises(tercet.Unavailable, match="tercet rebuild ses_bad"):
            await runtime.create_session("ses_bad")
        await (upkeep(runtime).rebuild("ses_bad") if remedy == "rebuild" else runtime.session("ses_bad").delete())
        assert ((await ask(runtime, "ses_bad")).text, await problems(runtime)) == ("done", [])
