"""`serve`: binds the port, and runs the gateway as the last child of a runtime's tree."""

import errno
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Unpack

import trio
from attrs import field, frozen

from tercet.bridge.blocks import Block
from tercet.bridge.loops import run_on
from tercet.gateway.protocol.tokens import console_link
from tercet.gateway.server.access import Access
from tercet.gateway.server.listener import Listener, Port
from tercet.gateway.server.options import GatewayOptions, GatewaySettings, load_tls, make_settings
from tercet.gateway.server.routes import Routes
from tercet.runtime.backend import Backend
from tercet.runtime.runtime import Runtime, backend_of
from tercet.runtime.tenants import Tenants
from tercet.schema.errors import Conflict, InvalidParams, Unavailable, sole_error
from tercet.schema.json import JsonObject, valid_text

ACTOR_NAME = "gateway"
ADDRESS_KEY, GENERATED_TOKEN_KEY = "gateway", "gateway.token"
GRACE_SECONDS = 3
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
logger = logging.getLogger("tercet.gateway")


@frozen
class Gateway:
    """Where a running server can be reached. `serve` and `open_gateway` give it.

    Attributes:
        url: The address for `connect`.
        token: The operator's token, which reaches everything.
        console_url: The address of the web console. It holds the token, after its `#`, so keep it secret.
    """

    url: str
    token: str = field(repr=False)
    console_url: str = field(repr=False)


async def serve(
    runtime: Runtime,
    *,
    task_status: trio.TaskStatus[Gateway] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[GatewayOptions],
) -> None:
    """Serve a runtime over WebSocket and HTTP, as a Trio task.

    `await nursery.start(serve, runtime)` gives the `Gateway`. The task ends when the runtime stops. Cancelling it ends
    the connections, and leaves the sessions running.

    Args:
        runtime: The runtime to serve.
        task_status: Supplied by `nursery.start`.

    Keyword Args:
        host (str): The address to listen on, `127.0.0.1` by default.
        port (int): The port. The default, 0, picks a free one.
        certificate (str | PathLike | None): A PEM file with a certificate chain, to serve TLS.
        key (str | PathLike | None): A PEM file with its private key, unless `certificate` holds that too.
        token (str | None): The operator's token, which reaches everything. By default one is generated, and kept in the
            store.
        authenticate (Callable | None): An async function from a request's headers, with lower-case names, to a `User`,
            or to `None` to refuse. It is asked about requests that have none of Tercet's tokens.
        allowed_origins (Collection[str]): Other sites whose pages may connect, such as `https://app.example`.
        max_frame_bytes (int): The largest request, 16 MiB by default.
        max_connections (int): The most connections, 10,000 by default, if the limit on open files allows.
        max_requests (int): The most requests in flight on a connection, 256 by default. The next is left unread until
            one is answered.
        max_waits (int): The most calls of `wait`, `resume` and `compact` in flight on a connection, 10,000 by default.
        max_subscriptions (int): The most subscriptions on a connection, 10,000 by default.
        max_queued_bytes (int): The most unsent output of a connection, 64 MiB by default. Past it, the connection is
            dropped.
        keepalive_seconds (float): The time between pings, 20 by default. A peer that stays silent for that long after
            one is dropped.
        request_timeout_seconds (float): How long an HTTP request may take to arrive, 10 by default, with a second more
            for each 16 KiB of its body. It also limits `authenticate`.

    Raises:
        InvalidParams: An option is unknown or wrong.
        Conflict: The runtime is already being served on a port.
        Unavailable: The port cannot be opened.
    """
    await run_on(backend_of(runtime).loop, lambda: run_gateway(runtime, None, options, task_status))


def open_gateway(runtime: Runtime, **options: Unpack[GatewayOptions]) -> AbstractAsyncContextManager[Gateway]:
    """Serve a runtime over WebSocket and HTTP for the length of an `async with`, on Trio or on asyncio.

    Leaving the block ends the connections, and leaves the sessions running.

    Args:
        runtime: The runtime to serve.
        **options: The keyword arguments of `serve`, which explains each.

    Returns:
        A context manager that gives the `Gateway`.

    Raises:
        InvalidParams: An option is unknown or wrong.
        Conflict: The runtime is already being served on a port.
        Unavailable: The port cannot be opened.
    """
    return Block(backend_of(runtime).loop, lambda: started(partial(run_gateway, runtime, None, options)))


@asynccontextmanager
async def started(run: Callable[..., Awaitable[None]]) -> AsyncIterator[Any]:
    """`nursery.start` as a block. At its end the task is cancelled, and has a moment to finish the writes under way."""
    try:
        async with trio.open_nursery() as nursery:
            yield await nursery.start(run)
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        failure = sole_error(group)
    else:
        return
    raise failure


