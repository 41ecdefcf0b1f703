"""Prompts for later, and schedules."""

from datetime import UTC, datetime, timedelta

import pytest

import tercet
from support.agents import Hold, ask, data_of, until


async def test_a_prompt_for_later_is_left_alone_until_it_is_due(session, stage, clock):
    at = clock.now(UTC) + timedelta(hours=1)
    later, dropped = await session.prompt("later", at=at), await session.prompt("dropped", at=at)
    stage.script = ["one", hold := Hold()]
    await ask(session, "now")
    await session.prompt("stopped")
    await hold.reached.wait()
    await session.interrupt()
    await session.cancel_input(dropped.id)
    [pending] = await session.inputs()
    assert (pending.text, pending.held, datetime.fromisoformat(pending.at)) == ("later", False, at)
    clock.jump(3601)
    assert (await session.wait(later.id)).status == "completed"
    marks = [(each.text, each.scheduled) for each in await session.messages() if each.role == "user"]
    assert marks == [("now", False), ("stopped", False), ("later", True)]


async def test_a_time_that_has_passed_is_due_at_once(session):
    assert (await ask(session, at=datetime(2001, 1, 1, tzinfo=UTC))).text == "done"


async def test_missed_firings_become_one_and_one_is_skipped_while_the_last_is_pending(session, stage, clock):
    clock.set("2027-03-26T12:00:00Z")
    made = await session.schedule("report", id="daily", cron="30 9 * * MON-SUN", timezone="Europe/Paris")
    assert (made.next_at, await session.schedules()) == ("2027-03-27T08:30:00.000000Z", (made,))
    stage.script = [hold := Hold()]
    # Summer time has begun by then.
    for day in (1, 2, 3):
        clock.set(f"2027-04-0{day}T12:00:00Z")
        await until(session, "schedule.fired", next_at=f"2027-04-0{day + 1}T07:30:00.000000Z")
        await hold.reached.wait()
    await session.unschedule("daily")
    hold.release()
    await session.wait()
    assert [data.get("skipped", False) for data in await data_of(session, "schedule.fired")] == [False, False, True]
    assert (stage.prompts[-1], await session.schedules()) == (["report", "report"], ())
    with pytest.raises(tercet.NotFound, match="no schedule"):
        await session.unschedule("daily")


async def test_a_bad_time_names_its_cause_and_stores_nothing(session):
    for options, cause in [
        ({"cron": "61 * * * *"}, "cron '61"),
        ({"cron": "* * * *"}, "4 fields"),
        ({"cron": "0 0 31 2 *"}, "cron"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ({"cron": "@daily", "timezone": "../etc"}, "timezone"),
    ]:
        with pytest.raises(tercet.InvalidParams, match=cause):
            await session.schedule("report", id="a", **options)
    with pytest.raises(tercet.InvalidParams, match="zone or offset"):
        await session.prompt("later", at=datetime.fromisoformat("2030-01-01T08:00"))
    with pytest.raises(tercet.InvalidParams, match="resume=false"):
        await session.prompt("later", at=datetime.now(UTC), resume=False)
    assert (await session.get()).seq == 1
