"""Who a user is: from a token that the operator made, or from the host's `authenticate`. And when that ends."""

import contextlib
import hashlib
import inspect
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta

import trio
from attrs import define, field

from tercet.actors.storage import erasure
from tercet.gateway.server.heavy_users import HeavyUsers
from tercet.gateway.server.http import Refusal
from tercet.gateway.server.options import GatewaySettings
from tercet.runtime.backend import Backend
from tercet.runtime.erasure import scrub
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.events import timestamp
from tercet.schema.values import User
from tercet.user_code import raise_if_ending, run_abandonable

TOKEN_PREFIX = "tercet_user_"
MAX_EXPIRES_SECONDS = 100 * 366 * 86_400
LOOK_SECONDS = 1
"""How soon a connection ends after its token has expired, or was revoked through another gateway."""
logger = logging.getLogger("tercet.gateway")


@define(eq=False)
class Identity:
    """Who is on one connection. One that is neither a user nor the operator has a tenant's token."""

    tenant: str | None
    is_operator: bool = False
    user: User | None = None
    token_hash: str | None = field(default=None, repr=False)
    has_ended: bool = False
    connected_at: str = ""

    def check_not_ended(self) -> None:
        if self.has_ended:
            raise Refusal(401, "the token has expired, or was revoked", {"WWW-Authenticate": "Bearer"})


class Users:
    def __init__(self, backend: Backend, settings: GatewaySettings) -> None:
        """With tenants, `backend` is their host's, so that checking a token opens no tenant."""
        self._backend, self._settings = backend, settings
        self._connected: dict[Identity, trio.CancelScope] = {}
        self._heavy = HeavyUsers()

    async def admit(self, identity: Identity, backend: Backend, size: int) -> None:
        """Lets a user's request of `size` bytes in. Only a heavy user's ever waits."""
        placement = backend.core.store.placement
        user = (identity.tenant, identity.user and identity.user.id)
        await self._heavy.admit(user, size, lambda: bool(placement.copies.committing) or placement.scans.is_in_use)

    async def create_token(self, tenant: str | None, user: User, expires_seconds: float | None) -> str:
        expires_at = None
        if expires_seconds is not None:
            if not 0 < expires_seconds <= MAX_EXPIRES_SECONDS:
                raise InvalidParams(f"expires_seconds must be above 0 and at most {MAX_EXPIRES_SECONDS:,}")
            expires_at = timestamp(datetime.now(UTC) + timedelta(seconds=expires_seconds))
        token = TOKEN_PREFIX + secrets.token_hex(32)
        await self._backend.add_token(_hash(token), tenant or "", user, expires_at)
        return token

    async def revoke(self, tenant: str | None, user_id: str) -> None:
        await self._backend.revoke_tokens(tenant or "", user_id)
        for identity in self._connected:
            if identity.user and (identity.tenant, identity.user.id) == (tenant, user_id):
                self._end(identity)

    async def scrub(self) -> None:
        """Clears revoked tokens out of the files of the store that held them."""
        await scrub(self._backend.core)

    async def by_token(self, offered: Sequence[str]) -> Identity | None:
        hashes = [_hash(token) for token in offered if token.startswith(TOKEN_PREFIX)]
        try:
            holders = await self._backend.token_holders(hashes) if hashes else {}
        except Unavailable:
            raise Refusal(503, "the token cannot be checked now: try again later", {"Retry-After": "1"}) from None
        return next((Identity(tenant or None, False, user, hash) for hash, (tenant, user) in holders.items()), None)

    async def by_host(self, headers: Mapping[str, str]) -> User | None:
        if (authenticate := self._settings.authenticate) is None:
            return None

        async def ask() -> object:
            if not inspect.isawaitable(answer := authenticate(headers)):
                raise TypeError("it must be an async function: define it with `async def`")
            return await answer

        with trio.move_on_after(seconds := self._settings.request_timeout_seconds):
            try:
                user = await run_abandonable("authenticate", "gateway", ask, on_host=True)
                if not (user is None or isinstance(user, User)):
                    raise TypeError(f"it must return a tercet.User or None, not {type(user).__name__}")
            except BaseException as error:
                raise_if_ending(error)
                logger.error("authenticate failed", exc_info=error)
                raise Refusal(500, "the caller could not be authenticated: the server's log has the cause") from None
            return user
        logger.warning("authenticate gave no answer within %g s", seconds)
        raise Refusal(503, "the caller could not be authenticated in time: try again later", {"Retry-After": "1"})

    @contextlib.contextmanager
    def connected(self, identity: Identity, scope: trio.CancelScope) -> Iterator[None]:
        """Cancels `scope` if the user's access ends during the block."""
        self._connected[identity], identity.connected_at = scope, self._backend.core.store.placement.now()
        try:
            yield
        finally:
            del self._connected[identity]

    async def watch(self) -> None:
        while True:
            await trio.sleep(LOOK_SECONDS)
            if hashes := {each: each.token_hash for each in self._connected if each.token_hash}:
                with contextlib.suppress(Unavailable):
                    valid = await self._backend.token_holders(list(set(hashes.values())))
                    for identity, hash in hashes.items():
                        if hash not in valid and identity in self._connected:
                            self._end(identity)

            if by_host := [each for each in self._connected if each.user and not (each.token_hash or each.tenant)]:
                with contextlib.suppress(Unavailable):
                    await self._end_erased(by_host)

    async def _end_erased(self, identities: Sequence[Identity]) -> None:
        """Those whom the host's `authenticate` let in have no token that could be missed."""
        entry = await self._backend.read_private(erasure.DISMISSED_USERS)
        erased_at = {digest: time for time, digest in entry.value or ()}
        for identity in identities:
            is_erased = identity.user and erased_at.get(erasure.digest(identity.user.id), "") > identity.connected_at
            if is_erased and identity in self._connected:
                self._end(identity)

    def _end(self, identity: Identity) -> None:
        identity.has_ended = True
        self._connected[identity].cancel()


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
