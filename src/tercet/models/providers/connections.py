"""HTTP connections to providers.

httpx2's pool walks all of its connections whenever a request starts or ends, which is quadratic in the number of
streams. So each stream has a transport of its own with one connection, and the idle ones wait here on a stack.
Transports follow no redirect and keep no cookie.
"""

import ipaddress
import ssl
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2
import trio
from attrs import frozen

from tercet.models.model import ModelError

_MAX_IDLE = 256
_IDLE_SECONDS = 30.0
_CONNECT_SECONDS = 30.0
_DRAIN_SECONDS = 0.1
_ONE_WRITE_BYTES = 64 * 2**10


@frozen
class Reception:
    """A response whose body is still to be read."""

    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]


@frozen
class _Idle:
    origin: tuple[str, bytes]
    transport: httpx2.AsyncHTTPTransport
    since: float


class _Body(httpx2.AsyncByteStream):
    """Sends a long history from the pieces that its session already holds, without a copy."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.size = sum(map(len, pieces))
        self._pieces = [b"".join(pieces)] if self.size <= _ONE_WRITE_BYTES else pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            yield piece


class Connections:
    """Any number of concurrent requests, and a bounded number of idle connections."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._proxies = {
            name: value
            for name in ("http", "https", "all", "no")
            if (value := environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY"))
        }
        self._idle: deque[_Idle] = deque()
        self._closed = False

    @asynccontextmanager
    async def send(
        self, method: str, url: httpx2.URL, headers: dict[str, str], pieces: list[bytes]
    ) -> AsyncIterator[Reception]:
        """Sends the pieces as one body. A failure of the network, in the block too, raises `ModelError`."""
        body = _Body(pieces)
        request = httpx2.Request(
            method,
            url,
            headers={"host": url.netloc.decode(), "content-length": str(body.size), **headers},
            stream=body,
            extensions={"timeout": {"connect": _CONNECT_SECONDS}},
        )
        try:
            transport, response = await self._send(request)
            chunks, reusable = response.aiter_bytes(), False
            try:
                yield Reception(response.status_code, response.headers, chunks)
                with trio.move_on_after(_DRAIN_SECONDS), suppress(httpx2.HTTPError):
                    async for _ in chunks:
                        pass
                    reusable = response.http_version == "HTTP/1.1" and response.headers.get("connection") != "close"
            finally:
                with trio.CancelScope(shield=True):
                    await _finish(response, chunks)
                    await self._release(url, transport, reusable)
        except (httpx2.HTTPError, OSError) as error:
            raise _network_failure(error) from None

    async def aclose(self) -> None:
        """Closes the idle connections, and each busy one when its request ends."""
        self._closed = True
        with trio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().transport.aclose()

    async def _send(self, request: httpx2.Request) -> tuple[httpx2.AsyncHTTPTransport, httpx2.Response]:
        if transport := self._take_idle(request.url):
            # A server may close an idle connection just as it is used again. That is no failure of the step.
            with suppress(httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError):
                return transport, await transport.handle_async_request(request)
        transport = self._open(request.url)
        return transport, await transport.handle_async_request(request)

    def _take_idle(self, url: httpx2.URL) -> httpx2.AsyncHTTPTransport | None:
        origin = (url.scheme, url.netloc)
        for back, idle in enumerate(reversed(self._idle), 1):
            if idle.origin == origin:
                del self._idle[-back]
                return idle.transport
        return None

    async def _release(self, url: httpx2.URL, transport: httpx2.AsyncHTTPTransport, reusable: bool) -> None:
        now = trio.current_time()
        if reusable and not self._closed:
            self._idle.append(_Idle((url.scheme, url.netloc), transport, now))
        else:
            await transport.aclose()
        while self._idle and (len(self._idle) > _MAX_IDLE or now - self._idle[0].since > _IDLE_SECONDS):
            await self._idle.popleft().transport.aclose()

    def _open(self, url: httpx2.URL) -> httpx2.AsyncHTTPTransport:
        context = self._trusting if url.scheme == "https" else self._unused
        limits = httpx2.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
        try:
            return httpx2.AsyncHTTPTransport(verify=context, limits=limits, proxy=self._proxy(url))
        except (ValueError, ImportError, httpx2.InvalidURL):
            message = f"cannot be reached through this proxy: set {url.scheme.upper()}_PROXY to an http:// address"
            raise ModelError("invalid_request", message) from None

    def _proxy(self, url: httpx2.URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or is_local(url.host) or proxy_bypass_environment(url.netloc.decode(), self._proxies):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @cached_property
    def _trusting(self) -> ssl.SSLContext:
        return httpx2.create_ssl_context()

    @cached_property
    def _unused(self) -> ssl.SSLContext:
        """A transport without a context loads every certificate authority, even for plain HTTP."""
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def _finish(response: httpx2.Response, chunks: AsyncIterator[bytes]) -> None:
    """Reading on after the close unwinds httpx2's nested generators, which it would leave to the collector."""
    with suppress(httpx2.HTTPError, httpx2.StreamError, OSError):
        await response.aclose()
        with trio.move_on_after(_DRAIN_SECONDS):
            async for _ in chunks:
                pass


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _network_failure(error: Exception) -> ModelError:
    cause: BaseException = error
    for _ in range(8):
        cause = cause.__cause__ or cause.__context__ or cause
    reason = str(error) or str(cause) or type(error).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ModelError("invalid_request", f"is not trusted ({cause.verify_message}): name its CA in SSL_CERT_FILE")
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        failure = ModelError("connection", f"cannot be reached ({reason}): check the base URL and that the server runs")
        failure._was_never_sent = True
        return failure
    return ModelError("connection", f"broke the connection ({reason})")
