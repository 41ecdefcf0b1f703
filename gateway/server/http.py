"""One HTTP/1.1 request and its response, over h11. The connection closes after it."""

import contextlib
from collections.abc import Mapping
from http import HTTPStatus

import h11
import trio
from attrs import field, frozen

from tercet.gateway.protocol.stream import SEND_BYTES, STREAM_ERRORS, linger

MAX_HEAD_BYTES = 2**16
MIN_BYTES_PER_SECOND = 2**14
TEXT = "text/plain; charset=utf-8"
_EVERY_RESPONSE = {
    "Connection": "close",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
}


@frozen
class RequestHead:
    """Header names are in lower case, and the values of a repeated one are joined by commas."""

    method: str
    path: str
    headers: Mapping[str, str] = field(repr=False)

    def items(self, name: str) -> list[str]:
        return [item.strip() for item in self.headers.get(name, "").split(",")]


@frozen
class Response:
    status: int
    body: bytes = b""
    content_type: str = TEXT
    headers: Mapping[str, str] = field(factory=dict)


class Refusal(Exception):
    """Ends a request with an error status and a line that says why."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.response = Response(status, f"{reason}\n".encode(), headers=headers or {})


class Exchange:
    def __init__(self, stream: trio.abc.Stream, timeout_seconds: float) -> None:
        self.received = bytearray()
        """All that was read for the head, which a WebSocket handshake reads again."""
        self.headers: dict[str, str] = {}
        """For whatever response there will be."""
        self._stream, self._timeout_seconds = stream, timeout_seconds
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._wants_body = True

    async def read_head(self) -> RequestHead:
        with trio.move_on_after(self._timeout_seconds):
            while (request := self._next_event()) is h11.NEED_DATA:
                self.received += await self._receive()
            if not isinstance(request, h11.Request):
                raise trio.BrokenResourceError
            values: dict[str, list[str]] = {}
            for name, value in request.headers:
                values.setdefault(name.decode(), []).append(value.decode("latin-1"))
            self._wants_body = request.method != b"HEAD"
            headers = {name: ", ".join(each) for name, each in values.items()}
            return RequestHead(request.method.decode(), request.target.decode().partition("?")[0], headers)
        raise Refusal(408, f"no whole request came within {self._timeout_seconds:g} s")

    async def read_body(self, head: RequestHead, max_bytes: int) -> bytes:
        too_big = Refusal(413, f"the body may have at most {max_bytes:,} bytes")
        if int(head.headers.get("content-length", 0)) > max_bytes:
            raise too_big
        body = bytearray()
        with trio.move_on_after(self._timeout_seconds) as patience:
            if self._parser.they_are_waiting_for_100_continue:
                await self._stream.send_all(self._parser.send(h11.InformationalResponse(status_code=100, headers=[])))
            while not isinstance(event := self._next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Data):
                    body += event.data
                    patience.deadline += len(event.data) / MIN_BYTES_PER_SECOND
                    if len(body) > max_bytes:
                        raise too_big
                else:
                    await self._receive()
            return bytes(body)
        raise Refusal(408, "the body came too slowly")

    async def wait_hung_up(self) -> None:
        with contextlib.suppress(*STREAM_ERRORS):
            while await self._stream.receive_some():
                pass

    async def respond(self, response: Response) -> None:
        headers = {**_EVERY_RESPONSE, **self.headers, **response.headers}
        if response.status != 204:
            headers |= {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        reason = HTTPStatus(response.status).phrase
        head = self._parser.send(h11.Response(status_code=response.status, headers=[*headers.items()], reason=reason))
        data = memoryview(head + response.body if self._wants_body else head)
        with trio.move_on_after(self._timeout_seconds + len(data) / MIN_BYTES_PER_SECOND):
            for start in range(0, len(data), SEND_BYTES):
                await self._stream.send_all(data[start : start + SEND_BYTES])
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
