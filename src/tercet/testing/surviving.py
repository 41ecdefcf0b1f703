"""The runtime as a scenario sees it. Like a client that reconnects, it sends again what a crash cut off."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, cast

from tercet.actors.storage import keyed_state
from tercet.bridge.proxies import Updates, portable, portable_transport
from tercet.runtime.runtime import Runtime, backend_of
from tercet.schema.errors import Conflict, NotFound
from tercet.schema.json import Json
from tercet.schema.keyed_state import KeyedState
from tercet.schema.updates import Update
from tercet.schema.values import ActorStatistics, Event
from tercet.schema.verbs import Transport, Verb
from tercet.testing.host import CrashingHost

Caller: TypeAlias = Callable[[Callable[[Runtime], Awaitable[Any]]], Awaitable[Any]]
"""Applies an operation to whichever runtime is up."""

# What a verb raises when it is sent again, if its first attempt was committed.
_ALREADY_DONE = {
    "session.delete": NotFound,
    "permission.reply": Conflict,
    "session.resolve_call": Conflict,
    "schedule.delete": NotFound,
    "grant.revoke": NotFound,
}


class SurvivingRuntime(Runtime):
    def __init__(self, host: CrashingHost, call: Caller) -> None:
        self._host, self._transport = host, portable_transport(cast(Transport, _Resending(call)))
        self._surviving_state = portable(cast(KeyedState, _State(host, call)))

    @property
    def state(self) -> KeyedState:
        return self._surviving_state

    def statistics(self) -> ActorStatistics:
        return self._host.runtime.statistics()

    async def aclose(self) -> None:
        raise Conflict("crash_everywhere closes the runtime: just return from the scenario")


class _Resending:
    def __init__(self, call: Caller) -> None:
        self._call = call

    async def call(self, verb: Verb, params: Any) -> Any:
        attempts = itertools.count()

        async def attempt(params: Any, runtime: Runtime) -> Any:
            is_done = [_ALREADY_DONE[verb.name]] if next(attempts) and verb.name in _ALREADY_DONE else []
            with contextlib.suppress(*is_done):
                return await backend_of(runtime).call(verb, params)

        return await verb.send_repeatably(params, lambda params: self._call(partial(attempt, params)))

    @contextlib.asynccontextmanager
    async def subscribe(self, session_id: str, after: int, progress: bool) -> AsyncIterator[AsyncIterator[Update]]:
        async with contextlib.AsyncExitStack() as subscriptions:
            stream = _Stream(self._call, session_id, after, progress, subscriptions)
            await self._call(stream.opened)
            yield Updates(stream.receive)


class _Stream:
    def __init__(
        self, call: Caller, id: str, after: int, progress: bool, subscriptions: contextlib.AsyncExitStack
    ) -> None:
        self._call, self._id, self._after, self._subscriptions = call, id, after, subscriptions
        self._progress = progress
        self._streams: dict[Runtime, AsyncIterator[Update]] = {}

    async def receive(self) -> list[Update]:
        item: Update = await self._call(self._receive)
        if isinstance(item, Event):
            self._after = item.seq
        return [item]

    async def opened(self, runtime: Runtime) -> AsyncIterator[Update]:
        if runtime not in self._streams:
            subscription = runtime.session(self._id).subscribe(after=self._after, progress=self._progress)
            self._streams[runtime] = await self._subscriptions.enter_async_context(subscription)
        return self._streams[runtime]

    async def _receive(self, runtime: Runtime) -> Update:
        return await anext(await self.opened(runtime))


class _State:
    """A write of keyed state is not safe to send again, so no crash falls on those of the scenario itself."""

    def __init__(self, host: CrashingHost, call: Caller) -> None:
        self._host, self._call = host, call

    def get(self, namespace: str, key: str) -> Json:
        return self._host.database.read_nowait(lambda sql: keyed_state.get(sql, namespace, key)).value

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        getattr(KeyedState, name)

        async def call(*arguments: object, **options: object) -> object:
            self._host.database.spared += 1
            try:
                return await self._call(lambda runtime: getattr(runtime.state, name)(*arguments, **options))
            finally:
                self._host.database.spared -= 1

        return call
