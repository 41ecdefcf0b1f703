"""The session actor: it coordinates one session's drain, and never waits on I/O itself."""

from collections.abc import MutableMapping
from typing import Literal, TypeAlias

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.request import Request, protected
from tercet.actors.session.claim import Claim
from tercet.actors.session.drain import Drain
from tercet.actors.session.history import History
from tercet.actors.session.services import Services


@frozen
class Wake:
    """Advisory: a drain does only what is durably pending."""


@frozen
class Recover(Request[None]):
    """A wake that is answered once the drain has taken the claim, is waiting its turn, or has given up."""


@frozen
class Fence:
    """The session has been stopped durably. A drain from before `epoch` is to be cancelled."""

    epoch: float


@frozen
class AwaitCleanup(Request[None]):
    """Answered once no cancelled drain is still cleaning up."""


SessionMessage: TypeAlias = Wake | Claim | Recover | Fence | AwaitCleanup


class Coordinator:
    """When a session's one drain starts and stops. It is a pure state machine.

    | State    | wake                       | interrupt                     | drain ends                 |
    |----------|----------------------------|-------------------------------|----------------------------|
    | idle     | start                      | nothing                       |                            |
    | running  | coalesce into a follow-up  | drop the pending wake, cancel | follow-up if a wake came   |
    | stopping | run after clean-up         | drop the pending wake         | successor if a wake came   |

    A resume is a durable command followed by a wake, and those who join wait on the log. So joining holds no place
    here, and works through approvals, restarts and other nodes.
    """

    def __init__(self) -> None:
        self.phase: Literal["idle", "running", "stopping"] = "idle"
        self._woken = False

    def wake(self) -> bool:
        """Returns whether to start a drain."""
        if self.phase != "idle":
            self._woken = True
            return False
        self.phase = "running"
        return True

    def interrupt(self) -> bool:
        """Returns whether to cancel the drain."""
        self._woken = False
        if self.phase != "running":
            return False
        self.phase = "stopping"
        return True

    def drain_ended(self) -> bool:
        """Returns whether to start another."""
        self.phase = "running" if self._woken else "idle"
        self._woken = False
        return self.phase == "running"


@trio.lowlevel.enable_ki_protection
async def run_session(
    services: Services,
    drains: dict[str, Drain],
    histories: MutableMapping[str, History],
    session_id: str,
    mailbox: Mailbox[SessionMessage],
) -> None:
    """Keeps its drain in `drains` for as long as that runs, and its history in `histories`, which holds it weakly."""
    history = histories[session_id] = History() if mailbox.restarts else histories.get(session_id) or History()
    async with trio.open_nursery() as nursery:
        actor = _SessionActor(services, drains, history, session_id, mailbox, nursery)
        if mailbox.restarts:
            actor.handle(Wake())
        async for message in mailbox:
            actor.handle(message)
        actor.hand_over()


@protected
class _SessionActor:
    def __init__(
        self,
        services: Services,
        drains: dict[str, Drain],
        history: History,
        session_id: str,
        mailbox: Mailbox[SessionMessage],
        nursery: trio.Nursery,
    ) -> None:
        self._services, self._session_id, self._mailbox, self._nursery = services, session_id, mailbox, nursery
        self._drains, self._coordinator = drains, Coordinator()
        self._history = history
        self._drain: Drain | None = None
        self._awaiting_claim: list[Recover] = []
        self._awaiting_cleanup: list[AwaitCleanup] = []

    def handle(self, message: SessionMessage) -> None:
        match message:
            case Wake():
                self._wake()
            case Claim():
                # Also while stopping: the claim may have started a step, which has to reach its boundary.
                if self._coordinator.wake():
                    self._start_drain(message)
            case Recover() if self._coordinator.phase == "idle" and not self._mailbox.stopping:
                self._awaiting_claim.append(message)
                self._wake()
            case Fence(epoch):
                if self._drain is not None and self._drain.is_before(epoch) and self._coordinator.interrupt():
                    self._drain.cancel()
            case AwaitCleanup() if self._coordinator.phase == "stopping":
                self._awaiting_cleanup.append(message)
            case Recover() | AwaitCleanup():
                message.reply(None)

    def hand_over(self) -> None:
        if self._drain is not None:
            self._drain.hand_over()
            self._services.slots.end_wait(self._session_id)

    def _wake(self) -> None:
        if self._mailbox.stopping:
            return
        if self._coordinator.wake():
            self._start_drain()
        elif self._drain is not None:
            self._drain.nudge()

    def _start_drain(self, early: Claim | None = None) -> None:
        self._drain = Drain(self._services, self._session_id, self._history, early, self._answer_recoveries)
        self._mailbox.busy = True
        self._drains[self._session_id] = self._drain
        self._nursery.start_soon(self._run_drain, self._drain)

    async def _run_drain(self, drain: Drain) -> None:
        try:
            await drain.run()
        finally:
            del self._drains[self._session_id]
        self._drain = None
        self._answer_recoveries()
        while self._awaiting_cleanup:
            self._awaiting_cleanup.pop().reply(None)
        if self._coordinator.drain_ended() and not self._mailbox.stopping:
            self._start_drain()
        elif drain.is_followed and (early := self._claim_early()):
            self.handle(early)
        else:
            self._mailbox.busy = False

    def _claim_early(self) -> Claim | None:
        state = None if self._mailbox.stopping else self._services.store.current(self._session_id)
        return Claim.early(self._services, state, self._history) if state else None

    def _answer_recoveries(self) -> None:
        while self._awaiting_claim:
            self._awaiting_claim.pop().reply(None)
