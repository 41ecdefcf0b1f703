"""An exchange through an ASGI server. It is served on Trio, and reaches the server on the server's own loop."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias
from urllib.parse import quote

import trio
from wsproto.frame_protocol import CloseReason

from tercet.bridge.loops import Loop, current_loop, run_on
from tercet.gateway.protocol.link import MAX_FRAME_HEADER, SUBPROTOCOL, size_of
from tercet.gateway.protocol.stream import LINGER_SECONDS
from tercet.gateway.server.asgi_outbox import AsgiOutbox, Message, Send
from tercet.gateway.server.http import Body, Exchange, Refusal, RequestHead, Socket
from tercet.gateway.server.options import GatewaySettings

Receive: TypeAlias = Callable[[], Awaitable[Message]]


class AsgiExchange(Exchange):
    def __init__(self, scope: Message, receive: Receive, send: Send, settings: GatewaySettings) -> None:
        """On the server's loop."""
        super().__init__(settings)
        self.has_answered = False
        self._scope, self._receive, self._send_one, self._loop = scope, receive, send, current_loop()
        self._is_socket, self._has_body = scope["type"] == "websocket", True

    async def read_head(self) -> RequestHead:
        scope, prefix = self._scope, self._scope.get("root_path", "").rstrip("/")
        # Servers differ in whether the path holds the prefix.
        path = scope["path"].removeprefix(prefix) if f"{scope['path']}/".startswith(f"{prefix}/") else scope["path"]
        # HTTP/2 has no Upgrade header, and a server without WebSockets passes one on as a plain request.
        headers = [(name, value) for name, value in scope["headers"] if name.lower() != b"upgrade"]
        if self._is_socket:
            headers.append((b"upgrade", b"websocket"))
        # The server has decoded the path, and the routes take it as it was sent.
        path = quote(path, safe="/:@!$&'()*+,;=", errors="replace")
        return RequestHead.of(scope.get("method", "GET"), path, headers, prefix)

    async def read_body(self, head: RequestHead) -> bytes:
        try:
            return await super().read_body(head)
        except Refusal:
            # A server that closes with input unread resets the connection, and the refusal would be lost.
            with trio.move_on_after(LINGER_SECONDS):
                while "expect" not in head.headers and await self._read_piece() is not None:
                    pass
            raise

    async def wait_hung_up(self) -> None:
        while (await self.next_message())["type"] != "http.disconnect":
            pass

    @contextlib.asynccontextmanager
    async def upgraded(self, max_message_bytes: int) -> AsyncIterator[Socket]:
        subprotocol = SUBPROTOCOL if SUBPROTOCOL in self._scope.get("subprotocols", ()) else None
        headers = [(MAX_FRAME_HEADER, b"%d" % self._settings.max_frame_bytes)]
        await self.send([{"type": "websocket.accept", "subprotocol": subprotocol, "headers": headers}])
        socket = _Socket(self, self._loop, self._send_one, max_message_bytes, self._settings.max_queued_bytes)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(socket.run_writer)
            yield socket
            with trio.move_on_after(LINGER_SECONDS):
                await socket.room(1)
            nursery.cancel_scope.cancel()
        with trio.move_on_after(LINGER_SECONDS):
            await self.send([{"type": "websocket.close", "code": int(socket.close_code)}])

    async def aclose(self) -> None:
        """The server owns the connection."""

    async def next_message(self) -> Message:
        return await run_on(self._loop, self._receive)

    async def send(self, messages: Sequence[Message]) -> None:
        async def send_all() -> None:
            try:
                for message in messages:
                    await self._send_one(message)
            except Exception as error:
                # Each server has errors of its own for a peer that has gone.
                raise trio.BrokenResourceError from error

        self.has_answered = True
        await run_on(self._loop, send_all)

    async def _read_piece(self) -> bytes | None:
        if not self._has_body:
            return None
        if (message := await self.next_message())["type"] != "http.request":
            raise trio.BrokenResourceError
        self._has_body = message.get("more_body", False)
        return bytes(message.get("body", b""))

    async def _send(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        kind = "websocket.http.response" if self._is_socket else "http.response"
        if self._is_socket and kind not in (self._scope.get("extensions") or ()):
            await self.send([{"type": "websocket.close"}])
        else:
            await self.send([_start(kind, status, headers), {"type": f"{kind}.body", "body": body}])

    def _begin(self, headers: Mapping[str, str]) -> Body:
        self.has_answered, body = True, _Body(self._loop, self._send_one)
        body.put(_start("http.response", 200, headers), 1)
        return body


def _start(kind: str, status: int, headers: Mapping[str, str]) -> Message:
    fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
    return {"type": f"{kind}.start", "status": status, "headers": fields}


class _Body(AsgiOutbox):
    def add(self, data: bytes) -> None:
        self.put({"type": "http.response.body", "body": data, "more_body": True}, len(data))

    def end(self) -> None:
        self.put({"type": "http.response.body", "body": b"", "more_body": False}, 1)


class _Socket(AsgiOutbox):
    def __init__(
        self, exchange: AsgiExchange, loop: Loop, send: Send, max_message_bytes: int, max_queued_bytes: int
    ) -> None:
        super().__init__(loop, send)
        self.close_code = CloseReason.NORMAL_CLOSURE
        self._exchange, self._reading = exchange, trio.CancelScope()
        self._max_message_bytes, self._max_queued_bytes = max_message_bytes, max_queued_bytes

    async def receive(self) -> str | bytes | None:
        message: Message = {"type": "websocket.connect"}
        with trio.CancelScope() as self._reading:
            while message["type"] == "websocket.connect" and not self.dropped:
                message = await self._exchange.next_message()
        if message["type"] != "websocket.receive":
            self.drop()
            return None
        data: str | bytes = message.get("bytes") or b"" if message.get("text") is None else message["text"]
        if size_of(data) > self._max_message_bytes:
            self.close_code = CloseReason.MESSAGE_TOO_BIG
            return None
        return data

    def send(self, text: str) -> None:
        if self.queued_bytes > self._max_queued_bytes:
            self.drop()
        self.put({"type": "websocket.send", "text": text}, size_of(text))

    def drop(self) -> None:
        super().drop()
        self._reading.cancel()
