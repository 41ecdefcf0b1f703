"""Text that the tick passes on is the same as text that wakes its reader."""

import itertools
import json

import httpx2
import pytest
import trio

import tercet
from support.provider import Gate, Provider, delta, finish
from support.web import Web, by_name, says, text_of
from tercet.actors.session.followers import Subscription
from tercet.gateway.server.http import BodyWriter

pytestmark = pytest.mark.parametrize("way", ["port", "uvicorn"])
PIECES = [f"é{number} " for number in range(40)]


@pytest.fixture
async def loaded(open_site, monkeypatch):
    """A site whose every read waits for the tick, and whose model thinks and then writes `PIECES`."""
    monkeypatch.setattr("tercet.bridge.tick.SECONDS_A_READ", 0.02)
    taken, streamed = [], Subscription.streamed

    def count(self, live):
        streamed(self, live)
        taken.append(not self._news.is_set())

    class Pause(Gate):
        async def _hold(self):
            await trio.sleep(0.005)

    monkeypatch.setattr(Subscription, "streamed", count)
    events = [delta(reasoning="hm") for _ in range(10)] + [delta(content=piece) for piece in PIECES]
    with Provider([*(each for event in events for each in (event, Pause())), finish()]) as provider:
        agent = tercet.Agent(model=tercet.model("openai-chat/x", base_url=provider.url))
        async with open_site([agent], authenticate=by_name) as site:
            yield site
    assert any(taken)


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("protocol", ["chat", "run"])
async def test_to_a_front_end(loaded, protocol, is_slow, monkeypatch):
    turns, offer = itertools.cycle([True, not is_slow]), BodyWriter.offer
    monkeypatch.setattr(BodyWriter, "offer", lambda *given: next(turns) and offer(*given))
    async with httpx2.AsyncClient(base_url=loaded.gateway.url.replace("ws:", "http:"), timeout=30) as http:
        assert text_of(await getattr(Web(loaded, http), protocol)(says("go"))) == "".join(PIECES)


async def test_over_the_websocket(loaded):
    async with loaded.peer() as peer:
        await peer.call("session.create", id="ses_a")
        await peer.call("session.subscribe", session_id="ses_a")
        receipt = await peer.call("session.prompt", session_id="ses_a", text="go")
        await peer.call("session.wait", session_id="ses_a", input_id=receipt["id"])
        while not any(each["params"].get("type") == "session.step.ended" for each in peer.notifications):
            await peer.receive()
        text = ""
        for each in await peer.notified("delta"):
            if each["kind"] == "text":
                assert each["offset"] == len(text)
                text += each["text"]
        assert text == "".join(PIECES)


async def post(site, text, version=b"HTTP/1.1"):
    body, stream = json.dumps({"id": "c", "messages": [says(text)]}).encode(), await site.dial()
    head = site.head("POST /ai-sdk/default", {"Content-Length": len(body)})
    await stream.send_all(head.replace(b"HTTP/1.1", version) + body)
    return stream


async def test_a_peer_that_stops_reading_a_chat_stream_is_dropped(open_site, stage, monkeypatch, caplog):
    monkeypatch.setattr("tercet.gateway.server.http.MIN_BYTES_PER_SECOND", 2**40)
    stage.script = [[tercet.Call("emit", {"text": "\0", "times": 20_000})] * 200]
    async with open_site([stage.agent()], keepalive_seconds=0.2) as site, await post(site, "go") as stream:
        await stream.receive_some(1)
        await site.until_metric("tercet_subscriptions", 0)
        assert b"[DONE]" not in await site.rest(stream)
        caplog.clear()  # uvicorn logs a response that is left unfinished.


async def test_a_proxy_that_speaks_http_1_0_gets_no_chunks(site, way):
    async with await post(site, "hi", b"HTTP/1.0") as stream:
        head, _, body = (await site.rest(stream)).partition(b"\r\n\r\n")
    assert (b"chunked" in head.lower()) != body.startswith(b"data: ")
    assert way != "port" or body.endswith(b"\n\ndata: [DONE]\n\n")
