"""One HTTP request and its response, whether it came to the gateway's own port or through an ASGI server."""

import abc
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, Self

import trio
from attrs import field, frozen
from wsproto.frame_protocol import CloseReason

from tercet.gateway.server.options import GatewaySettings
from tercet.workspace.connections import Outlet

MIN_BYTES_PER_SECOND = 2**14
MAX_UNSENT_BYTES = 2**16
TEXT = "text/plain; charset=utf-8"
_EVERY_RESPONSE = {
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
    prefix: str = ""
    """Where the gateway is mounted. `path` is what follows it, and is empty if not even a slash does."""

    @classmethod
    def of(cls, method: str, path: str, headers: Iterable[tuple[bytes, bytes]], prefix: str = "") -> Self:
        values: dict[str, list[str]] = {}
        for name, value in headers:
            values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        # HTTP/2 sends each cookie as a header of its own.
        joined = {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}
        return cls(method, path, joined, prefix)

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


class Socket(Outlet, Protocol):
    """The gateway's end of a WebSocket. `send` never waits."""

    close_code: CloseReason

    @property
    def queued_bytes(self) -> int: ...

    async def receive(self) -> str | bytes | None:
        """The next message, or `None` when there will be no more."""


class Body(Protocol):
    """A response whose body is sent as it is written. Only `room` waits."""

    @property
    def queued_bytes(self) -> int: ...

    def add(self, data: bytes) -> None: ...

    def end(self) -> None: ...

    async def room(self, below_bytes: int) -> None: ...

    async def run_writer(self) -> None:
        """Returns only if the peer has gone."""


class BodyWriter:
    """It cuts no piece in two."""

    def __init__(self, body: Body, patience_seconds: float) -> None:
        self._body, self._patience_seconds = body, patience_seconds

    async def write(self, data: bytes) -> None:
        """Waits only for a slow peer."""
        self._body.add(data)
        if self._body.queued_bytes >= MAX_UNSENT_BYTES:
            await self.wait_for_room(MAX_UNSENT_BYTES)

    def offer(self, data: bytes) -> bool:
        """Writes, unless the peer is behind."""
        if has_room := self._body.queued_bytes < MAX_UNSENT_BYTES:
            self._body.add(data)
        return has_room

    async def wait_for_room(self, below_bytes: int) -> None:
        with trio.move_on_after(self._patience_seconds + self._body.queued_bytes / MIN_BYTES_PER_SECOND):
            await self._body.room(below_bytes)
            return
        raise trio.BrokenResourceError


class Exchange(abc.ABC):
    def __init__(self, settings: GatewaySettings) -> None:
        self.headers: dict[str, str] = {}
        """For whatever response there will be."""
        self._settings = settings

    @abc.abstractmethod
    async def read_head(self) -> RequestHead: ...

    async def read_body(self, head: RequestHead) -> bytes:
        limit, body = self._settings.max_frame_bytes, bytearray()
        too_big = Refusal(413, f"the body may have at most {limit:,} bytes")
        if int(head.headers.get("content-length", 0)) > limit:
            raise too_big
        with trio.move_on_after(self._settings.request_timeout_seconds) as patience:
            while (piece := await self._read_piece()) is not None:
                body += piece
                patience.deadline += len(piece) / MIN_BYTES_PER_SECOND
                if len(body) > limit:
                    raise too_big
            return bytes(body)
        raise Refusal(408, "the body came too slowly")

    async def respond(self, response: Response) -> None:
        with trio.move_on_after(self._settings.request_timeout_seconds + len(response.body) / MIN_BYTES_PER_SECOND):
            await self.respond_unhurried(response)

    async def respond_unhurried(self, response: Response) -> None:
        headers = {**_EVERY_RESPONSE, **self.headers, **response.headers}
        if response.status != 204:
            headers |= {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        await self._send(response.status, headers, response.body)

    @asynccontextmanager
    async def streaming(self, headers: Mapping[str, str]) -> AsyncIterator[BodyWriter]:
        """A successful response. After an error its body has no end, so no client takes it for whole."""
        body = self._begin({**_EVERY_RESPONSE, **self.headers, **headers})

        async def send() -> None:
            await body.run_writer()
            raise trio.BrokenResourceError

        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            yield (writer := BodyWriter(body, self._settings.keepalive_seconds))
            body.end()
            await writer.wait_for_room(1)
            nursery.cancel_scope.cancel()
        await self._linger()

    @abc.abstractmethod
    async def wait_hung_up(self) -> None: ...

    @abc.abstractmethod
    def upgraded(self, max_message_bytes: int) -> AbstractAsyncContextManager[Socket]:
        """Accepts the WebSocket for a block, and then says goodbye."""

    @abc.abstractmethod
    async def aclose(self) -> None: ...

    @abc.abstractmethod
    async def _read_piece(self) -> bytes | None:
        """Of the body, or `None` at its end."""

    @abc.abstractmethod
    async def _send(self, status: int, headers: Mapping[str, str], body: bytes) -> None: ...

    @abc.abstractmethod
    def _begin(self, headers: Mapping[str, str]) -> Body: ...

    async def _linger(self) -> None:
        return
