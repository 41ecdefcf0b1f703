"""`runtime.state`: keyed state, read from the hot plane and written through the storage actor."""

import inspect
from collections.abc import Callable

import orjson
import trio

from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import SetState
from tercet.actors.storage.store import Store
from tercet.schema.arguments import check_integer, check_name
from tercet.schema.errors import Conflict, InvalidParams, LimitExceeded
from tercet.schema.json import Json, check_json
from tercet.schema.values import StateEntry

MAX_VALUE_BYTES = 2**20
MAX_UPDATE_ATTEMPTS = 1000
UPDATE_LOCKS = 64


class State:
    """Implements `KeyedState`."""

    def __init__(self, store: Store, max_depth: int) -> None:
        self._store, self._max_depth = store, max_depth
        self._updating = [trio.Lock() for _ in range(UPDATE_LOCKS)]

    def get(self, namespace: str, key: str) -> Json:
        _check_key(namespace, key)
        return self._store.entry_nowait(namespace, key).value

    async def entry(self, namespace: str, key: str) -> StateEntry:
        _check_key(namespace, key)
        await trio.lowlevel.checkpoint()
        if self._store.shared:
            return await self._store.read(keyed_state.get, namespace, key)
        return self._store.entry_nowait(namespace, key)

    async def set(self, namespace: str, key: str, value: Json, *, if_version: int | None = None) -> StateEntry:
        check_json(value, "value", self._max_depth)
        encoded = orjson.dumps(value)
        if len(encoded) > MAX_VALUE_BYTES:
            raise LimitExceeded(f"value has {len(encoded):,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
        return StateEntry(value=value, version=await self._write(namespace, key, encoded.decode(), if_version))

    async def delete(self, namespace: str, key: str, *, if_version: int | None = None) -> None:
        await self._write(namespace, key, None, if_version)

    async def update(self, namespace: str, key: str, function: Callable[[Json], Json]) -> Json:
        _check_key(namespace, key)
        if inspect.iscoroutinefunction(function):
            raise InvalidParams("function must be a plain function: it may run more than once, and must not wait")
        # Updates in this process take turns, so only other writers cause a retry.
        async with self._updating[sum(key.encode()) % UPDATE_LOCKS]:
            for _ in range(MAX_UPDATE_ATTEMPTS):
                seen = await self.entry(namespace, key)
                value = function(seen.value)
                try:
                    return (await self.set(namespace, key, value, if_version=seen.version)).value
                except Conflict:
                    continue
        raise Conflict(f"{key!r:.80} was changed by others {MAX_UPDATE_ATTEMPTS:,} times in a row: try again")

    async def _write(self, namespace: str, key: str, value: str | None, if_version: int | None) -> int:
        _check_key(namespace, key)
        if namespace.startswith(keyed_state.RESERVED_PREFIX) and not (
            namespace == keyed_state.GRANTS_NAMESPACE and value is None
        ):
            raise InvalidParams(
                f"namespace {namespace!r} is Tercet's own: choose one that does not start with 'tercet.'"
            )
        if if_version is not None:
            check_integer(if_version, "if_version", 0)
        return await self._store.write(SetState(namespace, key, value, if_version))


def _check_key(namespace: str, key: str) -> None:
    check_name(key, "key", 1024)
    if check_name(namespace, "namespace", 255) == keyed_state.PRIVATE_NAMESPACE:
        raise InvalidParams(f"namespace {namespace!r} is private to Tercet")
