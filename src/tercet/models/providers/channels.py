"""Bytes to and from a server, plain or in TLS.

Trio's streams pass through the scheduler for each read, and its TLS for each record, which is for each token. A channel
gives all that has come in one plain call.
"""

import socket
import ssl
from typing import Protocol

import trio

RECEIVE_BYTES = 2**16


class Channel(Protocol):
    """Its failures are `OSError`s."""

    socket: socket.socket

    def receive_nowait(self) -> bytes | None:
        """What has come, which is empty at the end, or `None` if nothing has."""

    async def send(self, data: bytes) -> None: ...


async def receive(channel: Channel) -> bytes:
    while (data := channel.receive_nowait()) is None:
        await trio.lowlevel.wait_readable(channel.socket)
    return data


def close(channel: Channel) -> None:
    trio.lowlevel.notify_closing(channel.socket)
    channel.socket.close()


class TcpChannel:
    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = socket.socket(fileno=stream.socket.detach())
        self.socket.setblocking(False)

    def receive_nowait(self) -> bytes | None:
        try:
            return self.socket.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return None

    async def send(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self.socket)


class TlsChannel:
    def __init__(self, inner: Channel, context: ssl.SSLContext, host: str) -> None:
        self.socket, self._inner = inner.socket, inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host.removesuffix("."))

    async def shake_hands(self) -> None:
        """Its last message goes out with the first request."""
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._inner.send(self._outgoing.read())
            if not self._incoming.write(await receive(self._inner)):
                raise ConnectionError("it hung up during the TLS handshake")

    def receive_nowait(self) -> bytes | None:
        if not (sealed := self._inner.receive_nowait()):
            return sealed
        self._incoming.write(sealed)
        records = []
        try:
            while self._incoming.pending:
                if not (record := self._tls.read(2**14)):
                    # The server has said goodbye, and may wait for an answer. The next read must find the end.
                    self.socket.shutdown(socket.SHUT_RD)
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except OSError:
            if not records:
                raise
        return b"".join(records) or None

    async def send(self, data: bytes) -> None:
        whole = memoryview(data)
        for start in range(0, len(data), RECEIVE_BYTES):
            self._tls.write(whole[start : start + RECEIVE_BYTES])
            await self._inner.send(self._outgoing.read())
