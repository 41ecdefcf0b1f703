"""The courier: the actor that sleeps until the earliest durable send is due, and has the storage actor deliver it.

Due times are on the store's wall clock, and Trio's clock ignores both a jump and a suspend. So no sleep is long.
"""

import logging
from collections.abc import Collection

import trio
from attrs import frozen

from tercet.actors.mailbox import Mailbox
from tercet.actors.request import Request
from tercet.actors.session.machine.sends import AT_ONCE
from tercet.actors.storage import delivery
from tercet.actors.storage.store import Store
from tercet.schema.errors import Unavailable
from tercet.schema.times import seconds_until

LONGEST_SLEEP_SECONDS = 1
FAULT_PAUSE_SECONDS = 0.25
START_SECONDS = 10
logger = logging.getLogger("tercet.storage")


@frozen
class Look(Request[None]):
    """There may be new sends. It is answered once none is left that is due at once."""


@trio.lowlevel.enable_ki_protection
async def run_courier(store: Store, among: Collection[str] | None, mailbox: Mailbox[Look]) -> None:
    """With `among`, it delivers only to those sessions."""
    # Recovery starts next, and must not revive a child whose parent was interrupted.
    with trio.move_on_after(START_SECONDS):
        await _deliver(store, among, timers=False)
    mailbox.ready()
    while not mailbox.stopping:
        asked: list[Look] = []
        with trio.move_on_after(await _deliver(store, among, timers=True)):
            asked = await mailbox.receive_batch(1024)
        if asked or mailbox.stopping:
            await _deliver(store, among, timers=False)
        for look in asked:
            look.reply(None)


async def _deliver(store: Store, among: Collection[str] | None, *, timers: bool) -> float:
    """Delivers all that is due at once and, with `timers`, one page of timers and starts. Returns how long to sleep."""
    try:
        while (earliest := await store.read(delivery.earliest, _copy(among))) is not None:
            is_timer, now = earliest != AT_ONCE, store.placement.now()
            if is_timer and (not timers or earliest > now):
                return min(max(seconds_until(earliest, now), 0), LONGEST_SLEEP_SECONDS, store.placement.sweep_seconds)
            await store.write(delivery.Deliver(await store.read(delivery.due, now, _copy(among))))
            if is_timer:
                return 0
    except Unavailable as error:
        logger.debug("Could not deliver what is due: %s", error)
        return FAULT_PAUSE_SECONDS
    except Exception:
        # The rows stay, and sessions that have none go on.
        logger.exception("Could not deliver what is due")
        return LONGEST_SLEEP_SECONDS
    return store.placement.sweep_seconds


def _copy(among: Collection[str] | None) -> Collection[str] | None:
    """A read may run in another thread. It goes through a few sessions, and only looks up among many."""
    return among if among is None or len(among) > delivery.PAGE else tuple(among)
