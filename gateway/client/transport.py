"""Carries verbs to a gateway."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from types import NoneType
from typing import Any

import attrs

from tercet.gateway.client.connection import Connection
from tercet.gateway.client.subscription import RemoteSubscription
from tercet.schema import codec
from tercet.schema.arguments import check_integer
from tercet.schema.errors import Unavailable
from tercet.schema.json import Json, JsonObject
from tercet.schema.values import Delta, Event
from tercet.schema.verbs import Verb


class RemoteTransport:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def call(self, verb: Verb, params: Any) -> Any:
        return await verb.send_repeatably(params, partial(self._send, verb))

    @asynccontextmanager
    async def subscribe(self, session_id: str, after: int) -> AsyncIterator[AsyncIterator[Event | Delta]]:
        subscription = RemoteSubscription(self._connection, session_id, check_integer(after, "after", 0))
        try:
            await subscription.attach()
            yield subscription
        finally:
            subscription.end(Unavailable("the subscription is closed"))

    async def _send(self, verb: Verb, params: Any) -> Any:
        # What is left at its default is left out, so a gateway need not know a parameter that is not used.
        fields = attrs.fields_dict(verb.params)
        sent = {name: _plain(value) for name, value in vars(params).items() if value is not fields[name].default}
        answer = await self._connection.call(verb.name, sent, resend=verb.repeatable)
        if verb.result is NoneType:
            return None
        return codec.load(answer[verb.result_field] if verb.result_field else answer, verb.result)


def given(**params: Json) -> JsonObject:
    """On the wire, what is absent is left out."""
    return {name: value for name, value in params.items() if value is not None}


def _plain(value: object) -> Json:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if attrs.has(type(value)):
        return {name: _plain(item) for name, item in codec.fields_of(value).items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
