"""What only `AsgiGateway` does. The tests of requests, HTTP and users run on it too."""

import re
from urllib.parse import urljoin

import pytest
import trio
from trio_websocket import ConnectionClosed

import tercet
from support.agents import ask
from support.asgi import PREFIX
from tercet.gateway.server import asgi_exchange

served = pytest.mark.parametrize("way", ["uvicorn", "hypercorn"])


async def get(gateway, path, root_path=""):
    """As a server would call it. Returns the status and the body."""
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "root_path": root_path, "headers": []}
    await gateway(scope, trio.sleep_forever, send)
    return sent[0]["status"], sent[1]["body"].decode()


async def test_it_answers_503_except_while_it_serves(tmp_path):
    gateway = tercet.AsgiGateway()
    with pytest.raises(tercet.Unavailable, match="when serving begins"):
        _ = gateway.token
    async with tercet.open_runtime(tmp_path) as runtime:
        for _ in range(2):
            assert (await get(gateway, "/healthz"))[0] == 503
            async with gateway.serving(runtime):
                assert await get(gateway, "/healthz") == (200, "ok\n")
        async with gateway.serving(runtime), tercet.open_gateway(runtime) as beside:
            assert gateway.token == beside.token
            with pytest.raises(tercet.Conflict, match="already serving"):
                await gateway.serving(runtime).__aenter__()
            await runtime.aclose()
            assert (await get(gateway, "/healthz"))[0] == 503


@pytest.mark.parametrize(("path", "root"), [("/", ""), ("/a/b/", "/a/b"), ("/a/b", "/a/b"), ('/a"<b', '/a"<b')])
async def test_the_console_finds_its_files_under_any_prefix(tmp_path, path, root):
    gateway = tercet.AsgiGateway()
    async with tercet.open_runtime(tmp_path) as runtime, gateway.serving(runtime):
        links = re.findall(r'(?:src|href)="([^"#]+)"', (await get(gateway, path, root))[1])
        assert len(links) > 4
        for link in links:
            asked = urljoin(path, link).replace("%22%3C", '"<')
            assert asked.startswith(f"{root}/console/") and (await get(gateway, asked, root))[0] == 200


def test_an_option_of_the_port_is_refused():
    with pytest.raises(tercet.InvalidParams, match="unknown option 'port'"):
        tercet.AsgiGateway(port=80)


@served
async def test_the_client_needs_no_final_slash(site):
    assert site.gateway.url.endswith(f"{PREFIX}/")
    async with tercet.connect(site.gateway.url.rstrip("/"), token=site.gateway.token) as client:
        assert (await ask(await client.create_session(), "hello")).text == "hello"
    with pytest.raises(tercet.InvalidParams, match="refused the token"):
        await tercet.connect(site.gateway.url.rstrip("/"), token="wrong").__aenter__()


@served
async def test_stopping_says_goodbye(site, peer):
    await site.runtime.aclose()
    with pytest.raises(ConnectionClosed) as closed:
        await peer.receive()
    assert closed.value.reason.code == 1001


@served
async def test_frames_and_connections_have_their_limits(open_site):
    async with open_site(max_frame_bytes=2048, max_connections=1) as site, site.peer() as peer:
        assert (await site.http("POST /rpc"))[0] == 503
        with pytest.raises(ConnectionClosed) as closed:
            await peer.exchange("é" * 1500)
        assert closed.value.reason.code == 1009


@served
async def test_a_subscriber_that_does_not_read_is_queued_little_and_misses_nothing(open_site, monkeypatch):
    queued, send = [], asgi_exchange._Socket.send
    monkeypatch.setattr(
        asgi_exchange._Socket, "send", lambda *given: (send(*given), queued.append(given[0].queued_bytes))
    )
    async with open_site(max_queued_bytes=2**22) as site, site.peer() as peer:
        session = await site.runtime.create_session("ses_a")
        await peer.call("session.subscribe", session_id="ses_a")
        for _ in range(60):
            await session.prompt("x" * 200_000, resume=False)
        await site.assert_serving()
        assert [event["seq"] for event in await peer.notified("event", 61)] == list(range(1, 62))
        assert max(queued) < 2**19
