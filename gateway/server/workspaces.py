"""The gateway's end of a remote workspace's WebSocket."""

import logging

import trio
from wsproto.frame_protocol import CloseReason

from tercet.gateway.protocol.link import HANDSHAKE_SECONDS
from tercet.gateway.server.http import Socket
from tercet.schema import codec
from tercet.schema.errors import InvalidParams
from tercet.workspace import wire
from tercet.workspace.connected import ConnectedWorkspaces
from tercet.workspace.connections import WorkspaceConnection

logger = logging.getLogger("tercet.gateway")


async def attend_workspace(link: Socket, workspaces: ConnectedWorkspaces, name: str, tenant: str | None) -> None:
    """Carries the calls for the workspace `name` until the link ends, or the peer breaks the protocol."""
    who = f"The workspace {name}{f' of the tenant {tenant}' if tenant else ''}"
    try:
        connection = WorkspaceConnection(await _hello(link), link)
        if not await workspaces.attach(name, connection):
            link.send(codec.encode(wire.Refused(f"another workspace named {name} is connected, and still answers")))
            return
        logger.info("%s has connected", who)
        try:
            while (frame := await link.receive()) is not None:
                connection.take(wire.read_report(frame))
        finally:
            workspaces.detach(name, connection)
            logger.info("%s has gone", who)
    except InvalidParams as error:
        logger.warning("%s is dropped: %s", who, error)
        link.send(codec.encode(wire.Refused(f"it was not understood ({error})", final=True)))
        link.close_code = CloseReason.POLICY_VIOLATION


async def _hello(link: Socket) -> wire.Hello:
    frame = None
    with trio.move_on_after(HANDSHAKE_SECONDS):
        frame = await link.receive()
    if frame is None:
        raise trio.BrokenResourceError("no hello came")
    hello = wire.read_report(frame)
    if not isinstance(hello, wire.Hello) or hello.version != wire.VERSION:
        raise InvalidParams(f"it must start with a hello of version {wire.VERSION}: run the same Tercet at both ends")
    return hello
