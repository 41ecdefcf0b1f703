"""An exchange on the gateway's own port: HTTP/1.1 over h11. The connection closes after it."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

import h11
import trio
from trio_websocket import WebSocketConnection, wrap_server_stream

from tercet.gateway.protocol.link import MAX_FRAME_HEADER, SOCKET_OPTIONS, SUBPROTOCOL, Link
from tercet.gateway.protocol.stream import SEND_BYTES, STREAM_ERRORS, BufferedStream, linger
from tercet.gateway.server.http import Body, Exchange, Refusal, RequestHead, Socket
from tercet.gateway.server.options import GatewaySettings

MAX_HEAD_BYTES = 2**16


class TcpExchange(Exchange):
    def __init__(self, stream: trio.abc.Stream, settings: GatewaySettings) -> None:
        super().__init__(settings)
        self._stream = stream
        self._received = bytearray()
        """All that was read for the head, which a WebSocket handshake reads again."""
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._wants_body = True

    async def read_head(self) -> RequestHead:
        with trio.move_on_after(seconds := self._settings.request_timeout_seconds):
            while (request := self._next_event()) is h11.NEED_DATA:
                self._received += await self._receive()
            if not isinstance(request, h11.Request):
                raise trio.BrokenResourceError
            self._wants_body = request.method != b"HEAD"
            return RequestHead.of(request.method.decode(), request.target.decode().partition("?")[0], request.headers)
        raise Refusal(408, f"no whole request came within {seconds:g} s")

    async def wait_hung_up(self) -> None:
        with contextlib.suppress(*STREAM_ERRORS):
            while await self._stream.receive_some():
                pass

    @contextlib.asynccontextmanager
    async def upgraded(self, max_message_bytes: int) -> AsyncIterator[Socket]:
        link = Link(
            self._stream,
            is_client=False,
            max_message_bytes=max_message_bytes,
            max_queued_bytes=self._settings.max_queued_bytes,
            keepalive_seconds=self._settings.keepalive_seconds,
            replay=bytes(self._received),
        )
        async with link.opened(self._shake_hands):
            yield link

    async def aclose(self) -> None:
        stream = self._stream.transport_stream if isinstance(self._stream, trio.SSLStream) else self._stream
        await stream.aclose()

    async def _shake_hands(self, nursery: trio.Nursery, stream: trio.abc.Stream) -> WebSocketConnection:
        request = await wrap_server_stream(nursery, stream, **SOCKET_OPTIONS)
        return await request.accept(
            subprotocol=SUBPROTOCOL if SUBPROTOCOL in request.proposed_subprotocols else None,
            extra_headers=[(MAX_FRAME_HEADER, b"%d" % self._settings.max_frame_bytes)],
        )

    async def _read_piece(self) -> bytes | None:
        if self._parser.they_are_waiting_for_100_continue:
            await self._stream.send_all(self._parser.send(h11.InformationalResponse(status_code=100, headers=[])))
        while not isinstance(event := self._next_event(), h11.Data | h11.EndOfMessage):
            await self._receive()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    async def _send(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        data = memoryview(_head(status, headers) + body * self._wants_body)
        for start in range(0, len(data), SEND_BYTES):
            await self._stream.send_all(data[start : start + SEND_BYTES])
        await linger(self._stream)

    def _begin(self, headers: Mapping[str, str]) -> Body:
        return _Body(self._stream, headers, is_chunked=self._parser.their_http_version != b"1.0")

    async def _linger(self) -> None:
        if self._parser.their_state is h11.SEND_BODY:
            await linger(self._stream)

    def _next_event(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            raise Refusal(error.error_status_hint, "this is not a valid HTTP/1.1 request") from None

    async def _receive(self) -> bytes:
        data = bytes(await self._stream.receive_some(2**14))
        self._parser.receive_data(data)
        return data


class _Body(BufferedStream):
    def __init__(self, stream: trio.abc.Stream, headers: Mapping[str, str], *, is_chunked: bool) -> None:
        super().__init__(stream, b"")
        self._is_chunked = is_chunked
        self.write(_head(200, {**headers, "Transfer-Encoding": "chunked"} if is_chunked else headers))

    def add(self, data: bytes) -> None:
        self.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked and data else data)

    def end(self) -> None:
        self.write(b"0\r\n\r\n" * self._is_chunked)


def _head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "Connection: close", *map(": ".join, headers.items())]
    head = "\r\n".join(lines)
    assert head.count("\n") == head.count("\r") == len(lines) - 1, "a header has a line break"
    return f"{head}\r\n\r\n".encode("latin-1")
