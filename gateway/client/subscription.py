"""A subscription through a gateway: a cursor, with a small buffer in front.

It lets go of the gateway's side when the buffer is full, just as when the link is lost. Once the consumer has emptied
the buffer, it subscribes again from the cursor, under a new name, so that nothing stale is taken for news.
"""

import trio

from tercet.gateway.client.connection import Connection, CutOff, PendingCall
from tercet.gateway.protocol import rpc
from tercet.schema import codec
from tercet.schema.errors import NotFound, TercetError, Unavailable
from tercet.schema.json import JsonObject
from tercet.schema.updates import Delta, Progress, Update
from tercet.schema.values import Event

BUFFERED_BYTES = 2**20


class RemoteSubscription:
    def __init__(self, connection: Connection, session_id: str, after: int, progress: bool) -> None:
        self._connection, self._session_id, self._cursor = connection, session_id, after
        self._buffer: list[Update] = []
        self._buffered_bytes, self._options = 0, {"progress": True} if progress else {}
        self._news = trio.lowlevel.ParkingLot()
        self._name: str | None = None
        self._subscribing: PendingCall | None = None
        self._ended: TercetError | None = None
        self._last_event_id: str | None = None
        self._expects_last_event = False
        self._streaming_id = ""
        self._streamed: dict[str, int] = {}

    async def receive(self) -> list[Update]:
        if self._buffer:
            await trio.lowlevel.checkpoint()
        while not self._buffer:
            if self._ended is not None:
                await trio.lowlevel.checkpoint()
                raise self._ended
            await (self.attach() if self._name is None or self._subscribing else self._news.park())
        taken, self._buffer, self._buffered_bytes = self._buffer, [], 0
        return taken

    async def attach(self) -> None:
        """Subscribes from the cursor. Cancelling this leaves the request under way, for the next call to join."""
        while True:
            self._subscribing = self._subscribing or self._subscribe()
            try:
                await self._subscribing.result()
            except CutOff:
                self._subscribing = None
            except TercetError:
                self._detach()
                raise
            else:
                self._subscribing = None
                return

    def end(self, error: TercetError) -> None:
        self._ended = error
        self._detach()

    def notified(self, method: str, params: JsonObject, size: int) -> None:
        if method == "ended":
            self.end(rpc.ERRORS.get(params["error"]["type"], Unavailable)(params["error"]["message"]))
        elif self._expects_last_event:
            self._expects_last_event = False
            if params.get("id") != self._last_event_id:
                self.end(NotFound(f"session {self._session_id} was deleted, and another now has its id"))
        elif method == "event":
            event = codec.load(params, Event)
            self._cursor, self._last_event_id = event.seq, event.id
            self._keep(event, size)
        elif method == "delta" and (delta := self._unseen(codec.load(params, Delta))):
            self._keep(delta, size)
        elif method == "progress":
            self._keep(codec.load(params, Progress), size)

    def lost(self) -> None:
        self._detach()

    def _subscribe(self) -> PendingCall:
        self._detach()
        # Reading the last event again shows that this is still the same log.
        self._expects_last_event = self._last_event_id is not None
        name, after = str(next(self._connection.ids)), self._cursor - self._expects_last_event
        params = {"session_id": self._session_id, "after": after, "subscription": name, **self._options}
        call = self._connection.start("session.subscribe", params, resend=False)
        self._name, self._connection.subscribers[name] = name, self
        return call

    def _detach(self) -> None:
        if self._subscribing is not None and self._connection.forget(self._subscribing):
            self._subscribing.settle(None, self._ended)
        if self._name is not None:
            del self._connection.subscribers[self._name]
            self._connection.tell("session.unsubscribe", {"session_id": self._session_id, "subscription": self._name})
        self._name = self._subscribing = None
        self._news.unpark_all()

    def _keep(self, item: Update, size: int) -> None:
        self._buffer.append(item)
        self._buffered_bytes += size
        self._news.unpark_all()
        if self._buffered_bytes > BUFFERED_BYTES:
            self._detach()

    def _unseen(self, delta: Delta) -> Delta | None:
        """A new subscription starts with all of a step's text so far."""
        if delta.message_id != self._streaming_id:
            self._streaming_id, self._streamed = delta.message_id, {}
        seen, end = self._streamed.get(delta.kind, 0), delta.offset + len(delta.text)
        if end <= seen:
            return None
        self._streamed[delta.kind] = end
        if seen <= delta.offset:
            return delta
        return Delta(delta.session_id, delta.message_id, delta.kind, seen, delta.text[seen - delta.offset :])
