"""An exchange through an ASGI server. It is served on Trio, and reaches the server on the server's own loop."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

import trio
from wsproto.frame_protocol import CloseReason

from tercet.bridge.loops import current_loop, run_on
from tercet.gateway.protocol.link import MAX_FRAME_HEADER, SUBPROTOCOL, size_of
from tercet.gateway.protocol.stream import LINGER_SECONDS, SEND_BYTES
from tercet.gateway.server.http import Exchange, Refusal, RequestHead, Socket
from tercet.gateway.server.options import GatewaySettings

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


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
        socket = _Socket(self, max_message_bytes, self._settings.max_queued_bytes)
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

    async def _send(self, status: int, headers: Mapping[str, str], body: bytes | None) -> None:
        kind = "websocket.http.response" if self._is_socket else "http.response"
        if self._is_socket and kind not in (self._scope.get("extensions") or ()):
            await self.send([{"type": "websocket.close"}])
            return
        fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
        start = {"type": f"{kind}.start", "status": status, "headers": fields}
        await self.send([start] if body is None else [start, {"type": f"{kind}.body", "body": body}])

    async def _write(self, data: bytes, is_last: bool) -> None:
        await self.send([{"type": "http.response.body", "body": data, "more_body": not is_last}])


class _Socket:
    def __init__(self, exchange: AsgiExchange, max_message_bytes: int, max_queued_bytes: int) -> None:
        self.close_code = CloseReason.NORMAL_CLOSURE
        self._exchange = exchange
        self._max_message_bytes, self._max_queued_bytes = max_message_bytes, max_queued_bytes
        self._queue: deque[str] = deque()
        self._queued_bytes = 0
        self._queued, self._sent = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._writing, self._reading = trio.CancelScope(), trio.CancelScope()

    async def receive(self) -> str | bytes | None:
        message: Message = {"type": "websocket.connect"}
        with trio.CancelScope() as self._reading:
            while message["type"] == "websocket.connect" and not self._writing.cancel_called:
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
        if self._queued_bytes > self._max_queued_bytes:
            self.drop()
        elif not self._writing.cancel_called:
            self._queue.append(text)
            self._queued_bytes += size_of(text)
            self._queued.unpark()

    async def room(self, below_bytes: int) -> None:
        while self._queued_bytes >= below_bytes and not self._writing.cancel_called:
            await self._sent.park()

    def drop(self) -> None:
        self._writing.cancel()
        self._reading.cancel()
        self._queue.clear()
        self._sent.unpark_all()

    async def run_writer(self) -> None:
        """What has gathered crosses to the server's loop at once."""
        with self._writing, contextlib.suppress(trio.BrokenResourceError):
            while True:
                if not self._queue:
                    await self._queued.park()
                batch, size = list[Message](), 0
                while self._queue and size < SEND_BYTES:
                    size += size_of(text := self._queue.popleft())
                    batch.append({"type": "websocket.send", "text": text})
                await self._exchange.send(batch)
                self._queued_bytes -= size
                self._sent.unpark_all()
        self.drop()
