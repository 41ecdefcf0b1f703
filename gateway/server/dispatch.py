"""Answers one connection's requests: concurrently, yet with writes in the order sent, and within limits.

A peer that sends faster than it is served, or than it reads, is not refused. Its next request is left unread.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import attrs
import trio

from tercet.gateway.protocol import rpc
from tercet.gateway.server import rights
from tercet.gateway.server.access import Caller
from tercet.gateway.server.http import Socket
from tercet.gateway.server.methods import METHODS
from tercet.gateway.server.options import GatewaySettings
from tercet.gateway.server.subscriptions import Subscriptions
from tercet.gateway.server.table import Context, Method
from tercet.schema import codec
from tercet.schema.errors import InvalidParams, LimitExceeded, TercetError, Unavailable
from tercet.schema.values import User

CONCURRENT_READS = 4
MAX_WAIT_BYTES = 2**14
MAX_ENTRIES = 1000
logger = logging.getLogger("tercet.gateway")


class _Call:
    __slots__ = ("done", "id", "let_go", "method", "params", "size", "subject")

    def __init__(self, request: rpc.Request, size: int, user: User | None) -> None:
        method = METHODS.get(request.method)
        if method is None:
            raise rpc.RpcError(rpc.METHOD_NOT_FOUND, f"there is no method {request.method!r:.60}: see rpc.discover")
        if isinstance(request.params, list) and request.params:
            raise InvalidParams("params must be an object: parameters go by name")
        params = request.params if isinstance(request.params, dict) else {}
        if user is not None:
            rights.check(user, method.name, params, attrs.fields_dict(method.params))
        for name, value in params.items():
            # Parsing builds an exception for each wrong entry. A `value` is not parsed, and `history` is an operator's.
            if isinstance(value, list) and len(value) > MAX_ENTRIES and name not in ("value", "history"):
                raise LimitExceeded(f"{name!r:.40} has {len(value):,} entries, which is too many")
        self.id, self.size = request.id, size
        self.method: Method = method
        self.params: Any = codec.parse(params, method.params)
        self.subject = _subject(method, self.params)
        self.done, self.let_go = trio.Event(), trio.Event()


class Dispatcher:
    def __init__(
        self,
        context: Context,
        settings: GatewaySettings,
        send: Callable[[str], None],
        link: Socket | None,
        finished: trio.Nursery,
        cancelled: trio.Nursery,
    ) -> None:
        """When the connection ends, the tasks in `finished` are waited for, and those in `cancelled` are not."""
        self._context, self._settings, self._send, self._link = context, settings, send, link
        self._finished, self._cancelled = finished, cancelled
        self._max_depth = context.caller.backend.settings.max_json_depth
        self._pause_bytes = settings.max_queued_bytes // 16
        self._requests = self._request_bytes = self._waits = 0
        self._answered = trio.lowlevel.ParkingLot()
        self._reading = trio.Semaphore(CONCURRENT_READS)
        self._writes: dict[object, set[trio.Event]] = {}
        self._ahead: dict[object, dict[_Call, None]] = {}

    async def take(self, message: str | bytes) -> bool:
        """Starts on a message, once there is room. Returns whether it gets an answer."""
        while self._requests >= self._settings.max_requests or self._request_bytes > self._settings.max_frame_bytes:
            await self._answered.park()
        await self._room()
        if (caller := self._context.caller).identity.user:
            await caller.users.admit(caller.identity, caller.backend, len(message))
        try:
            request = await rpc.read_request(self._text_of(message), self._max_depth)
        except rpc.BadRequest as bad:
            self._send(rpc.write_error(bad.id, bad.error))
            return True
        try:
            await self._start(_Call(request, len(message), caller.identity.user))
        except Exception as error:
            self._refuse(request.id, request.method, error)
        return request.id is not None

    async def _start(self, call: _Call) -> None:
        kind = call.method.kind
        if kind in ("read", "subscription"):
            earlier = tuple(self._writes.get(call.subject, ()))
            self._cancelled.start_soon(self._read, self._count(call), earlier)
        elif kind == "wait":
            earlier = tuple(self._writes.get(call.subject, ()))
            self._cancelled.start_soon(self._wait, call, earlier, self._count_wait(call))
        elif kind == "work":
            scope = self._count_wait(call)
            await self._cancelled.start(self._wait, call, self._line_up(call), scope)
        elif (earlier := self._line_up(call)) or kind != "prompt":
            await self._finished.start(self._write, call, earlier)
        else:
            admission = call.method.start(self._context, call.params)
            self._finished.start_soon(self._finish_prompt, self._count(call), admission)

    def _line_up(self, call: _Call) -> tuple[trio.Event, ...]:
        """What a write has to wait for. Most are queued for storage at once, and so keep their order by themselves.

        One that takes several steps holds up later ones to its subject or, if that is not known yet, to any subject.
        """
        subjects = () if call.subject is None else (call.subject, None)
        earlier = tuple(each.let_go for subject in subjects for each in self._ahead.get(subject, ()))
        if earlier or call.method.kind == "writes":
            self._ahead.setdefault(call.subject, {})[call] = None
        return earlier

    def _let_go(self, call: _Call) -> None:
        call.let_go.set()
        if call in (ahead := self._ahead.get(call.subject, {})):
            del ahead[call]
            if not ahead:
                del self._ahead[call.subject]

    async def _finish_prompt(self, call: _Call, admission: Awaitable[object]) -> None:
        await self._answer(call, admission)
        self._discount(call)

    async def _write(self, call: _Call, earlier: tuple[trio.Event, ...], task_status: trio.TaskStatus[None]) -> None:
        # The handler runs on to its first checkpoint before the reader does, and by then has queued its write.
        task_status.started()
        self._count(call)
        for write in earlier:
            await write.wait()
        if call.method.kind != "writes":
            self._let_go(call)
        await self._answer(call, None)
        self._let_go(call)
        self._discount(call)

    async def _read(self, call: _Call, earlier: tuple[trio.Event, ...]) -> None:
        for write in earlier:
            await write.wait()
        async with self._reading:
            await self._room()
            await self._answer(call, None)
        self._discount(call)

    async def _wait(
        self,
        call: _Call,
        earlier: tuple[trio.Event, ...],
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        task_status.started()
        with scope:
            for write in earlier:
                await write.wait()
            self._let_go(call)
            await self._answer(call, None)
        self._let_go(call)
        if scope.cancelled_caught:
            self._refuse(call.id, call.method.name, Unavailable("the request was cancelled"))
        self._waits -= 1
        if call.id is not None and self._context.waits.get(call.id) is scope:
            del self._context.waits[call.id]

    async def _answer(self, call: _Call, begun: Awaitable[object] | None) -> None:
        try:
            result = await (begun or call.method.start(self._context, call.params))
            if call.id is not None:
                self._send(rpc.write_result(call.id, result if isinstance(result, dict) else codec.dump(result) or {}))
        except Exception as error:
            self._refuse(call.id, call.method.name, error)

    def _refuse(self, id: str | None, method: str, error: Exception) -> None:
        if not isinstance(error, TercetError):
            logger.error("%s failed", method, exc_info=error)
            error = rpc.RpcError(rpc.INTERNAL_ERROR, f"{method} failed inside the gateway: its log has the cause")
        elif (message := self._context.caller.message_of(error)) != str(error):
            error = rpc.ERRORS[error.type](message)
        if id is not None:
            self._send(rpc.write_error(id, error))

    def _count(self, call: _Call) -> _Call:
        self._requests += 1
        self._request_bytes += call.size
        if call.subject is not None and call.method.kind != "read":
            self._writes.setdefault(call.subject, set()).add(call.done)
        return call

    def _discount(self, call: _Call) -> None:
        self._requests -= 1
        self._request_bytes -= call.size
        self._answered.unpark()
        call.done.set()
        if writes := self._writes.get(call.subject):
            writes.discard(call.done)
            if not writes:
                del self._writes[call.subject]

    def _count_wait(self, call: _Call) -> trio.CancelScope:
        if self._waits >= self._settings.max_waits:
            raise LimitExceeded(f"this connection has {self._waits:,} waits under way: cancel some, or open another")
        if call.size > MAX_WAIT_BYTES:
            raise LimitExceeded(f"a request for {call.method.name} may have at most {MAX_WAIT_BYTES:,} bytes")
        self._waits += 1
        scope = trio.CancelScope()
        if call.id is not None:
            self._context.waits[call.id] = scope
        return scope

    async def _room(self) -> None:
        if self._link is not None:
            await self._link.room(self._pause_bytes)

    def _text_of(self, message: str | bytes) -> str:
        if isinstance(message, str):
            return message
        if self._link is not None:
            raise rpc.BadRequest(rpc.NO_ID, rpc.RpcError(rpc.INVALID_REQUEST, "send text frames, not binary ones"))
        try:
            return message.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise rpc.BadRequest(rpc.NO_ID, rpc.RpcError(rpc.PARSE_ERROR, "the body is not UTF-8")) from None


@asynccontextmanager
async def open_dispatcher(
    caller: Caller, settings: GatewaySettings, send: Callable[[str], None], link: Socket | None
) -> AsyncIterator[Dispatcher]:
    """Leaving the block ends reads, waits and subscriptions, and finishes writes. Plain HTTP has no `link`."""
    async with trio.open_nursery() as finished, trio.open_nursery() as cancelled:
        subscriptions = None if link is None else Subscriptions(cancelled, link, caller, settings)
        context = Context(caller, subscriptions)
        yield Dispatcher(context, settings, send, link, finished, cancelled)
        cancelled.cancel_scope.cancel()


def _subject(method: Method, params: Any) -> object:
    """The session or key that a request is about."""
    if method.name.startswith("state."):
        return params.namespace, getattr(params, "key", None)
    return params.id if method.name == "session.create" else getattr(params, "session_id", None)
