"""The gateway as an ASGI application."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Unpack

from tercet.bridge.blocks import Block
from tercet.bridge.loops import Loop, run_on
from tercet.gateway.protocol.stream import STREAM_ERRORS
from tercet.gateway.server.asgi_exchange import AsgiExchange, Receive
from tercet.gateway.server.asgi_outbox import Message, Send
from tercet.gateway.server.http import Refusal
from tercet.gateway.server.listener import Listener
from tercet.gateway.server.options import AccessOptions, make_settings
from tercet.gateway.server.serve import operator_token, run_listener, started
from tercet.runtime.runtime import Runtime, backend_of
from tercet.schema.errors import Conflict, Unavailable

_NOT_SERVING = "the gateway is not serving a runtime now: try again later"


class AsgiGateway:
    """Tercet's server as an ASGI application, to mount in your own under any prefix.

    It offers all that `serve` does. It answers 503 except during `serving`.

    Args:
        **options: The keyword arguments of `serve`, which explains each: `token`, `authenticate`, `allowed_origins` and
            the limits. `host`, `port`, `certificate` and `key` are left to the ASGI server.

    Raises:
        InvalidParams: An option is unknown or wrong.
    """

    def __init__(self, **options: Unpack[AccessOptions]) -> None:
        self._settings = make_settings(options, AccessOptions)
        self._token = self._settings.token
        self._served: tuple[Loop, Listener] | None = None
        self._is_taken = False

    @property
    def token(self) -> str:
        """The operator's token, which reaches everything: the one that was given, or else the store's own.

        Raises:
            Unavailable: None was given, and `serving` has not begun.
        """
        if self._token is None:
            raise Unavailable("this gateway was given no token, and gets its runtime's when serving begins")
        return self._token

    def serving(self, runtime: Runtime) -> AbstractAsyncContextManager[None]:
        """Serve a runtime for the length of an `async with`, such as your application's lifespan.

        Leaving the block ends the connections, and leaves the sessions running.

        Args:
            runtime: The runtime to serve.

        Returns:
            A context manager.

        Raises:
            Conflict: This gateway is already serving a runtime.
        """
        return Block(backend_of(runtime).loop, lambda: self._serving(runtime))

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for step in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{step}.complete"})
            return
        exchange = AsgiExchange(scope, receive, send, self._settings)
        if served := self._served:
            with contextlib.suppress(Unavailable):
                await run_on(served[0], lambda: served[1].attend(exchange))
        if not exchange.has_answered:
            with contextlib.suppress(*STREAM_ERRORS):
                await exchange.respond_unhurried(Refusal(503, _NOT_SERVING, {"Retry-After": "1"}).response)

    @contextlib.asynccontextmanager
    async def _serving(self, runtime: Runtime) -> AsyncIterator[None]:
        if self._is_taken:
            raise Conflict("this gateway is already serving a runtime: make another AsgiGateway")
        backend, self._is_taken = backend_of(runtime), True
        try:
            self._token = await operator_token(backend, self._settings)
            taken = {child.name for child in backend.tree.statistics().children}
            name = next(name for count in itertools.count(1) if (name := _name(count)) not in taken)
            run = partial(run_listener, runtime, None, self._settings, self._token, name, None)
            async with started(run) as listener:
                self._served = backend.loop, listener
                yield
        finally:
            self._served, self._is_taken = None, False


def _name(count: int) -> str:
    return "asgi" if count == 1 else f"asgi-{count}"
