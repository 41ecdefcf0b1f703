"""Every method of the protocol."""

import base64
from typing import Any

from attrs import evolve

from tercet.gateway.console.methods import CONSOLE_METHODS
from tercet.gateway.protocol import rpc, shapes
from tercet.gateway.server import openrpc
from tercet.gateway.server.subscriptions import Subscriptions
from tercet.gateway.server.table import Context, Table
from tercet.schema.arguments import check_owner
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.ids import SessionId
from tercet.schema.json import Json, JsonObject, check_text, valid_text
from tercet.schema.maintenance import check_log_size
from tercet.schema.values import ActorStatistics, StateEntry, User
from tercet.schema.verbs import VERBS

METHODS = Table(CONSOLE_METHODS)
for verb in VERBS.values():
    METHODS.add_verb(verb)


async def _read_events(context: Context, params: Any) -> JsonObject:
    """Each event goes out as it is stored, without being decoded."""
    records, more = await context.caller.backend.records(params.session_id, params.after, params.limit)
    return {"events": [record.wire() for record in records], "more": more}


METHODS["session.events"] = evolve(METHODS["session.events"], start=_read_events)


@METHODS.method("session.subscribe", "subscription")
async def subscribe(
    context: Context, session_id: str, after: int = 0, subscription: str | None = None, progress: bool = False
) -> None:
    """Sends each event after a sequence number, then follows. It replaces a subscription of the same name."""
    await _subscriptions(context).add(session_id, subscription, after, progress)


@METHODS.method("session.unsubscribe", "subscription")
async def unsubscribe(context: Context, session_id: str, subscription: str | None = None) -> None:
    """Ends a subscription, if there is one. Nothing of it follows the answer."""
    _subscriptions(context).remove(SessionId.check(session_id, "session_id"), subscription)


@METHODS.method("session.import", "write")
async def import_log(
    context: Context, data: str, upload: str = "", offset: int = 0, more: bool = False
) -> shapes.Received:
    """Takes a piece of an exported log in base64, and after the last one replays the log, whole or not at all.

    The pieces of one log share the name `upload`. `offset` counts the bytes before this one.
    """
    name = check_text(upload, "upload", 128)
    # A connection keeps one unfinished upload, and none after an error.
    log = context.uploads.pop(name, bytearray())
    if offset == 0:
        log.clear()
    if offset != len(log):
        raise Unavailable(f"offset is {offset}, but this connection holds {len(log)} bytes: send the log again")
    try:
        log += base64.b64decode(data, validate=True)
    except ValueError:
        raise InvalidParams("data must be plain base64, with no line breaks") from None
    check_log_size(len(log))
    if not more:
        return shapes.Received(len(log), await context.caller.backend.import_log(bytes(log)))
    context.uploads.clear()
    context.uploads[name] = log
    return shapes.Received(len(log))


@METHODS.method("state.get", "read")
async def get_state(context: Context, namespace: str, key: str) -> StateEntry:
    """A value and its version. Version 0 means absent."""
    return await context.caller.backend.state.entry(namespace, key)


@METHODS.method("state.set", "write")
async def set_state(
    context: Context, namespace: str, key: str, value: Json, if_version: int | None = None, owner: str | None = None
) -> StateEntry:
    """Stores a value. An if_version that is not the current version is a conflict."""
    return await context.caller.backend.state.set(namespace, key, value, if_version=if_version, owner=owner)


@METHODS.method("state.delete", "write")
async def delete_state(context: Context, namespace: str, key: str, if_version: int | None = None) -> StateEntry:
    """Removes a value, if there is one."""
    await context.caller.backend.state.delete(namespace, key, if_version=if_version)
    return StateEntry(version=0)


@METHODS.method("state.list", "read")
async def list_state(
    context: Context, namespace: str, prefix: str = "", cursor: str | None = None, limit: int = 1000
) -> shapes.Keys:
    """A page of the keys that start with a prefix."""
    keys = await context.caller.backend.state.list(namespace, prefix, cursor=cursor, limit=limit)
    return shapes.Keys(tuple(keys), keys.cursor)


async def _erase(context: Context, params: Any) -> object:
    """The owner's connections to this gateway end at once. A tenant's tokens are in its host's store."""
    caller, verb = context.caller, VERBS["owner.erase"]
    await caller.users.revoke(caller.identity.tenant, check_owner(params.owner, "owner"))
    count = await caller.backend.start(verb, params)
    if caller.identity.tenant is not None:
        await caller.users.scrub()
    return verb.to_wire(count)


METHODS["owner.erase"] = evolve(METHODS["owner.erase"], start=_erase)


@METHODS.method("token.create", "write")
async def create_token(
    context: Context, user: str, may_approve: bool = False, expires_seconds: float | None = None
) -> shapes.Token:
    """Makes a token that reaches only this user's sessions. It is not stored, and cannot be shown again."""
    caller, holder = context.caller, User(check_owner(user, "user"), may_approve)
    return shapes.Token(await caller.users.create_token(caller.identity.tenant, holder, expires_seconds))


@METHODS.method("token.revoke", "write")
async def revoke_tokens(context: Context, user: str) -> None:
    """Ends a user's tokens and connections. Their sessions stay."""
    await context.caller.users.revoke(context.caller.identity.tenant, check_owner(user, "user"))


@METHODS.method("server.info", "read")
async def describe_server(context: Context) -> shapes.ServerInfo:
    """The version, agents, default model, tenant and user and, for the operator, the data directory."""
    caller, locations = context.caller, context.caller.backend.locations
    data = valid_text(str(caller.backend.settings.data)) if caller.identity.is_operator else None
    agents, model = caller.backend.agents, locations.model(locations.agent(None), None).name
    budgets = {name: budget for name in agents if (budget := locations.agents[name].budget)}
    return shapes.ServerInfo(
        openrpc.version(), agents, model, data, caller.identity.tenant, caller.identity.user, budgets
    )


@METHODS.method("server.actors", "read")
async def describe_actors(context: Context) -> ActorStatistics:
    """The supervision tree, with restarts and mailbox depths."""
    return context.caller.backend.tree.statistics()


@METHODS.method("rpc.cancel", "write")
async def cancel_request(context: Context, id: Json) -> None:
    """Stops waiting in the request that has this id, if it still does. The session's work goes on."""
    if scope := context.waits.get(rpc.write_id(id) or ""):
        scope.cancel()


@METHODS.method("rpc.discover", "read")
async def discover(context: Context) -> JsonObject:
    """This protocol, as an OpenRPC document."""
    return openrpc.document(METHODS.values())


def _subscriptions(context: Context) -> Subscriptions:
    if context.subscriptions is None:
        raise InvalidParams("subscriptions need a WebSocket: over HTTP, page through session.events")
    return context.subscriptions
