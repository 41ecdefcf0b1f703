"""Objects that belong to Trio's thread, made usable from any loop."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar, cast

import trio

from tercet.bridge.blocks import Block
from tercet.bridge.loops import Loop, current_loop, other_loop, run_on
from tercet.schema.updates import Update
from tercet.schema.verbs import Transport

T = TypeVar("T")


def portable(inner: T) -> T:
    """`inner`, whose async methods then run on this loop wherever they are called. On a Trio host, `inner` itself."""
    return cast(T, _Proxy(current_loop(), inner)) if other_loop() else inner


def portable_transport(inner: Transport) -> Transport:
    return cast(Transport, _Transport(current_loop(), inner)) if other_loop() else inner


def posting(inner: T) -> T:
    """`inner`, whose plain methods then are called on this loop a moment later, in order."""
    return cast(T, _Posting(current_loop(), inner))


class _Proxy:
    def __init__(self, loop: Loop, inner: Any) -> None:
        self._loop, self._inner = loop, inner

    def __getattr__(self, name: str) -> object:
        if not inspect.iscoroutinefunction(method := getattr(self._inner, name)):
            return method

        @functools.wraps(method)
        async def call(*arguments: object, **options: object) -> object:
            return await run_on(self._loop, lambda: method(*arguments, **options))

        setattr(self, name, call)
        return call


class _Posting:
    def __init__(self, loop: Loop, inner: object) -> None:
        self._loop, self._inner = loop, inner

    def __getattr__(self, name: str) -> Callable[..., None]:
        method = getattr(self._inner, name)

        def call(arguments: tuple[object, ...], options: dict[str, object]) -> None:
            # An error here would end Trio's run, and has no caller to go to.
            with contextlib.suppress(Exception):
                method(*arguments, **options)

        return lambda *arguments, **options: self._loop.offer(lambda: call(arguments, options))


class _Transport(_Proxy):
    def subscribe(
        self, session_id: str, after: int, progress: bool
    ) -> AbstractAsyncContextManager[AsyncIterator[Update]]:
        return Block(self._loop, lambda: self._inner.subscribe(session_id, after, progress))


class Updates:
    """What a subscription gives, on any loop. Its reader crosses once a batch, and a cancelled read loses nothing."""

    def __init__(self, receive: Callable[[], Awaitable[Iterable[Update]]]) -> None:
        self._loop, self._receive = current_loop(), receive
        self._ready: deque[Update] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        if self._ready and trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
        while not self._ready:
            await run_on(self._loop, self._fill)
        return self._ready.popleft()

    async def _fill(self) -> None:
        self._ready.extend(await self._receive())
