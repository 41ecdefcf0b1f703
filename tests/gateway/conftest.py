"""A runtime with a gateway on loopback, and ways to talk to it below the level of the client."""

import itertools
import json
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache, partial
from urllib.parse import urlsplit

import pytest
import trio
from trio_websocket import open_websocket_url

import tercet
from support.asgi import PREFIX, AsgiServer
from tercet.schema.errors import sole_error

TOKEN = "test-token"
HANDSHAKE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Version": "13",
}


class Halting:
    """Echoes the prompt. Told `halt`, it streams `half `, and `whole` only once `gate` is set."""

    name, context_window = "halting", None

    def __init__(self):
        self.gate = trio.Event()

    async def stream(self, request):
        text = request.messages[-1].text
        if text != "halt":
            request.live.text(text)
            return tercet.Answer((tercet.TextPart(text),), "stop")
        request.live.text("half ")
        await self.gate.wait()
        request.live.text("whole")
        return tercet.Answer((tercet.TextPart("half whole"),), "stop")


class Peer:
    """JSON-RPC by hand."""

    def __init__(self, socket):
        self.socket, self.ids, self.replies, self.notifications = socket, itertools.count(1), {}, []

    async def send(self, method, **params):
        id = next(self.ids)
        await self.socket.send_message(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))
        return id

    async def exchange(self, frame):
        await self.socket.send_message(frame)
        return json.loads(await self.socket.get_message())

    async def receive(self):
        message = json.loads(await self.socket.get_message())
        if "method" in message:
            self.notifications.append(message)
        else:
            self.replies[message["id"]] = message

    async def reply(self, id):
        while id not in self.replies:
            await self.receive()
        return self.replies.pop(id)

    async def call(self, method, **params):
        reply = await self.reply(await self.send(method, **params))
        assert "error" not in reply
        return reply["result"]

    async def refusal(self, method, **params):
        return (await self.reply(await self.send(method, **params)))["error"]

    async def notified(self, method, count=1):
        while len(found := [each["params"] for each in self.notifications if each["method"] == method]) < count:
            await self.receive()
        return found


class Site:
    def __init__(self, runtime, gateway, model):
        self.runtime, self.gateway, self.model = runtime, gateway, model
        address = urlsplit(gateway.url)
        self.port, self._prefix = address.port, address.path.rstrip("/")

    def client(self, **options):
        return tercet.connect(self.gateway.url, **{"token": self.gateway.token, **options})

    @asynccontextmanager
    async def peer(self, token=None):
        headers = [(b"Authorization", f"Bearer {token or self.gateway.token}".encode())]
        async with open_websocket_url(self.gateway.url, extra_headers=headers, max_message_size=2**26) as socket:
            yield Peer(socket)

    async def dial(self):
        return await trio.open_tcp_stream("127.0.0.1", self.port)

    def head(self, line, headers):
        """A header given as `None` is left out."""
        usual = {"Host": f"127.0.0.1:{self.port}", "Authorization": f"Bearer {self.gateway.token}"}
        every, line = usual | {"Connection": "close"} | headers, line.replace(" /", f" {self._prefix}/", 1)
        lines = [f"{name}: {value}" for name, value in every.items() if value is not None]
        return "\r\n".join([f"{line} HTTP/1.1", *lines, "", ""]).encode("latin-1")

    async def http(self, line, headers=None, body=b""):
        """The status, headers and body."""
        async with await self.dial() as stream:
            await stream.send_all(self.head(line, {"Content-Length": len(body), **(headers or {})}) + body)
            head, _, content = (await self.rest(stream)).partition(b"\r\n\r\n")
        first, *lines = head.decode().split("\r\n")
        fields = (line.split(": ", 1) for line in lines)
        return int(first.split()[1]), {name.title(): value for name, value in fields}, content

    async def handshake(self, headers=None, path="/"):
        """The status, and the stream."""
        stream, head = await self.dial(), b""
        await stream.send_all(self.head(f"GET {path}", HANDSHAKE | (headers or {})))
        while b"\r\n\r\n" not in head:
            head += (data := await stream.receive_some())
            assert data
        return int(head.split()[1]), stream

    async def rest(self, stream):
        """All that comes until the gateway hangs up."""
        received = b""
        with suppress(trio.BrokenResourceError):
            async for data in stream:
                received += data
        return received

    async def metric(self, name):
        lines = (await self.http("GET /metrics"))[2].decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    async def until_metric(self, name, value):
        while await self.metric(name) != value:
            await trio.sleep(0.01)

    async def assert_serving(self):
        async with self.client() as client:
            session = await client.create_session()
            assert (await session.wait((await session.prompt("still here")).id)).text == "still here"
        assert not any(actor.restarts for actor in self.runtime.statistics().children)


@pytest.fixture
def way():
    """How the gateway is served. A test that is parametrized with an ASGI server's name runs on that."""
    return "port"


@pytest.fixture(scope="session")
def asgi_server():
    with ExitStack() as servers:
        yield cache(lambda kind: servers.enter_context(AsgiServer(kind)))


@pytest.fixture
def open_site(tmp_path, caplog, way, asgi_server):
    """Nothing that a peer does may be logged as an error, unless the test clears the log."""

    @asynccontextmanager
    async def open_site(agents=None, redact=None, **options):
        model, options = Halting(), {"token": TOKEN, **options}
        agents = agents or [tercet.Agent(model=model)]
        try:
            with trio.fail_after(60):
                opening = tercet.open_runtime(tmp_path / "data", agents, grace_seconds=0, redact=redact)
                async with trio.open_nursery() as nursery, opening as runtime:
                    if way == "port":
                        yield Site(runtime, await nursery.start(partial(tercet.serve, runtime, **options)), model)
                    else:
                        server = asgi_server(way)
                        server.gateway, url = tercet.AsgiGateway(**options), f"ws://127.0.0.1:{server.port}{PREFIX}/"
                        async with server.gateway.serving(runtime):
                            yield Site(runtime, tercet.Gateway(url, server.gateway.token, ""), model)
        except BaseExceptionGroup as group:
            raise sole_error(group) from None
        assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]

    return open_site


@pytest.fixture
async def site(open_site):
    async with open_site() as site:
        yield site


@pytest.fixture
async def peer(site):
    async with site.peer() as peer:
        yield peer
