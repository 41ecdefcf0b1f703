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
    """A connection to a Tercet server, made by `connect`. It has the methods of `Sessions`, as a `Runtime` does.

    Cancelling a call stops only the wait for its answer. What the server has begun goes on.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._transport = portable(connection), portable_transport(RemoteTransport(connection))
        self._state = portable(RemoteState(connection))

    @property
    def state(self) -> RemoteState:
        """The server's saved JSON values, by namespace and key. As `KeyedState`, except that `get` is async."""
        return self._state

    async def statistics(self) -> ActorStatistics:
        """Get the state of the server's actors.

        Returns:
            The root of its supervision tree, with each actor's restarts and waiting messages.

        Raises:
            Forbidden: The client has a user's token.
        """
        return codec.load(await self._call("server.actors", resend=True), ActorStatistics)

    async def create_token(self, user: str, *, may_approve: bool = False, expires_seconds: float | None = None) -> str:
        """Make a token that reaches only one user's sessions.

        Args:
            user: The user's id, which becomes the `owner` of the sessions that they create.
            may_approve: Whether they may answer requests for approval, and settle calls whose outcome is unknown.
            expires_seconds: How long the token lasts. The default is until it is revoked.

        Returns:
            The token. Only its hash is stored, so it cannot be shown again.

        Raises:
            Forbidden: The client has a user's token.
        """
        params = given(user=user, may_approve=may_approve, expires_seconds=expires_seconds)
        return str((await self._call("token.create", params))["token"])

    async def revoke_tokens(self, user: str) -> None:
        """End all of a user's tokens and connections. Their sessions stay.

        Args:
            user: The user's id.

        Raises:
            Forbidden: The client has a user's token.
        """
        await self._call("token.revoke", {"user": user}, resend=True)

    async def _call(self, method: str, params: JsonObject | None = None, *, resend: bool = False) -> Json:
        """Any method, with its result as JSON. `resend` says that it is safe to repeat after a lost connection."""
        return await self._connection.call(method, params or {}, resend=resend)


def connect(
    url: str, *, token: str, ssl_context: ssl.SSLContext | None = None, reconnect_seconds: float = 60
) -> AbstractAsyncContextManager[Client]:
    """Connect to a Tercet server for the length of an `async with`, on Trio or on asyncio.

    The first connection must succeed at once. After that, prompts, waits, reads and subscriptions carry on across a
    lost connection. Leaving the block, or being cancelled, never stops a session's work.

    Args:
        url: The server's address, such as `ws://127.0.0.1:7337`, with `/t/NAME` after it for a tenant. `wss`, `http`
            and `https` work too.
        token: The server's own token, a tenant's or a user's.
        ssl_context: What to trust for `wss`. The default is the system's certificate authorities.
        reconnect_seconds: How long a call waits for a server that has gone away, before it raises `Unavailable`.

    Returns:
        A context manager that gives the `Client`.

    Raises:
        InvalidParams: An argument is malformed, or the server refused the token.
        NotFound: The server has no gateway at that path.
        Unavailable: The server cannot be reached.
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
