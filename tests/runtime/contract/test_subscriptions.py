"""Following a session's events and live text."""

import pytest

import tercet
from support.agents import Hold, ask, call, log


async def read_through(stream, seq):
    items = []
    async for item in stream:
        items.append(item)
        if isinstance(item, tercet.Event) and item.seq == seq:
            return items
    raise AssertionError("the subscription ended")


async def next_delta(stream):
    while not isinstance(item := await anext(stream), tercet.Delta):
        pass
    return item


def only_events(items):
    return [item for item in items if isinstance(item, tercet.Event)]


async def test_a_subscription_replays_from_its_cursor_and_then_follows(session):
    await ask(session)
    async with session.subscribe(after=3) as behind, session.subscribe(after=9) as ahead:
        await ask(session)
        events = await log(session)
        assert only_events(await read_through(behind, len(events))) == events[3:]
        assert only_events(await read_through(ahead, len(events))) == events[9:]


async def test_deltas_count_code_points_by_kind_and_come_before_their_steps_end(session, stage):
    stage.script = [hold := Hold("!", text="😀é")]
    async with session.subscribe() as stream:
        await session.prompt("go")
        deltas = [await next_delta(stream)]
        stage.requests[0].live.reasoning("hm")
        deltas.append(await next_delta(stream))
        hold.release()
        deltas.append(await anext(stream))
        ended = await anext(stream)
    assert deltas == [
        tercet.Delta("ses_1", ended.data["message_id"], *fields)
        for fields in [("text", 0, "😀é"), ("reasoning", 0, "hm"), ("text", 2, "!")]
    ]


async def test_a_late_joiner_first_gets_the_text_so_far_as_one_delta(session, stage):
    stage.script = [hold := Hold(text="Once ")]
    await session.prompt("go")
    await hold.reached.wait()
    live = stage.requests[0].live
    live.text("upon ")
    async with session.subscribe() as from_start, session.subscribe(after=(await session.get()).seq) as from_now:
        firsts = [await next_delta(from_start), await next_delta(from_now)]
        live.text("a time")
        second = await next_delta(from_now)
    assert [(delta.offset, delta.text) for delta in (*firsts, second)] == [*2 * [(0, "Once upon ")], (10, "a time")]


async def test_deltas_are_never_stored(session):
    await ask(session)
    events = await log(session)
    async with session.subscribe() as stream:
        assert await read_through(stream, len(events)) == events


async def test_a_reader_that_stalls_delays_nothing_and_misses_no_event(session, stage):
    stage.script = 3 * [["Working", *(call("emit", text="x", times=10_000) for _ in range(50))]]
    async with session.subscribe() as stream:
        await anext(stream)
        assert (await ask(session)).status == "completed"
        events = await log(session)
        assert only_events(await read_through(stream, len(events))) == events[1:]
    assert len(events) > 450


async def test_deleting_a_session_ends_its_subscriptions(session):
    async with session.subscribe() as stream:
        await anext(stream)
        await session.delete()
        with pytest.raises(tercet.NotFound):
            await anext(stream)
