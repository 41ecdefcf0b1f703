from datetime import datetime, timedelta, timezone

import pytest

import tercet
from support.stores import ask, pages, problems, upkeep
from tercet.actors.storage.upkeep import pruning

FAR_OFF = "2999-01-01T00:00:00Z"


async def prune(runtime, before=FAR_OFF, **options):
    found = await pages(upkeep(runtime).prune, before, **options)
    return [id for page in found for id in page.deleted], sum(page.kept for page in found)


async def test_only_sessions_with_nothing_left_to_do_are_deleted(either, monkeypatch):
    monkeypatch.setattr(pruning, "PAGE_SESSIONS", 2)
    monkeypatch.setattr(pruning, "PAGE_EVENTS", 10)
    expected = (["ses_history", "ses_imported", "ses_retried"], 5)
    async with tercet.open_runtime(either.load_sample().data, database=either.url) as runtime:
        await runtime.session("ses_exhausted").prompt("try later", resume=False)
        assert await prune(runtime, dry_run=True) == expected
        assert len((await runtime.list_sessions()).sessions) == 8
        assert await prune(runtime) == expected
        left = {session.id for session in await runtime.list_sessions()}
        assert left == {"ses_exhausted", "ses_held", "ses_step", "ses_tool", "ses_waiting"}
        assert (await problems(runtime), runtime.state.get("shop", "stock")) == ([], {"pears": 1})


async def test_age_is_that_of_the_last_event_in_any_time_zone(place):
    async with place.open() as runtime:
        for session_id in ("ses_used", "ses_old", "ses_used"):
            await ask(runtime, session_id)
        updated = datetime.fromisoformat((await runtime.session("ses_used").get()).updated_at)
        assert await prune(runtime, updated.astimezone(timezone(timedelta(hours=9))).isoformat()) == (["ses_old"], 0)


async def test_a_session_that_is_prompted_meanwhile_is_kept(place, monkeypatch):
    async with place.open() as runtime:
        for session_id in ("ses_prompted", "ses_deleted"):
            await ask(runtime, session_id)
        store = runtime._core.services.store
        scan = store.scan

        async def scan_then_race(*arguments):
            found = await scan(*arguments)
            monkeypatch.undo()
            await runtime.session("ses_prompted").prompt("keep me", resume=False)
            await runtime.session("ses_deleted").delete()
            return found

        monkeypatch.setattr(store, "scan", scan_then_race)
        assert (await prune(runtime))[0] == []
        monkeypatch.undo()
        assert [each.text for each in await runtime.session("ses_prompted").inputs()] == ["keep me"]


async def test_a_time_that_is_unclear_deletes_nothing(place):
    async with place.open() as runtime:
        await ask(runtime, "ses_a")
        for before in ("2999-01-01", "2999-01-01T00:00:00", "30d", "", None, "9999-12-31T23:59:59-12:00"):
            with pytest.raises(tercet.InvalidParams, match="before must be a time with its zone"):
                await prune(runtime, before)
    assert place.query("SELECT id FROM session") == [("ses_a",)]
