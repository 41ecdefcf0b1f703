"""One connection's subscriptions. Each is a cursor into a log, so a slow reader loses nothing."""

from contextlib import ExitStack

import trio

from tercet.actors.session.followers import BUFFERED_BYTES, Notice, Subscription
from tercet.gateway.protocol import rpc
from tercet.gateway.protocol.shapes import Ended
from tercet.gateway.server.access import Caller
from tercet.gateway.server.http import Socket
from tercet.gateway.server.options import GatewaySettings
from tercet.schema import codec
from tercet.schema.arguments import check_name
from tercet.schema.errors import LimitExceeded, TercetError
from tercet.schema.events import Record
from tercet.schema.messages import Failure
from tercet.schema.updates import Delta, Progress, Synced

MAX_NAME_BYTES = 128
CONCURRENT_PAGES = 4
WAITING_BYTES = 2**15
"""What a subscription may buffer while it waits for its turn. With more it falls back on the log."""
_NAMES: dict[type, str] = {Record: "event", Delta: "delta", Progress: "progress", Synced: "synced", Ended: "ended"}


class Subscriptions:
    def __init__(self, nursery: trio.Nursery, link: Socket, caller: Caller, settings: GatewaySettings) -> None:
        self._caller = caller
        self._nursery, self._link, self._limit = nursery, link, settings.max_subscriptions
        # Far below the mark at which requests pause, so that a busy session cannot hold up an interrupt.
        self._pause_bytes = settings.max_queued_bytes // 256
        self._scopes: dict[tuple[str, str | None], trio.CancelScope] = {}
        self._paging, self._sending = trio.Semaphore(CONCURRENT_PAGES), trio.Semaphore(CONCURRENT_PAGES)

    async def add(self, session_id: str, name: str | None, after: int, progress: bool) -> None:
        """Nothing is sent before the caller's next checkpoint, so its answer comes first."""
        if name is not None:
            check_name(name, "subscription", MAX_NAME_BYTES)
        backend = self._caller.backend
        with ExitStack() as following:
            subscription = following.enter_context(backend.subscription(session_id, after, progress))
            await backend.check_exists(session_id)
            self.remove(session_id, name)
            if len(self._scopes) >= self._limit:
                raise LimitExceeded(f"this connection has {self._limit:,} subscriptions: end some, or open another")
            scope = self._scopes[session_id, name] = trio.CancelScope()
            self._nursery.start_soon(self._run, subscription, name, scope, following.pop_all())

    def remove(self, session_id: str, name: str | None) -> None:
        if scope := self._scopes.pop((session_id, name), None):
            scope.cancel()

    async def _run(
        self, subscription: Subscription, name: str | None, scope: trio.CancelScope, following: ExitStack
    ) -> None:
        with following, scope:
            try:
                await self._follow(subscription, name, scope)
            except TercetError as error:
                await trio.lowlevel.checkpoint_if_cancelled()
                self.remove(subscription.key, name)
                self._notify(Ended(subscription.key, Failure(error.type, self._caller.message_of(error))), name)

    async def _follow(self, subscription: Subscription, name: str | None, scope: trio.CancelScope) -> None:
        """Notices are taken only in turn, or each subscription would hold a page for a peer that takes none."""

        def send_text(delta: Delta) -> bool:
            if has_room := self._link.queued_bytes < self._pause_bytes and not scope.cancel_called:
                self._notify(self._caller.backend.shown(delta), name)
            return has_room

        subscription.on_text = send_text
        while True:
            await subscription.wait()
            turns = self._paging if subscription.is_behind else self._sending
            try:
                turns.acquire_nowait()
            except trio.WouldBlock:
                subscription.max_buffered_bytes = WAITING_BYTES
                await turns.acquire()
                subscription.max_buffered_bytes = BUFFERED_BYTES
            try:
                await self._link.room(self._pause_bytes)
                for notice in await subscription.take():
                    await self._link.room(self._pause_bytes)
                    if scope.cancel_called:
                        return
                    self._notify(self._caller.backend.shown(notice), name)
            finally:
                turns.release()

    def _notify(self, notice: Notice | Ended, name: str | None) -> None:
        params = notice.wire() if isinstance(notice, Record) else codec.dump(notice)
        if name is not None:
            params["subscription"] = name
        self._link.send(rpc.write_notification(_NAMES[type(notice)], params))
