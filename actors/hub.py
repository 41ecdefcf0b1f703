"""The hub: who follows each key, and how they are woken. It never waits, so nothing that publishes does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import trio

from tercet.schema.errors import TercetError, Unavailable


class Follower:
    def __init__(self, key: str) -> None:
        self.key = key
        self._news = trio.Event()
        self._ended: TercetError | None = None

    def missed(self) -> None:
        """There may be news that was not handed over."""
        self._news.set()

    def end(self, error: TercetError) -> None:
        self._ended = error
        self._news.set()

    async def news(self) -> None:
        await self._news.wait()
        if self._ended is not None:
            raise self._ended
        self._news = trio.Event()


F = TypeVar("F", bound=Follower)


class Hub(Generic[F]):
    def __init__(self) -> None:
        self.followers: dict[str, dict[F, None]] = {}
        self._closed = False

    @contextmanager
    def following(self, follower: F) -> Iterator[None]:
        self.add(follower)
        try:
            yield
        finally:
            self.remove(follower)

    def add(self, follower: F) -> None:
        if self._closed:
            raise Unavailable("the runtime has stopped")
        self.followers.setdefault(follower.key, {})[follower] = None

    def remove(self, follower: F) -> None:
        del (followers := self.followers[follower.key])[follower]
        if not followers:
            del self.followers[follower.key]

    def missed(self) -> None:
        for followers in self.followers.values():
            for follower in followers:
                follower.missed()

    def end(self, key: str, error: TercetError) -> None:
        for follower in self.followers.get(key, ()):
            follower.end(error)

    def close(self) -> None:
        self._closed = True
        for key in self.followers:
            self.end(key, Unavailable("the runtime has stopped"))
