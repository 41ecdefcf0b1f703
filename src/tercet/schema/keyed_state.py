"""Keyed state, as tools and hosts see it."""

from collections.abc import Callable
from typing import Protocol

from tercet.schema.json import Json
from tercet.schema.values import StateEntry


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
