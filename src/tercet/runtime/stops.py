"""Serves `interrupt` and `delete`, which reach a session's whole tree."""

from contextlib import suppress

import trio

from tercet.actors.session.machine import commands
from tercet.actors.storage import listings
from tercet.actors.storage.batch import DeleteSession
from tercet.runtime.core import Core
from tercet.schema.arguments import check_flag
from tercet.schema.errors import Conflict, Damaged, NotFound, Unavailable

CLEANUP_TIMEOUT_SECONDS = 45
MAX_LOOK_SECONDS = 0.25


async def interrupt(core: Core, session_id: str, drop_pending: bool) -> bool:
    return await _interrupt(core, session_id, check_flag(drop_pending, "drop_pending"), for_good=False)


async def _interrupt(core: Core, session_id: str, drop_pending: bool, *, for_good: bool) -> bool:
    try:
        with core.services.hub.frozen_text(session_id) as shown:
            state = await core.store.write(commands.Interrupt(session_id, shown, drop_pending, for_good=for_good))
    except NotFound:
        if core.store.user is not None:
            raise
        return False
    # The interrupt is committed, and is carried out whatever becomes of this.
    with trio.move_on_after(CLEANUP_TIMEOUT_SECONDS), suppress(Unavailable):
        if state is not None and (state.claim.stop_seq or state.stopping_through):
            await _await_calls(core, session_id)
        if len(tree := await core.store.read(listings.tree, session_id) if state else [session_id]) > 1:
            await core.tree.await_sends()
        for id in tree:
            await core.sessions.await_cleanup(id)
    return state is not None


async def delete(core: Core, session_id: str) -> None:
    for _ in range(5):
        with suppress(Damaged):
            await stop_for_good(core, session_id)
        if await core.store.write(DeleteSession(session_id)):
            with trio.move_on_after(CLEANUP_TIMEOUT_SECONDS):
                await core.tree.await_sends()
            return
    raise Conflict(f"{session_id} keeps getting new work: stop prompting it, and delete it again")


async def stop_for_good(core: Core, session_id: str) -> None:
    """Interrupts a session whose history is about to go. Raises `Conflict` if a call in its tree must not."""
    if core.store.user is not None:
        await core.store.head(session_id)
    await check_calls(core, session_id)
    await _interrupt(core, session_id, False, for_good=True)
    await check_calls(core, session_id, is_stopped=True)


async def check_calls(core: Core, session_id: str, *, is_stopped: bool = False) -> None:
    """A call that is still stopping after the stop may yet need a person."""
    for head in await core.store.scan(listings.at_work_in_tree, session_id):
        for call in head.calls:
            if call.needs_person and call.wait and (call.wait.kind == "unknown" or call.has_journal):
                why = f"waits for a person ({call.wait.kind}): settle it with resolve_call"
            elif call.uninterruptible and call.has_started and not head.lacks_agent:
                why = "cannot be interrupted: wait for it to end"
            elif call.is_stopping and not _is_executed(core):
                why = "has been stopped, and may have steps to undo: start a process that has its agent"
            elif call.is_stopping and is_stopped and not head.lacks_agent:
                why = "has been stopped, and is undoing its steps: wait for it to end"
            else:
                continue
            raise Conflict(f"the call {call.id} of {head.id} {why}, and then try again")


async def _await_calls(core: Core, session_id: str) -> None:
    """Until each call that the stop has reached has ended, or waits for a person. They may be on any node."""
    pause = 0.002
    while _is_executed(core) and await core.store.scan(listings.is_stopping, session_id):  # noqa: ASYNC110
        await trio.sleep(pause := min(2 * pause, MAX_LOOK_SECONDS))


def _is_executed(core: Core) -> bool:
    return core.settings.executes != "none" or not core.services.placement.is_alone
