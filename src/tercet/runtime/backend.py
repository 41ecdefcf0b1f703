"""The inside of a runtime, as its own handles and a gateway use it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import orjson
import trio
from attrs import evolve, frozen

from tercet.actors.session.followers import Subscription
from tercet.actors.session.machine.state import Summary
from tercet.actors.storage import keyed_state, tokens
from tercet.actors.storage.batch import SetState
from tercet.actors.storage.state import StoredState
from tercet.bridge.loops import current_loop
from tercet.bridge.proxies import Updates
from tercet.runtime import verbs
from tercet.runtime.core import Core
from tercet.runtime.handlers import handler_of
from tercet.schema import audience
from tercet.schema.arguments import check_flag, check_integer
from tercet.schema.errors import Unavailable
from tercet.schema.events import Record
from tercet.schema.ids import SessionId
from tercet.schema.json import Json
from tercet.schema.maintenance import Imported
from tercet.schema.updates import Delta, Synced, Update
from tercet.schema.values import ActorStatistics, StateEntry, User
from tercet.schema.verbs import Verb

T = TypeVar("T")


@frozen
class Load:
    """`actors` are the top of the tree: below it, actors are named after sessions."""

    actors: Sequence[ActorStatistics]
    session_actors: int
    drains: int
    subscriptions: int


class Backend:
    """Implements `Transport`."""

    def __init__(self, core: Core) -> None:
        self.tree, self.counters, self.workspaces = core.tree, core.statistics, core.workspaces
        self.settings, self.locations, self.state = (
            core.settings,
            core.locations,
            StoredState(core.store, core.settings.max_json_depth),
        )
        self.loop, self.core = current_loop(), core
        self._core, self._store = core, core.store

    def for_user(self, user: str) -> "Backend":
        return UserBackend(self._core.for_user(user))

    @property
    def agents(self) -> tuple[str, ...]:
        """The names of those that its caller may choose."""
        return self.locations.offered

    def shown(self, value: T) -> T:
        """What its caller may see of a value."""
        return value

    async def call(self, verb: Verb, params: Any) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.start(verb, params)

    def start(self, verb: Verb, params: Any) -> Awaitable[Any]:
        """A prompt is queued by this call itself, so that prompts keep their order."""
        arguments = vars(params)
        if arguments.get("session_id") is not None:
            SessionId.check(params.session_id, "session_id")
            if verb.kind in ("read", "wait"):
                return self._reading(params.session_id, partial(handler_of(verb.name), self._core, **arguments))
        return handler_of(verb.name)(self._core, **arguments)

    def _reading(self, session_id: str, read: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return read() if self._store.user is None else self._store.of_one_session(session_id, read)

    @asynccontextmanager
    async def subscribe(self, session_id: str, after: int, progress: bool) -> AsyncIterator[AsyncIterator[Update]]:
        with self.subscription(session_id, after, progress) as subscription:
            head = await self._store.head(session_id)
            try:
                yield _Stream(subscription, self.shown, head)
            finally:
                subscription.end(Unavailable("the subscription is closed"))

    async def import_log(self, log: bytes) -> Imported:
        from tercet.runtime import maintenance

        return await maintenance.import_log(self._core, log)

    # For a gateway, which sends events without decoding them.

    @contextmanager
    def subscription(self, session_id: str, after: int, progress: bool) -> Iterator[Subscription]:
        hub, id = self._core.services.hub, SessionId.check(session_id, "session_id")
        subscription = Subscription(
            hub, self._store, id, check_integer(after, "after", 0), check_flag(progress, "progress")
        )
        with hub.following(subscription):
            yield subscription

    async def check_exists(self, session_id: str) -> None:
        """Passes while a database server is away: a subscription waits for that, and ends if there is no session."""
        with suppress(*() if self._store.user else self._store.placement.passing_faults):
            await self._store.head(session_id)

    async def records(self, session_id: str, after: int, limit: int) -> tuple[list[Record], bool]:
        id = SessionId.check(session_id, "session_id")
        records, more = await self._reading(id, partial(verbs.read_records, self._core, id, after, limit))
        return list(map(self.shown, records)), more

    def keep_secret(self, secret: str) -> None:
        """Keeps a value out of commands' environments."""
        self._core.secrets.add(secret)

    async def read_private(self, key: str) -> StateEntry:
        """Keyed state that no caller can reach."""
        return await self._store.read(keyed_state.get, keyed_state.PRIVATE_NAMESPACE, key)

    async def write_private(self, key: str, value: Json, *, if_version: int | None = None) -> None:
        await self._store.write(SetState(keyed_state.PRIVATE_NAMESPACE, key, orjson.dumps(value).decode(), if_version))

    async def add_token(self, hash: str, tenant: str, user: User, expires_at: str | None) -> None:
        await self._store.write(tokens.AddToken(hash, tenant, user, expires_at or tokens.NEVER))

    async def revoke_tokens(self, tenant: str, user_id: str) -> None:
        await self._store.write(tokens.RevokeTokens(tenant, user_id))

    async def token_holders(self, hashes: Sequence[str]) -> dict[str, tuple[str, User]]:
        return await (self._store.scan if len(hashes) > 100 else self._store.read)(tokens.holders, hashes)

    def load(self) -> Load:
        sessions, followers = self._core.sessions, self._core.services.hub.followers.values()
        subscriptions = sum(isinstance(each, Subscription) for group in followers for each in group)
        live = self.tree.session_actors.statistics().child_count
        return Load(self.tree.statistics().children, live, len(sessions.drains), subscriptions)


class UserBackend(Backend):
    """To it, other owners' sessions do not exist, and all that it gives has passed through `audience`."""

    @property
    def agents(self) -> tuple[str, ...]:
        return self.locations.for_users

    def shown(self, value: T) -> T:
        return audience.for_user(value)

    def start(self, verb: Verb, params: Any) -> Awaitable[Any]:
        async def shown(started: Awaitable[Any]) -> Any:
            result = self.shown(await started)
            is_summary = verb.name == "session.compact" and result.text
            return evolve(result, text=audience.WITHHELD) if is_summary else result

        return shown(super().start(verb, params))


class _Stream(Updates):
    def __init__(self, subscription: Subscription, shown: Callable[[Any], Any], head: Summary) -> None:
        super().__init__(partial(_receive, subscription, shown))
        self._subscription, self._shown = subscription, shown
        self.began_with = head.seq, head.status
        """For a front end, which would otherwise read the session again."""

    def offer_text_to(self, take: Callable[[Delta], bool]) -> None:
        """For a front end. See `Subscription.on_text`."""
        self._subscription.on_text = lambda delta: take(self._shown(delta))


async def _receive(subscription: Subscription, shown: Callable[[Any], Any]) -> list[Update]:
    notices = [shown(each) for each in await subscription.receive() if not isinstance(each, Synced)]
    return [each.event() if isinstance(each, Record) else each for each in notices]
