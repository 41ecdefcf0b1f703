"""The recovery actor: it finds sessions that have work and no drain, and wakes them.

That is all that recovery takes here. The drain's claim settles whatever was left in flight, within the session's
durable budget. The sweep runs at every start of this actor, and then at intervals, which also backs any lost wake.
"""

import logging
import math

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.storage import queries
from tercet.schema.errors import Unavailable
from tercet.supervision.sessions import Directory

PAGE = 64
PAGE_TIMEOUT_SECONDS = 5
SWEEP_SECONDS = 5
SHARED_SWEEP_SECONDS = 0.25
MIN_PAUSE_SECONDS = 0.05
UNSERVED_PAUSE_SECONDS = 2
FIRST_REFUSAL_SECONDS = 0.5
"""How long an unclaimed session is left to the node that took its prompt, or to the one that it was offered to."""
logger = logging.getLogger("tercet.recovery")


@frozen
class Sweep:
    """Asks for a sweep soon, which leaves nothing to other nodes."""


async def run_recovery(directory: Directory, mailbox: Mailbox[Sweep]) -> None:
    sweeper = _Sweeper(directory)
    shared = directory.services.store.shared
    asked = False
    mailbox.ready()
    while not mailbox.stopping:
        try:
            await sweeper.sweep(FIRST_REFUSAL_SECONDS if shared and not asked else 0)
        except Unavailable as error:
            logger.debug("Could not look for sessions to recover: %s", error)
        asked = False
        await trio.sleep(MIN_PAUSE_SECONDS)
        with trio.move_on_after(SHARED_SWEEP_SECONDS - MIN_PAUSE_SECONDS if shared else SWEEP_SECONDS):
            asked = bool(await mailbox.receive_batch(1024))


class _Sweeper:
    def __init__(self, directory: Directory) -> None:
        self._directory, self._services = directory, directory.services
        self._unclaimed_since: dict[str, float] = {}

    async def sweep(self, patience_seconds: float) -> None:
        """Wakes the sessions of dead owners, and those that have had no owner for `patience_seconds`."""
        store = self._services.store
        earlier, self._unclaimed_since = self._unclaimed_since, {}
        after = ("", "")
        while page := await store.read(queries.running, after, PAGE, self._services.node if store.shared else None):
            after, now = page[-1][:2], trio.current_time()
            with trio.move_on_after(PAGE_TIMEOUT_SECONDS):
                async with trio.open_nursery() as nursery:
                    for _, session_id, owner in page:
                        since = -math.inf
                        if owner is None and patience_seconds:
                            since = self._unclaimed_since[session_id] = earlier.get(session_id, now)
                        if now - since >= patience_seconds and self._is_due(session_id, now):
                            nursery.start_soon(self._directory.recover, session_id)
            if len(page) < PAGE:
                break

    def _is_due(self, session_id: str, now: float) -> bool:
        services = self._services
        if session_id in services.drains or not services.may_claim or not self._directory.executes(session_id):
            return False
        return now - services.unserved.get(session_id, -math.inf) >= UNSERVED_PAUSE_SECONDS
