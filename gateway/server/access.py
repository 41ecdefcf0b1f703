"""The one place where a request's path, origin and token become a caller."""

import hashlib
import hmac
import ipaddress
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import unquote

from attrs import frozen

from tercet.gateway.protocol.tokens import metrics_token, tenant_of
from tercet.gateway.server import rights
from tercet.gateway.server.http import Refusal, RequestHead
from tercet.gateway.server.options import GatewaySettings
from tercet.gateway.server.users import Identity, Users
from tercet.runtime.backend import Backend
from tercet.runtime.runtime import Runtime, backend_of
from tercet.runtime.tenant_stores import check_tenant_name
from tercet.runtime.tenants import Tenants
from tercet.schema.audience import error_for_user
from tercet.schema.errors import InvalidParams, TercetError, Unavailable
from tercet.workspace.connected import ConnectedWorkspaces

BEARER_PREFIX = "bearer."
NO_TENANT = "this server has tenants: add /t/NAME to its address"


@frozen
class Target:
    """What a request asks for. `route` is its path, without the part that names a tenant."""

    route: str
    tenant: str | None = None


@frozen
class Caller:
    """Who is on one connection, and the runtime as far as they reach it."""

    backend: Backend
    identity: Identity
    users: Users

    def message_of(self, error: TercetError) -> str:
        """Only the operator is told where the data directory is."""
        if self.identity.user is not None:
            return error_for_user(error)
        return str(error) if self.identity.is_operator else str(error).replace(str(self.backend.settings.data), "DATA")


class Access:
    def __init__(self, runtime: Runtime, token: str, settings: GatewaySettings, tenants: Tenants | None = None) -> None:
        """With `tenants`, `runtime` is their host, and no request reaches its sessions."""
        self.runtime, self.tenants = runtime, tenants
        self._token, self._digest, self._settings = token, _digest(token), settings
        self.users = Users(backend_of(runtime), settings)

    def target(self, head: RequestHead) -> Target:
        if self.tenants is None or not head.path.startswith("/t/"):
            return Target(head.path or "/")
        name, _, rest = head.path.removeprefix("/t/").partition("/")
        try:
            return Target(f"/{rest}", check_tenant_name(name))
        except InvalidParams as error:
            raise Refusal(404, str(error)) from None

    def allowed_origin(self, head: RequestHead) -> str | None:
        """The request's origin, if the operator has allowed it by name."""
        origin = head.headers.get("origin")
        return origin if origin in self._settings.allowed_origins else None

    async def authorise(self, head: RequestHead, target: Target) -> Identity:
        """Raises `Refusal` unless the request may reach its target."""
        is_foreign = "origin" in head.headers and not self.allowed_origin(head)
        # A page of another site must not even get its visitor's cookies checked.
        identity = None if is_foreign and not self._is_own_origin(head, True) else await self._identify(head, target)
        if is_foreign and not self._is_own_origin(head, identity is not None):
            raise Refusal(403, "this origin is not allowed: add it to the gateway's allowed origins")
        if identity is None:
            reason = "the token is missing or wrong: send Authorization: Bearer TOKEN"
            raise Refusal(401, reason, {"WWW-Authenticate": "Bearer"})
        if identity.tenant != target.tenant:
            raise Refusal(403, "this token is limited to one tenant: use it under that tenant's /t/NAME")
        if identity.user is not None and not rights.ROUTES.fullmatch(target.route):
            raise Refusal(403, "only the operator may use this path")
        return identity

    async def authorise_metrics(self, head: RequestHead, target: Target) -> None:
        """The token for metrics is known nowhere else."""
        wanted = _digest(metrics_token(self._token))
        if not any(hmac.compare_digest(_digest(token), wanted) for token in _offered_tokens(head)):
            await self.authorise(head, target)

    async def _identify(self, head: RequestHead, target: Target) -> Identity | None:
        offered = _offered_tokens(head)
        if any(hmac.compare_digest(_digest(token), self._digest) for token in offered):
            return Identity(target.tenant, is_operator=True)
        if self.tenants and (scopes := {tenant_of(token, self._token) for token in offered} - {None}):
            return Identity(target.tenant if target.tenant in scopes else scopes.pop())
        if identity := await self.users.by_token(offered):
            return identity
        # A browser cannot give a WebSocket that header, and offers its token as a subprotocol.
        user = await self.users.by_host(
            {**({"authorization": f"Bearer {offered[-1]}"} if offered else {}), **head.headers}
        )
        return None if user is None else Identity(target.tenant, user=user)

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
