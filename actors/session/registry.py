"""The live sessions: they hear of each commit, and pass it to the hub and to the session's actor."""

import contextlib
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol, TypeVar

from tercet.actors.request import Reply, Request
from tercet.actors.session.actor import AwaitCleanup, Fence, Recover, SessionMessage, Wake, run_session
from tercet.actors.session.claim import Claim
from tercet.actors.session.drain import Drain
from tercet.actors.session.history import History
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import NO_USAGE
from tercet.actors.session.services import Services
from tercet.actors.statistics import Statistics
from tercet.actors.storage import queries
from tercet.actors.storage.placement import Executes
from tercet.actors.storage.store import Store
from tercet.schema.errors import NotFound, TercetError, Unavailable
from tercet.schema.events import Record
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure
from tercet.schema.values import Receipt

T = TypeVar("T")

WAKE = Wake()


class Actors(Protocol):
    """The supervisor of the sessions' actors, which starts one when a message comes for it."""

    @property
    def working(self) -> int: ...

    @property
    def stopping(self) -> bool: ...

    def __contains__(self, key: str) -> bool: ...

    def is_free(self, key: str) -> bool: ...

    def tell_nowait(self, key: str, message: SessionMessage) -> None: ...

    async def ask(self, key: str, request: Request[T]) -> T: ...


class LiveSessions:
    """The storage actor's `Observer`. A wake that cannot be delivered is dropped: the sweep backs it."""

    actors: Actors
    """The tree sets it."""

    def __init__(
        self, services: Services, statistics: Statistics, executes: Executes, on_sent: Callable[[], None]
    ) -> None:
        self.services, self.mode = services, executes
        self.drains: dict[str, Drain] = {}
        self._histories = weakref.WeakValueDictionary[str, History]()
        self.run_actor = partial(run_session, services, self.drains, self._histories)
        self._hub, self._statistics = services.hub, statistics
        self._own: set[str] = set()
        self.addressed: set[str] | None = None if executes == "all" else set()
        """The sessions whose sends are this process's business, unless all are."""
        self._on_sent = on_sent
        self._perhaps_stopped: set[str] = set()

    @property
    def working(self) -> int:
        return self.actors.working

    @property
    def stopping(self) -> bool:
        return self.actors.stopping

    def executes(self, session_id: str) -> bool:
        return self.mode == "all" or session_id in self._own

    def adopt(self, session_ids: Collection[str]) -> None:
        if self.mode == "own" and self.addressed is not None:
            self._own.update(session_ids)
            self.addressed.update(session_ids)

    def wake(self, session_id: str) -> None:
        self.adopt((session_id,))
        if self.executes(session_id):
            self._tell(session_id, WAKE)

    def admit(self, store: Store, command: commands.Admit) -> Reply[Receipt]:
        """Queues an admission and, for a session at rest, the early claim behind it."""
        session_id, reply = command.session_id, store.submit(command)
        if command.data.held or command.data.at or self.mode == "none" or not (state := store.current(session_id)):
            return reply
        if drain := self.drains.get(session_id):
            drain.is_followed = not state.at_work
        elif self.actors.is_free(session_id):
            history = self._histories.get(session_id) or self._histories.setdefault(session_id, History())
            if early := Claim.early(self.services, state, history):
                self.adopt((session_id,))
                self._tell(session_id, early)
        return reply

    def fence(self, session_id: str, epoch: float) -> None:
        if session_id in self.actors and not self._tell(session_id, Fence(epoch)):
            # During a handover the actor takes no more messages, and its drain still runs.
            drain = self.drains.get(session_id)
            if drain is not None and drain.is_before(epoch):
                drain.cancel()

    async def recover(self, session_id: str) -> None:
        with contextlib.suppress(Unavailable):
            await self.actors.ask(session_id, Recover())

    async def await_cleanup(self, session_id: str) -> None:
        try:
            if session_id in self.actors:
                await self.actors.ask(session_id, AwaitCleanup())
        except Unavailable:
            if drain := self.drains.get(session_id):
                await drain.ended.wait()

    def committed(self, change: Change, records: list[Record]) -> None:
        state = change.state
        if records:
            self._hub.committed(change, records)
            if history := self._histories.get(state.id):
                history.follow(change)
            for record in records:
                self._statistics.event_counts[record.tag] += 1
            for _, _, usage, cost in change.charges:
                if usage is not NO_USAGE:
                    self._statistics.count_usage(usage, cost)
        if change.stopped:
            self.fence(state.id, state.claim.epoch)
        placement = self.services.placement
        if not (placement.is_alone or state.claim.owner) and state.needs_drain and placement.pass_on(state, self):
            return
        if change.wake and state.needs_drain and not change.is_claimed_elsewhere:
            latest = self.services.store.current(state.id)
            if state.claim.owner or latest is None or not latest.claim.owner:  # else claimed later in this batch
                self.wake(state.id)

    def deleted(self, session_id: str) -> None:
        self.services.placement.unserved.pop(session_id, None)
        self._hub.end(session_id, NotFound(f"session {session_id} was deleted"))

    def sent(self, session_ids: Collection[str]) -> None:
        if self.addressed is not None:
            self.addressed.update(session_ids)
        self._on_sent()

    def missed(self, perhaps_stopped: Collection[str] = ()) -> None:
        self._hub.missed()
        self.services.placement.account_lines.missed()
        self._perhaps_stopped = {id for id in (*self._perhaps_stopped, *perhaps_stopped) if id in self.drains}
        if self._perhaps_stopped:
            # Where there is no peeking, the hub's actor polls for this.
            with contextlib.suppress(Unavailable):
                heads = self.services.placement.peek(lambda sql: queries.heads(sql, list(self._perhaps_stopped)))
                self._perhaps_stopped.clear()
                for head in (heads or {}).values():
                    if head.claim.owner is None:
                        self.fence(head.id, head.claim.epoch)

    def _tell(self, session_id: str, message: SessionMessage) -> bool:
        try:
            self.actors.tell_nowait(session_id, message)
        except Unavailable:
            return False
        return True

    async def abandon(self, session_id: str, refusal: Exception) -> None:
        with contextlib.suppress(TercetError):
            error = Failure("internal", valid_text(str(refusal)[:4000]))
            await self.services.store.write(commands.Abandon(session_id, error))
