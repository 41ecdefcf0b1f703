"""The recovery actor: it finds sessions that have work and no drain, and wakes them.

That is all that recovery takes here. The drain's claim settles whatever was left in flight, within the session's
durable budget. The sweep runs at every start of this actor, and then at intervals, which also backs any lost wake.
"""

import logging
import math

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.session.registry import LiveSessions
from tercet.schema.errors import Unavailable
from tercet.supervision.code_waits import free_code_waits

PAGE = 64
PAGE_TIMEOUT_SECONDS = 5
MIN_PAUSE_SECONDS = 0.05
UNSERVED_PAUSE_SECONDS = 2
logger = logging.getLogger("tercet.recovery")


@frozen
class Sweep:
    """Asks for a sweep soon, which leaves nothing to other nodes."""


@trio.lowlevel.enable_ki_protection
async def run_recovery(sessions: LiveSessions, mailbox: Mailbox[Sweep]) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(free_code_waits, sessions)
        await _keep_sweeping(sessions, mailbox)
        nursery.cancel_scope.cancel()


async def _keep_sweeping(sessions: LiveSessions, mailbox: Mailbox[Sweep]) -> None:
    sweeper = _Sweeper(sessions)
    placement = sessions.services.placement
    asked = False
    mailbox.ready()
    while not mailbox.stopping:
        try:
            await sweeper.sweep(0 if asked else placement.first_refusal_seconds)
        except Unavailable as error:
            logger.debug("Could not look for sessions to recover: %s", error)
        asked = False
        await trio.sleep(MIN_PAUSE_SECONDS)
        with trio.move_on_after(placement.sweep_seconds):
            asked = bool(await mailbox.receive_batch(1024))


class _Sweeper:
    def __init__(self, sessions: LiveSessions) -> None:
        self._sessions, self._services = sessions, sessions.services
        self._unclaimed_since: dict[str, float] = {}

    async def sweep(self, patience_seconds: float) -> None:
        """Wakes the sessions of dead owners, and those that have had no owner for `patience_seconds`."""
        store = self._services.store
        earlier, self._unclaimed_since = self._unclaimed_since, {}
        after = ("", "")
        while page := await store.read(store.placement.running, after, PAGE):
            after, now = page[-1][:2], trio.current_time()
            with trio.move_on_after(PAGE_TIMEOUT_SECONDS):
                async with trio.open_nursery() as nursery:
                    for _, session_id, owner in page:
                        since = -math.inf
                        if owner is None and patience_seconds:
                            since = self._unclaimed_since[session_id] = earlier.get(session_id, now)
                        if now - since >= patience_seconds and self._is_due(session_id, now):
                            nursery.start_soon(self._sessions.recover, session_id)
            if len(page) < PAGE:
                break

    def _is_due(self, session_id: str, now: float) -> bool:
        placement = self._services.placement
        if session_id in self._sessions.drains or not placement.may_claim or not self._sessions.executes(session_id):
            return False
        return now - placement.unserved.get(session_id, -math.inf) >= UNSERVED_PAUSE_SECONDS
