"""Live text and progress reach subscribers on other nodes."""

import pytest
import trio

import tercet
from support.agents import Hold, call
from support.waiting import eventually
from tercet.actors.session.relayed import RelayedOutput
from tercet.runtime.runtime import backend_of
from tercet.supervision.cluster import relay


async def text_of(stream, length, start=0):
    """Each delta must follow on from the last."""
    text = ""
    while len(text) < length:
        if isinstance(item := await anext(stream), tercet.Delta):
            assert item.offset == start + len(text)
            text += item.text
        else:
            assert item.type != "session.step.ended"
    return text


def relay_of(node):
    return backend_of(node.runtime).core.services.hub.relay


@pytest.fixture
async def streaming(a, b):
    """A step on `a` that has written "so far"."""
    a.stage.script = [hold := Hold(" and the rest", text="so far")]
    await eventually(lambda: relay_of(a) and relay_of(b))
    await a.session.prompt("go")
    await hold.reached.wait()
    return hold


async def test_a_subscriber_gets_the_text_so_far_and_then_all_the_rest_before_the_end(a, b, streaming):
    async with b.session.subscribe() as stream:
        assert await text_of(stream, 6) == "so far"
        a.stage.requests[0].live.text(long := "😀\0" * 9000 + "x" * 9000)
        assert await text_of(stream, len(long), 6) == long
        async with b.session.subscribe() as later:
            assert await text_of(later, 6 + len(long)) == "so far" + long
        a.stage.requests[0].live.text("!")
        assert await text_of(stream, 1, 6 + len(long)) == "!"


async def test_the_last_text_is_not_lost_when_the_step_s_end_overtakes_it(a, b, streaming, monkeypatch):
    async with b.session.subscribe() as stream:
        await text_of(stream, 6)
        monkeypatch.setattr(relay, "_output", lambda *_: ())
        streaming.release()
        assert await text_of(stream, 13, 6) == " and the rest"
        assert (await anext(stream)).type == "session.step.ended"


async def test_after_a_gap_the_text_so_far_is_sent_again(a, b, streaming):
    async with b.session.subscribe() as stream:
        await text_of(stream, 6)
        live = a.stage.requests[0].live
        live.text(" lost")
        relay_of(a).watched["ses_1"].cursor.advance(live)
        live.text(" found")
        assert await text_of(stream, 11, 6) == " lost found"


async def test_progress_comes_between_a_call_s_start_and_its_end(a, b, streaming):
    streaming.then, hold = call("effect", label="x"), a.stage.hold("x")
    async with b.session.subscribe(progress=True) as stream:
        await text_of(stream, 6)
        streaming.release()
        await hold.reached.wait()
        a.stage.contexts[0].progress(text := "=" * 30_000)
        types, seen = [], ""
        while seen != text:
            item = await anext(stream)
            seen += item.text if isinstance(item, tercet.Progress) else ""
            types += [] if seen else [item.type]
        assert types[-1] == "session.tool.started"
        hold.release()
        assert (await anext(stream)).type == "session.tool.succeeded"


async def test_only_a_session_that_is_watched_from_elsewhere_is_relayed(a, b, streaming, monkeypatch):
    monkeypatch.setattr(relay, "UNANSWERED_SECONDS", 0)
    async with a.session.subscribe() as stream:
        await text_of(stream, 6)
        await trio.sleep(0.1)
        assert not relay_of(a).watched
    async with b.session.subscribe() as stream:
        await text_of(stream, 6)
    await a.session.prompt("more")
    a.stage.requests[0].live.text("unwatched")
    assert not relay_of(a).watched


def test_output_from_before_a_subscriber_s_start_is_left_out():
    output = RelayedOutput(after=9)
    output.add_text(5, 5, tercet.Delta("ses_1", "msg_1", "text", 0, "old"))
    output.add_progress(7, tercet.Progress("ses_1", "call_1", "old"))
    output.add_progress(9, new := tercet.Progress("ses_1", "call_2", "new"))
    assert (output.live.chunks["text"], output.progress_before(10)) == ([], [new])
