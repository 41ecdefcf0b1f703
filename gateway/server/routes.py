"""What the port answers: WebSockets, `/rpc`, the front ends, `/metrics`, `/healthz` and the console."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from wsproto.frame_protocol import CloseReason

from tercet.gateway.server.access import NO_TENANT, Access, Caller, Target
from tercet.gateway.server.dispatch import open_dispatcher
from tercet.gateway.server.http import Refusal, RequestHead, Response
from tercet.gateway.server.listener import Accepted
from tercet.gateway.server.options import GatewaySettings
from tercet.gateway.server.static import console_file
from tercet.gateway.server.users import Identity
from tercet.gateway.server.workspaces import attend_workspace
from tercet.runtime.runtime import backend_of
from tercet.schema.arguments import check_workspace_name
from tercet.schema.errors import InvalidParams
from tercet.workspace.wire import MAX_REPORT_BYTES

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
        try:
            response = await self._route(accepted, await accepted.exchange.read_head())
        except Refusal as refusal:
            logger.debug("Refused a request with %d: %s", refusal.response.status, refusal)
            response = refusal.response
        if response is not None:
            await accepted.exchange.respond(response)

    async def _route(self, accepted: Accepted, head: RequestHead) -> Response | None:
        access = self._access
        target = access.target(head)
        if origin := access.allowed_origin(head):
            accepted.exchange.headers["Access-Control-Allow-Origin"] = origin
            if self._settings.authenticate is not None:
                accepted.exchange.headers["Access-Control-Allow-Credentials"] = "true"
        if "websocket" in map(str.lower, head.items("upgrade")):
            await self._upgrade(accepted, head, target)
            return None
        if target.route == "/rpc":
            if head.method == "OPTIONS" and origin:
                return Response(204, headers=_PREFLIGHT)
            identity = await access.authorise(head, target)
            _check_method(head, "POST")
            async with self._admitted(accepted, identity, target) as caller:
                return await self._call(accepted, caller, head)
            raise Refusal(503, "the request was cut off, and may or may not have taken effect: the tenant has crashed")
        if target.route.startswith(("/ai-sdk/", "/ag-ui/")):
            if head.method == "OPTIONS" and origin:
                asked = re.sub(r"[^\w, -]", "", head.headers.get("access-control-request-headers", ""), flags=re.ASCII)
                allowed = {"Access-Control-Allow-Headers": asked.strip()} if asked.strip() else {}
                return Response(204, headers=_PREFLIGHT | allowed | {"Access-Control-Allow-Methods": "GET, POST"})
            from tercet.gateway.server.chats import answer_chat

            async with self._admitted(accepted, await access.authorise(head, target), target) as caller:
                return await answer_chat(accepted, caller, head, target.route)
            raise trio.BrokenResourceError
        if target == Target("/metrics"):
            await access.authorise_metrics(head, target)
            _check_method(head, "GET", "HEAD")
            from tercet.gateway.server.metrics import render_metrics

            return await render_metrics(access.runtime, accepted.listener, access.tenants)
        is_probe = target.route == "/healthz"
        response = Response(200, b"ok\n") if is_probe else console_file(target.route, head.prefix + head.path)
        if response is None:
            base = head.prefix + ("/t/NAME" if access.tenants else "")
            raise Refusal(
                404, f"there is nothing at this path: the console is at {base or '/'}, and JSON-RPC at {base}/rpc"
            )
        _check_method(head, "GET", "HEAD")
        return Response(200, f"{NO_TENANT}\n".encode()) if access.tenants and target == Target("/") else response

    async def _upgrade(self, accepted: Accepted, head: RequestHead, target: Target) -> None:
        workspace = _workspace_name(target.route)
        _check_upgrade(head)
        identity = await self._access.authorise(head, target)
        if workspace is None:
            async with self._admitted(accepted, identity, target) as caller:
                await self._converse(accepted, caller)
            return
        workspaces = self._access.workspaces_of(target)
        accepted.admit()

        async def attend(accepted: Accepted) -> None:
            async with accepted.exchange.upgraded(MAX_REPORT_BYTES) as socket:
                await attend_workspace(socket, workspaces, workspace, target.tenant)

        # Sessions stop after the gateway, and need their workspaces to reach a boundary.
        accepted.takeover = attend

    @asynccontextmanager
    async def _admitted(self, accepted: Accepted, identity: Identity, target: Target) -> AsyncIterator[Caller]:
        accepted.admit()
        users, held = self._access.users, None
        with users.connected(identity, accepted.reading):
            with accepted.queueing:
                held = await self._access.runtime_of(target)
            if held is None:
                raise Refusal(503, "the gateway is stopping: try again later")
            with held as runtime:
                backend = backend_of(runtime)
                yield Caller(backend.for_user(identity.user.id) if identity.user else backend, identity, users)

    async def _converse(self, accepted: Accepted, caller: Caller) -> None:
        async with (
            accepted.exchange.upgraded(self._settings.max_frame_bytes) as socket,
            open_dispatcher(caller, self._settings, socket.send, socket) as dispatcher,
        ):
            with accepted.reading:
                while (message := await socket.receive()) is not None:
                    await dispatcher.take(message)
            if accepted.reading.cancelled_caught:
                socket.close_code = (
                    CloseReason.POLICY_VIOLATION if caller.identity.has_ended else CloseReason.GOING_AWAY
                )

    async def _call(self, accepted: Accepted, caller: Caller, head: RequestHead) -> Response:
        body = await accepted.exchange.read_body(head)
        caller.identity.check_not_ended()
        replies: list[str] = []

        def reply(text: str) -> None:
            replies.append(text)
            accepted.reading.cancel()

        async with open_dispatcher(caller, self._settings, reply, None) as dispatcher:
            if not await dispatcher.take(body):
                return Response(204)
            with accepted.reading:
                await accepted.exchange.wait_hung_up()
        if not replies:
            caller.identity.check_not_ended()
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
