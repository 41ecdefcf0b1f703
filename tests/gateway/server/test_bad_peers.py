"""Whatever a peer does, it loses at most its own connection."""

import errno
import json

import pytest
import trio
import trio.testing
from wsproto.frame_protocol import FrameProtocol

import tercet
from tercet.actors.session.followers import Subscription
from tercet.gateway.protocol.stream import BufferedStream
from tercet.gateway.server.subscriptions import CONCURRENT_PAGES

MASK = b"\0\0\0\0"


def request(method, **params):
    text = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    return bytes(FrameProtocol(client=True, extensions=[]).send_data(text))


@pytest.fixture
def most_queued(monkeypatch):
    """The most that any connection has had queued."""
    seen, write = [0], BufferedStream.write

    def measure(self, data):
        write(self, data)
        seen[0] = max(seen[0], self.queued_bytes)

    monkeypatch.setattr(BufferedStream, "write", measure)
    return lambda: seen[0]


async def fill(runtime, prompts):
    session = await runtime.create_session("ses_big")
    for _ in range(prompts):
        await session.prompt("x" * 2**19, resume=False)
    return session


async def test_bad_handshakes_are_refused(site):
    for headers, path, expected in [
        ({"Host": "\xe9"}, "/", 400),
        ({"Host": "xn--"}, "/", 400),
        ({"Host": None}, "/", 400),
        ({"Sec-WebSocket-Key": None}, "/", 400),
        ({"Sec-WebSocket-Version": "12"}, "/", 426),
        ({"Sec-WebSocket-Protocol": "\xe9"}, "/", 400),
        ({"Connection": "close"}, "/", 400),
        ({"Content-Length": "5"}, "/", 400),
        ({"Cookie": "x" * 2**17}, "/", 431),
        ({}, "/elsewhere", 404),
    ]:
        status, stream = await site.handshake(headers, path)
        await site.rest(stream)
        await stream.aclose()
        assert status == expected, headers
    await site.assert_serving()


async def test_bytes_that_are_not_http_are_refused(site):
    async with await site.dial() as stream:
        await stream.send_all(b"\x16\x03\x01\x02\x00" + bytes(range(256)))
        assert (await site.rest(stream)).startswith(b"HTTP/1.1 400")


async def test_bad_frames_close_with_their_code(open_site):
    async with open_site(max_frame_bytes=1024) as site:
        for sent, code in [
            (b"\x81\x02{}", 1002),
            (b"\x83\x80" + MASK, 1002),
            (b"\x81\x81" + MASK + b"\xff", 1007),
            (request("m", text="x" * 1024), 1009),
            (b"\x81\xfe\x04\xb0" + MASK + "é".encode() * 600, 1009),
            (b"\x81\xff" + (2**40).to_bytes(8) + MASK + b"x" * 2**18, 1009),
            (b"\x01\x80" + MASK + (b"\x00\x80" + MASK) * 20_000, 1009),
            (request("m", text="x" * 1024) + b"\x89\x80" + MASK, 1009),
            (b"\x88\x82" + MASK + b"\x03\xe8" + b"\x89\x80" + MASK, 1000),
        ]:
            _, stream = await site.handshake()
            async with stream:
                await stream.send_all(sent)
                received = (await site.rest(stream)).removeprefix(b"\x8a\x00")
            assert (received[0], int.from_bytes(received[2:4])) == (0x88, code), sent[:20]
        await site.assert_serving()


async def test_pings_are_answered_and_do_not_add_up_to_a_big_message(open_site):
    async with open_site(max_frame_bytes=1024) as site, site.peer() as peer:
        for _ in range(600):
            await peer.socket.ping(b"x" * 125)
        await peer.call("server.info")


async def test_a_silent_peer_is_dropped_and_one_that_answers_pings_is_kept(open_site, mock_clock):
    mock_clock.rate = 1
    async with open_site() as site, site.peer() as peer:
        _, stream = await site.handshake()
        async with stream:
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(20)
            assert await stream.receive_some() == b"\x89\x00"
            await trio.testing.wait_all_tasks_blocked(0.01)
            mock_clock.jump(20)
            assert await site.rest(stream) == b""
        await peer.call("server.info")


