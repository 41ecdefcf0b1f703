"""Carries verbs to a gateway."""

import base64
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from tercet.bridge.proxies import Updates
from tercet.gateway.client.connection import Connection
from tercet.gateway.client.subscription import RemoteSubscription
from tercet.gateway.protocol.shapes import Received
from tercet.schema import codec
from tercet.schema.arguments import check_flag, check_integer, check_metadata
from tercet.schema.errors import Unavailable
from tercet.schema.json import Json, JsonObject, check_json
from tercet.schema.maintenance import Imported, check_log_size
from tercet.schema.updates import Update
from tercet.schema.verbs import Verb

PIECE_BYTES = 2**18


class RemoteTransport:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._importing = connection, trio.Lock()

    async def call(self, verb: Verb, params: Any) -> Any:
        return await verb.send_repeatably(params, partial(self._send, verb))

    @asynccontextmanager
    async def subscribe(self, session_id: str, after: int, progress: bool) -> AsyncIterator[AsyncIterator[Update]]:
        subscription = RemoteSubscription(
            self._connection, session_id, check_integer(after, "after", 0), check_flag(progress, "progress")
        )
        try:
            await subscription.attach()
            yield Updates(subscription.receive)
        finally:
            subscription.end(Unavailable("the subscription is closed"))

    async def import_log(self, log: bytes) -> Imported:
        check_log_size(len(log))
        async with self._importing:
            if len(log) > PIECE_BYTES:
                # The pieces are lost with their connection.
                with suppress(Unavailable):
                    return await self._upload(log)
            return await self._upload(log)

    async def _upload(self, log: bytes) -> Imported:
        name = secrets.token_hex(8)
        for offset in range(0, len(log) or 1, PIECE_BYTES):
            data = base64.b64encode(log[offset : offset + PIECE_BYTES]).decode()
            params = {"data": data, "upload": name, "offset": offset, "more": offset + PIECE_BYTES < len(log)}
            received = codec.load(await self._connection.call("session.import", params, resend=True), Received)
        assert received.imported is not None
        return received.imported

    async def _send(self, verb: Verb, params: Any) -> Any:
        sent = verb.wire_params(params)
        # Encoding would turn a NaN into null.
        check_metadata(sent.get("metadata"))
        for name in sent.keys() & {"value", "arguments"}:
            check_json(sent[name], name)
        answer = await self._connection.call(verb.name, sent, resend=verb.repeatable or sent.get("dry_run") is True)
        return verb.from_wire(answer)


def given(**params: Json) -> JsonObject:
    """On the wire, what is absent is left out."""
    return {name: value for name, value in params.items() if value is not None}
