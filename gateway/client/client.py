"""`connect`, and the client that it gives."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from tercet.gateway.client.connection import Connection
from tercet.gateway.client.dial import Address
from tercet.gateway.client.state import RemoteState
from tercet.gateway.client.transport import RemoteTransport
from tercet.schema import codec
from tercet.schema.api import Handles
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, JsonObject
from tercet.schema.values import ActorStatistics


class Client(Handles):
    """Sessions behind a gateway. It implements `Sessions`, which documents those methods."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._transport = connection, RemoteTransport(connection)
        self._state = RemoteState(connection)

    @property
    def state(self) -> RemoteState:
        """Durable JSON values by namespace and key."""
        return self._state

    async def statistics(self) -> ActorStatistics:
        """The gateway's supervision tree, with restarts and mailbox depths."""
        return codec.load(await self._call("server.actors", resend=True), ActorStatistics)

    async def _call(self, method: str, params: JsonObject | None = None, *, resend: bool = False) -> Json:
        """Any method, with its result as JSON. `resend` says that it is safe to repeat after a lost connection."""
        return await self._connection.call(method, params or {}, resend=resend)


@asynccontextmanager
async def connect(
    url: str, *, token: str, ssl_context: ssl.SSLContext | None = None, reconnect_seconds: float = 60
) -> AsyncIterator[Client]:
    """Connects to a gateway for the length of an `async with`. Leaving the block never stops a session's work.

    The first connection must succeed at once. After that, calls wait up to `reconnect_seconds` for a gateway that is
    away, and then raise `Unavailable`. Prompts, waits, reads and subscriptions carry on across a lost connection.
    """
    if type(reconnect_seconds) not in (int, float) or not reconnect_seconds >= 0:
        raise InvalidParams(f"reconnect_seconds must be a number of at least 0, not {reconnect_seconds!r:.60}")
    connection = Connection(Address.parse(url, token, ssl_context), reconnect_seconds)
    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(connection.run)
            try:
                yield Client(connection)  # type: ignore[abstract]
            finally:
                connection.close()
    except BaseExceptionGroup as group:
        # A caller catches its own exceptions around the block, so this nursery must not wrap them.
        failure = group.exceptions[0] if len(group.exceptions) == 1 else group
    if failure is not None:
        raise failure
