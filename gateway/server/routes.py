"""What the port answers: the WebSockets of clients and workspaces, `/rpc`, `/metrics`, `/healthz` and the console."""

import logging
from contextlib import AbstractContextManager

import trio
from trio_websocket import WebSocketConnection, wrap_server_stream
from wsproto.frame_protocol import CloseReason

from tercet.gateway.protocol.link import MAX_FRAME_HEADER, SOCKET_OPTIONS, SUBPROTOCOL, Link
from tercet.gateway.server.access import NO_TENANT, Access, Caller, Target
from tercet.gateway.server.dispatch import open_dispatcher
from tercet.gateway.server.http import Exchange, Refusal, RequestHead, Response
from tercet.gateway.server.listener import Accepted
from tercet.gateway.server.options import GatewaySettings
from tercet.gateway.server.static import console_files
from tercet.gateway.server.workspaces import attend_workspace
from tercet.runtime.runtime import Runtime
from tercet.schema.errors import InvalidParams
from tercet.workspace.wire import MAX_REPORT_BYTES, check_workspace_name

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type",
    "Access-Control-Max-Age": "600",
}
logger = logging.getLogger("tercet.gateway")


class Routes:
    def __init__(self, access: Access, settings: GatewaySettings) -> None:
        self._access, self._settings = access, settings

    async def answer(self, accepted: Accepted) -> None:
        exchange = Exchange(accepted.stream, self._settings.request_timeout_seconds)
        try:
            response = await self._route(accepted, exchange, await exchange.read_head())
        except Refusal as refusal:
            logger.debug("Refused a request with %d: %s", refusal.response.status, refusal)
            response = refusal.response
        if response is not None:
            await exchange.respond(response)

    async def _route(self, accepted: Accepted, exchange: Exchange, head: RequestHead) -> Response | None:
        access = self._access
        target = access.target(head)
        if origin := access.allowed_origin(head):
            exchange.headers["Access-Control-Allow-Origin"] = origin
        if "websocket" in map(str.lower, head.items("upgrade")):
            await self._upgrade(accepted, head, target, bytes(exchange.received))
            return None
        if target.route == "/rpc":
            if head.method == "OPTIONS" and origin:
                return Response(204, headers=_PREFLIGHT)
            is_operator = access.authorise(head, target)
            _check_method(head, "POST")
            with await self._admit(accepted, target) as runtime:
                return await self._call(accepted, Caller(runtime, target.tenant, is_operator), exchange, head)
            raise Refusal(503, "the request was cut off, and may or may not have taken effect: the tenant has crashed")
        if target == Target("/metrics"):
            access.authorise(head, target)
            _check_method(head, "GET", "HEAD")
            from tercet.gateway.server.metrics import render_metrics

            return render_metrics(access.runtime, accepted.listener, access.tenants)
        response = Response(200, b"ok\n") if target.route == "/healthz" else console_files().get(target.route)
        if response is None:
            base = "/t/NAME" if access.tenants else ""
            raise Refusal(
                404, f"there is nothing at this path: the console is at {base or '/'}, and JSON-RPC at {base}/rpc"
            )
        _check_method(head, "GET", "HEAD")
        return Response(200, f"{NO_TENANT}\n".encode()) if access.tenants and target == Target("/") else response

    async def _upgrade(self, accepted: Accepted, head: RequestHead, target: Target, received: bytes) -> None:
        workspace = _workspace_name(target.route)
        _check_upgrade(head)
        is_operator = self._access.authorise(head, target)
        if workspace is None:
            with await self._admit(accepted, target) as runtime:
                await self._converse(accepted, Caller(runtime, target.tenant, is_operator), received)
            return
        workspaces = self._access.workspaces_of(target)
        accepted.admit()

        async def attend(accepted: Accepted) -> None:
            link = self._link(accepted, MAX_REPORT_BYTES, received)
            async with link.opened(self._shake_hands):
                await attend_workspace(link, workspaces, workspace, target.tenant)

        # Sessions stop after the gateway, and need their workspaces to reach a boundary.
        accepted.takeover = attend

    async def _admit(self, accepted: Accepted, target: Target) -> AbstractContextManager[Runtime]:
        accepted.admit()
        with accepted.queueing:
            return await self._access.runtime_of(target)
        raise Refusal(503, "the gateway is stopping: try again later")

    def _link(self, accepted: Accepted, max_message_bytes: int, received: bytes) -> Link:
        return Link(
            accepted.stream,
            is_client=False,
            max_message_bytes=max_message_bytes,
            max_queued_bytes=self._settings.max_queued_bytes,
            keepalive_seconds=self._settings.keepalive_seconds,
            replay=received,
        )

    async def _converse(self, accepted: Accepted, caller: Caller, received: bytes) -> None:
        settings = self._settings
        link = self._link(accepted, settings.max_frame_bytes, received)
        async with link.opened(self._shake_hands), open_dispatcher(caller, settings, link.send, link) as dispatcher:
            with accepted.reading:
                while (message := await link.receive()) is not None:
                    await dispatcher.take(message)
            if accepted.reading.cancelled_caught:
                link.close_code = CloseReason.GOING_AWAY

    async def _shake_hands(self, nursery: trio.Nursery, stream: trio.abc.Stream) -> WebSocketConnection:
        request = await wrap_server_stream(nursery, stream, **SOCKET_OPTIONS)
        return await request.accept(
            subprotocol=SUBPROTOCOL if SUBPROTOCOL in request.proposed_subprotocols else None,
            extra_headers=[(MAX_FRAME_HEADER, b"%d" % self._settings.max_frame_bytes)],
        )

    async def _call(self, accepted: Accepted, caller: Caller, exchange: Exchange, head: RequestHead) -> Response:
        body = await exchange.read_body(head, self._settings.max_frame_bytes)
        replies: list[str] = []

        def reply(text: str) -> None:
            replies.append(text)
            accepted.reading.cancel()

        async with open_dispatcher(caller, self._settings, reply, None) as dispatcher:
            if not await dispatcher.take(body):
                return Response(204)
            with accepted.reading:
                await exchange.wait_hung_up()
        if not replies:
            raise Refusal(503, "the request was cut off, because the gateway is stopping: send it again")
        return Response(200, replies[0].encode(), "application/json")


def _check_method(head: RequestHead, *allowed: str) -> None:
    if head.method not in allowed:
        raise Refusal(405, f"this path takes {allowed[0]}", {"Allow": ", ".join(allowed)})


def _workspace_name(route: str) -> str | None:
    """Of the workspace that dials in at this route, or `None` for a client."""
    if route == "/":
        return None
    if not route.startswith("/workspace/"):
        raise Refusal(404, "there is no WebSocket at this path: connect to /, or to /t/NAME if the server has tenants")
    try:
        return check_workspace_name(route.removeprefix("/workspace/"), "a workspace's name")
    except InvalidParams as error:
        raise Refusal(404, str(error)) from None


def _check_upgrade(head: RequestHead) -> None:
    # trio-websocket decodes these without a guard.
    names = ("host", "connection", "upgrade", "sec-websocket-protocol", "sec-websocket-extensions")
    try:
        is_plain = all(head.headers.get(name, "").isascii() for name in names)
        is_plain = is_plain and bool(head.headers.get("host", "").encode().decode("idna"))
    except UnicodeError:
        is_plain = False
    if not is_plain or head.method != "GET" or {"content-length", "transfer-encoding"} & head.headers.keys():
        raise Refusal(400, "a WebSocket handshake must be a GET with no body, a valid Host and headers in ASCII")
