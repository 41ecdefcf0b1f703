"""Timers follow the database's clock, whatever a node's own says."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

from tercet.schema import events


def skew(monkeypatch, hours):
    class Skewed(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(hours=hours)

    monkeypatch.setattr(events, "datetime", Skewed)


@pytest.mark.parametrize("hours", [24, -24])
@pytest.mark.parametrize("from_the_start", [True, False])
async def test_a_node_whose_clock_is_wrong_fires_no_timer_early_or_late(start, monkeypatch, hours, from_the_start):
    skew(monkeypatch, hours if from_the_start else 0)
    node = await start()
    session = await node.runtime.create_session("ses_1")
    await session.prompt("in an hour", at=datetime.now(UTC) + timedelta(hours=1))
    soon = await session.prompt("soon", at=(due := datetime.now(UTC) + timedelta(seconds=0.3)))
    skew(monkeypatch, hours)
    with trio.fail_after(30):
        await session.wait(soon.id)
    assert due <= datetime.fromisoformat((await session.get()).updated_at) <= datetime.now(UTC) + timedelta(seconds=1)
    assert node.stage.prompts == [["soon"]]
    assert [each.text for each in await session.inputs()] == ["in an hour"]
