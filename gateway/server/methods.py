"""Every method of the protocol."""

from typing import Any

from attrs import evolve

from tercet.gateway.protocol import rpc, shapes
from tercet.gateway.protocol.shapes import Empty
from tercet.gateway.server import openrpc
from tercet.gateway.server.maintenance import MAINTENANCE
from tercet.gateway.server.subscriptions import Subscriptions
from tercet.gateway.server.table import Context, Table
from tercet.schema.errors import InvalidParams
from tercet.schema.ids import SessionId
from tercet.schema.json import JsonObject, valid_text
from tercet.schema.values import (
    ActorStatistics,
    StateEntry,
)
from tercet.schema.verbs import VERBS

METHODS = Table(MAINTENANCE)
for verb in VERBS.values():
    METHODS.add_verb(verb)


async def _read_events(context: Context, params: Any) -> JsonObject:
    """Each event goes out as it is stored, without being decoded."""
    records, more = await context.caller.backend.records(params.session_id, params.after, params.limit)
    return {"events": [record.wire() for record in records], "more": more}


METHODS["session.events"] = evolve(METHODS["session.events"], handler=_read_events)


@METHODS.method("session.subscribe", "subscription")
async def subscribe(context: Context, params: shapes.Subscribe) -> Empty:
    """Sends each event after a sequence number, then follows. It replaces a subscription of the same name."""
    await _subscriptions(context).add(context.caller.backend, params.session_id, params.subscription, params.after)
    return Empty()


@METHODS.method("session.unsubscribe", "subscription")
async def unsubscribe(context: Context, params: shapes.Unsubscribe) -> Empty:
    """Ends a subscription, if there is one. Nothing of it follows the answer."""
    _subscriptions(context).remove(SessionId.check(params.session_id, "session_id"), params.subscription)
    return Empty()


@METHODS.method("state.get", "read")
async def get_state(context: Context, params: shapes.OfKey) -> StateEntry:
    """A value and its version. Version 0 means absent."""
    return await context.caller.backend.state.entry(params.namespace, params.key)


@METHODS.method("state.set", "write")
async def set_state(context: Context, params: shapes.SetState) -> StateEntry:
    """Stores a value. An if_version that is not the current version is a conflict."""
    return await context.caller.backend.state.set(
        params.namespace, params.key, params.value, if_version=params.if_version
    )


@METHODS.method("state.delete", "write")
async def delete_state(context: Context, params: shapes.DeleteState) -> StateEntry:
    """Removes a value, if there is one."""
    await context.caller.backend.state.delete(params.namespace, params.key, if_version=params.if_version)
    return StateEntry(version=0)


@METHODS.method("server.info", "read")
async def describe_server(context: Context, params: Empty) -> shapes.ServerInfo:
    """Tercet's version, the agents' names, the default model, the tenant and, for the operator, the data directory."""
    caller, locations = context.caller, context.caller.backend.locations
    data = valid_text(str(caller.backend.settings.data)) if caller.is_operator else None
    model = locations.model(locations.agent(None), None).name
    return shapes.ServerInfo(openrpc.version(), tuple(locations.agents), model, data, caller.tenant)


@METHODS.method("server.actors", "read")
async def describe_actors(context: Context, params: Empty) -> ActorStatistics:
    """The supervision tree, with restarts and mailbox depths."""
    return context.caller.backend.tree.statistics()


@METHODS.method("rpc.cancel", "write")
async def cancel_request(context: Context, params: shapes.CancelRequest) -> Empty:
    """Stops waiting in the request that has this id, if it still does. The session's work goes on."""
    if scope := context.waits.get(rpc.write_id(params.id) or ""):
        scope.cancel()
    return Empty()


@METHODS.method("rpc.discover", "read")
async def discover(context: Context, params: Empty) -> JsonObject:
    """This protocol, as an OpenRPC document."""
    return openrpc.document(METHODS.values())


def _subscriptions(context: Context) -> Subscriptions:
    if context.subscriptions is None:
        raise InvalidParams("subscriptions need a WebSocket: over HTTP, page through session.events")
    return context.subscriptions
