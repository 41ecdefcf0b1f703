"""Keyed state, as tools and hosts see it."""

import abc
import inspect
from collections.abc import Callable
from typing import Protocol

import trio

from tercet.schema.errors import Conflict, InvalidParams
from tercet.schema.json import Json
from tercet.schema.values import Listing, StateEntry

MAX_UPDATE_ATTEMPTS = 1000
UPDATE_LOCKS = 64


class KeyedState(Protocol):
    """A durable store of JSON values by namespace and key, which all sessions share.

    A namespace has up to 255 bytes and a key up to 1,024. Namespaces that start with `tercet.` are Tercet's own. A
    cancelled write is either saved whole or not at all.
    """

    def get(self, namespace: str, key: str) -> Json:
        """Returns a value, or `None` if there is none. With several nodes it may lag behind another's write.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
        """

    async def entry(self, namespace: str, key: str) -> StateEntry:
        """Returns a value with its version. It never lags behind a write.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
        """

    async def set(
        self, namespace: str, key: str, value: Json, *, if_version: int | None = None, owner: str | None = None
    ) -> StateEntry:
        """Stores a value, and returns it with its new version once it is saved.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
            value: JSON of up to 1 MiB.
            if_version: Stores it only if this is the present version, where 0 means absent.
            owner: Whose data it is, for `erase`. Without one, a value that is there keeps its owner.

        Raises:
            Conflict: `if_version` is not the present version.
            LimitExceeded: The value is too large or too deeply nested.
        """

    async def delete(self, namespace: str, key: str, *, if_version: int | None = None) -> None:
        """Removes a value, if there is one.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
            if_version: Removes it only if this is the present version.

        Raises:
            Conflict: `if_version` is not the present version.
        """

    async def update(
        self, namespace: str, key: str, function: Callable[[Json], Json], *, owner: str | None = None
    ) -> Json:
        """Changes a value without losing anyone else's change, and returns the new value.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
            function: A plain function from the old value, or `None`, to the new one. It runs again if another writer
                came between.
            owner: As for `set`.

        Raises:
            Conflict: Others came between 1,000 times in a row.
        """

    async def list(
        self, namespace: str, prefix: str = "", *, cursor: str | None = None, limit: int = 1000
    ) -> Listing[str]:
        """Returns the keys that have a value, in the order of their bytes.

        Args:
            namespace: The group that the keys are in.
            prefix: Only the keys that start with this.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of keys, whose attribute `cursor` is set if more follow.
        """


class Updating(abc.ABC):
    """Makes `update` of `entry` and `set`."""

    def __init__(self) -> None:
        self._updating = [trio.Lock() for _ in range(UPDATE_LOCKS)]

    @abc.abstractmethod
    async def entry(self, namespace: str, key: str) -> StateEntry: ...

    @abc.abstractmethod
    async def set(
        self, namespace: str, key: str, value: Json, *, if_version: int | None = None, owner: str | None = None
    ) -> StateEntry: ...

    async def update(
        self, namespace: str, key: str, function: Callable[[Json], Json], *, owner: str | None = None
    ) -> Json:
        """Stores and returns `function(value)`, losing no concurrent update. `function` may run more than once."""
        if inspect.iscoroutinefunction(function):
            raise InvalidParams("function must be a plain function: it may run more than once, and must not wait")
        # Updates in this process take turns, so only other writers cause a retry.
        async with self._updating[sum(ascii(key).encode()) % UPDATE_LOCKS]:
            for _ in range(MAX_UPDATE_ATTEMPTS):
                seen = await self.entry(namespace, key)
                value = function(seen.value)
                try:
                    return (await self.set(namespace, key, value, if_version=seen.version, owner=owner)).value
                except Conflict:
                    continue
        raise Conflict(f"{key!r:.80} was changed by others {MAX_UPDATE_ATTEMPTS:,} times in a row: try again")
