"""The gateway's actor: it accepts connections, keeps their number in bounds, and lets each fail alone.

A connection is anonymous until it has shown the token. When room runs out the oldest of those makes way, so that those
without the token cannot keep out those with it.
"""

import errno
import logging
import math
import resource
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.gateway.protocol.stream import STREAM_ERRORS
from tercet.gateway.server.http import Exchange, Refusal
from tercet.gateway.server.options import GatewaySettings
from tercet.gateway.server.tcp import TcpExchange

SPARE_DESCRIPTORS = 128
MIN_ANONYMOUS = 16
PAUSE_SECONDS = 0.05
WARNING_INTERVAL_SECONDS = 60
_OUT_OF_ROOM = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
logger = logging.getLogger("tercet.gateway")

Serve: TypeAlias = Callable[["Accepted"], Awaitable[None]]


@frozen
class Port:
    sockets: list[trio.SocketListener]
    tls: ssl.SSLContext | None


class Accepted:
    """One connection."""

    def __init__(self, listener: "Listener", exchange: Exchange) -> None:
        self.listener, self.exchange = listener, exchange
        self.whole = trio.CancelScope()
        self.reading = trio.CancelScope()
        """Cancelled when the gateway stops or a token ends: take no more requests, and finish the writes under way."""
        self.queueing = trio.CancelScope()
        """Cancelled then too: stop waiting for a tenant."""
        self.takeover: Serve | None = None
        """Takes the connection over once it has been answered, and goes on after the gateway has stopped."""
        self.ended = trio.Event()

    def admit(self) -> None:
        """Counts the connection as one that has shown the token."""
        listener = self.listener
        if len(listener.authenticated) >= listener.max_authenticated:
            raise Refusal(
                503, f"the gateway has {listener.max_authenticated:,} connections, which is its limit: try again later"
            )
        listener.anonymous.pop(self, None)
        listener.authenticated.add(self)


class Listener:
    def __init__(
        self,
        port: Port | None,
        settings: GatewaySettings,
        handler: Serve,
        outliving: trio.Nursery,
        reserved_descriptors: int,
    ) -> None:
        """Without a `port`, an ASGI server brings the connections."""
        self.anonymous: dict[Accepted, None] = {}
        self.authenticated: set[Accepted] = set()
        self.max_authenticated = min(settings.max_connections, _descriptors_to_spare(reserved_descriptors))
        self._port, self._settings, self._handler, self._outliving = (
            port or Port([], None),
            settings,
            handler,
            outliving,
        )
        self._connections: trio.Nursery | None = None
        self.has_run = trio.Event()
        self._warned_at = -math.inf

    async def run(self, mailbox: Mailbox[Any]) -> None:
        async with trio.open_nursery() as connections:
            try:
                async with trio.open_nursery() as accepting:
                    self._connections = connections
                    self.has_run.set()
                    for each in self._port.sockets:
                        accepting.start_soon(self._accept, each, connections)
                    await mailbox.wait_stopping()
                    accepting.cancel_scope.cancel()
            finally:
                self._connections = None
            # Sessions may take long to stop. Meanwhile a client is better refused than left in the backlog.
            for each in self._port.sockets:
                each.socket.close()
            for accepted in self.anonymous:
                accepted.whole.cancel()
            for accepted in self.authenticated:
                accepted.reading.cancel()
                accepted.queueing.cancel()

    async def attend(self, exchange: Exchange) -> None:
        """Serves a connection that another server has accepted, unless the gateway is down."""
        if self._connections is not None:
            accepted = self._start(exchange, self._connections)
            try:
                await accepted.ended.wait()
            finally:
                accepted.takeover = None
                accepted.whole.cancel()

    async def _accept(self, socket: trio.SocketListener, connections: trio.Nursery) -> None:
        while True:
            try:
                stream: trio.abc.Stream = await socket.accept()
            except OSError as error:
                self._warn(error)
                if error.errno in _OUT_OF_ROOM:
                    self._evict_anonymous()
                await trio.sleep(PAUSE_SECONDS)
                continue
            if self._port.tls is not None:
                stream = trio.SSLStream(stream, self._port.tls, server_side=True, https_compatible=True)
            self._start(TcpExchange(stream, self._settings), connections)

    def _start(self, exchange: Exchange, connections: trio.Nursery) -> Accepted:
        if len(self.anonymous) >= self.max_authenticated - len(self.authenticated) + MIN_ANONYMOUS:
            self._evict_anonymous()
        accepted = Accepted(self, exchange)
        self.anonymous[accepted] = None
        connections.start_soon(self._serve, accepted, self._handler)
        return accepted

    async def _serve(self, accepted: Accepted, handler: Serve) -> None:
        try:
            with accepted.whole:
                await handler(accepted)
        except* STREAM_ERRORS:
            logger.debug("A connection broke")
        except* Exception:
            logger.exception("A connection failed")
        finally:
            if takeover := accepted.takeover:
                accepted.takeover, accepted.whole = None, trio.CancelScope()
                self._outliving.start_soon(self._serve, accepted, takeover)
            else:
                self.anonymous.pop(accepted, None)
                self.authenticated.discard(accepted)
                accepted.ended.set()
                await accepted.exchange.aclose()

    def _evict_anonymous(self) -> None:
        if oldest := next(iter(self.anonymous), None):
            del self.anonymous[oldest]
            oldest.whole.cancel()

    def _warn(self, error: OSError) -> None:
        if trio.current_time() >= self._warned_at + WARNING_INTERVAL_SECONDS:
            self._warned_at = trio.current_time()
            logger.warning("Cannot accept connections (%s): raise the limit on open files", error.strerror)


def _descriptors_to_spare(reserved: int) -> int:
    """Storage, tools and providers need some too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return 2**31
    return max(limit - reserved - SPARE_DESCRIPTORS, (limit - reserved) // 2)
