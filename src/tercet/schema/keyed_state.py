"""Keyed state, as tools and hosts see it."""

import abc
import inspect
from collections.abc import Callable
from typing import Protocol

import trio

from tercet.schema.errors import Conflict, InvalidParams
from tercet.schema.json import Json
from tercet.schema.values import StateEntry

MAX_UPDATE_ATTEMPTS = 1000
UPDATE_LOCKS = 64


class KeyedState(Protocol):
    """Durable JSON values by namespace and key. A cancelled write is either committed whole or not at all."""

    def get(self, namespace: str, key: str) -> Json:
        """The value, or `None`. With several nodes it may lag behind another node's write."""

    async def entry(self, namespace: str, key: str) -> StateEntry:
        """The value with its version. It never lags."""

    async def set(self, namespace: str, key: str, value: Json, *, if_version: int | None = None) -> StateEntry:
        """Stores a value. Raises `Conflict` if `if_version` is not the current version, where 0 means absent."""

    async def delete(self, namespace: str, key: str, *, if_version: int | None = None) -> None:
        """Removes a value, if there is one."""

    async def update(self, namespace: str, key: str, function: Callable[[Json], Json]) -> Json:
        """Stores and returns `function(value)`, losing no concurrent update. `function` may run more than once."""


class Updating(abc.ABC):
    """Makes `update` of `entry` and `set`."""

    def __init__(self) -> None:
        self._updating = [trio.Lock() for _ in range(UPDATE_LOCKS)]

    @abc.abstractmethod
    async def entry(self, namespace: str, key: str) -> StateEntry: ...

    @abc.abstractmethod
    async def set(self, namespace: str, key: str, value: Json, *, if_version: int | None = None) -> StateEntry: ...

    async def update(self, namespace: str, key: str, function: Callable[[Json], Json]) -> Json:
        """Stores and returns `function(value)`, losing no concurrent update. `function` may run more than once."""
        if inspect.iscoroutinefunction(function):
            raise InvalidParams("function must be a plain function: it may run more than once, and must not wait")
        # Updates in this process take turns, so only other writers cause a retry.
        async with self._updating[sum(ascii(key).encode()) % UPDATE_LOCKS]:
            for _ in range(MAX_UPDATE_ATTEMPTS):
                seen = await self.entry(namespace, key)
                value = function(seen.value)
                try:
                    return (await self.set(namespace, key, value, if_version=seen.version)).value
                except Conflict:
                    continue
        raise Conflict(f"{key!r:.80} was changed by others {MAX_UPDATE_ATTEMPTS:,} times in a row: try again")
