"""The one place where a request's path, origin and token become a runtime."""

import hashlib
import hmac
import ipaddress
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import unquote

from attrs import frozen

from tercet.gateway.protocol.tokens import tenant_of
from tercet.gateway.server.http import Refusal, RequestHead
from tercet.gateway.server.options import GatewaySettings
from tercet.runtime.backend import Backend
from tercet.runtime.runtime import Runtime, backend_of
from tercet.runtime.tenant_stores import check_tenant_name
from tercet.runtime.tenants import Tenants
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.workspace.connections import ConnectedWorkspaces

BEARER_PREFIX = "bearer."
NO_TENANT = "this server has tenants: add /t/NAME to its address"


@frozen
class Target:
    """What a request asks for. `route` is its path, without the part that names a tenant."""

    route: str
    tenant: str | None = None


@frozen
class Caller:
    """Who is on one connection, and the runtime that they reach. Only the operator may learn the server's paths."""

    runtime: Runtime
    tenant: str | None = None
    is_operator: bool = True

    @property
    def backend(self) -> Backend:
        return backend_of(self.runtime)


class Access:
    def __init__(self, runtime: Runtime, token: str, settings: GatewaySettings, tenants: Tenants | None = None) -> None:
        """With `tenants`, `runtime` is their host, and no request reaches its sessions."""
        self.runtime, self.tenants = runtime, tenants
        self._token, self._digest, self._settings = token, _digest(token), settings

    def target(self, head: RequestHead) -> Target:
        if self.tenants is None or not head.path.startswith("/t/"):
            return Target(head.path)
        name, _, rest = head.path.removeprefix("/t/").partition("/")
        try:
            return Target(f"/{rest}", check_tenant_name(name))
        except InvalidParams as error:
            raise Refusal(404, str(error)) from None

    def allowed_origin(self, head: RequestHead) -> str | None:
        """The request's origin, if the operator has allowed it by name."""
        origin = head.headers.get("origin")
        return origin if origin in self._settings.allowed_origins else None

    def authorise(self, head: RequestHead, target: Target) -> bool:
        """Raises `Refusal` unless the request may reach its target. Returns whether it has the operator's token."""
        offered = _offered_tokens(head)
        is_operator = any(hmac.compare_digest(_digest(token), self._digest) for token in offered)
        scopes = {tenant_of(token, self._token) for token in offered} - {None} if self.tenants else set()
        has_token = is_operator or bool(scopes)
        if "origin" in head.headers and not self.allowed_origin(head) and not self._is_own_origin(head, has_token):
            raise Refusal(403, "this origin is not allowed: add it to the gateway's allowed origins")
        if not has_token:
            reason = "the token is missing or wrong: send Authorization: Bearer TOKEN"
            raise Refusal(401, reason, {"WWW-Authenticate": "Bearer"})
        if not is_operator and target.tenant not in scopes:
            raise Refusal(403, "this token is limited to one tenant: use it under that tenant's /t/NAME")
        return is_operator

    async def runtime_of(self, target: Target) -> AbstractContextManager[Runtime]:
        """Enter it at once. A tenant stays open during the block, which is cancelled if the tenant crashes."""
        if self.tenants is None:
            return nullcontext(self.runtime)
        try:
            return (await self.tenants.hold(_named_tenant(target))).entered()
        except Unavailable as error:
            raise Refusal(503, str(error), {"Retry-After": "1"}) from None

    def workspaces_of(self, target: Target) -> ConnectedWorkspaces:
        return (
            backend_of(self.runtime).workspaces
            if self.tenants is None
            else self.tenants.workspaces(_named_tenant(target))
        )

    def _is_own_origin(self, head: RequestHead, has_token: bool) -> bool:
        host = head.headers.get("host", "").lower()
        if head.headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            return False
        # Any site can point a name of its own at this address, so a name proves nothing without the token.
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        return has_token or name in ("localhost", self._settings.host.lower()) or _is_address(name)


def _named_tenant(target: Target) -> str:
    if target.tenant is None:
        raise Refusal(404, NO_TENANT)
    return target.tenant


def _offered_tokens(head: RequestHead) -> list[str]:
    """At most one from each place, so that a request cannot try many."""
    scheme, _, token = head.headers.get("authorization", "").partition(" ")
    offered = [token.strip()] if scheme.lower() == "bearer" else []
    for protocol in head.items("sec-websocket-protocol"):
        if protocol.startswith(BEARER_PREFIX):
            token = protocol.removeprefix(BEARER_PREFIX)
            return [*offered, token, unquote(token)]
    return offered


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not give away the token's."""
    return hashlib.sha256(token.encode()).digest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
