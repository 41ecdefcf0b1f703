"""How everything else reaches storage: writes go to the actor's address, and reads go straight to the stores."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import attrs
import orjson
import trio

from tercet.actors.mailbox import Address
from tercet.actors.request import Reply, Request
from tercet.actors.session.machine.state import Head, SessionState
from tercet.actors.storage import keyed_state, queries
from tercet.actors.storage.cache.hot import Untrusted
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.placement import Placement
from tercet.schema.errors import Damaged, Forbidden, Unavailable
from tercet.schema.ids import SessionId
from tercet.schema.values import StateEntry

P = ParamSpec("P")
T = TypeVar("T")


class Store:
    user: str | None = None
    """Whose sessions it is limited to."""

    def __init__(self, placement: Placement, address: Address[Request[Any]]) -> None:
        self.placement, self.database = placement, placement.database
        self.closed = False
        self._copies, self._address = placement.copies, address

    def submit(self, request: Request[T]) -> Reply[T]:
        """Queues a write behind those submitted before it."""
        self._check_open()
        return self._address.ask_nowait(request)

    async def write(self, request: Request[T]) -> T:
        """Returns once the write is durable. Cancelling this does not withdraw it."""
        self._check_open()
        return await self._address.ask(request)

    async def read(self, query: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a small query. It may return without a checkpoint."""
        self._check_open()
        return await self.database.read(lambda sql: query(sql, *args, **kwargs))

    async def scan(self, query: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a long query on one snapshot, off the event loop. Users take turns."""
        async with self.placement.scans.turn(self.user):
            self._check_open()
            return await self.database.scan(lambda sql: query(sql, *args, **kwargs))

    async def head(self, session_id: str) -> Head:
        await trio.lowlevel.checkpoint()
        self._check_open()
        return self._copies.latest(session_id) or await self.read(queries.head, session_id)

    async def of_one_session(self, session_id: str, read: Callable[[], Awaitable[T]]) -> T:
        """The session must be there before `read` and after it, since its id may pass to another owner."""
        before, result = await self.head(SessionId.check(session_id, "session_id")), await read()
        if (await self.head(session_id)).log_id != before.log_id:
            raise queries.no_session(session_id)
        return result

    def current(self, session_id: str) -> SessionState | None:
        """A session as of the last commit that was published, if the writer has it at hand."""
        return self._copies.current.get(session_id)

    async def state_to_claim(self, session_id: str) -> SessionState:
        return self._copies.to_claim(session_id) or await self.read(queries.state, session_id)

    def entry_nowait(self, namespace: str, key: str, *, optional: bool = False) -> StateEntry:
        """Keyed state from the hot plane, or from SQL while that is not trusted. Any thread may call this.

        An `optional` entry reads as absent where the alternative is to block on a database server.
        """
        try:
            stored = self._copies.hot.get(keyed_state.hot_key(namespace, key))
        except Untrusted:
            self._check_open()
            read = self.placement.peek if optional else self.database.read_nowait
            return read(lambda sql: keyed_state.get(sql, namespace, key)) or keyed_state.ABSENT
        if stored is None:
            return keyed_state.ABSENT
        version, value = orjson.loads(stored)
        return StateEntry(value=value, version=version)

    async def patiently(self, read: Callable[[], Awaitable[T]]) -> T:
        """Repeats a read while a database server is away. A fault of the embedded file is raised at once."""
        while True:
            try:
                return await read()
            except self.placement.passing_faults:
                await trio.sleep(0.25)

    def _check_open(self) -> None:
        if self.closed:
            raise Unavailable("the runtime has stopped")


class UserStore(Store):
    """The store as one user reaches it. A write is checked in its own transaction, or else refused."""

    def __init__(self, store: Store, user: str) -> None:
        super().__init__(store.placement, store._address)
        self.user, self._store = user, store

    def submit(self, request: Request[T]) -> Reply[T]:
        return super().submit(self._marked(request))

    async def write(self, request: Request[T]) -> T:
        return await super().write(self._marked(request))

    async def head(self, session_id: str) -> Head:
        with contextlib.suppress(Damaged):
            if (head := await super().head(session_id)).owned_by == self.user:
                return head
        raise queries.no_session(session_id)

    def current(self, session_id: str) -> SessionState | None:
        state = super().current(session_id)
        return state if state and state.owned_by == self.user else None

    def _marked(self, request: Request[T]) -> Request[T]:
        if not hasattr(request, "for_user"):
            raise Forbidden("only the operator may do this")
        marked: Request[T] = attrs.evolve(cast(Any, request), for_user=self.user)
        return marked

    def _check_open(self) -> None:
        self._store._check_open()
