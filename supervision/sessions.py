"""The directory of live sessions: it hears of each commit, and passes it to the hub and to the session's actor."""

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Literal

import trio

from tercet.actors.hub import Hub
from tercet.actors.mailbox import Mailbox
from tercet.actors.request import Reply
from tercet.actors.session.actor import AwaitCleanup, Fence, Recover, SessionMessage, Wake, run_session
from tercet.actors.session.drain import claim_early
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.services import Services
from tercet.actors.statistics import Statistics
from tercet.actors.storage import queries
from tercet.actors.storage.leases import lease
from tercet.schema.errors import TercetError, Unavailable
from tercet.schema.events import Record
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure
from tercet.schema.values import Receipt
from tercet.supervision.keyed_supervisor import KeyedSupervisor
from tercet.supervision.restarts import RestartPolicy, TooManyRestarts

MAX_LIVE_SESSIONS = 20_000
WAKE = Wake()


class Directory:
    """Implements the storage actor's `Listener`. A wake that cannot be delivered is dropped: the sweep backs it."""

    services: Services

    def __init__(
        self, hub: Hub, statistics: Statistics, executes: Literal["all", "own", "none"], grace_seconds: float
    ) -> None:
        self.actors: KeyedSupervisor[str, SessionMessage] = KeyedSupervisor(
            "sessions",
            self._run_actor,
            policy=RestartPolicy(max_restarts=5, within_seconds=60),
            grace_seconds=grace_seconds,
            max_children=MAX_LIVE_SESSIONS,
            on_give_up=self._abandon,
        )
        self.execute_until = -math.inf
        """When this node must have stopped executing, unless its lease is renewed first."""
        self.pass_on: Callable[[SessionState], bool] | None = None
        """With several nodes: offers a session that has work and no owner to another, and says whether it did."""
        self.mode = executes
        self._hub, self._statistics = hub, statistics
        self._own: set[str] = set()
        self._perhaps_stopped: set[str] = set()

    @property
    def stopping(self) -> bool:
        return self.actors._stop_requested

    def executes(self, session_id: str) -> bool:
        return self.mode == "all" or session_id in self._own

    def wake(self, session_id: str) -> None:
        if self.mode == "own":
            self._own.add(session_id)
        if self.executes(session_id):
            self._tell(session_id, WAKE)

    def admit(self, command: commands.Admit) -> Reply[Receipt]:
        """Queues an admission. For a session at rest its drain's claim goes in the same commit, to save an fsync."""
        session_id, services = command.session_id, self.services
        reply = services.store.submit(command)
        state = services.store.published(session_id)
        if state is None or state.status not in ("idle", "failed") or command.data.held or self.mode == "none":
            return reply
        if self.actors._is_free(session_id) and (early := claim_early(services, state)):
            if self.mode == "own":
                self._own.add(session_id)
            self._tell(session_id, early)
        return reply

    def fence(self, session_id: str, epoch: float) -> None:
        if session_id in self.actors and not self._tell(session_id, Fence(epoch)):
            # During a handover the actor takes no more messages, and its drain still runs.
            drain = self.services.drains.get(session_id)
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
            if drain := self.services.drains.get(session_id):
                await drain.ended.wait()

    def committed(self, change: Change, records: list[Record]) -> None:
        state = change.state
        if records:
            self._hub.committed(change, records)
            for _, _, _, data in change.events:
                self._statistics.count_event(data)
        if change.stopped:
            self.fence(state.id, state.epoch)
        if self.pass_on is not None and state.status == "running" and state.owner is None and self.pass_on(state):
            return
        if change.wake and state.status == "running" and not change.foreign:
            latest = self.services.store.published(state.id)
            if state.owner is not None or latest is None or latest.owner is None:  # else claimed later in this batch
                self.wake(state.id)

    def deleted(self, session_id: str) -> None:
        self._hub.deleted(session_id)

    def missed(self, perhaps_stopped: Collection[str] = ()) -> None:
        for session_id in self._hub.followers:
            self._hub.missed(session_id)
        store = self.services.store
        self._perhaps_stopped = {id for id in (*self._perhaps_stopped, *perhaps_stopped) if id in self.services.drains}
        # With several nodes, the hub's actor polls for this anyway.
        if self._perhaps_stopped and not store.shared:
            with contextlib.suppress(Unavailable):
                states = store.database.read_nowait(lambda sql: queries.heads(sql, list(self._perhaps_stopped)))
                self._perhaps_stopped.clear()
                for state in states.values():
                    if state.owner is None:
                        self.fence(state.id, state.epoch)

    def load(self) -> int:
        return len(self.services.drains) if self.mode == "all" and not self.stopping else lease.TAKES_NO_WORK

    def renewed(self, valid_until: float) -> None:
        margin = (valid_until - trio.current_time()) / 10
        if margin > 0:
            self.services.may_claim, self.execute_until = True, valid_until - margin

    def _tell(self, session_id: str, message: SessionMessage) -> bool:
        try:
            self.actors.tell_nowait(session_id, message)
        except Unavailable:
            return False
        return True

    async def _run_actor(self, session_id: str, mailbox: Mailbox[SessionMessage]) -> None:
        await run_session(self.services, session_id, mailbox)

    async def _abandon(self, session_id: str, refusal: TooManyRestarts) -> None:
        with contextlib.suppress(TercetError):
            error = Failure("internal", valid_text(str(refusal)[:4000]))
            await self.services.store.write(commands.Abandon(session_id, error))
