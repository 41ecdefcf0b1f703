"""`connect`, and the client that it gives."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from tercet.bridge.blocks import OnAnyLoop
from tercet.bridge.proxies import portable, portable_transport
from tercet.gateway.client.connection import Connection
from tercet.gateway.client.dial import Address
from tercet.gateway.client.state import RemoteState
from tercet.gateway.client.transport import RemoteTransport, given
from tercet.schema import codec
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, JsonObject
from tercet.schema.maintenance import HandlesAndLogs
from tercet.schema.values import ActorStatistics


class Client(HandlesAndLogs):
    """Sessions behind a gateway. It implements `Sessions`, which documents those methods."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._transport = portable(connection), portable_transport(RemoteTransport(connection))
        self._state = portable(RemoteState(connection))

    @property
    def state(self) -> RemoteState:
        """Durable JSON values by namespace and key."""
        return self._state

    async def statistics(self) -> ActorStatistics:
        """The gateway's supervision tree, with restarts and mailbox depths."""
        return codec.load(await self._call("server.actors", resend=True), ActorStatistics)

    async def create_token(self, user: str, *, may_approve: bool = False, expires_seconds: float | None = None) -> str:
        """Makes a token that reaches only this user's sessions. It is not stored, and cannot be shown again."""
        params = given(user=user, may_approve=may_approve, expires_seconds=expires_seconds)
        return str((await self._call("token.create", params))["token"])

    async def revoke_tokens(self, user: str) -> None:
        """Ends a user's tokens and connections. Their sessions stay."""
        await self._call("token.revoke", {"user": user}, resend=True)

    async def _call(self, method: str, params: JsonObject | None = None, *, resend: bool = False) -> Json:
        """Any method, with its result as JSON. `resend` says that it is safe to repeat after a lost connection."""
        return await self._connection.call(method, params or {}, resend=resend)


def connect(
    url: str, *, token: str, ssl_context: ssl.SSLContext | None = None, reconnect_seconds: float = 60
) -> AbstractAsyncContextManager[Client]:
    """Connects to a gateway for the length of an `async with`. Leaving the block never stops a session's work.

    It works on Trio and on asyncio. The first connection must succeed at once. After that, calls wait up to
    `reconnect_seconds` for a gateway that is away, and then raise `Unavailable`. Prompts, waits, reads and
    subscriptions carry on across a lost connection.
    """
    return OnAnyLoop(lambda: _connect(url, token, ssl_context, reconnect_seconds))


@asynccontextmanager
async def _connect(
    url: str, token: str, ssl_context: ssl.SSLContext | None, reconnect_seconds: float
) -> AsyncIterator[Client]:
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
