"""HTTP connections to providers, direct or through a proxy. They follow no redirect and keep no cookie."""

import base64
import ipaddress
import ssl
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2
import trio
from attrs import field, frozen

from tercet.models.model import ModelError
from tercet.models.providers.channels import Channel, TcpChannel, TlsChannel, close, receive
from tercet.models.providers.reception import Reception

_MAX_IDLE = 256
_IDLE_SECONDS = 30.0
_CONNECT_SECONDS = 30.0
_DRAIN_BYTES, _DRAIN_SECONDS = 2**20, 0.1
_ONE_WRITE_BYTES = 64 * 2**10
_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@frozen
class Route:
    """The way to an address. `head` is that of each request, up to its length."""

    url: httpx2.URL = field(repr=False)
    proxy: httpx2.URL | None = field(repr=False)
    origin: tuple[str, bytes]
    head: bytes = field(repr=False)


@frozen
class _Idle:
    origin: tuple[str, bytes]
    channel: Channel
    since: float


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

    def route(self, method: str, url: httpx2.URL, headers: dict[str, str]) -> Route:
        proxy, target = self._proxy(url), url.raw_path.decode()
        headers = {"host": url.netloc.decode(), **headers}
        if proxy and proxy.scheme.startswith("http") and url.scheme == "http":
            target, headers = f"http://{url.netloc.decode()}{target}", _credentials(proxy) | headers
        return Route(url, proxy, (url.scheme, url.netloc), _head(method, target, headers))

    @asynccontextmanager
    async def send(self, route: Route, pieces: list[bytes]) -> AsyncIterator[Reception]:
        """Sends the pieces as one body. A failure of the network, in the block too, raises `ModelError`."""
        size = sum(map(len, pieces))
        request = [b"%bcontent-length: %d\r\n\r\n" % (route.head, size), *pieces]
        try:
            # A long history goes from the pieces that its session already holds, without a copy.
            reception = await self._send(route, [b"".join(request)] if size <= _ONE_WRITE_BYTES else request)
            try:
                yield reception
                if not reception.has_ended:
                    await reception.read_rest(_DRAIN_BYTES, _DRAIN_SECONDS)
            finally:
                self._release(route, reception)
        except OSError as error:
            raise ModelError("connection", f"broke the connection ({error})") from None

    def close(self) -> None:
        """Closes the idle connections, and each busy one when its request ends."""
        self._closed = True
        while self._idle:
            close(self._idle.pop().channel)

    async def _send(self, route: Route, request: list[bytes]) -> Reception:
        if channel := self._take_idle(route):
            # A server may close an idle connection just as it is used again. That is no failure of the step.
            with suppress(OSError):
                return await _exchange(channel, request)
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                channel = await self._connect(route)
        except (OSError, trio.TooSlowError) as error:
            raise _unreached(error) from None
        return await _exchange(channel, request)

    def _take_idle(self, route: Route) -> Channel | None:
        self._close_old()
        for back, idle in enumerate(reversed(self._idle), 1):
            if idle.origin == route.origin:
                del self._idle[-back]
                with suppress(OSError):
                    if idle.channel.receive_nowait() is None:
                        return idle.channel
                close(idle.channel)
                break
        return None

    def _release(self, route: Route, reception: Reception) -> None:
        reception.close()
        if reception.is_reusable and not self._closed:
            self._idle.append(_Idle(route.origin, reception.channel, trio.current_time()))
            self._close_old()
        else:
            close(reception.channel)

    def _close_old(self) -> None:
        oldest = trio.current_time() - _IDLE_SECONDS
        while self._idle and (len(self._idle) > _MAX_IDLE or self._idle[0].since < oldest):
            close(self._idle.popleft().channel)

    async def _connect(self, route: Route) -> Channel:
        url, proxy = route.url, route.proxy
        channel: Channel = TcpChannel(await trio.open_tcp_stream(*_address(proxy or url)))
        try:
            if proxy:
                channel = await self._secured(channel, proxy)
                if proxy.scheme.startswith("socks"):
                    await _open_socks_tunnel(channel, proxy, url)
                elif url.scheme == "https":
                    await _open_tunnel(channel, proxy, url)
            return await self._secured(channel, url)
        except BaseException:
            close(channel)
            raise

    async def _secured(self, channel: Channel, url: httpx2.URL) -> Channel:
        if url.scheme != "https":
            return channel
        secured = TlsChannel(channel, self._trusting, url.raw_host.decode())
        await secured.shake_hands()
        return secured

    def _proxy(self, url: httpx2.URL) -> httpx2.URL | None:
        given = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not given or is_local(url.host) or proxy_bypass_environment(url.netloc.decode(), self._proxies):
            return None
        with suppress(httpx2.InvalidURL):
            proxy = httpx2.URL(given if "://" in given else f"http://{given}")
            if proxy.scheme in _PORTS and proxy.host and (proxy.port or 0) < 2**16:
                return proxy
        message = f"cannot be reached through this proxy: set {url.scheme.upper()}_PROXY to an http:// address"
        raise ModelError("invalid_request", message)

    @cached_property
    def _trusting(self) -> ssl.SSLContext:
        context = httpx2.create_ssl_context()
        context.set_alpn_protocols(["http/1.1"])
        return context


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


async def _exchange(channel: Channel, request: list[bytes]) -> Reception:
    """Sends a request, and reads the head of its response. After a failure the channel is closed."""
    reception = Reception(channel)
    try:
        # A server that refuses a large request may hang up before its end, and still say why.
        with suppress(ConnectionError):
            for piece in request:
                await channel.send(piece)
        await reception.read_head()
    except BaseException:
        close(channel)
        raise
    return reception


async def _open_tunnel(channel: Channel, proxy: httpx2.URL, url: httpx2.URL) -> None:
    host, port = _address(url)
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    await channel.send(_head("CONNECT", target, {"host": target, **_credentials(proxy)}) + b"\r\n")
    await (reception := Reception(channel)).read_head()
    if reception.status >= 300:
        raise ConnectionError(f"the proxy answered HTTP {reception.status}")


async def _open_socks_tunnel(channel: Channel, proxy: httpx2.URL, url: httpx2.URL) -> None:
    """RFC 1928 and 1929: each message, and the second byte of the reply that accepts it."""

    def counted(text: str) -> bytes:
        return bytes([len(data := text.encode()[:255])]) + data

    host, port = _address(url)
    login = [(b"\5\1\2", b"\2"), (b"\1" + counted(proxy.username) + counted(proxy.password), b"\0")]
    connect = (b"\5\1\0\3" + counted(host) + port.to_bytes(2), b"\0")
    for message, accepted in (*(login if proxy.username else [(b"\5\1\0", b"\0")]), connect):
        await channel.send(message)
        if (await receive(channel))[1:2] != accepted:
            raise ConnectionError("the SOCKS proxy refused")


def _head(method: str, target: str, headers: dict[str, str]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "".join(f"{line}\r\n" for line in lines).encode()


def _address(url: httpx2.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or _PORTS[url.scheme]


def _credentials(proxy: httpx2.URL) -> dict[str, str]:
    pair = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
    return {"proxy-authorization": f"Basic {pair}"} if proxy.userinfo else {}


def _unreached(error: Exception) -> ModelError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return ModelError("invalid_request", f"is not trusted ({error.verify_message}): name its CA in SSL_CERT_FILE")
    reason = str(error) or f"no answer in {_CONNECT_SECONDS:g} s"
    failure = ModelError("connection", f"cannot be reached ({reason}): check the base URL and that the server runs")
    failure._was_never_sent = True
    return failure
