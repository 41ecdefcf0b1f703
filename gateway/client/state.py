"""`client.state`: keyed state behind a gateway."""

from tercet.gateway.client.connection import MAX_DEPTH, Connection
from tercet.gateway.client.transport import given
from tercet.schema import codec
from tercet.schema.json import Json, check_json
from tercet.schema.keyed_state import Updating
from tercet.schema.values import Listing, StateEntry


class RemoteState(Updating):
    """As `KeyedState`, except that `get` is async. A cancelled write is either committed whole or not at all."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        super().__init__()

    async def get(self, namespace: str, key: str) -> Json:
        """The value, or `None`."""
        return (await self.entry(namespace, key)).value

    async def entry(self, namespace: str, key: str) -> StateEntry:
        """The value with its version."""
        answer = await self._connection.call("state.get", {"namespace": namespace, "key": key}, resend=True)
        return codec.load(answer, StateEntry)

    async def set(
        self, namespace: str, key: str, value: Json, *, if_version: int | None = None, owner: str | None = None
    ) -> StateEntry:
        """Stores a value. Raises `Conflict` if `if_version` is not the current version, where 0 means absent."""
        check_json(value, "value", MAX_DEPTH)
        params = {"namespace": namespace, "key": key, "value": value, **given(if_version=if_version, owner=owner)}
        return codec.load(await self._connection.call("state.set", params, resend=False), StateEntry)

    async def delete(self, namespace: str, key: str, *, if_version: int | None = None) -> None:
        """Removes a value, if there is one."""
        params = {"namespace": namespace, "key": key, **given(if_version=if_version)}
        await self._connection.call("state.delete", params, resend=False)

    async def list(
        self, namespace: str, prefix: str = "", *, cursor: str | None = None, limit: int = 1000
    ) -> Listing[str]:
        """A page of the keys that start with `prefix`. Its attribute `cursor` is set if more follow."""
        params = given(namespace=namespace, prefix=prefix, cursor=cursor, limit=limit)
        answer = await self._connection.call("state.list", params, resend=True)
        return Listing.of(answer["keys"], answer.get("cursor"))
