"""One HTTP/1.1 response, as it comes from a channel."""

import zlib
from collections.abc import Callable
from contextlib import suppress

import httptools
import trio

from tercet.bridge.tick import Tick
from tercet.models.providers.channels import RECEIVE_BYTES, Channel

MAX_HEAD_BYTES = 2**17


class Reception:
    """A failure to read it raises `OSError`."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.status = channel, 0
        self.headers: dict[str, str] = {}
        self.has_ended = self.is_reusable = False
        self._body: list[bytes] = []
        self._unzip: zlib._Decompress | None = None
        self._received_bytes, self._fault = 0, ""
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    async def read_head(self) -> None:
        size = 0
        while not self.status:
            if size > MAX_HEAD_BYTES:
                raise ConnectionError(f"its headers have more than {MAX_HEAD_BYTES:,} bytes")
            await self._receive_more()
            size += self._received_bytes

    async def read(self) -> bytes:
        """All of the body that has come, which is empty only at its end."""
        while not ((data := self._gathered()) or self.has_ended):
            await self._receive_more()
        return data

    async def follow_tick(self, take: Callable[[bytes], bool]) -> None:
        """Under load, gives `take` what has come at each tick, for as long as something has and it returns true."""

        def read() -> bool:
            self._receive()
            return bool(self._body) and take(self._gathered()) and self._may_gather

        if self._may_gather:
            await Tick.shared().repeat(read)

    async def read_rest(self, max_bytes: int, seconds: float) -> bytes:
        """As much as can be had."""
        body = bytearray()
        with trio.move_on_after(seconds), suppress(OSError):
            while len(body) < max_bytes and (piece := await self.read()):
                body += piece
        return bytes(body[:max_bytes])

    def close(self) -> None:
        """The parser refers to this, so only the collector would free the two."""
        del self._parser

    @property
    def _may_gather(self) -> bool:
        return self._received_bytes < RECEIVE_BYTES // 2 and not (self.has_ended or self._fault)

    def _gathered(self) -> bytes:
        data = b"".join(self._body)
        self._body.clear()
        try:
            return self._unzip.decompress(data) if self._unzip else data
        except zlib.error as error:
            raise ConnectionError(error) from None

    async def _receive_more(self) -> None:
        """A fault is raised only now, since what came before it may be a whole answer."""
        if self._fault:
            raise ConnectionError(self._fault)
        await trio.lowlevel.wait_readable(self.channel.socket)
        self._receive()

    def _receive(self) -> None:
        data = self.channel.receive_nowait()
        self._received_bytes = len(data or b"")
        if data:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self.is_reusable, self._fault = False, f"it sent no valid HTTP: {error}"
        elif data is not None:
            if not self.status or "content-length" in self.headers or "transfer-encoding" in self.headers:
                raise ConnectionError(f"it hung up {'in the middle of its' if self.status else 'without a'} response")
            self.has_ended = True

    # The parser calls these, and `on_body`.

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise ConnectionError("a second response")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            # Some gateways compress, though they were asked not to.
            if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
                self._unzip = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def on_message_complete(self) -> None:
        if self.status:
            self.has_ended, self.is_reusable = True, self._parser.should_keep_alive()