async def test_a_reader_that_stops_is_queued_little_and_holds_up_nobody(open_site, most_queued, mock_clock):
    mock_clock.rate = 1
    async with open_site(keepalive_seconds=5) as site:
        await fill(site.runtime, 2)
        _, stream = await site.handshake()
        async with stream:
            subscriptions = [request("session.subscribe", session_id="ses_big", subscription=str(n)) for n in range(50)]
            await stream.send_all(b"".join(subscriptions) + request("session.events", session_id="ses_big") * 200)
            await site.assert_serving()
            while await site.metric("tercet_connections"):
                await trio.testing.wait_all_tasks_blocked(0.01)
                mock_clock.jump(5)
        assert 2**20 < most_queued() < 10 * 2**20


async def test_a_subscriber_that_pauses_gets_every_event_later(site, peer, most_queued):
    await site.runtime.create_session("ses_big")
    await peer.call("session.subscribe", session_id="ses_big")
    await fill(site.runtime, 24)
    assert [event["seq"] for event in await peer.notified("event", 25)] == list(range(1, 26))
    assert most_queued() < 2**20


async def test_answers_that_outgrow_the_queue_cost_the_connection(open_site, most_queued):
    async with open_site(max_queued_bytes=2**16) as site:
        session = await site.runtime.create_session("ses_a")
        await session.prompt("halt")
        await session.prompt("x" * 2**15, id="msg_big", delivery="queue")
        _, stream = await site.handshake()
        async with stream:
            waits = request("session.wait", session_id="ses_a", input_id="msg_big") * 100
            await stream.send_all(waits + request("server.info"))
            await stream.receive_some()
            site.model.gate.set()
            await site.until_metric("tercet_connections", 0)
        assert most_queued() < 2**17


async def test_connections_have_a_limit(open_site):
    async with open_site(max_connections=1) as site:
        async with site.peer():
            with pytest.raises(tercet.Unavailable, match="503"):
                async with site.client():
                    pass
            assert (await site.http("GET /healthz"))[0] == 200
        await site.until_metric("tercet_connections", 0)
        await site.assert_serving()


async def test_idle_strangers_make_way(open_site):
    async with open_site(max_connections=2, request_timeout_seconds=600) as site:
        strangers = [await site.dial() for _ in range(40)]
        await site.assert_serving()
        assert await site.rest(strangers[0]) == b""
        for stranger in strangers:
            await stranger.aclose()


async def test_running_out_of_descriptors_only_delays(open_site, monkeypatch, caplog):
    accept, failures = trio.SocketListener.accept, [errno.EMFILE] * 3

    async def failing_accept(self):
        if failures:
            raise OSError(failures.pop(), "Too many open files")
        return await accept(self)

    monkeypatch.setattr(trio.SocketListener, "accept", failing_accept)
    async with open_site() as site:
        await site.assert_serving()
    assert caplog.text.count("Too many open files") == 1


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: a"])
async def test_a_slow_head_times_out(open_site, sent):
    async with open_site(request_timeout_seconds=0.05) as site, await site.dial() as stream:
        await stream.send_all(sent)
        assert (await site.rest(stream)).startswith(b"HTTP/1.1 408")


async def test_only_a_few_of_a_slow_reader_s_subscriptions_hold_a_page_of_the_log(site, peer, monkeypatch):
    pages, take = [], Subscription.take

    async def counted(self):
        notices = await take(self)
        pages.extend([notices] if len(notices) > 4 else [])
        return notices

    monkeypatch.setattr(Subscription, "take", counted)
    await fill(site.runtime, 7)
    for number in range(100):
        await peer.send("session.subscribe", session_id="ses_big", subscription=str(number))
    events = await peer.notified("event", 100)
    begun = {event["subscription"] for event in events}
    assert len(begun) <= 100 // 8 + CONCURRENT_PAGES
    assert len(begun) <= len(pages) < 50
