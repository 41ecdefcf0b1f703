"""Serves `erase`. Each step can be repeated, so an erasure that was cut off is finished by asking again."""

import math
from contextlib import suppress

import trio

from tercet.actors.storage import erasure
from tercet.runtime import stops
from tercet.runtime.core import Core
from tercet.schema.arguments import check_owner
from tercet.schema.errors import Conflict, Damaged, NotFound, TercetError, Unavailable

ROUNDS = 5
AT_ONCE = 32
CONNECTIONS_END_SECONDS = 1.5
"""Each gateway looks once a second."""


async def erase(core: Core, owner: str) -> int:
    store, erased = core.store, set[str]()
    had_tokens = await store.write(erasure.Dismiss(check_owner(owner, "owner")))
    may_be_connected = had_tokens or not store.placement.is_alone
    quiet_at = trio.current_time() + CONNECTIONS_END_SECONDS if may_be_connected else -math.inf
    for _ in range(ROUNDS):
        ids, at_work = await store.scan(erasure.sessions, owner)
        erased.update(ids)
        if ids := ids + await store.scan(erasure.unborn, owner):
            await _stop(core, at_work)
            await _delete(core, owner, ids)
        elif trio.current_time() >= quiet_at:
            break
        await trio.sleep_until(quiet_at)
    else:
        raise Conflict("the owner keeps getting new work: stop what sends it, and erase them again")
    forget, is_done = erasure.Forget(owner, await store.scan(erasure.grant_keys, owner)), False
    while not is_done:
        is_done = await store.write(forget)
    await scrub(core)
    return len(erased)


async def scrub(core: Core) -> None:
    """Returns once nothing that has been deleted is in this node's files."""
    try:
        await core.store.write(erasure.Scrub())
    except Unavailable as error:
        raise Unavailable(f"the rows are deleted, but may still be in the files ({error}): erase again") from error


async def _stop(core: Core, ids: list[str]) -> None:
    """Stops none if a call in one of them must not be."""

    async def stop_each() -> None:
        for id in left:
            try:
                with suppress(Damaged, NotFound):
                    await stops.stop_for_good(core, id)
            except TercetError as error:
                refusals.append(error)

    for id in ids:
        await stops.check_calls(core, id)
    left, refusals = iter(ids), list[TercetError]()
    async with trio.open_nursery() as nursery:
        for _ in ids[:AT_ONCE]:
            nursery.start_soon(stop_each)
    if refusals:
        raise refusals[0]


async def _delete(core: Core, owner: str, ids: list[str]) -> None:
    for start in range(0, len(ids), AT_ONCE):
        for reply in [core.store.submit(erasure.DeleteOwned(id, owner)) for id in ids[start : start + AT_ONCE]]:
            await reply.wait()
    with trio.move_on_after(stops.CLEANUP_TIMEOUT_SECONDS):
        await core.tree.await_sends()
