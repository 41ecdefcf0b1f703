"""The upkeep of a store behind a gateway."""

import base64
import contextlib
import secrets

import trio

from tercet.gateway.client.client import Client
from tercet.gateway.client.transport import given
from tercet.gateway.protocol.maintenance import Received
from tercet.schema import codec
from tercet.schema.errors import Unavailable
from tercet.schema.maintenance import CheckPage, ExportPage, Imported, PrunePage, check_log_size

PIECE_BYTES = 2**18


class RemoteMaintenance:
    """Implements `Maintenance`, which documents its methods."""

    def __init__(self, client: Client) -> None:
        self._call = client._call
        self._importing = trio.Lock()

    async def check(self, *, cursor: str | None = None) -> CheckPage:
        return codec.load(await self._call("store.check", given(cursor=cursor), resend=True), CheckPage)

    async def prune(self, before: str, *, dry_run: bool = False, cursor: str | None = None) -> PrunePage:
        # Sent again, a page would not list the sessions that it had deleted the first time.
        params = {"before": before, "dry_run": dry_run, **given(cursor=cursor)}
        return codec.load(await self._call("store.prune", params, resend=dry_run), PrunePage)

    async def export_log(self, session_id: str, *, cursor: str | None = None) -> ExportPage:
        params = {"session_id": session_id, **given(cursor=cursor)}
        return codec.load(await self._call("session.export", params, resend=True), ExportPage)

    async def import_log(self, log: bytes) -> Imported:
        check_log_size(len(log))
        async with self._importing:
            if len(log) > PIECE_BYTES:
                # The pieces are lost with their connection.
                with contextlib.suppress(Unavailable):
                    return await self._upload(log)
            return await self._upload(log)

    async def _upload(self, log: bytes) -> Imported:
        name = secrets.token_hex(8)
        for offset in range(0, len(log) or 1, PIECE_BYTES):
            data = base64.b64encode(log[offset : offset + PIECE_BYTES]).decode()
            params = {"data": data, "upload": name, "offset": offset, "more": offset + PIECE_BYTES < len(log)}
            received = codec.load(await self._call("session.import", params, resend=True), Received)
        assert received.imported is not None
        return received.imported
