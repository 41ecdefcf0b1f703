"""A client's one connection: it matches replies to calls, and dials again whenever a call needs it.

When a link is lost, calls that are safe to repeat wait for the next one, in their order. Any other call that had been
sent fails, because nobody can tell whether it took effect.
"""

import itertools
import logging
import random
from typing import Protocol

import orjson
import trio

from tercet.gateway.client.dial import Address, dial
from tercet.gateway.protocol import rpc
from tercet.gateway.protocol.link import MAX_FRAME_HEADER, Link, size_of
from tercet.schema.errors import InvalidParams, LimitExceeded, TercetError, Unavailable
from tercet.schema.json import Json, JsonObject, check_json

FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.05, 2
STEADY_SECONDS = 1
MAX_DEPTH = 200
MAX_CATCH_UP_TURNS = 32
logger = logging.getLogger("tercet.client")


class CutOff(Unavailable):
    """The link was lost between a request and its reply."""


class Subscriber(Protocol):
    def notified(self, method: str, params: JsonObject, size: int) -> None: ...

    def lost(self) -> None:
        """The link is gone, and the subscription with it."""


class PendingCall:
    __slots__ = ("_done", "_error", "_result", "id", "method", "resend", "sends", "text")

    def __init__(self, id: int, method: str, params: JsonObject, resend: bool) -> None:
        self.id, self.method, self.resend, self.sends = id, method, resend, 0
        try:
            self.text = rpc.write_request(id, method, params)
        except TypeError:
            for name, value in params.items():
                check_json(value, name, MAX_DEPTH)
            raise InvalidParams(f"the parameters of {method} are not JSON") from None
        self._done = trio.Event()
        self._result: Json = None
        self._error: TercetError | None = None

    def settle(self, result: Json, error: TercetError | None) -> None:
        self._result, self._error = result, error
        self._done.set()

    async def result(self) -> Json:
        await self._done.wait()
        if self._error is not None:
            raise self._error
        return self._result


class Connection:
    def __init__(self, address: Address, reconnect_seconds: float) -> None:
        self.subscribers: dict[str, Subscriber] = {}
        """By the name of their subscription."""
        self.ids = itertools.count(1)
        self._address, self._reconnect_seconds = address, reconnect_seconds
        self._calls: dict[int, PendingCall] = {}
        self._link: Link | None = None
        self._max_frame_bytes = 0
        self._was_heard = self._closed = False
        self._wanted = trio.lowlevel.ParkingLot()
        self._running = trio.CancelScope()
        self._listening = trio.CancelScope()
        self._first: trio.TaskStatus[None] | None = None

    async def call(self, method: str, params: JsonObject, *, resend: bool) -> Json:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not resend and not self._calls:
            await self._catch_up()
        call = self.start(method, params, resend=resend)
        try:
            return await call.result()
        finally:
            if self.forget(call):
                self.tell("rpc.cancel", {"id": call.id})

    def start(self, method: str, params: JsonObject, *, resend: bool) -> PendingCall:
        if self._closed:
            raise Unavailable("the client is closed")
        call = PendingCall(next(self.ids), method, params, resend)
        self._calls[call.id] = call
        if self._link is None:
            self._wanted.unpark()
        else:
            self._send(self._link, call)
        return call

    def forget(self, call: PendingCall) -> bool:
        """Returns whether it was still unanswered."""
        return self._calls.pop(call.id, None) is not None

    def tell(self, method: str, params: JsonObject) -> None:
        """A notification that concerns only the present link."""
        if self._link is not None:
            self._link.send(rpc.write_notification(method, params))

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Counts as started once connected. The first attempt is the only one whose failure is raised."""
        self._first = task_status
        try:
            with self._running:
                try:
                    await dial(self._address, self._converse)
                except TercetError:
                    if self._first is not None:
                        raise
                while not self._closed:
                    await (self._reconnect() if self._calls else self._wanted.park())
        finally:
            self._closed = True
            self._fail_all(Unavailable("the client is closed"))

    def close(self) -> None:
        self._closed = True
        (self._running if self._link is None else self._listening).cancel()

    async def _catch_up(self) -> None:
        """If the event loop was held up, the link may have ended unseen. A call sent on it would fail for nothing."""
        for _ in range(MAX_CATCH_UP_TURNS):
            if self._link is None or not self._link.has_unread_input():
                return
            await trio.lowlevel.checkpoint()

    async def _reconnect(self) -> None:
        """Dials until a link has worked and ended, nobody needs one, or it is time to give up."""
        deadline, delay = trio.current_time() + self._reconnect_seconds, FIRST_DELAY_SECONDS
        while self._calls and not self._closed:
            self._was_heard = False
            error: TercetError = Unavailable(f"{self._address.url} keeps dropping the connection: see its log")
            try:
                await dial(self._address, self._converse)
            except TercetError as failure:
                logger.debug("%s", failure)
                error = failure
            if self._was_heard:
                await trio.sleep(FIRST_DELAY_SECONDS)
                return
            if not isinstance(error, Unavailable) or trio.current_time() >= deadline:
                self._fail_all(error)
                return
            await trio.sleep_until(min(deadline, trio.current_time() + delay * random.uniform(0.5, 1)))
            delay = min(delay * 2, MAX_DELAY_SECONDS)

    async def _converse(self, link: Link) -> None:
        self._max_frame_bytes = int(dict(link.socket.handshake_headers).get(MAX_FRAME_HEADER, 2**24))
        self._link, self._listening, opened_at = link, trio.CancelScope(), trio.current_time()
        try:
            if self._first is not None:
                self._first.started()
                self._first = None
            for call in list(self._calls.values()):
                self._send(link, call)
            with self._listening:
                while (message := await link.receive()) is not None:
                    self._take(message)
                    self._was_heard = True
        finally:
            self._link = None
            self._was_heard = self._was_heard or trio.current_time() > opened_at + STEADY_SECONDS
            self._cut_off()

    def _send(self, link: Link, call: PendingCall) -> None:
        if (size := size_of(call.text)) > self._max_frame_bytes:
            limit = f"the gateway's limit is {self._max_frame_bytes:,}"
            self._fail(call, LimitExceeded(f"the request for {call.method} has {size:,} bytes, and {limit}"))
        else:
            call.sends += 1
            link.send(call.text)

    def _take(self, text: str | bytes) -> None:
        message = orjson.loads(text)
        if "method" in message:
            params = message["params"]
            if subscriber := self.subscribers.get(params.get("subscription")):
                subscriber.notified(message["method"], params, len(text))
        elif call := self._calls.pop(message["id"], None):
            call.settle(message.get("result"), rpc.read_error(message["error"]) if "error" in message else None)

    def _cut_off(self) -> None:
        for call in [call for call in self._calls.values() if not call.resend]:
            reason = f"the connection ended before {call.method} was answered, so its outcome is unknown"
            self._fail(call, CutOff(f"{reason}: check before you repeat it"))
        for subscriber in list(self.subscribers.values()):
            subscriber.lost()

    def _fail(self, call: PendingCall, error: TercetError) -> None:
        del self._calls[call.id]
        call.settle(None, error)

    def _fail_all(self, error: TercetError) -> None:
        for call in list(self._calls.values()):
            doubt = f"; {call.method} had been sent, and its outcome is unknown" if call.sends else ""
            self._fail(call, type(error)(f"{error}{doubt}"))
