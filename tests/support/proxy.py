"""A loopback proxy between one node and PostgreSQL, with the faults of a network and of a paused process."""

import contextlib
from urllib.parse import urlsplit

import trio

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


class Trap:
    """Springs once, on the next data from the node that holds every marker."""

    def __init__(self, fault, markers):
        self.fault, self.markers, self.sprung = fault, markers, trio.Event()


class Proxy:
    """It runs on the test's event loop, so a node that blocked the loop on PostgreSQL would get no answer."""

    def __init__(self, url):
        self._target = urlsplit(url)
        self.drops_notifications = False
        self._thawed = trio.Event()
        self._thawed.set()
        self._trap = None

    async def run(self, task_status):
        async with trio.open_nursery() as nursery:
            [listener] = await nursery.start(self._serve)
            netloc = f"{self._target.netloc.partition('@')[0]}@127.0.0.1:{listener.socket.getsockname()[1]}"
            self.url = self._target._replace(netloc=netloc, query="sslmode=disable&gssencmode=disable").geturl()
            task_status.started(self)

    def freeze(self):
        """Keeps every connection open, and passes nothing on."""
        self._thawed = trio.Event()

    def thaw(self):
        self._thawed.set()

    def trap(self, fault, *markers):
        """`fault` is one of:

        lose_request   cut the connection in place of sending the data
        lose_reply     send it, and cut the connection in place of the answer
        lose_for_ever  drop the data, and keep the connection open
        pause_after    send it, and freeze
        pause_within   send all but its last message, so that the server waits in the middle of a statement, and freeze
        """
        self._trap = Trap(fault, markers)
        return self._trap.sprung

    async def _serve(self, task_status):
        await trio.serve_tcp(self._relay, 0, host="127.0.0.1", task_status=task_status)

    async def _relay(self, node):
        with contextlib.suppress(OSError):
            async with (
                await trio.open_tcp_stream("127.0.0.1", self._target.port) as server,
                trio.open_nursery() as both,
            ):
                marks = set()
                both.start_soon(self._pump, self._forward_requests, node, server, marks, both.cancel_scope)
                both.start_soon(self._pump, self._forward_replies, node, server, marks, both.cancel_scope)

    async def _pump(self, forward, node, server, marks, scope):
        with contextlib.suppress(*BROKEN):
            await forward(node, server, marks)
        await self._thawed.wait()
        scope.cancel()

    async def _forward_requests(self, node, server, marks):
        async for data in node:
            await self._thawed.wait()
            trap, fault = self._trap, None
            if trap and all(marker in data for marker in trap.markers):
                self._trap, fault = None, trap.fault
                trap.sprung.set()
                marks.add(fault)
            if fault == "lose_request":
                return
            if fault in ("pause_after", "pause_within"):
                self.freeze()
            if fault == "pause_within":
                await server.send_all(data[:-5])
                await self._thawed.wait()
                data = data[-5:]
            if fault != "lose_for_ever":
                await server.send_all(data)

    async def _forward_replies(self, node, server, marks):
        async for data in server:
            await self._thawed.wait()
            if "lose_reply" in marks:
                return
            if not (self.drops_notifications and data.startswith(b"A") and b"tercet\0" in data):
                await node.send_all(data)