async def run_gateway(
    runtime: Runtime, tenants: Tenants | None, options: GatewayOptions, task_status: trio.TaskStatus[Gateway]
) -> None:
    """As `serve`. With `tenants`, it offers them in place of `runtime`, which is their host."""
    backend, settings = backend_of(runtime), make_settings(options)
    tls = load_tls(settings)
    if any(child.name == ACTOR_NAME for child in runtime.statistics().children):
        raise Conflict("this runtime already has a gateway: cancel that one first")
    # The sockets belong to no actor, so that the port outlives a restart.
    sockets = await open_port(settings)
    try:
        token = await operator_token(backend, settings)
        port, secure = sockets[0].socket.getsockname()[1], "s" if tls else ""
        nearby = _authority(_LOOPBACKS.get(settings.host, settings.host), port)
        await _store_address(backend, f"ws{secure}://{nearby}", token, settings, tenants is not None)
        url = f"ws{secure}://{_authority(settings.host, port)}"
        console = console_link(f"ws{secure}://{nearby}", token, has_tenants=tenants is not None)
        async with trio.open_nursery() as nursery:
            await nursery.start(run_listener, runtime, tenants, settings, token, ACTOR_NAME, Port(sockets, tls))
            logger.debug("The gateway listens on %s", url)
            task_status.started(Gateway(url, token, console))
    except BaseExceptionGroup as group:
        raise sole_error(group) from None
    finally:
        for each in sockets:
            each.socket.close()


async def run_listener(
    runtime: Runtime,
    tenants: Tenants | None,
    settings: GatewaySettings,
    token: str,
    name: str,
    port: Port | None,
    task_status: trio.TaskStatus[Listener],
) -> None:
    """Keeps a gateway's actor in the runtime's tree, until that stops or this is cancelled."""
    backend = backend_of(runtime)
    access = Access(runtime, token, settings, tenants)
    async with trio.open_nursery() as outliving:
        reserved = tenants.max_descriptors if tenants else 0
        listener = Listener(port, settings, Routes(access, settings).answer, outliving, reserved)
        backend.tree.add(name, listener.run, capacity=1, grace_seconds=GRACE_SECONDS)
        try:
            outliving.start_soon(access.users.watch)
            with trio.move_on_after(GRACE_SECONDS):
                await listener.has_run.wait()
            task_status.started(listener)
            await backend.tree.wait_stopped()
        finally:
            with trio.move_on_after(GRACE_SECONDS, shield=True):
                await backend.tree.remove(name)
        outliving.cancel_scope.cancel()


async def operator_token(backend: Backend, settings: GatewaySettings) -> str:
    token = settings.token or await _generated_token(backend)
    backend.keep_secret(token)
    return token


async def open_port(settings: GatewaySettings) -> list[trio.SocketListener]:
    host, port = settings.host, settings.port
    try:
        sockets = await trio.open_tcp_listeners(port, host=host)
        if len(sockets) > 1 and port == 0:
            # Each address of a name such as `localhost` got a port of its own.
            port = sockets[0].socket.getsockname()[1]
            for each in sockets:
                each.socket.close()
            sockets = await trio.open_tcp_listeners(port, host=host)
    except (socket.gaierror, UnicodeError):
        raise InvalidParams(f"host {host!r} is not an address or a known name: use one such as 127.0.0.1") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(f"port {port} on {host} is in use: choose another, or 0 for any free one") from None
        cause = error.strerror or error
        raise Unavailable(f"cannot listen on {_authority(host, port)} ({cause}): choose another host or port") from None
    return sockets


async def _generated_token(backend: Backend) -> str:
    """The token that the first node to need one made. It is kept apart, so that a chosen token is never reused."""
    entry = await backend.read_private(GENERATED_TOKEN_KEY)
    if entry.version:
        return str(entry.value)
    token = secrets.token_hex(24)
    try:
        await backend.write_private(GENERATED_TOKEN_KEY, token, if_version=0)
    except Conflict:
        return await _generated_token(backend)
    return token


async def _store_address(backend: Backend, url: str, token: str, settings: GatewaySettings, has_tenants: bool) -> None:
    """For commands on this machine, which find the gateway through the store."""
    address: JsonObject = {"url": url, "token": token}
    if has_tenants:
        address["has_tenants"] = True
    if settings.certificate is not None:
        address["certificate"] = valid_text(str(await trio.Path(settings.certificate).absolute()))
    await backend.write_private(ADDRESS_KEY, address)


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
