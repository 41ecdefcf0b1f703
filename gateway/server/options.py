"""A gateway's options, checked before anything is bound or stored."""

import math
import os
import re
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeAlias, TypedDict

from attrs import field, frozen

from tercet.gateway.protocol.link import KEEPALIVE_SECONDS, check_token
from tercet.schema.arguments import check_integer, check_name
from tercet.schema.errors import InvalidParams
from tercet.schema.values import User

_match_origin = re.compile(r"([a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)/?").fullmatch


Authenticate: TypeAlias = Callable[[Mapping[str, str]], Awaitable[User | None]]


class AccessOptions(TypedDict, total=False):
    """The keyword arguments of `AsgiGateway`."""

    token: str | None
    authenticate: Authenticate | None
    allowed_origins: Collection[str]
    max_frame_bytes: int
    max_connections: int
    max_requests: int
    max_waits: int
    max_subscriptions: int
    max_queued_bytes: int
    keepalive_seconds: float
    request_timeout_seconds: float


class GatewayOptions(AccessOptions, total=False):
    """The keyword arguments of `serve`."""

    host: str
    port: int
    certificate: str | os.PathLike[str] | None
    key: str | os.PathLike[str] | None


def _read_origins(origins: Collection[str]) -> frozenset[str]:
    if isinstance(origins, str) or not isinstance(origins, Collection):
        raise InvalidParams(f"allowed_origins must be a list of origins, not {origins!r:.60}")
    return frozenset(map(_read_origin, origins))


def _read_origin(origin: str) -> str:
    if not (found := isinstance(origin, str) and _match_origin(origin.lower())):
        raise InvalidParams(f"an allowed origin must be like 'https://app.example:8443', not {origin!r:.80}")
    # Browsers leave out a scheme's own port.
    return found[1].removesuffix(":443" if found[1].startswith("https:") else ":80")


@frozen(kw_only=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default=None, repr=False)
    authenticate: Authenticate | None = None
    allowed_origins: frozenset[str] = field(default=(), converter=_read_origins)
    certificate: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    max_frame_bytes: int = 16 * 2**20
    max_connections: int = 10_000
    max_requests: int = 256
    max_waits: int = 10_000
    max_subscriptions: int = 10_000
    max_queued_bytes: int = 64 * 2**20
    keepalive_seconds: float = KEEPALIVE_SECONDS
    request_timeout_seconds: float = 10

    def __attrs_post_init__(self) -> None:
        check_name(self.host, "host", 255)
        check_integer(self.port, "port", 0, 65_535)
        if self.token is not None:
            check_token(self.token)
        if not (self.authenticate is None or callable(self.authenticate)):
            raise InvalidParams(f"authenticate must be an async function of the headers, not {self.authenticate!r:.60}")
        for name in ("max_connections", "max_requests", "max_waits", "max_subscriptions"):
            check_integer(getattr(self, name), name, 1)
        for name in ("max_frame_bytes", "max_queued_bytes"):
            check_integer(getattr(self, name), name, 1024)
        for name in ("keepalive_seconds", "request_timeout_seconds"):
            seconds = getattr(self, name)
            if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
                raise InvalidParams(f"{name} must be a number above 0, not {seconds!r:.60}")


def make_settings(options: Mapping[str, Any], kind: type = GatewayOptions) -> GatewaySettings:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise InvalidParams(f"unknown option {min(unknown)!r} (known: {', '.join(kind.__annotations__)})")
    return GatewaySettings(**options)


def load_tls(settings: GatewaySettings) -> ssl.SSLContext | None:
    certificate, key = settings.certificate, settings.key
    if certificate is None:
        if key is not None:
            raise InvalidParams("key is given without a certificate: give both, or neither")
        return None

    def refuse_password() -> str:
        raise InvalidParams(f"the key in {key or certificate} has a passphrase: give one that has none")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except (OSError, TypeError, ValueError) as error:
        is_missing = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
        cause = getattr(error, "strerror", "") if is_missing else "they do not match, or are not PEM"
        raise InvalidParams(
            f"cannot use the certificate {certificate} with the key {key or certificate} ({cause}): "
            "give a PEM certificate and its private key"
        ) from None
    return context
