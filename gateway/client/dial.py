"""Opens one link to a gateway, and says in one line why if it cannot."""

import contextlib
import os
import ssl
from collections.abc import Awaitable, Callable
from typing import Self
from urllib.parse import quote, urlsplit

import trio
from attrs import evolve, field, frozen
from trio_websocket import ConnectionRejected, WebSocketConnection, wrap_client_stream

from tercet.gateway.protocol.link import HANDSHAKE_SECONDS, SOCKET_OPTIONS, Link, check_token
from tercet.schema.errors import InvalidParams, NotFound, TercetError, Unavailable

MAX_REPLY_BYTES = 2**31
"""A gateway's limit on frames is for requests: a page of a transcript may be larger."""


@frozen
class Address:
    url: str
    host: str
    port: int
    authority: str
    path: str
    token: str = field(repr=False)
    tls: ssl.SSLContext | None

    @classmethod
    def parse(cls, url: str, token: str, tls: ssl.SSLContext | None) -> Self:
        try:
            parts = urlsplit(url)
            is_secure = {"ws": False, "http": False, "wss": True, "https": True}[parts.scheme]
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port or (443 if is_secure else 80)
            path = quote(parts.path or "/", safe="/%")
        except (AttributeError, KeyError, TypeError, ValueError):
            host = ""
        if not host:
            # The URL is not quoted: it may be a console link, which holds the token.
            raise InvalidParams("url must be like 'ws://HOST:PORT' or 'wss://HOST:PORT'")
        if tls is not None and not is_secure:
            raise InvalidParams("ssl_context is given, but url is not encrypted: use 'wss://'")
        if is_secure and tls is None:
            tls = ssl.create_default_context()
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        shown = f"{'wss' if is_secure else 'ws'}://{authority}{path.rstrip('/')}"
        return cls(shown, host, port, authority, path, check_token(token), tls)


async def dial(address: Address, converse: Callable[[Link], Awaitable[None]]) -> None:
    """Runs `converse` on a new link. Whatever goes wrong is raised as a `TercetError`."""

    async def shake_hands(nursery: trio.Nursery, stream: trio.abc.Stream) -> WebSocketConnection:
        headers = [(b"Authorization", f"Bearer {address.token}".encode())]
        return await wrap_client_stream(
            nursery,
            stream,  # type: ignore[arg-type]  # Any stream will do.
            address.authority,
            address.path,
            extra_headers=headers,
            **SOCKET_OPTIONS,
        )

    try:
        with trio.fail_after(HANDSHAKE_SECONDS):
            transport: trio.abc.Stream = await trio.open_tcp_stream(address.host, address.port)
        try:
            if address.tls is not None:
                transport = trio.SSLStream(transport, address.tls, server_hostname=address.host, https_compatible=True)
                with trio.fail_after(HANDSHAKE_SECONDS):
                    await transport.do_handshake()
            link = Link(transport, is_client=True, max_message_bytes=MAX_REPLY_BYTES)
            async with link.opened(shake_hands):
                await converse(link)
        finally:
            await trio.aclose_forcefully(transport)
    except Exception as error:
        cause = _innermost(error)
        # An ASGI application that is mounted under a prefix gets a WebSocket only with the final slash.
        if getattr(cause, "status_code", None) in (403, 404) and not address.path.endswith("/"):
            with contextlib.suppress(NotFound):
                return await dial(evolve(address, path=f"{address.path}/"), converse)
        raise _explain(cause, address.url) from None


def _innermost(error: BaseException) -> BaseException:
    while inner := (error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__):
        error = inner
    return error


def _explain(error: BaseException, url: str) -> TercetError:
    match error:
        case ConnectionRejected(status_code=401):
            return InvalidParams(f"{url} refused the token: it is wrong, has expired, or was revoked")
        case ConnectionRejected(status_code=403):
            return InvalidParams(f"{url} does not let this token in (HTTP 403): check the path and the token")
        case ConnectionRejected(status_code=404):
            return NotFound(f"there is no gateway at {url} (HTTP 404): check the path, which is /t/NAME for a tenant")
        case ConnectionRejected(status_code=503, body=bytes(body)) if body.endswith(b"\n") and len(body) < 300:
            return Unavailable(f"{url} answered HTTP 503: {body.decode(errors='replace').strip()}")
        case ConnectionRejected():
            return Unavailable(f"{url} answered HTTP {error.status_code}: check the address, or try again later")
        case ssl.SSLCertVerificationError():
            return Unavailable(f"cannot trust the certificate of {url} ({error.verify_message}): pass an ssl_context")
        case ssl.SSLError():
            return Unavailable(f"TLS with {url} failed ({error.reason}): check that the gateway has a certificate")
        case trio.TooSlowError() | trio.Cancelled():
            cause = f"no answer within {HANDSHAKE_SECONDS} s"
        case OSError(errno=int(number)) if number > 0:
            cause = os.strerror(number)
        case _:
            cause = f"{error!s:.200}" or type(error).__name__
    return Unavailable(f"cannot reach {url} ({cause}): check the address, and that the gateway is running")
