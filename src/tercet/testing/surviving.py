"""The runtime as a scenario sees it. Like a client that reconnects, it sends again what a crash cut off."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self, cast

from attrs import evolve

from tercet.actors.storage import keyed_state
from tercet.runtime.runtime import Runtime
from tercet.schema.api import SessionHandle
from tercet.schema.errors import Conflict, NotFound
from tercet.schema.ids import MessageId, SessionId
from tercet.schema.json import Json
from tercet.schema.keyed_state import KeyedState
from tercet.schema.values import ActorStatistics, Delta, Event, PermissionReply, PermissionRequest, Receipt, SessionPage
from tercet.testing.host import CrashingHost


class SurvivingRuntime(Runtime):
    def __init__(self, host: CrashingHost) -> None:
        self._host = host

    @property
    def state(self) -> KeyedState:
        return cast(KeyedState, _State(self._host))

    async def create_session(self, id: str | None = None, **options: Any) -> SessionHandle:
        chosen = SessionId.create() if id is None else id
        await self._host.call(lambda runtime: runtime.create_session(chosen, **options))
        return self.session(chosen)

    def session(self, id: str) -> SessionHandle:
        return cast(SessionHandle, _Session(self._host, SessionId.check(id, "session_id")))

    async def list_sessions(self, **options: Any) -> SessionPage:
        return await self._host.call(lambda runtime: runtime.list_sessions(**options))

    async def permission_requests(self, session_id: str | None = None) -> tuple[PermissionRequest, ...]:
        return await self._host.call(lambda runtime: runtime.permission_requests(session_id))

    async def reply_permission(self, id: str, reply: PermissionReply, *, message: str | None = None) -> None:
        await _once(self._host, lambda runtime: runtime.reply_permission(id, reply, message=message), Conflict)

    def statistics(self) -> ActorStatistics:
        return self._host.runtime.statistics()

    async def aclose(self) -> None:
        raise Conflict("crash_everywhere closes the runtime: just return from the scenario")


class _Session:
    def __init__(self, host: CrashingHost, id: str) -> None:
        self._host, self.id = host, id

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        getattr(SessionHandle, name)

        async def call(*arguments: object, **options: object) -> object:
            return await self._host.call(lambda runtime: getattr(runtime.session(self.id), name)(*arguments, **options))

        return call

    async def prompt(self, text: str, *, id: str | None = None, **options: Any) -> Receipt:
        chosen = MessageId.create() if id is None else id
        receipt = await self._host.call(lambda runtime: runtime.session(self.id).prompt(text, id=chosen, **options))
        return evolve(receipt, duplicate=False) if id is None else receipt

    async def delete(self) -> None:
        await _once(self._host, lambda runtime: runtime.session(self.id).delete(), NotFound)

    @contextlib.asynccontextmanager
    async def subscribe(self, *, after: int = 0) -> AsyncIterator[AsyncIterator[Event | Delta]]:
        async with contextlib.AsyncExitStack() as subscriptions:
            stream = _Stream(self._host, self.id, after, subscriptions)
            await self._host.call(stream.opened)
            yield stream


class _Stream:
    def __init__(self, host: CrashingHost, id: str, after: int, subscriptions: contextlib.AsyncExitStack) -> None:
        self._host, self._id, self._after, self._subscriptions = host, id, after, subscriptions
        self._streams: dict[Runtime, AsyncIterator[Event | Delta]] = {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event | Delta:
        item = await self._host.call(self._receive)
        if isinstance(item, Event):
            self._after = item.seq
        return item

    async def opened(self, runtime: Runtime) -> AsyncIterator[Event | Delta]:
        if runtime not in self._streams:
            subscription = runtime.session(self._id).subscribe(after=self._after)
            self._streams[runtime] = await self._subscriptions.enter_async_context(subscription)
        return self._streams[runtime]

    async def _receive(self, runtime: Runtime) -> Event | Delta:
        return await anext(await self.opened(runtime))


class _State:
    """A write of keyed state is not safe to send again, so no crash falls on those of the scenario itself."""

    def __init__(self, host: CrashingHost) -> None:
        self._host = host

    def get(self, namespace: str, key: str) -> Json:
        return self._host.database.read_nowait(lambda sql: keyed_state.get(sql, namespace, key)).value

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        getattr(KeyedState, name)

        async def call(*arguments: object, **options: object) -> object:
            self._host.database.spared += 1
            try:
                return await self._host.call(lambda runtime: getattr(runtime.state, name)(*arguments, **options))
            finally:
                self._host.database.spared -= 1

        return call


async def _once(host: CrashingHost, operation: Callable[[Runtime], Awaitable[None]], done: type[Exception]) -> None:
    """For a call that raises `done` when it is sent again, if the first attempt was committed."""
    attempts = 0

    async def attempt(runtime: Runtime) -> None:
        nonlocal attempts
        attempts += 1
        with contextlib.suppress(*[done] * (attempts > 1)):
            await operation(runtime)

    await host.call(attempt)
