"""`runtime.state`: keyed state, read from the hot plane and written through the storage actor."""

import orjson
import trio
from attrs import frozen

from tercet.actors.session.machine.remembered import GRANTS_NAMESPACE
from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import Batch, SetState
from tercet.actors.storage.store import Store
from tercet.schema.arguments import MAX_PAGE, check_integer, check_name, check_owner
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import Json, check_json
from tercet.schema.keyed_state import Updating
from tercet.schema.values import Listing, StateEntry

MAX_VALUE_BYTES = 2**20


@frozen
class SetOwnedState(SetState):
    owner: str | None

    def run(self, batch: Batch) -> int:
        version = super().run(batch)
        if self.owner is not None:
            keyed_state.set_owner(batch.sql, self.namespace, self.key, self.owner)
        return version


class StoredState(Updating):
    """Implements `KeyedState`."""

    def __init__(self, store: Store, max_depth: int) -> None:
        self._store, self._max_depth = store, max_depth
        super().__init__()

    def get(self, namespace: str, key: str) -> Json:
        _check_key(namespace, key)
        return self._store.entry_nowait(namespace, key).value

    async def entry(self, namespace: str, key: str) -> StateEntry:
        _check_key(namespace, key)
        await trio.lowlevel.checkpoint()
        if not self._store.placement.copies.is_current:
            return await self._store.read(keyed_state.get, namespace, key)
        return self._store.entry_nowait(namespace, key)

    async def set(
        self, namespace: str, key: str, value: Json, *, if_version: int | None = None, owner: str | None = None
    ) -> StateEntry:
        if owner is not None:
            check_owner(owner, "owner")
        check_json(value, "value", self._max_depth)
        encoded = orjson.dumps(value)
        if len(encoded) > MAX_VALUE_BYTES:
            raise LimitExceeded(f"value has {len(encoded):,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
        return StateEntry(value=value, version=await self._write(namespace, key, encoded.decode(), if_version, owner))

    async def delete(self, namespace: str, key: str, *, if_version: int | None = None) -> None:
        await self._write(namespace, key, None, if_version, None)

    async def list(
        self, namespace: str, prefix: str = "", *, cursor: str | None = None, limit: int = 1000
    ) -> Listing[str]:
        _check_namespace(namespace)
        if prefix != "":
            check_name(prefix, "prefix", keyed_state.MAX_KEY_BYTES)
        after = "" if cursor is None else check_name(cursor, "cursor", keyed_state.MAX_KEY_BYTES)
        check_integer(limit, "limit", 1, MAX_PAGE)
        return await self._store.scan(keyed_state.keys, namespace, prefix, after, limit)

    async def _write(
        self, namespace: str, key: str, value: str | None, if_version: int | None, owner: str | None
    ) -> int:
        _check_key(namespace, key)
        if namespace.startswith(keyed_state.RESERVED_PREFIX) and not (namespace == GRANTS_NAMESPACE and value is None):
            raise InvalidParams(
                f"namespace {namespace!r} is Tercet's own: choose one that does not start with 'tercet.'"
            )
        if if_version is not None:
            check_integer(if_version, "if_version", 0)
        return await self._store.write(SetOwnedState(namespace, key, value, if_version, owner))


def _check_key(namespace: str, key: str) -> None:
    check_name(key, "key", keyed_state.MAX_KEY_BYTES)
    _check_namespace(namespace)


def _check_namespace(namespace: str) -> None:
    if check_name(namespace, "namespace", 255) == keyed_state.PRIVATE_NAMESPACE:
        raise InvalidParams(f"namespace {namespace!r} is private to Tercet")
