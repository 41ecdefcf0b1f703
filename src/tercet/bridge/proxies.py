"""Objects that belong to Trio's thread, made usable from any loop."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self, TypeVar, cast

import trio

from tercet.bridge import host
from tercet.bridge.blocks import Block
from tercet.bridge.loops import Loop, current_loop, run_on
from tercet.schema.errors import Unavailable
from tercet.schema.updates import Update
from tercet.schema.verbs import Transport

T = TypeVar("T")

BUFFERED_ITEMS = 256


def portable(inner: T) -> T:
    """`inner`, whose async methods then run on this loop wherever they are called. On a Trio host, `inner` itself."""
    return cast(T, _Proxy(current_loop(), inner)) if host.is_elsewhere() else inner


def portable_transport(inner: Transport) -> Transport:
    return cast(Transport, _Transport(current_loop(), inner)) if host.is_elsewhere() else inner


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
        return Block(self._loop, lambda: _pumped(self._loop, self._inner.subscribe(session_id, after, progress)))


@asynccontextmanager
async def _pumped(
    loop: Loop, subscription: AbstractAsyncContextManager[AsyncIterator[Update]]
) -> AsyncIterator[AsyncIterator[Update]]:
    async with subscription as items, trio.open_nursery() as nursery:
        nursery.start_soon((stream := _Stream(loop)).pump, items)
        yield stream
        nursery.cancel_scope.cancel()


class _Stream:
    """Its reader crosses only when the buffer is empty, so items go in batches, and a cancelled read loses none."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._buffer: deque[Update] = deque()
        self._ended: Exception | None = None
        self._filled, self._emptied = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        while not self._buffer:
            await run_on(self._loop, self._fill)
        return self._buffer.popleft()

    async def pump(self, items: AsyncIterator[Update]) -> None:
        try:
            async for item in items:
                self._buffer.append(item)
                self._filled.unpark_all()
                if len(self._buffer) >= BUFFERED_ITEMS:
                    await self._emptied.park()
        except Exception as error:
            self._ended = error
        finally:
            self._ended = self._ended or Unavailable("the subscription is closed")
            self._filled.unpark_all()

    async def _fill(self) -> None:
        self._emptied.unpark_all()
        while not self._buffer:
            if self._ended is not None:
                raise self._ended
            await self._filled.park()
